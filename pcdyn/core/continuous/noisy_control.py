# pyright: reportIncompatibleMethodOverride=false
"""The controller and the solver wrappers that a run with noise needs.

Noise leaves no estimate of a step's error. So a step is judged by its *scaled length*: its length
times the model's fastest rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.continuous.brownian import power_of_two, refined
from pcdyn.core.continuous.control import (
    AbstractController,
    ControllerState,
    Decision,
    Ending,
    TrialStep,
)
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.stability import RateAt
from pcdyn.core.continuous.wrappers import (
    AbstractWrapper,
    Interpolant,
    InterpolatedByStepping,
    StepContext,
    StepResult,
)

USUAL_SCALED_STEP = 0.13
"""The default at the start of a run, where ShARK's variances are within about 0.3 %.

It is not 1/8, which would put round rates just where the step changes.
"""

MAX_SCALED_STEP = 2 * USUAL_SCALED_STEP
"""As the rates grow, the step is halved to stay below this, where variances are within 1.4 %."""

# A step is taken again if the rate at its end makes it longer than this.
_REJECTED_SCALED_STEP = 2 * MAX_SCALED_STEP
# This share of a step keeps rounding from leaving a first step of next to no length.
_GRID_MARGIN = 1e-3


def steps_before(time: Scalar, dt: Scalar) -> Scalar:
    """The number of whole steps of `dt` from 0 to `time`."""
    return jnp.floor(jax.lax.stop_gradient(time) / dt + _GRID_MARGIN)


def _longest_step(rate: Scalar) -> Scalar:
    """The longest power of two that this rate allows. It is infinite for no rate."""
    step = MAX_SCALED_STEP / rate
    return jnp.where(step < jnp.inf, power_of_two(step), jnp.inf)


class HalvingController(AbstractController):
    """Steps on the multiples of `dt`, or of a half, a quarter, … of it where the rates are high.

    A step that ends where the rates are far too high for it is taken again, on the same path. The
    solver must be `RateTracking`.

    Attributes:
        dt: The longest step.
        first_rate: The rate at the start.
    """

    dt: Scalar
    first_rate: Scalar

    def begin(self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector) -> tuple[Scalar, None]:
        length = jnp.minimum(self.dt, _longest_step(self.first_rate))
        return (steps_before(t0, length) + 1) * length, None

    def decide(self, step: TrialStep, state: ControllerState) -> Decision:
        t0, t1, rate = jax.lax.stop_gradient((step.t0, step.t1, step.error[0]))
        is_finite = jnp.isfinite(step.y1).all() & (rate < jnp.inf)
        keep = is_finite & ((t1 - t0) * rate <= _REJECTED_SCALED_STEP)

        # A step that overshoots finds rates that the model would never reach, so a retry is not
        # sized by them.
        retry_length = power_of_two(t1 - t0) / 2
        length = jnp.where(keep, jnp.minimum(self.dt, _longest_step(rate)), retry_length)
        reached = jnp.where(keep, t1, t0)
        next_multiple = (jnp.floor(reached / length) + 1) * length

        tick = jnp.finfo(t0.dtype).eps * jnp.maximum(abs(reached), self.dt)
        cannot_go_on = (length < tick) | (~keep & (t1 == t0))
        failure = jnp.where(is_finite, Ending.STALLED, Ending.NOT_FINITE)
        return Decision(keep, next_multiple, jnp.where(cannot_go_on, failure, Ending.RUNNING), None)


class RateState(NamedTuple):
    """The rate at the start of a step, the highest so far, and the inner solver's state."""

    present: Scalar
    highest: Scalar
    inner: Any


class RateTracking(AbstractWrapper):
    """Follows a nonlinear model's rate from step to step.

    It returns the rate at the end of a step in place of an error, since that is the only thing
    that diffrax passes from a solver to a controller beside the variables.

    Attributes:
        rate_at: The rate at a time and its variables.
        first_rate: That at the start.
        refines_path: Whether to make the Brownian path fine enough for a `HalvingController`.
    """

    rate_at: RateAt
    first_rate: Scalar
    refines_path: bool

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> RateState:
        return RateState(self.first_rate, self.first_rate, self.inner.init(terms, t0, t1, y0, args))

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: RateState,
        made_jump: Any,
    ) -> StepResult:
        if self.refines_path:
            terms = refined(terms, _longest_step(solver_state.present))
        step = self.inner_step(terms, t0, t1, y0, args, solver_state.inner, made_jump)

        rate = self.rate_at(t1, step.y1)
        state = RateState(rate, jnp.maximum(solver_state.highest, rate), step.state)
        return step._replace(error=rate[None], state=state)


class PinnedToPath(InterpolatedByStepping):
    """Keeps a step where it is on the Brownian path when a derivative moves its ends.

    A step that stretched with an edge would stretch its noise too, and all that delays later read
    of it. So the step keeps its times, and only the drift carries the variables to its moved ends.
    Its dense information has the variables at the unmoved ends, as "y0" and "y1".

    Attributes:
        are_times_differentiated: Whether any edge or end of the run is.
    """

    are_times_differentiated: Bool[Array, ""]

    @property
    def interpolation_cls(self) -> Callable[..., Interpolant]:
        by_stepping = super().interpolation_cls

        def interpolant(
            t0: Scalar, t1: Scalar, y0: Vector, y1: Vector, context: StepContext, state: Any
        ) -> Interpolant:
            return by_stepping(jax.lax.stop_gradient(t0), t1, y0, context, state)

        return interpolant

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: Any,
        made_jump: Any,
    ) -> StepResult:
        start, end = jax.lax.stop_gradient((t0, t1))
        at_start = self._drifted(start, y0, start - t0, args)
        step = super().step(terms, start, end, at_start, args, solver_state, made_jump)
        y1 = self._drifted(end, step.y1, t1 - end, args)
        return step._replace(y1=y1, dense=step.dense | {"y1": step.y1})

    def _drifted(self, t: Scalar, y: Vector, shift: Scalar, context: StepContext) -> Vector:
        """The variables after the drift alone has acted for the time `shift`.

        That is 0 but for its derivatives, of which the midpoint rule gives the first two.
        """
        assert isinstance(self.terms, diffrax.MultiTerm)
        drift, _ = self.terms.terms

        def midpoint_step() -> Vector:
            midpoint = y + shift / 2 * drift.vf(t, y, context)
            return y + shift * drift.vf(t, midpoint, context)

        return jax.lax.cond(self.are_times_differentiated, midpoint_step, lambda: y)
