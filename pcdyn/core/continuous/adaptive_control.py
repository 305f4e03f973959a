# pyright: reportIncompatibleMethodOverride=false
"""The controller for adaptive steps.

One of diffrax's controllers proposes each step's length from the last one's error. This adds the
limits that the error does not show: the clock's resolution, and the stability of derivatives.
"""

from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.control import (
    AbstractController,
    ControllerState,
    Decision,
    Ending,
    TrialStep,
)
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.stability import EXPLICIT_STABILITY_LIMIT, RESTING_STEP_LIMIT, RateAt
from pcdyn.core.continuous.stiffness import has_become_stiff

# A step that is as short as the clock allows is *forced*: it is kept whatever its error, so that a
# run can cross a transient too brief to resolve. More than so many in a series are a failure, and
# so is one whose length, times this, would span two samples.
_MAX_FORCED_STEPS = 32
# A series of forced steps is over once the next step may be longer by this factor.
_RECOVERY_GROWTH = 1.5
# A step of up to so many of the clock's rounding units cannot be cut any further.
_SHORTEST_STEP_TICKS = 2
# So many rounding units of the largest variable are taken for rounding, which no step can reduce.
_ROUNDING_UNITS = 4

# Estimating a nonlinear model's rate costs several steps, so an estimate serves for so many: in a
# run that is differentiated, in such a run when it reaches a discontinuity, and in any other run,
# which needs the rate only to see whether it has become stiff.
_RATE_LIFETIME = 16
_RATE_LIFETIME_AT_DISCONTINUITY = 4
_RATE_LIFETIME_WITHOUT_DERIVATIVE = 1024


class _RateEstimate(NamedTuple):
    """The model's fastest rate, and the number of steps since that was worked out."""

    rate: Scalar
    age: Int[Array, ""]


class _AdaptiveState(NamedTuple):
    """What an `AdaptiveController` keeps.

    Attributes:
        error_control: The state of diffrax's controller.
        estimate: The latest rate.
        forced_steps: The number of forced steps in the present series.
    """

    error_control: Any
    estimate: _RateEstimate
    forced_steps: Int[Array, ""]


class _ErrorTest(NamedTuple):
    """What the error of a trial step says.

    Attributes:
        is_finite: Whether the variables and the error are finite.
        is_accurate: Whether the error is within the tolerances.
        is_at_rest: Whether no variable moved by more than the tolerances.
        proposed_length: How long diffrax's controller would make the next step.
        state: That controller's new state.
        has_failed: Whether it gave up.
    """

    is_finite: Bool[Array, ""]
    is_accurate: Bool[Array, ""]
    is_at_rest: Bool[Array, ""]
    proposed_length: Scalar
    state: Any
    has_failed: Bool[Array, ""]


class AdaptiveController(AbstractController, diffrax.AbstractAdaptiveStepSizeController):
    """Takes the steps that one of diffrax's controllers chooses, as far as the clock allows.

    Attributes:
        error_controller: Judges each step's error.
        rtol: Its relative tolerance, which implicit solvers use too.
        atol: Its absolute one.
        first_step: The length of the first step.
        longest_step: The length of the longest.
        resting_step: The longest step while nothing moves. It is infinite unless the run is
            differentiated. See `stability.resting_step`.
        samples: The sample times.
        steps_to_samples: Whether a step must end on each sample.
        rate_at: Given for a nonlinear model whose steps can be unstable. Their limits follow it.
        is_partly_implicit: Whether `rate_at` gives only the rate that would limit explicit steps
            as these are limited, and not the model's own.
        implicit_cost: What the run would cost with implicit steps, counted in explicit ones. Once
            it has taken more than that, it may end as `STIFF`.
    """

    error_controller: diffrax.AbstractAdaptiveStepSizeController
    rtol: Scalar
    atol: Scalar
    first_step: Scalar
    longest_step: Scalar
    resting_step: Scalar
    samples: Float[Array, " samples"]
    steps_to_samples: bool = False
    rate_at: RateAt | None = None
    is_partly_implicit: bool = False
    implicit_cost: Scalar | float = jnp.inf
    norm: ClassVar = staticmethod(optx.max_norm)

    def begin(
        self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector
    ) -> tuple[Scalar, _AdaptiveState]:
        first_step = jnp.minimum(self.first_step, self.resting_step)
        start, end, first_step = jax.lax.stop_gradient((t0, self.end, first_step))
        # diffrax needs the last three arguments only to choose a first step itself.
        unused: Any = None
        target, error_control = self.error_controller.init(
            terms, start, end, y0, first_step, unused, unused, unused
        )

        # At this age, the rate is renewed at the very first discontinuity.
        age = _RATE_LIFETIME_AT_DISCONTINUITY
        if self.is_partly_implicit:
            age = _RATE_LIFETIME  # Its resting step tells nothing of the rate, so that is due now.
        first_estimate = _RateEstimate(RESTING_STEP_LIMIT / self.resting_step, jnp.int32(age))
        own = _AdaptiveState(
            error_control=jax.tree.map(jnp.asarray, error_control),
            estimate=first_estimate,
            forced_steps=jnp.int32(0),
        )
        return self._target(t0, jnp.asarray(target - start)), own

    def decide(self, step: TrialStep, state: ControllerState) -> Decision:
        own: _AdaptiveState = state.own
        # The choice of steps has no derivative. Only the times that they start from keep theirs.
        t0, t1, old_target = jax.lax.stop_gradient((step.t0, step.t1, state.target))
        taken = t1 - t0

        test = self._test_error(step, own.error_control)
        can_be_cut = taken > _SHORTEST_STEP_TICKS * self._tick(t0)
        is_forced = ~test.is_accurate & ~can_be_cut
        keep = test.is_finite & (test.is_accurate | is_forced)

        # A step that a discontinuity cut short says little about how long the next may be.
        length = test.proposed_length
        length = jnp.where(keep & (t1 < old_target), jnp.maximum(length, old_target - t0), length)
        # The end of a retry is rounded, which must not make it the rejected step again.
        length = jnp.where(keep, length, length - self._tick(t0))

        estimate = own.estimate
        resting_step = self.resting_step
        is_stiff = False
        if self.rate_at is not None:
            estimate = self._renewed_estimate(self.rate_at, step, state, keep)
            # The error shows no instability in a variable at rest, but its derivative would grow.
            # Without a derivative, the rate of 0 makes both limits infinite.
            rate = jnp.where(self.is_differentiated & (estimate.rate > 0), estimate.rate, 0)
            if not self.is_partly_implicit:
                resting_step = RESTING_STEP_LIMIT / rate
            length = jnp.minimum(length, EXPLICIT_STABILITY_LIMIT / rate)
            is_stiff = (estimate.age == 0) & has_become_stiff(
                rate=estimate.rate,
                step=taken,
                is_at_rest=test.is_at_rest,
                steps_taken=state.steps,
                time_left=jax.lax.stop_gradient(self.end) - t1,
                implicit_cost=self.implicit_cost,
            )
        length = jnp.where(test.is_at_rest, jnp.minimum(length, resting_step), length)

        forced_steps = jnp.where(length < _RECOVERY_GROWTH * taken, own.forced_steps, 0)
        forced_steps = jnp.where(is_forced, own.forced_steps + 1, forced_steps)
        shows_in_samples = is_forced & self._is_long_beside_samples(taken)
        is_stalled = shows_in_samples | (forced_steps > _MAX_FORCED_STEPS) | test.has_failed

        # Each line overrides those before it.
        ending = jnp.where(is_stalled, Ending.STALLED, Ending.RUNNING)
        ending = jnp.where(is_forced & ~test.is_finite, Ending.NOT_FINITE, ending)
        ending = jnp.where(is_stiff, Ending.STIFF, ending)

        target = self._target(jnp.where(keep, step.t1, step.t0), length)
        return Decision(keep, target, ending, _AdaptiveState(test.state, estimate, forced_steps))

    def next_stop(self, state: ControllerState, jumped: Bool[Array, ""] | bool) -> Scalar:
        stop = super().next_stop(state, jumped)
        if not self.steps_to_samples:
            return stop
        index = jnp.searchsorted(self.samples, state.time, "right", method="scan_unrolled")
        next_sample = self.samples.at[index].get(mode="fill", fill_value=jnp.inf)

        # A jump sets off a fast transient. So take two steps from it to the next sample: the
        # second damps what the first leaves of that.
        halfway = (state.time + next_sample) / 2
        halfway = jnp.maximum(halfway, state.time + self._tick(state.time))
        limit = jnp.where(jumped & (halfway < next_sample), halfway, next_sample)
        return jnp.where(limit < stop, limit, stop)

    @property
    def is_differentiated(self) -> Bool[Array, ""]:
        """Whether a derivative of the run is being taken."""
        return self.resting_step < jnp.inf

    def fewest_steps(self, time: Scalar) -> Scalar:
        return (self.end - time) / self.longest_step

    def _test_error(self, step: TrialStep, error_control: Any) -> _ErrorTest:
        """Put a step to diffrax's controller, without the part of its error that is rounding."""
        t0, t1 = jax.lax.stop_gradient((step.t0, step.t1))
        y0, y1, error = jax.lax.stop_gradient((step.y0, step.y1, step.error))
        size = jnp.maximum(abs(y0), abs(y1))
        is_finite = jnp.isfinite(size.max() + abs(error).max())
        rounding = _ROUNDING_UNITS * jnp.finfo(y0.dtype).eps * size.max()

        # A trial step that overflows must be cut like any other, but would give a length of NaN.
        error = jnp.where(is_finite, jnp.maximum(abs(error) - rounding, 0), jnp.inf)
        y1 = jnp.where(is_finite, y1, y0)

        is_accurate, next_t0, next_t1, _, new_state, result = self.error_controller.adapt_step_size(
            t0, t1, y0, y1, step.args, error, step.error_order, error_control
        )
        return _ErrorTest(
            is_finite=is_finite,
            is_accurate=jnp.asarray(is_accurate),
            is_at_rest=(abs(y1 - y0) <= self.atol + self.rtol * size + rounding).all(),
            proposed_length=jnp.asarray(next_t1 - next_t0),
            state=new_state,
            has_failed=~diffrax.is_okay(result),
        )

    def _renewed_estimate(
        self, rate_at: RateAt, step: TrialStep, state: ControllerState, keep: Bool[Array, ""]
    ) -> _RateEstimate:
        """The rate at the end of a kept step if the last estimate is too old, or else that one."""
        old: _RateEstimate = state.own.estimate
        is_at_discontinuity = self.discontinuities.is_reached(state.cursor, step.t1)
        lifetime = jnp.where(is_at_discontinuity, _RATE_LIFETIME_AT_DISCONTINUITY, _RATE_LIFETIME)
        lifetime = jnp.where(self.is_differentiated, lifetime, _RATE_LIFETIME_WITHOUT_DERIVATIVE)

        is_due = keep & (old.age >= lifetime)
        rate = only_if(is_due, lambda: rate_at(step.t1, step.y1), old.rate)
        return _RateEstimate(rate, age=jnp.where(is_due, 0, old.age + 1))

    def _is_long_beside_samples(self, step: Scalar) -> Bool[Array, ""]:
        """Whether a full series of forced steps of this length would span two samples."""
        spacing = (self.end - self.samples[0]) / self.samples.size
        return (spacing > 0) & (spacing < _MAX_FORCED_STEPS * step)

    def _target(self, time: Scalar, length: Scalar) -> Scalar:
        """The end of a step from `time`, whose length is kept within bounds."""
        length = jnp.maximum(jnp.minimum(length, self.longest_step), self._tick(time))
        return time + jax.lax.stop_gradient(length)

    def _tick(self, time: Scalar) -> Scalar:
        """The clock's rounding unit at `time`. It has a floor, so that steps from 0 have one."""
        eps = jnp.finfo(time.dtype).eps
        return jax.lax.stop_gradient(eps * jnp.maximum(abs(time), eps * abs(self.end)))
