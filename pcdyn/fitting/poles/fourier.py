"""A linear model's response to an input that rises smoothly from rest, frequency by frequency.

Poles need such an input cut into a thousand ramps, and each delay replaced by a line of states. But
its spectrum ends, so a few hundred frequencies give the response, with exact delays, in a small
part of that time.

This is the Laplace transform along s = damping + iω. A Fourier series repeats, so the input is
multiplied by exp(−damping · t) until nothing of one period is left in the next. The response is
divided by the same afterwards.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float
from scipy import fft, special

from pcdyn.core.continuous.flat import ravel
from pcdyn.core.model_input import complete_input
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Response, Rows, Values
from pcdyn.fitting.family import AbstractFamily
from pcdyn.fitting.poles.equations import Equations, Layout
from pcdyn.fitting.poles.evaluator import PolesEvaluator
from pcdyn.fitting.poles.readings import Form
from pcdyn.fitting.poles.state_space import delay_lines, state_space
from pcdyn.fitting.poles.tangents import with_tangents

Frequencies = Complex[np.ndarray, " frequencies"]

# The period is twice the run. Over it, the damping takes a response down by e to this power. More
# would magnify the errors at the end of the run, which grow by the root of that.
_DECAY = 14.0
# The input fades out in the second half of the period, which no sample depends on. At this rate, in
# runs, the fade changes the first half by less than 1e-12.
_FADE = 10.0
# The spectrum ends where it stays below this share of its peak. That must be within this share of
# the frequencies, so that those above show that it has ended.
_NEGLIGIBLE = 1e-10
_MAX_BAND = 0.8
_NEAR_LIMIT = 0.9

# The input is read at least as densely as a solver would, and twice for each sample.
_MIN_POINTS = 2048
_POINTS_PER_SAMPLE = 2
_MAX_TABLE = 2**23  # Frequencies times samples. With more, the poles are quicker.
_MAX_GROWTH = 40.0  # An unstable model that grows by e to this power over the run has failed.
_FEWER_STATES = -2  # A rough rate of growth will do, so the delay lines that give it are short.


class _BeyondBand(ArithmeticError):
    """The input jumps, or has features that are too fine for the points at which it is read."""


def fourier_evaluator(poles: PolesEvaluator, values: Values) -> "FourierEvaluator | None":
    """One for the same response, or None if the input at these values does not rise smoothly."""
    ts = poles.samples.ts
    if poles.kind.form is not Form.SMOOTH or poles.blur or len(ts) < 2:
        return None
    duration = ts[-1] - poles.start
    samples_in_period = 2 * duration / (np.ptp(ts) / (len(ts) - 1) or duration)
    wanted = max(_POINTS_PER_SAMPLE * samples_in_period, _MIN_POINTS)
    points = 2 ** int(np.ceil(np.log2(wanted)))
    if points * len(ts) > 2 * _MAX_TABLE:
        return None

    reader = Compiled(_read, poles.family, poles.inputs, points)
    evaluator = FourierEvaluator(poles.tabulated, reader, poles.layout, ts, poles.start)
    return evaluator if np.isfinite(evaluator(values).effort) else None


def _read(
    family: AbstractFamily, inputs: Any, points: int, values: Array, span: Float[Array, " 2"]
) -> tuple[Float[Array, "rows channels points"], Array]:
    """The input at even times over one period, and whether those can miss none of its features."""
    start, period = span
    times = start + period * np.arange(points) / points

    def drive_at(values: Array) -> Any:
        run = family.realise(values, inputs)
        return complete_input(run.model, run.model.as_input(run.inputs)).over(start, None)

    def table_at(values: Array) -> Array:
        drive = drive_at(values)
        return jax.vmap(lambda t: ravel(drive(t)).astype(float), out_axes=1)(times)

    drive = drive_at(values)
    is_dense_enough = period / points <= drive.longest_step(period / 2, samples=0)
    # A brief pulse could lie between two points, and would not show in the spectrum.
    return with_tangents(table_at, values), is_dense_enough & jnp.isinf(drive.edges()).all()


@dataclasses.dataclass(eq=False)
class FourierEvaluator:
    """One condition's response as a Fourier series. `fourier_evaluator` makes it.

    Attributes:
        tabulated: `equations.tabulate`, as a function of the values.
        reader: `_read`, as a function of the values, and of the start and the period.
    """

    tabulated: Compiled
    reader: Compiled
    layout: Layout
    ts: Float[np.ndarray, " samples"]
    start: float
    # Each frequency's cosine and negative sine at the samples, for as many as have been needed.
    _waves: Float[np.ndarray, "2*frequencies samples"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 0)), init=False, repr=False
    )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each signal."""
        return dict(self.layout.shapes)

    def __call__(self, values: Values) -> Response:
        try:
            with np.errstate(all="ignore"), jax.enable_x64(True):
                outputs, band = self._outputs(np.asarray(values, float))
        except (np.linalg.LinAlgError, ArithmeticError):
            return Response({}, np.inf)
        # Only a search that ends at the limit of the band can have been stopped by it.
        effort = band if band > _NEAR_LIMIT else 0.0
        succeeded = np.isfinite(outputs.sum())
        return Response(self.layout.by_path(outputs), effort if succeeded else np.inf)

    def finer(self) -> None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_waves": np.zeros((0, 0))}  # They are large, and quick to make again.

    @property
    def _period(self) -> float:
        return 2 * (self.ts[-1] - self.start)

    def _outputs(self, values: Values) -> tuple[Rows, float]:
        """The recordings, and the share of the band that the input takes."""
        _, table = self.tabulated(values)
        equations = Equations.of(self.layout, np.asarray(table))
        forcing, levels = np.split(equations.constant, [self.layout.variables], axis=1)
        series, is_resolved = self.reader(values, np.array([self.start, self._period]))
        if forcing.any() or not is_resolved:  # A constant force is a jump at the start.
            raise _BeyondBand

        damping = _DECAY / self._period + self._growth_rate(equations)
        spectrum, band = self._spectrum(np.asarray(series), damping)
        s = damping + 2j * np.pi * np.arange(spectrum.shape[-1]) / self._period
        outputs = self._at_samples(_transformed_outputs(equations, self.layout, s, spectrum))
        outputs *= np.exp(damping * (self.ts - self.start))
        return outputs + levels[..., None], band

    def _growth_rate(self, equations: Equations) -> float:
        """That of an unstable model, or 0. The damping must outrun it."""
        if not equations.lags[0].min() >= 0:
            raise FloatingPointError
        without_tangents = Equations(*(array[:1] for array in equations))
        lines = delay_lines(without_tangents, self.layout, _FEWER_STATES)
        system = state_space(without_tangents, self.layout, lines, self._period / 2)
        poles = np.linalg.eigvals(system.a[0] / system.inertia[0, :, None])
        rate = float(np.real(poles).max(initial=0))
        if rate * self._period / 2 > _MAX_GROWTH:
            raise OverflowError
        return rate

    def _spectrum(
        self, series: Float[np.ndarray, "rows channels points"], damping: float
    ) -> tuple[Complex[np.ndarray, "rows channels frequencies"], float]:
        """The Fourier coefficients of the damped input, as far as they matter, and that share."""
        points = series.shape[-1]
        in_runs = 2 * np.arange(points) / points
        fade = special.erfc(_FADE * (in_runs - 1.5)) / 2
        window = fade * np.exp(-damping * self._period / 2 * in_runs)

        is_used = series.any(axis=-1)  # Most values do not change the input.
        coefficients = np.asarray(fft.rfft(series[is_used] * window, norm="forward"))
        sizes = abs(coefficients)
        matters = sizes > _NEGLIGIBLE * sizes.max(axis=1, keepdims=True)
        count = 1 + np.flatnonzero(matters.any(axis=0)).max(initial=0)
        band = count / (_MAX_BAND * points / 2)
        if band > 1 or not np.isfinite(sizes).all():
            raise _BeyondBand

        spectrum = np.zeros((*is_used.shape, count), complex)
        spectrum[is_used] = coefficients[:, :count]
        return spectrum, band

    def _at_samples(self, coefficients: Complex[np.ndarray, "rows outputs frequencies"]) -> Rows:
        """The sum of a real Fourier series. The samples may be uneven, so this is no FFT."""
        rows, outputs, count = coefficients.shape
        if len(self._waves) < 2 * count:
            harmonics = np.arange(2 * count)  # Twice as many, so that this is seldom repeated.
            phases = np.outer(harmonics, 2 * np.pi * (self.ts - self.start) / self._period)
            # Each frequency but 0 stands for its negative too.
            weights = np.where(harmonics > 0, 2, 1)[:, None, None]
            waves = weights * np.stack([np.cos(phases), -np.sin(phases)], axis=1)
            self._waves = waves.reshape(-1, len(self.ts))
        real_and_imaginary = np.ascontiguousarray(coefficients).view(float).reshape(-1, 2 * count)
        return (real_and_imaginary @ self._waves[: 2 * count]).reshape(rows, outputs, -1)


def _transformed_outputs(
    equations: Equations,
    layout: Layout,
    s: Frequencies,
    inputs: Complex[np.ndarray, "rows channels frequencies"],
) -> Complex[np.ndarray, "rows outputs frequencies"]:
    """Y = C X + D U, where (s M − A) X = B U, and each matrix is a sum over the lags."""
    variables = layout.variables
    inertia = equations.inertia.copy()
    inertia[:, list(layout.algebraic)] = 0

    # This is [[A, B], [C, D]] at each lag. A lag multiplies a transform by exp(−s · lag).
    by_lag = np.concatenate([equations.by_variable, equations.by_input[:, :, :, 0]], axis=-1)
    shifts = np.exp(-np.outer(equations.lags[0], s))
    system = np.tensordot(shifts, by_lag[0], axes=(0, 1))  # [frequencies, results, columns]
    system[:, range(variables), range(variables)] -= np.outer(s, inertia[0])
    resolvent = -np.linalg.inv(system[:, :variables, :variables])

    # The results that each row would have if the variables did not move.
    from_inputs = system[:, :, variables:] @ inputs.T  # [frequencies, results, rows]
    states = (resolvent @ from_inputs[:, :variables, :1])[..., 0].T
    results = from_inputs.T

    # In the rows of derivatives, the changes of the matrices, the lags and the inertia add to that.
    lagged = shifts[:, None] * np.concatenate([states, inputs[0]])  # [lags, columns, frequencies]
    results[1:] += np.tensordot(by_lag[1:], lagged, axes=2)
    through_each_lag = by_lag[0].swapaxes(0, 1) @ lagged
    results[1:] -= s * np.tensordot(equations.lags[1:], through_each_lag, axes=1)
    results[1:, :variables] -= inertia[1:, :, None] * (s * states)

    to_outputs = system[:, variables:, :variables] @ resolvent
    return results[:, variables:] + (to_outputs @ results[:, :variables].T).T
