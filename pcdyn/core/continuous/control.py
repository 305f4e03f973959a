# pyright: reportIncompatibleMethodOverride=false
"""Step-size controllers that step to each discontinuity, and say why a run stopped.

diffrax's `jump_ts` serves adaptive steps only, reads every edge at every step, skips two rounding
units of time at each, and gives tied edges one derivative between them.

This file has what all controllers share, and the one for fixed steps. The others are in
`adaptive_control` and `noisy_control`.
"""

import abc
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pcdyn.core.continuous.discontinuities import Cursor, Discontinuities
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.pace import Pace
from pcdyn.core.continuous.roughness import RoughnessTracker
from pcdyn.core.faults import Fault

Grid = Callable[[Int[Array, ""]], Scalar]
"""The time at which the nth fixed step ends, counting from 1."""


class Ending(enum.IntEnum):
    """How a run ended."""

    RUNNING = 0
    FINISHED = 1
    NOT_FINITE = 2
    STALLED = 3  # The steps became shorter than the clock can resolve.
    TOO_MANY_STEPS = 4
    STIFF = 5  # Explicit steps gave up, so that implicit ones can start again.
    HOPELESS = 6  # At its pace, it would have come to TOO_MANY_STEPS.


class ControllerState(NamedTuple):
    """What a controller carries from one step to the next.

    Attributes:
        time: The time reached.
        target: Where the next step would end if nothing were in its way.
        cursor: The next discontinuity.
        steps: The number of steps tried, with those that were rejected.
        ending: An `Ending`.
        own: What only one kind of controller keeps.
        pace: How fast the run advances, if it is to give up early.
    """

    time: Scalar
    target: Scalar
    cursor: Cursor
    steps: Int[Array, ""]
    ending: Int[Array, ""]
    own: Any
    pace: Pace | None


class TrialStep(NamedTuple):
    """A step from (t0, y0) to (t1, y1), as diffrax passes it to `adapt_step_size`."""

    t0: Scalar
    t1: Scalar
    y0: Vector
    y1: Vector
    args: Any
    error: Any
    error_order: Any


class Decision(NamedTuple):
    """What a controller makes of a trial step. Its other fields are as in `ControllerState`."""

    keep: Bool[Array, ""]
    target: Scalar
    ending: Int[Array, ""]
    own: Any


class AbstractController(diffrax.AbstractStepSizeController):
    """Cuts steps short at discontinuities, and stops the solve at `end` or after `max_steps`.

    A subclass says where it would like each step to end, in `begin` and `decide`.
    With `gives_up_early`, it also stops a solve whose `Pace` is hopeless.
    """

    discontinuities: Discontinuities
    end: Scalar
    max_steps: Int[Array, ""]
    gives_up_early: bool = eqx.field(static=True, default=False, kw_only=True)

    @abc.abstractmethod
    def begin(self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        """The first step's target, and the first value of `ControllerState.own`."""

    @abc.abstractmethod
    def decide(self, step: TrialStep, state: ControllerState) -> Decision:
        """Whether to keep a step, and where the next one should end."""

    def next_stop(self, state: ControllerState, jumped: Bool[Array, ""] | bool) -> Scalar:
        """Where the next step does end. `jumped` says whether it starts on a discontinuity."""
        # These are not `minimum`, which on a tie would give each side half of the derivative.
        discontinuity = self.discontinuities.times[state.cursor]
        stop = jnp.where(discontinuity <= state.target, discontinuity, state.target)
        return jnp.where(self.end <= stop, self.end, stop)

    def fewest_steps(self, time: Scalar) -> Scalar | float:
        """A lower bound on the number of steps from `time` to the end."""
        return 0.0

    def wrap(self, direction: Any) -> "AbstractController":
        """diffrax reverses a controller here, but these runs only go forwards."""
        return self

    def init(
        self, terms: diffrax.AbstractTerm, t0: Scalar, t1: Scalar, y0: Vector, *unused: Any
    ) -> tuple[Scalar, ControllerState]:
        target, own = self.begin(terms, t0, y0)
        state = ControllerState(
            time=t0,
            target=target,
            cursor=self.discontinuities.first,
            steps=jnp.zeros((), jnp.int32),
            ending=jnp.full((), Ending.RUNNING, jnp.int32),
            own=own,
            pace=Pace.starting(t0, self.discontinuities.first) if self.gives_up_early else None,
        )
        return self.next_stop(state, jumped=True), state

    @eqx.filter_jit  # diffrax would trace it several times.
    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        y1: Vector,
        args: Any,
        error: Vector | None,
        error_order: Any,
        before: ControllerState,
    ) -> tuple[Array, Scalar, Scalar, Array, ControllerState, diffrax.RESULTS]:
        decision = self.decide(TrialStep(t0, t1, y0, y1, args, error, error_order), before)
        time = jnp.where(decision.keep, t1, t0)
        steps = before.steps + 1
        advanced = self.discontinuities.advance(before.cursor, t1)
        cursor = jnp.where(decision.keep, advanced, before.cursor)
        jumped = cursor != before.cursor

        ending = Ending.RUNNING
        pace = before.pace
        if pace is not None:
            pace = pace.after_step(time, cursor, steps, self.end, self.max_steps)
            is_hopeless = pace.is_hopeless | (self.fewest_steps(time) > self.max_steps)
            ending = jnp.where(is_hopeless, Ending.HOPELESS, ending)

        # Each line overrides those before it.
        ending = jnp.where(steps >= self.max_steps, Ending.TOO_MANY_STEPS, ending)
        ending = jnp.where(time >= self.end, Ending.FINISHED, ending)
        ending = jnp.where(decision.ending != Ending.RUNNING, decision.ending, ending)
        ending = ending.astype(jnp.int32)

        # Any result but success stops diffrax's loop. The ending tells why.
        results = diffrax.RESULTS
        result = results.where(ending != Ending.RUNNING, results.event_occurred, results.successful)

        # Under vmap, a member that has ended is stepped on until all have. Its time stays where it
        # is, so that those steps are finite: NaN in them would reach its gradient.
        state = ControllerState(time, decision.target, cursor, steps, ending, decision.own, pace)
        return decision.keep, time, self.next_stop(state, jumped), jumped, state, result


class GridState(NamedTuple):
    """What a `FixedController` keeps: the number of grid points passed, and any tracker."""

    points_passed: Int[Array, ""]
    tracker: RoughnessTracker | None


class FixedController(AbstractController):
    """Steps to the points of a grid. A discontinuity between two of them splits that step.

    Attributes:
        grid: Where each step ends.
        tracked_from: The first variables, if a `RoughnessTracker` is to follow the run.
    """

    grid: Grid
    tracked_from: Vector | None = None

    def begin(
        self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector
    ) -> tuple[Scalar, GridState]:
        tracker = None
        if self.tracked_from is not None:
            tracker = RoughnessTracker.starting(t0, self.tracked_from)
        return self.grid(jnp.int32(1)), GridState(jnp.int32(0), tracker)

    def decide(self, step: TrialStep, state: ControllerState) -> Decision:
        points_passed, tracker = state.own
        is_on_grid = step.t1 >= state.target
        points_passed = jnp.where(is_on_grid, points_passed + 1, points_passed)

        if self.tracked_from is not None:
            variables = slice(self.tracked_from.size)  # A run with delays pads them.
            tracker = tracker.after_step(
                time=(step.t0 + step.t1) / 2,
                y0=step.y0[variables],
                y1=step.y1[variables],
                error=step.error,
                ends_segment=self.discontinuities.is_reached(state.cursor, step.t1),
            )

        return Decision(
            keep=jnp.array(True),
            target=self.grid(points_passed + 1),
            ending=jnp.where(jnp.isfinite(step.y1).all(), Ending.RUNNING, Ending.NOT_FINITE),
            own=GridState(points_passed, tracker),
        )


def ending_faults(state: ControllerState, solver_failed: Bool[Array, ""]) -> list[Fault]:
    """Why a run did not reach its end, from the controller's last state."""

    def fault(occurred: Array, cause: str, remedy: str) -> Fault:
        detail = "at t = {:g}, after {:,.0f} steps"
        return Fault(occurred, cause, remedy, detail, (state.time, state.steps))

    precision = state.time.dtype.name
    if precision == "float32":
        stall_remedy = "Use float64, with jax.enable_x64(), or start the clock nearer to 0."
    else:
        stall_remedy = "Check its parameters, or loosen rtol and atol."

    return [
        fault(
            solver_failed,
            "The solver failed, as an implicit one does when its iteration does not converge",
            "Use a smaller dt, or leave out dt, solver or stepsize_controller.",
        ),
        fault(
            state.ending == Ending.NOT_FINITE,
            "The run reached NaN or infinity",
            "Check that the input and the predictions stay finite, and that the model is stable.",
        ),
        fault(
            state.ending == Ending.STALLED,
            f"The model diverges, or moves faster than a {precision} clock can follow",
            stall_remedy,
        ),
        fault(
            state.ending == Ending.HOPELESS,
            "The steps are so short that the solver would run out of them",
            "Raise max_steps or loosen rtol. If they are short only for a while, use throw=True.",
        ),
        fault(
            state.ending != Ending.FINISHED,
            "The solver ran out of steps",
            "Raise max_steps or loosen rtol. If the model is stiff, use the default solver, "
            "or solver=diffrax.Kvaerno5().",
        ),
    ]
