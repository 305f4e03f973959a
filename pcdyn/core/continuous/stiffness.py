"""The choice between explicit and implicit steps, which the default solver makes by their cost.

Implicit steps take as long to compile as all the rest of a run, and most models never need them.
So a caller that can look at an outcome and try again compiles only explicit ones at first:
`simulate` outside `jit` and `vmap`, through `StepKinds`, and a fit, through a budget of steps.
"""

import enum
from typing import Any

import diffrax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.continuous.stability import EXPLICIT_STABILITY_LIMIT
from pcdyn.core.model import AbstractModel

# An implicit step costs about so many explicit ones.
_IMPLICIT_STEP_COST = 10
# A run takes about so many implicit steps, beside one to each sample, and so many more for the
# transient after each discontinuity.
_USUAL_IMPLICIT_STEPS = 200
_IMPLICIT_STEPS_PER_DISCONTINUITY = 10
# A run starts again only if the explicit steps that are left cost this many implicit runs.
_RESTART_GAIN = 10


class StepKinds(enum.Enum):
    """Which steps the default solver compiles. A run that needs others stops, and says so."""

    EXPLICIT = enum.auto()
    IMPLICIT = enum.auto()
    BOTH = enum.auto()


def is_adaptive(controller: diffrax.AbstractStepSizeController | None, dt: Any) -> bool:
    """Whether these arguments of `simulate` ask for adaptive steps."""
    if controller is None:
        return dt is None
    return isinstance(controller, diffrax.AbstractAdaptiveStepSizeController)


def is_choice_open(
    model: object,
    solver: diffrax.AbstractSolver | None,
    controller: diffrax.AbstractStepSizeController | None,
    dt: Any,
) -> bool:
    """Whether these arguments of `simulate` leave the kind of step to the default solver."""
    if not isinstance(model, AbstractModel) or model.is_stochastic:
        return False
    return solver is None and is_adaptive(controller, dt)


def cost_of_implicit_run(samples: int, discontinuities: Int[Array, ""], capped: Scalar) -> Scalar:
    """About what a run would cost with implicit steps, counted in explicit ones.

    `capped` is the number of steps that the run needs in any case, given the longest allowed.
    """
    transients = _IMPLICIT_STEPS_PER_DISCONTINUITY * discontinuities
    return _IMPLICIT_STEP_COST * (_USUAL_IMPLICIT_STEPS + samples + transients + capped)


def longest_stable_step(decay: Scalar) -> Scalar:
    """The longest explicit step that is stable for this rate of decay."""
    # A pure integrator has a decay of −0, whose sign XLA would keep even through `abs`.
    return jnp.where(decay > 0, EXPLICIT_STABILITY_LIMIT / decay, jnp.inf)


def has_become_stiff(
    rate: Scalar,
    step: Scalar,
    is_at_rest: Bool[Array, ""],
    steps_taken: Int[Array, ""],
    time_left: Scalar,
    implicit_cost: Scalar | float,
) -> Bool[Array, ""]:
    """Whether only stability keeps explicit steps short, and for so long that a new start pays.

    Steps that follow a fast ringing are well inside the limit of stability, and do not count.
    """
    is_limited_by_stability = is_at_rest | (rate * step > EXPLICIT_STABILITY_LIMIT / 2)
    steps_left = time_left * rate / EXPLICIT_STABILITY_LIMIT
    pays = (steps_taken > implicit_cost) & (steps_left > _RESTART_GAIN * implicit_cost)
    return is_limited_by_stability & pays


def is_too_fast_for_clock(decay: Scalar, time: Scalar) -> Bool[Array, ""]:
    """Whether a decay is too fast for even the shortest explicit step that the clock allows."""
    return decay * jnp.finfo(time.dtype).eps * abs(time) > 1 / EXPLICIT_STABILITY_LIMIT
