"""Step-size controllers that land on every edge of the input, and say why a run stopped.

diffrax's `jump_ts` serves adaptive steps only, reads every edge at every step, skips two rounding
units of time at each, and gives tied edges one derivative between them.
"""

import abc
import enum
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.timetable import Cursor, Timetable
from pcdyn.core.faults import Fault

# Steps as short as the clock allows are kept whatever their error, so that a run can cross a
# transient too brief to resolve. A series that is longer, or long beside the samples, is a failure.
_MOST_FORCED_STEPS = 32


class Ending(enum.IntEnum):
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
        edge: The next edge.
        steps: The steps tried.
        streak: Consecutive forced steps if adaptive; grid points passed if fixed.
        ending: An `Ending`.
        inner: The state of the controller that judges the error.
    """

    time: Scalar
    aim: Scalar
    edge: Cursor
    steps: Int[Array, ""]
    streak: Int[Array, ""]
    ending: Int[Array, ""]
    inner: Any


class Attempt(NamedTuple):
    """A step to be judged, with the arguments of diffrax's `adapt_step_size`."""

    t0: Scalar
    t1: Scalar
    y0: Vector
    y1: Vector
    args: Any
    error: Any
    error_order: Any


def ending_faults(progress: Progress, solver_failed: Array) -> list[Fault]:
    """Why a run did not reach its end."""
    precision = progress.time.dtype.name
    finer = "Use float64, with jax.enable_x64(), or start the clock nearer to 0."
    reasons = [
        (
            solver_failed,
            "The solver failed, as an implicit one does when its iteration does not converge",
            "Use a smaller dt, or leave out dt, solver or stepsize_controller.",
        ),
        (
            progress.ending == Ending.NOT_FINITE,
            "The run reached NaN or infinity",
            "Check that the input and the predictions stay finite, and that the model is stable.",
        ),
        (
            progress.ending == Ending.STALLED,
            f"The model diverges, or moves faster than a {precision} clock can follow",
            finer if precision == "float32" else "Check its parameters, or loosen rtol and atol.",
        ),
        (
            progress.ending != Ending.FINISHED,
            "The solver ran out of steps",
            "Raise max_steps or loosen rtol. If the model is stiff, use the default solver, "
            "or solver=diffrax.Kvaerno5().",
        ),
    ]
    where = "at t = {:g}, after {:,.0f} steps", (progress.time, progress.steps)
    return [Fault(*reason, *where) for reason in reasons]


class AbstractLanding(diffrax.AbstractStepSizeController):
    """Cuts steps short at edges, and stops the solve at `end`."""

    timetable: Timetable
    end: Scalar
    max_steps: Int[Array, ""]

    @abc.abstractmethod
    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        """Where the first step would end, and the inner state."""

    @abc.abstractmethod
    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        """Whether to keep a step, and the progress after it."""

    def wrap(self, direction: Any) -> "AbstractLanding":
        return self

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, *_: Any) -> tuple[Scalar, Progress]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (aim, inner), zero = self.begin(terms, t0, y0), jnp.zeros((), jnp.int32)
        now = Progress(t0, aim, self.timetable.first, zero, zero, zero, inner)
        return self.stop(now, True), now

    @eqx.filter_jit  # diffrax would trace it several times.
    def adapt_step_size(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        step, before = Attempt(*args[:-1]), args[-1]
        keep, now = self.judge(step, before)
        ending = jnp.where(now.steps + 1 >= self.max_steps, Ending.TOO_MANY_STEPS, 0)
        ending = jnp.where(now.time >= self.end, Ending.FINISHED, ending)
        ending = jnp.where(now.ending > 0, now.ending, ending).astype(jnp.int32)
        edge = jnp.where(keep, self.timetable.after(now.edge, step.t1), now.edge)
        now = now._replace(edge=edge, steps=now.steps + 1, ending=ending)
        resume, jumped = jnp.where(ending > 0, jnp.inf, now.time), edge != before.edge
        return keep, resume, self.stop(now, jumped), jumped, now, diffrax.RESULTS.successful

    def stop(self, now: Progress, jumped: Any) -> Scalar:
        """Where the next step ends. On a tie, an edge's derivative beats that of the aim."""
        edge = self.timetable.times[now.edge]
        stop = jnp.where(edge <= now.aim, edge, now.aim)
        return jnp.where(self.end <= stop, self.end, stop)


class Adaptive(AbstractLanding, diffrax.AbstractAdaptiveStepSizeController):  # pyright: ignore[reportIncompatibleMethodOverride]
    """Takes the steps that one of diffrax's controllers chooses, as far as the clock allows.

    Attributes:
        controller: Judges each step's error.
        rtol: Its relative tolerance, which implicit solvers use too.
        atol: Its absolute one.
        first: The first step.
        longest: The longest step.
        resting: The longest step while nothing moves.
        samples: The sample times.
        land: Whether steps must end on each sample.
    """

    controller: diffrax.AbstractAdaptiveStepSizeController
    rtol: Any
    atol: Any
    first: Scalar
    longest: Scalar
    resting: Scalar
    samples: Float[Array, " samples"]
    land: bool = False
    norm: ClassVar = staticmethod(optx.max_norm)

    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        t0_, end, first = jax.lax.stop_gradient(
            (t0, self.end, jnp.minimum(self.first, self.resting))
        )
        aim, inner = self.controller.init(terms, t0_, end, y0, first, None, None, None)  # pyright: ignore[reportArgumentType]
        return self._aim(t0, aim - t0_), jax.tree.map(jnp.asarray, inner)

    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        t0, t1, y0, y1, error, aim = jax.lax.stop_gradient((*step[:4], step.error, now.aim))
        size = jnp.maximum(abs(y0), abs(y1))
        finite = jnp.isfinite(size.max() + abs(error).max())
        rounding = 4 * jnp.finfo(y0.dtype).eps * size.max()
        error = jnp.where(finite, jnp.maximum(abs(error) - rounding, 0), jnp.inf)
        good, since, until, _, inner, result = self.controller.adapt_step_size(
            t0, t1, y0, y1, step.args, error, step.error_order, now.inner
        )
        cornered = ~good & ~(t1 - t0 > 2 * self._shortest(t0))
        keep = finite & (good | cornered)

        # A step that an edge cut short says little about how long the next may be.
        length = jnp.where(keep & (t1 < aim), jnp.maximum(until - since, aim - t0), until - since)
        length = jnp.where(
            keep, length, length - self._shortest(t0)
        )  # Rounding must not undo a cut.
        is_still = (abs(y1 - y0) <= self.atol + self.rtol * size + rounding).all()
        length = jnp.where(is_still, jnp.minimum(length, self.resting), length)

        streak = jnp.where(cornered, now.streak + 1, now.streak * (length < 1.5 * (t1 - t0)))
        spacing = (self.end - self.samples[0]) / self.samples.size
        visible = cornered & (spacing > 0) & (spacing < _MOST_FORCED_STEPS * (t1 - t0))
        stalled = visible | (streak > _MOST_FORCED_STEPS) | ~diffrax.is_okay(result)
        ending = jnp.where(cornered & ~finite, Ending.NOT_FINITE, stalled * Ending.STALLED.value)
        time = jnp.where(keep, step.t1, step.t0)
        aim = self._aim(time, length)
        return keep, now._replace(time=time, aim=aim, streak=streak, ending=ending, inner=inner)

    def stop(self, now: Progress, jumped: Any) -> Scalar:
        stop = super().stop(now, jumped)
        if not self.land:
            return stop
        later = jnp.searchsorted(self.samples, now.time, "right", method="scan_unrolled")
        sample = self.samples.at[later].get(mode="fill", fill_value=jnp.inf)
        # A second step damps what the first leaves of the transient that an edge sets off.
        halfway = jnp.maximum((now.time + sample) / 2, now.time + self._shortest(now.time))
        sample = jnp.where(jumped & (halfway < sample), halfway, sample)
        return jnp.where(sample < stop, sample, stop)

    def _aim(self, time: Scalar, length: Any) -> Scalar:
        length = jnp.maximum(jnp.minimum(length, self.longest), self._shortest(time))
        return time + jax.lax.stop_gradient(length)

    def _shortest(self, time: Scalar) -> Scalar:
        eps = jnp.finfo(time.dtype).eps
        return jax.lax.stop_gradient(eps * jnp.maximum(abs(time), eps * abs(self.end)))


class Fixed(AbstractLanding):
    """Steps to the points `grid(1)`, `grid(2)`, … An edge between two of them splits that step."""

    grid: Callable[[Int[Array, ""]], Scalar]

    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        return self.grid(jnp.int32(1)), None

    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        passed = now.streak + (step.t1 >= now.aim)
        ending = jnp.where(jnp.isfinite(step.y1).all(), Ending.RUNNING, Ending.NOT_FINITE)
        now = now._replace(time=step.t1, aim=self.grid(passed + 1), streak=passed, ending=ending)
        return jnp.array(True), now
