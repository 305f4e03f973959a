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

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.stability import RESTING_PACE
from pcdyn.core.continuous.timetable import Cursor, Timetable
from pcdyn.core.continuous.watch import Watch
from pcdyn.core.faults import Fault

# Steps as short as the clock allows are kept whatever their error, so that a run can cross a
# transient too brief to resolve. A series that is longer, or long beside the samples, is a failure.
_MAX_FORCED_STEPS = 32

EXPLICIT_REACH = 3.0
"""Tsit5 is stable while its step, times the fastest rate, is below about this."""

# The steps after which a nonlinear model's rate is worked out again: for a derivative, for a
# derivative on reaching an edge, and to see whether the run has become stiff.
_RATE_LIFE = 16
_RATE_LIFE_AT_EDGE = 4
_STIFFNESS_LIFE = 1024

Rate = Callable[[Scalar, Vector], Scalar]
"""The model's fastest rate, at a time and its variables."""


class Ending(enum.IntEnum):
    """How a run ended."""

    RUNNING = 0
    FINISHED = 1
    NOT_FINITE = 2
    STALLED = 3
    TOO_MANY_STEPS = 4
    STIFF = 5


class Progress(NamedTuple):
    """A controller's state.

    Attributes:
        time: The time reached.
        aim: Where the next step would end if no edge were in its way.
        edge: The next edge.
        steps: The steps tried.
        streak: Consecutive forced steps if adaptive; grid points passed if fixed.
        ending: An `Ending`.
        inner: What only one kind of controller keeps.
    """

    time: Scalar
    aim: Scalar
    edge: Cursor
    steps: Int[Array, ""]
    streak: Int[Array, ""]
    ending: Int[Array, ""]
    inner: Any


class _Judging(NamedTuple):
    """The state of the controller that judges the error, the latest rate, and its age in steps."""

    state: Any
    rate: Scalar
    age: Int[Array, ""]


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
        jumped = edge != before.edge
        # Under vmap, a member that has ended is stepped on until all have. Its time stays where it
        # is, so that those steps are finite: NaN in them would reach its gradient.
        results = diffrax.RESULTS
        result = results.where(ending > 0, results.event_occurred, results.successful)
        return keep, now.time, self.stop(now, jumped), jumped, now, result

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
        resting: The longest step while nothing moves. It is infinite without a derivative.
        samples: The sample times.
        land: Whether steps must end on each sample.
        rate: For explicit steps of a nonlinear model, whose limits then follow it.
        patience: The steps that implicit ones would cost. After those, it may end as `STIFF`.
    """

    controller: diffrax.AbstractAdaptiveStepSizeController
    rtol: Any
    atol: Any
    first: Scalar
    longest: Scalar
    resting: Scalar
    samples: Float[Array, " samples"]
    land: bool = False
    rate: Rate | None = None
    patience: Any = jnp.inf
    norm: ClassVar = staticmethod(optx.max_norm)

    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        t0_, end, first = jax.lax.stop_gradient(
            (t0, self.end, jnp.minimum(self.first, self.resting))
        )
        aim, inner = self.controller.init(terms, t0_, end, y0, first, None, None, None)  # pyright: ignore[reportArgumentType]
        inner = jax.tree.map(jnp.asarray, inner)
        judging = _Judging(inner, RESTING_PACE / self.resting, jnp.int32(_RATE_LIFE_AT_EDGE))
        return self._aim(t0, aim - t0_), judging

    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        t0, t1, y0, y1, error, aim = jax.lax.stop_gradient((*step[:4], step.error, now.aim))
        size = jnp.maximum(abs(y0), abs(y1))
        finite = jnp.isfinite(size.max() + abs(error).max())
        rounding = 4 * jnp.finfo(y0.dtype).eps * size.max()
        error = jnp.where(finite, jnp.maximum(abs(error) - rounding, 0), jnp.inf)
        # A trial step that overflows must be cut like any other, but would give a length of NaN.
        y1 = jnp.where(finite, y1, y0)
        good, since, until, _, inner, result = self.controller.adapt_step_size(
            t0, t1, y0, y1, step.args, error, step.error_order, now.inner.state
        )
        cornered = ~good & ~(t1 - t0 > 2 * self._shortest(t0))
        keep = finite & (good | cornered)

        # A step that an edge cut short says little about how long the next may be.
        length = jnp.where(keep & (t1 < aim), jnp.maximum(until - since, aim - t0), until - since)
        length = jnp.where(
            keep, length, length - self._shortest(t0)
        )  # Rounding must not undo a cut.
        is_still = (abs(y1 - y0) <= self.atol + self.rtol * size + rounding).all()
        judging = now.inner._replace(state=inner)
        resting = self.resting
        is_stiff = False
        if self.rate is not None:
            judging = self._with_new_rate(self.rate, step, now, keep, judging)
            # The error shows no instability in what is at rest, but its derivative would grow.
            rate = jnp.where((self.resting < jnp.inf) & (judging.rate > 0), judging.rate, 0)
            resting = RESTING_PACE / rate
            length = jnp.minimum(length, EXPLICIT_REACH / rate)
            is_stiff = self._is_stiff(now.steps, t0, t1, is_still, judging)
        length = jnp.where(is_still, jnp.minimum(length, resting), length)

        streak = jnp.where(cornered, now.streak + 1, now.streak * (length < 1.5 * (t1 - t0)))
        spacing = (self.end - self.samples[0]) / self.samples.size
        visible = cornered & (spacing > 0) & (spacing < _MAX_FORCED_STEPS * (t1 - t0))
        stalled = visible | (streak > _MAX_FORCED_STEPS) | ~diffrax.is_okay(result)
        ending = jnp.where(cornered & ~finite, Ending.NOT_FINITE, stalled * Ending.STALLED.value)
        ending = jnp.where(is_stiff, Ending.STIFF, ending)
        time = jnp.where(keep, step.t1, step.t0)
        aim = self._aim(time, length)
        return keep, now._replace(time=time, aim=aim, streak=streak, ending=ending, inner=judging)

    def _is_stiff(
        self, steps: Array, t0: Scalar, t1: Scalar, is_still: Array, judging: _Judging
    ) -> Bool[Array, ""]:
        """Whether only stability keeps the steps short, and for so long that a new start pays."""
        is_limited = is_still | (judging.rate * (t1 - t0) > EXPLICIT_REACH / 2)
        steps_left = (jax.lax.stop_gradient(self.end) - t1) * judging.rate / EXPLICIT_REACH
        is_worth_it = (steps > self.patience) & (steps_left > 10 * self.patience)
        return (judging.age == 0) & is_limited & is_worth_it

    def _with_new_rate(
        self, rate: Rate, step: Attempt, now: Progress, keep: Bool[Array, ""], judging: _Judging
    ) -> _Judging:
        is_at_edge = self.timetable.times[now.edge] <= step.t1
        life = jnp.where(is_at_edge, _RATE_LIFE_AT_EDGE, _RATE_LIFE)
        life = jnp.where(self.resting < jnp.inf, life, _STIFFNESS_LIFE)
        is_due = keep & (judging.age >= life)
        latest = only_if(is_due, lambda: rate(step.t1, step.y1), judging.rate)
        return judging._replace(rate=latest, age=jnp.where(is_due, 0, judging.age + 1))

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
    """Steps to the points `grid(1)`, `grid(2)`, … An edge between two of them splits that step.

    Attributes:
        grid: Where the nth step ends.
        watched: For a nonlinear model, its first variables. A `Watch` then follows the run.
    """

    grid: Callable[[Int[Array, ""]], Scalar]
    watched: Vector | None = None

    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        watch = None if self.watched is None else Watch.starting(t0, self.watched)
        return self.grid(jnp.int32(1)), watch

    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        passed = now.streak + (step.t1 >= now.aim)
        ending = jnp.where(jnp.isfinite(step.y1).all(), Ending.RUNNING, Ending.NOT_FINITE)
        if self.watched is not None:
            count = self.watched.size  # Delays pad the variables.
            is_at_edge = self.timetable.times[now.edge] <= step.t1
            middle = (step.t0 + step.t1) / 2
            watch = now.inner.after(
                middle, step.y0[:count], step.y1[:count], step.error, is_at_edge
            )
            now = now._replace(inner=watch)
        now = now._replace(time=step.t1, aim=self.grid(passed + 1), streak=passed, ending=ending)
        return jnp.array(True), now
