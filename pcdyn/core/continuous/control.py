"""Step-size controllers that land on every edge of the input and say why a run stopped."""

import abc
import enum
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.faults import Fault

# Steps as short as the clock allows are kept whatever their error, so that a run can cross a
# transient too brief to resolve. A series that is longer, or long beside the samples, is a failure.
_MOST_FORCED_STEPS = 32


class Outcome(enum.IntEnum):
    """How a run ended."""

    RUNNING = 0
    FINISHED = 1
    NOT_FINITE = 2
    STALLED = 3
    TOO_MANY_STEPS = 4


class Progress(NamedTuple):
    """A controller's state.

    Attributes:
        time: The time reached.
        aim: Where the next step would end if no edge were in its way.
        steps: The steps tried.
        streak: Consecutive forced steps if adaptive; grid points passed if fixed.
        outcome: An `Outcome`.
    """

    time: Scalar
    aim: Scalar
    steps: Int[Array, ""]
    streak: Int[Array, ""]
    outcome: Int[Array, ""]


def outcome_faults(progress: Progress, solver_failed: Array) -> list[Fault]:
    """Why a run did not reach its end."""
    precision = progress.time.dtype.name
    finer = "Use float64, with jax.enable_x64(), or start the clock nearer to 0."
    reasons = [
        (
            solver_failed,
            "The solver failed, as an implicit one does when its iteration does not converge",
            "Use a smaller dt, or leave out dt or solver.",
        ),
        (
            progress.outcome == Outcome.NOT_FINITE,
            "The run reached NaN or infinity",
            "Check that the input and the predictions stay finite, and that the model is stable.",
        ),
        (
            progress.outcome == Outcome.STALLED,
            f"The model diverges, or moves faster than a {precision} clock can follow",
            finer if precision == "float32" else "Check its parameters, or loosen rtol and atol.",
        ),
        (
            progress.outcome == Outcome.TOO_MANY_STEPS,
            "The solver ran out of steps",
            "Raise max_steps or loosen rtol. If the model is stiff, use the default solver, "
            "or solver=diffrax.Kvaerno5().",
        ),
    ]
    where = "at t = {:g}, after {:,.0f} steps", (progress.time, progress.steps)
    return [Fault(*reason, *where) for reason in reasons]


def next_of(times: Float[Array, " times"], t: Scalar, side: str = "right") -> Scalar:
    """The first of the sorted `times` after `t`, or infinity."""
    if times.size == 0:
        return jnp.full_like(t, jnp.inf)
    index = jnp.searchsorted(times, t, side, method="scan_unrolled")
    return jnp.where(index < times.size, times[jnp.minimum(index, times.size - 1)], jnp.inf)


def _largest(y: Vector) -> Scalar:
    """Unlike a mean, this norm does not let quiet units hide the error of an active one."""
    return jnp.max(abs(y))


class AbstractController(diffrax.AbstractAdaptiveStepSizeController):
    """Cuts steps short at the sorted `edges`, and stops the solve at `end`.

    diffrax's `jump_ts` does this for adaptive steps only, reads every edge at every step, and
    skips two rounding units of time at each. Here the time of an edge keeps its derivative too.
    """

    edges: Float[Array, " edges"]
    end: Scalar
    max_steps: Int[Array, ""]
    rtol: Scalar
    atol: Scalar
    norm: ClassVar = staticmethod(optx.max_norm)

    @abc.abstractmethod
    def first_aim(self, start: Scalar) -> Scalar:
        """Where the first step would end."""

    @abc.abstractmethod
    def judge(
        self, t0: Scalar, t1: Scalar, y0: Vector, y1: Vector, error: Any, order: Any, now: Progress
    ) -> tuple[Bool[Array, ""], Progress]:
        """Whether to keep a step, and the progress after it."""

    def wrap(self, direction: Any) -> "AbstractController":
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Scalar, Progress]:
        zero = jnp.zeros((), jnp.int32)
        now = Progress(t0, self.first_aim(t0), zero, zero, zero)
        # An edge at the very start gets a step of no length, which carries its derivative.
        return self._stop(now, next_of(self.edges, t0, "left"), True), now

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Progress,
    ) -> Any:
        y0, y1, error = jax.lax.stop_gradient((y0, y1_candidate, y_error))
        keep, now = self.judge(t0, t1, y0, y1, error, error_order, controller_state)
        outcome = jnp.where(now.steps + 1 >= self.max_steps, Outcome.TOO_MANY_STEPS, 0)
        outcome = jnp.where(now.time >= self.end, Outcome.FINISHED, outcome)
        outcome = jnp.where(now.outcome > 0, now.outcome, outcome).astype(jnp.int32)
        now = now._replace(steps=now.steps + 1, outcome=outcome)
        edge = next_of(self.edges, now.time)
        on_edge = keep & (next_of(self.edges, t1, "left") == t1)
        resume = jnp.where(outcome > 0, jnp.inf, now.time)
        return (
            keep,
            resume,
            self._stop(now, edge, on_edge),
            on_edge,
            now,
            diffrax.RESULTS.successful,
        )

    def _stop(self, now: Progress, edge: Scalar, on_edge: Any) -> Scalar:
        stop = jnp.where(edge <= now.aim, edge, now.aim)
        return jnp.where(self.end <= stop, self.end, stop)


class Adaptive(AbstractController):
    """Keeps the error of each step within the tolerances, with steps of at most `longest`.

    While nothing moves they are at most `resting`. Where `land` is set, they end on each sample.
    """

    longest: Scalar
    resting: Scalar
    samples: Float[Array, " samples"]
    land: Bool[Array, ""] | bool

    def first_aim(self, start: Scalar) -> Scalar:
        return self._aim(start, jnp.minimum((self.end - start) / 1000, self.resting))

    def judge(
        self, t0: Scalar, t1: Scalar, y0: Vector, y1: Vector, error: Any, order: Any, now: Progress
    ) -> tuple[Bool[Array, ""], Progress]:
        dt, intended = jax.lax.stop_gradient((t1 - t0, now.aim - t0))
        size = jnp.maximum(abs(y0), abs(y1))
        rounding = 4 * jnp.finfo(dt.dtype).eps * _largest(size)
        tolerance = self.atol + self.rtol * size + rounding
        excess = _largest(error / tolerance)
        finite = jnp.isfinite(excess + _largest(y1))
        excess = jnp.where(finite, excess, jnp.inf)
        cornered = (excess > 1) & ~(dt > 2 * self._shortest(t0))
        keep = finite & ((excess <= 1) | cornered)

        step = dt * jnp.clip(0.9 * excess ** (-1 / order), 0.2, 10)
        # A step that an edge cut short says little about how long the next may be.
        step = jnp.where(keep & (t1 < now.aim), jnp.maximum(step, intended), step)
        step = jnp.where(keep, step, step - self._shortest(t0))  # Rounding must not undo a cut.
        step = jnp.where((abs(y1 - y0) <= tolerance).all(), jnp.minimum(step, self.resting), step)
        time = jnp.where(keep, t1, t0)
        streak = jnp.where(cornered, now.streak + 1, jnp.where(excess < 0.1, 0, now.streak))
        spacing = (self.end - self.samples[0]) / self.samples.size
        visible = cornered & (spacing > 0) & (spacing < _MOST_FORCED_STEPS * dt)
        outcome = jnp.where(visible | (streak > _MOST_FORCED_STEPS), Outcome.STALLED, 0)
        outcome = jnp.where(cornered & ~finite, Outcome.NOT_FINITE, outcome)
        return keep, Progress(time, self._aim(time, step), now.steps, streak, outcome)

    def _aim(self, time: Scalar, step: Scalar) -> Scalar:
        step = jnp.maximum(jnp.minimum(step, self.longest), self._shortest(time))
        return time + jax.lax.stop_gradient(step)

    def _shortest(self, time: Scalar) -> Scalar:
        eps = jnp.finfo(time.dtype).eps
        return eps * jnp.maximum(abs(time), eps * abs(self.end))

    def _stop(self, now: Progress, edge: Scalar, on_edge: Any) -> Scalar:
        sample = next_of(self.samples, now.time)
        # A second step damps what the first leaves of the transient that an edge sets off.
        halfway = jnp.maximum((now.time + sample) / 2, now.time + self._shortest(now.time))
        sample = jnp.where(on_edge & (halfway < sample), halfway, sample)
        return super()._stop(now, jnp.where(self.land & (sample < edge), sample, edge), on_edge)


class Fixed(AbstractController):
    """Steps along the grid `start` + k `dt`. An edge between two points splits that step."""

    start: Scalar
    dt: Scalar

    def first_aim(self, start: Scalar) -> Scalar:
        return start + self.dt

    def judge(
        self, t0: Scalar, t1: Scalar, y0: Vector, y1: Vector, error: Any, order: Any, now: Progress
    ) -> tuple[Bool[Array, ""], Progress]:
        passed = now.streak + (t1 >= now.aim)
        outcome = jnp.where(jnp.isfinite(y1).all(), Outcome.RUNNING, Outcome.NOT_FINITE)
        aim = self.start + (passed + 1).astype(t1.dtype) * self.dt
        return jnp.array(True), Progress(t1, aim, now.steps, passed, outcome)
