"""A linear model's deviation from rest, under one stepwise stimulus that arrives after a delay.

This needs no compiled code for the stimulus, and finds the poles once for all conditions. So it
suits a search over many recordings of any length.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Poles, Response, Values
from pcdyn.fitting.family import AbstractFamily
from pcdyn.fitting.poles.equations import Equations, Layout, tabulate
from pcdyn.fitting.poles.kernels import Kernel, kernel_of
from pcdyn.fitting.poles.modes import modes_of
from pcdyn.fitting.poles.state_space import delay_lines, state_space
from pcdyn.fitting.poles.sums import Samples, Times, add_response
from pcdyn.fitting.poles.trains import Train

_EXTRA_ORDER = 4  # Nothing checks these delay lines against longer ones, so they are long at once.


class _Route(NamedTuple):
    """One way from the stimulus to the recordings, and how long it takes, with the delay."""

    kernel: Kernel
    lag: float


def from_rest(family: AbstractFamily, example: Values, paths: Sequence[str]) -> "FromRest | None":
    """For a family whose last value is the delay, or None if its models are not linear."""
    with jax.enable_x64():
        tabulated = Compiled(tabulate, family, 0.0, tuple(paths))
        shapes = tabulated.shapes(example)
    return None if shapes is None else FromRest(tabulated, layout=shapes[0])


@dataclasses.dataclass(eq=False)
class FromRest:
    """A family of linear models. The delay counts from the stimulus to its first effect."""

    tabulated: Compiled
    layout: Layout
    # Each condition asks for the same routes in turn.
    _latest: tuple[object, list[_Route]] = dataclasses.field(default=(None, []), repr=False)

    def driven(self, edges: Times, levels: Times, ts: Times, blur: float = 0.0) -> "Driven":
        """The `Evaluator` for a stimulus that takes each level at its edge, and rests at the first.

        `blur` is the width of a window, centred on each sample, over which to average the response.
        """
        changes = np.flatnonzero(np.diff(levels)) + 1
        steps = Train(edges[changes], {0: (levels[changes] - levels[changes - 1])[None]})
        return Driven(self, steps.blurred(blur), float(levels[0]), Samples.of(ts), blur)

    def poles(self, values: Values, duration: float) -> Poles | None:
        """Those of the first recording in a run of about this duration, if they can be found."""
        try:
            return _poles_of(self.routes(values, duration, degree=0))
        except (np.linalg.LinAlgError, ArithmeticError):
            return None

    def routes(self, values: Values, duration: float, degree: int) -> list[_Route]:
        """Those for a run of about this duration, whose input is piecewise of this degree."""
        key = values.tobytes(), duration, degree
        latest_key, routes = self._latest
        if key != latest_key:
            with np.errstate(all="ignore"), jax.enable_x64():
                routes = self._routes(values, duration, degree)
            self._latest = key, routes
        return routes

    def _routes(self, values: Values, duration: float, degree: int) -> list[_Route]:
        layout = self.layout
        table = np.asarray(self.tabulated(values)[1])
        if not np.isfinite(table).all():
            raise FloatingPointError
        equations = Equations.of(layout, table)
        lines = delay_lines(equations, layout, _EXTRA_ORDER)
        system = state_space(equations, layout, lines, duration)
        if not system.input_lags:
            raise ArithmeticError  # The stimulus reaches nothing.
        modes = modes_of(system, duration, degree)

        # Each lag is a column with its derivatives. The earliest arrival is moved to the delay.
        arrivals = equations.lags[:, system.input_lags]
        arrivals = arrivals - arrivals[:, [arrivals[0].argmin()]]
        arrivals[0] += values[-1]
        arrivals[-1] += 1

        shape = (len(system.input_lags), layout.terms, layout.channels)
        routes = []
        for arrival, inputs in zip(
            arrivals.T, np.arange(math.prod(shape)).reshape(shape), strict=True
        ):
            for place, output_lag in enumerate(system.output_lags):
                outputs = slice(place * layout.outputs, (place + 1) * layout.outputs)
                lag = arrival + equations.lags[:, output_lag]
                kernel = kernel_of(modes, system.d, outputs, inputs, lag[1:], degree)
                routes.append(_Route(_with_one_channel(kernel), float(lag[0])))
        return routes


@dataclasses.dataclass(frozen=True)
class Driven:
    """An `Evaluator` of one condition."""

    models: FromRest
    steps: Train
    first_level: float
    samples: Samples
    blur: float

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.models.layout.shapes)

    def __call__(self, values: Values) -> Response:
        layout = self.models.layout
        ts = self.samples.ts
        try:
            routes = self.models.routes(values, float(ts[-1]) or 1.0, degree=int(self.blur > 0))
        except (np.linalg.LinAlgError, ArithmeticError):
            return Response({}, np.inf)

        outputs = np.zeros((1 + values.size, layout.outputs, ts.size))
        with np.errstate(all="ignore"):
            for kernel, lag in routes:
                if self.first_level:
                    outputs += self.first_level * kernel.steady[:, :, 0]
                if self.steps.times.size:
                    add_response(outputs, kernel, self.steps.delayed(lag), self.samples)
        return Response(layout.by_path(outputs), effort=0.0, poles=_poles_of(routes))

    def finer(self) -> None:
        return None


def _with_one_channel(kernel: Kernel) -> Kernel:
    """For a stimulus that every channel of the input gets."""
    amplitudes = kernel.amplitudes.sum(axis=2, keepdims=True)
    return Kernel(kernel.rates, amplitudes, kernel.steady.sum(axis=3, keepdims=True))


def _poles_of(routes: list[_Route]) -> Poles:
    """Those of the first output, as if all routes took equally long."""
    amplitudes = np.sum([route.kernel.amplitudes[0, 0, 0] for route in routes], axis=0)
    steady_gain = sum(route.kernel.steady[0, 0, 0, 0] for route in routes)
    return Poles(routes[0].kernel.rates[0], amplitudes, float(steady_gain))
