"""A linear model's response and its derivatives, as the fitter asks for them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pcdyn.core.continuous.timing import span
from pcdyn.core.model import State
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Response, Rows, Values
from pcdyn.fitting.family import AbstractFamily
from pcdyn.fitting.poles.equations import Equations, Layout, UnsuitableError, tabulate
from pcdyn.fitting.poles.kernels import kernel_of
from pcdyn.fitting.poles.modes import modes_of
from pcdyn.fitting.poles.readings import Form, Kind, read
from pcdyn.fitting.poles.state_space import StateSpace, delay_lines, state_space
from pcdyn.fitting.poles.sums import Samples, add_response
from pcdyn.fitting.poles.tangents import product
from pcdyn.fitting.poles.trains import Train, trains_of

# With more states than this, those of the delay lines included, a solver is faster.
_MAX_STATES = 200


class Resolution(NamedTuple):
    """How many states each delay line gains, and into how many lines a smooth input is cut."""

    extra_order: int
    knots: int


# Rounding swamps the poles of a delay line that is much longer than the last of these.
_RESOLUTIONS = (Resolution(0, 1024), Resolution(4, 4096), Resolution(8, 16384))


class _Source(NamedTuple):
    """What enters the model at one lag.

    Attributes:
        lag: The lag's place among the model's.
        inputs: Which inputs of the state space it drives, as [terms, channels].
        trains: The signal at row 0, and its derivatives at those other rows that have any.
    """

    lag: int
    inputs: np.ndarray
    trains: dict[int, Train]


def poles_evaluator(
    family: AbstractFamily,
    values: Values,
    inputs: Any,
    ts: Float[np.ndarray, " samples"],
    paths: Sequence[str],
    blur: float = 0.0,
) -> "PolesEvaluator | None":
    """An evaluator that needs no solver, or None if the poles do not give this response.

    They do if the equations and the recordings are affine in the variables, the input and their
    past. The model must also be small and free of noise, and must not continue a run with a
    history. One that reads the input's time derivatives needs a stepwise input.

    Args:
        family: The model and its input, as a function of the values.
        values: Any values of the free numbers, such as the first of a search.
        inputs: The condition's input.
        ts: The sample times, increasing.
        paths: What to record. They are not patterns.
        blur: The width of a window, centred on each sample, over which to average the response.
            Before the start, the recordings count as standing still.
    """
    values = np.asarray(values, float)
    ts = np.asarray(ts, float)
    with jax.enable_x64(True):
        tabulated = Compiled(tabulate, family, inputs, tuple(paths))
        if tabulated.shapes(values) is None:
            return None
        try:
            reader = Compiled(read, family, inputs, _RESOLUTIONS[0].knots)
            kind, _ = reader.shapes(values, np.zeros(3))
            start = _start_of(family, values, inputs, ts)
        except UnsuitableError:
            return None
        layout, table = tabulated(values)

    with np.errstate(all="ignore"):
        equations = Equations.of(layout, np.nan_to_num(table))
        try:
            lines = delay_lines(equations, layout, extra_order=0)
        except (np.linalg.LinAlgError, ArithmeticError):
            return None
    states = layout.variables + sum(line.order for line in lines)
    if states > _MAX_STATES or not start <= ts[0] or not start < ts[-1]:
        return None
    return PolesEvaluator(
        family=family,
        inputs=inputs,
        tabulated=tabulated,
        reader=reader,
        layout=layout,
        kind=kind,
        has_lines=bool(lines),
        samples=Samples.of(ts),
        start=start,
        blur=blur,
    )


def _start_of(family: AbstractFamily, values: Values, inputs: Any, ts: np.ndarray) -> float:
    """When `simulate` starts the run."""
    first_state = Compiled(_first_state, family, inputs)
    if first_state.shapes(values) is None:
        return span(None, until=None, duration=None, ts=ts).start
    state = first_state(values)
    if jax.tree.leaves(state.held):
        raise UnsuitableError
    return float(state.time)


def _first_state(family: AbstractFamily, inputs: Any, values: Values) -> State | None:
    return family.realise(values, inputs).state


@dataclasses.dataclass(eq=False)
class PolesEvaluator:
    """One condition's response as a sum of exponentials. `poles_evaluator` makes it.

    Attributes:
        tabulated: `equations.tabulate`, as a function of the values.
        reader: `readings.read`, as a function of the values and the span.
        has_lines: Whether the equations read variables at a lag, which is not exact.
        fineness: The place of its `Resolution`, from the coarsest.
    """

    family: AbstractFamily
    inputs: Any
    tabulated: Compiled
    reader: Compiled
    layout: Layout
    kind: Kind
    has_lines: bool
    samples: Samples
    start: float
    blur: float
    fineness: int = 0
    # The trains of an input that no value changes, by the first time that is read of it.
    _fixed_trains: dict[float, dict[int, Train]] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each signal."""
        return dict(self.layout.shapes)

    def __call__(self, values: Values) -> Response:
        values = np.asarray(values, float)
        outputs = np.zeros((1 + values.size, self.layout.outputs, self.samples.ts.size))
        try:
            with np.errstate(all="ignore"), jax.enable_x64(True):
                self._add_outputs(outputs, values)
                succeeded = np.isfinite(outputs.sum())
        except (np.linalg.LinAlgError, ArithmeticError):
            succeeded = False
        return Response(self.layout.by_path(outputs), effort=0.0 if succeeded else np.inf)

    def finer(self) -> "PolesEvaluator | None":
        """One with longer delay lines and more knots, or None if this is exact or at its limit."""
        is_smooth = self.kind.form is Form.SMOOTH
        fineness = self.fineness + 1
        if fineness == len(_RESOLUTIONS) or not (self.has_lines or is_smooth):
            return None
        reader = self.reader
        if is_smooth:
            reader = Compiled(read, self.family, self.inputs, _RESOLUTIONS[fineness].knots)
        return dataclasses.replace(self, reader=reader, fineness=fineness)

    @property
    def _end(self) -> float:
        """The last time that any sample's window reaches."""
        return self.samples.ts[-1] + self.blur / 2

    def _add_outputs(self, outputs: Rows, values: Values) -> None:
        """Add the response along each route, from a source to the outputs at one lag."""
        _, table = self.tabulated(values)
        table = np.asarray(table)
        equations = Equations.of(self.layout, table)
        lags = equations.lags
        if not np.isfinite(table).all() or lags[0].min() < 0:
            raise FloatingPointError

        duration = self._end - self.start
        lines = delay_lines(equations, self.layout, _RESOLUTIONS[self.fineness].extra_order)
        system = state_space(equations, self.layout, lines, duration)
        sources = self._input_sources(system, lags[0], values)

        # The recordings' constant term holds before the start too, so a blur leaves it as it is.
        size = self.layout.outputs
        outputs += system.d[:, :size, -1:]
        system.d[:, :size, -1] = 0
        if system.b[..., -1].any() or system.d[..., -1].any():
            unit_step = Train(np.array([self.start]), {0: np.ones((1, 1))})
            sources.append(_Source(lag=0, inputs=np.array([[-1]]), trains={0: unit_step}))

        degree = (self.kind.form is not Form.STEPWISE) + (self.blur > 0)
        modes = modes_of(system, duration, degree)
        for source in sources:
            trains = {row: train.blurred(self.blur) for row, train in source.trains.items()}
            for place, output_lag in enumerate(system.output_lags):
                own_outputs = slice(place * size, (place + 1) * size)
                lag_tangents = lags[1:, source.lag] + lags[1:, output_lag]
                kernel = kernel_of(
                    modes, system.d, own_outputs, source.inputs, lag_tangents, degree
                )
                for row, train in trains.items():
                    train = train.delayed(lags[0, output_lag])
                    if row == 0:
                        add_response(outputs, kernel, train, self.samples)
                    else:
                        own_row = outputs[row : row + 1]
                        add_response(own_row, kernel.without_tangents(), train, self.samples)

    def _input_sources(self, system: StateSpace, lags: np.ndarray, values: Values) -> list[_Source]:
        """The changes of the input from the start on, as each lag reads them.

        The level that a lag reads just before the start is added to the system's constant input.
        """
        layout = self.layout
        trains = self._trains(values, longest_lag=lags.max())
        shape = (len(system.input_lags), layout.terms, layout.channels)
        all_inputs = np.arange(math.prod(shape)).reshape(shape)

        sources = []
        for lag, inputs in zip(system.input_lags, all_inputs, strict=True):
            level = np.zeros((1 + values.size, layout.channels, 1))
            changes = {}
            for row, train in trains.items():
                train = train.delayed(lags[lag])
                level[row, :, 0] = train.level_before(self.start)
                changes[row] = train.between(self.start, self._end)
            if level.any():
                for matrix in system.b, system.d:
                    matrix[..., -1:] += product(matrix[..., inputs[0]], level, np.matmul)
            changes = {row: train for row, train in changes.items() if train.times.size}
            sources.append(_Source(lag, inputs, changes))
        return sources

    def _trains(self, values: Values, longest_lag: float) -> dict[int, Train]:
        """The input and its derivatives, as far back as the lags read."""
        # A stepwise input is read at all of its edges, whatever the span.
        first = self.start - (0 if self.kind.form is Form.STEPWISE else longest_lag)
        if first in self._fixed_trains:
            return self._fixed_trains[first]
        _, table = self.reader(values, np.array([first, self.start, self._end]))
        table = np.asarray(table)
        if np.isnan(table[0, :, 0]).any():
            raise FloatingPointError  # An edge at no time would sort last, and be lost.
        trains = trains_of(self.kind.form, table)
        if not self.kind.is_free:
            self._fixed_trains = {first: trains}
        return trains
