"""A run with adaptive steps: explicit ones, or implicit ones if it is or becomes stiff."""

import dataclasses
import functools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool

from pcdyn.core.continuous import stiffness
from pcdyn.core.continuous.adaptive_control import AdaptiveController
from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.control import Ending
from pcdyn.core.continuous.flat import Scalar, Vector, inertial_slope
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.stability import (
    EXPLICIT_STABILITY_LIMIT,
    RESTING_STEP_LIMIT,
    resting_step,
)
from pcdyn.core.continuous.stiff import (
    MAX_DENSE_VARIABLES,
    ImplicitPart,
    LinearlyImplicit,
    fastest_decay,
    implicit_friction,
    nonlinear_decays,
)
from pcdyn.core.continuous.stiffness import StepKinds
from pcdyn.core.continuous.wrappers import InterpolatedByStepping
from pcdyn.core.derivatives import constant, is_differentiated
from pcdyn.core.model import AbstractDampedModel

# Nothing interrupts compiled code, so the default limit on steps is what a few seconds buy. It
# falls with each so many variables, to a floor, and each sample and discontinuity adds to it.
_SMALL_MODEL_STEPS = 10**7
_SMALL_MODEL_VARIABLES = 32
_WIDE_MODEL_STEPS = 10**5
_STEPS_PER_STOP = 100

# By default the first step is the run's length over this. The error control soon corrects it.
_FIRST_STEPS_PER_RUN = 1000
# At rest, a differentiated run needs no more implicit steps than this, however fast its decays.
_RESTING_IMPLICIT_STEPS_PER_RUN = 500


class AdaptivePath(NamedTuple):
    """A path, and whether the default solver found that it needs implicit steps."""

    path: Path
    is_stiff: Bool[Array, ""]


def adaptive_path(problem: InitialValueProblem) -> AdaptivePath:
    """Step through the run with the user's solver, or with the kind of step that is cheaper."""
    solver = problem.options.solver or diffrax.Tsit5()
    controller = _controller(problem)

    def with_this_solver(controller: AdaptiveController) -> AdaptivePath:
        prepared, terms = problem.prepared(solver)
        return AdaptivePath(problem.path(prepared, terms, controller), is_stiff=jnp.array(False))

    if isinstance(solver, diffrax.AbstractImplicitSolver):
        return with_this_solver(_for_implicit_steps(problem, controller))

    explicit = _for_explicit_steps(problem, controller)
    if type(solver) is not diffrax.Tsit5:  # The limit of stability is known only for Tsit5.
        return with_this_solver(explicit)
    decay = fastest_decay(problem.model, problem.flat, problem.drive(problem.start))
    if decay is None:
        return with_this_solver(explicit)

    stable_step = jax.lax.stop_gradient(stiffness.longest_stable_step(decay))
    longest_step = jnp.minimum(explicit.longest_step, stable_step)
    explicit = dataclasses.replace(explicit, longest_step=longest_step)
    if problem.options.solver is not None:
        return with_this_solver(explicit)
    return _default_path(problem, explicit, _for_implicit_steps(problem, controller), stable_step)


def _default_path(
    problem: InitialValueProblem,
    explicit: AdaptiveController,
    implicit: AdaptiveController,
    stable_step: Scalar,
) -> AdaptivePath:
    """Try explicit steps, and start again with implicit ones if those are cheaper.

    `stable_step` is the longest explicit step that is stable at the start.
    """
    kinds = problem.options.step_kinds
    if kinds is StepKinds.IMPLICIT:
        return AdaptivePath(_implicit_path(problem, implicit, True), is_stiff=jnp.array(True))

    implicit_cost = stiffness.cost_of_implicit_run(
        samples=problem.ts.size,
        discontinuities=jnp.sum(problem.discontinuities.times < problem.end),
        capped=problem.duration / implicit.longest_step,
    )
    starts_stiff = problem.duration / stable_step > implicit_cost
    if problem.delays is not None:
        # Steps so short would fill half of the history within one delay.
        steps_per_delay = problem.delays.times.max() / stable_step
        starts_stiff |= steps_per_delay > problem.delays.first_history.capacity / 2

    # Only the full Jacobian helps with the stiffness that a nonlinear model comes to on its way.
    may_stiffen = not problem.is_linear and problem.flat.y.size <= MAX_DENSE_VARIABLES
    if may_stiffen:
        explicit = dataclasses.replace(explicit, implicit_cost=implicit_cost)

    solver, terms = problem.prepared(diffrax.Tsit5())
    tried = problem.path(solver, terms, _skipped_unless(~starts_stiff, explicit, problem.start))
    is_stiff = starts_stiff | (tried.controller_state.ending == Ending.STIFF)
    if may_stiffen:
        is_stiff |= _was_stalled_by_a_decay(problem, tried)

    # The two paths must have one structure, and their solvers' states differ.
    tried = tried._replace(solver_state=None)
    if kinds is StepKinds.EXPLICIT:
        return AdaptivePath(tried, is_stiff)

    def start_again() -> Path:
        return _implicit_path(problem, implicit, is_stiff)._replace(solver_state=None)

    # In reverse mode, diffrax's loop would fail in a branch that only some members of a vmap take.
    return AdaptivePath(only_if(is_stiff, start_again, tried), is_stiff)


def _implicit_path(
    problem: InitialValueProblem, controller: AdaptiveController, is_wanted: Bool[Array, ""] | bool
) -> Path:
    """Step through the run with `LinearlyImplicit`, whose steps must end on every sample."""
    implicit = _linearly_implicit(problem)
    if implicit.implicit_part is not None:
        controller = _for_partly_implicit_steps(problem, controller, implicit.implicit_part)
    solver, terms = problem.prepared(implicit)
    if problem.delays is not None:
        solver = InterpolatedByStepping(solver, terms)
    controller = _skipped_unless(is_wanted, controller, problem.start)
    return problem.path(solver, terms, dataclasses.replace(controller, steps_to_samples=True))


def _linearly_implicit(problem: InitialValueProblem) -> LinearlyImplicit:
    """The implicit solver: with the Jacobian of a small model, or the friction of a wide one."""
    model = problem.model
    flat = problem.flat
    equations = jax.jit(inertial_slope(model, problem.flow))
    slope = jax.jit(functools.partial(problem.evaluate, equations))
    if flat.y.size > MAX_DENSE_VARIABLES:
        assert isinstance(model, AbstractDampedModel)  # No other has a `fastest_decay`.
        return LinearlyImplicit(slope, implicit_friction(model, flat))
    if problem.is_linear:
        return LinearlyImplicit(slope, implicit_part=None)

    level = problem.drive(problem.start)
    _, inertia = equations(flat.y, level)
    slowed_decays = jnp.where(is_differentiated(inertia), nonlinear_decays(flat, level), 0)
    return LinearlyImplicit(slope, implicit_part=None, slowed_decays=slowed_decays)


def _was_stalled_by_a_decay(problem: InitialValueProblem, path: Path) -> Bool[Array, ""]:
    """Whether explicit steps ended early, at a decay too fast for the clock's resolution."""
    time = path.controller_state.time
    at_the_end = problem.flat._replace(y=path.y)
    decay: Any = constant(lambda: fastest_decay(problem.model, at_the_end, problem.drive(time)))
    ended_early = path.controller_state.ending != Ending.FINISHED
    return stiffness.is_too_fast_for_clock(decay, time) & ended_early


def _controller(problem: InitialValueProblem) -> AdaptiveController:
    """The controller, with the limits that hold for any kind of step."""
    options = problem.options
    rtol, atol = problem.tolerances()
    error_controller = options.controller or diffrax.PIDController(rtol, atol, norm=optx.max_norm)
    first_step = problem.duration / _FIRST_STEPS_PER_RUN if options.dt is None else options.dt

    longest_step = problem.drive.longest_step(problem.duration, problem.ts.size)
    if problem.delays is not None:
        longest_step = jnp.minimum(longest_step, problem.delays.shortest)
    level = problem.drive(problem.start)
    at_rest = resting_step(problem.model, problem.flow, level, problem.drive)

    return AdaptiveController(  # pyright: ignore[reportCallIssue] (it takes `norm` for a field)
        discontinuities=problem.discontinuities,
        end=problem.end,
        max_steps=problem.max_steps(default=_default_max_steps(problem)),
        error_controller=error_controller,
        rtol=rtol,
        atol=atol,
        first_step=first_step,
        longest_step=longest_step,
        resting_step=jax.lax.stop_gradient(at_rest),
        samples=problem.ts,
    )


def _default_max_steps(problem: InitialValueProblem) -> int:
    relative_cost = 1 + problem.flat.y.size // _SMALL_MODEL_VARIABLES
    budget = max(_SMALL_MODEL_STEPS // relative_cost, _WIDE_MODEL_STEPS)
    stops = problem.discontinuities.times.size + problem.ts.size
    return budget + _STEPS_PER_STOP * stops


def _for_explicit_steps(
    problem: InitialValueProblem, controller: AdaptiveController
) -> AdaptiveController:
    """Keep the steps of a differentiated run stable.

    The control of errors lets steps pass that limit once a fast motion has died away. Its
    derivative would then grow without bound, and nothing would show that.
    """
    if not problem.is_linear:
        return dataclasses.replace(controller, rate_at=problem.rate)
    # The resting step is a share of the shortest time scale, or infinite without a derivative.
    stable_step = controller.resting_step * (EXPLICIT_STABILITY_LIMIT / RESTING_STEP_LIMIT)
    longest_step = jnp.minimum(controller.longest_step, stable_step)
    return dataclasses.replace(controller, longest_step=longest_step)


def _for_partly_implicit_steps(
    problem: InitialValueProblem, controller: AdaptiveController, implicit_part: ImplicitPart
) -> AdaptiveController:
    """As `_for_explicit_steps`, for the forces of a wide model, which stay explicit."""

    def stable_at_start() -> Scalar:
        return problem.partly_implicit_step(problem.start, problem.flat.y, implicit_part)

    unlimited = jnp.asarray(jnp.inf, float)
    stable_step = only_if(controller.is_differentiated, stable_at_start, unlimited)
    if problem.is_linear:
        longest_step = jnp.minimum(controller.longest_step, stable_step)
        return dataclasses.replace(controller, longest_step=longest_step)

    def rate_at(t: Scalar, y: Vector) -> Scalar:
        return EXPLICIT_STABILITY_LIMIT / problem.partly_implicit_step(t, y, implicit_part)

    first_step = jnp.minimum(controller.first_step, stable_step)
    return dataclasses.replace(
        controller, first_step=first_step, rate_at=rate_at, is_partly_implicit=True
    )


def _for_implicit_steps(
    problem: InitialValueProblem, controller: AdaptiveController
) -> AdaptiveController:
    """At rest, implicit steps need not be as short as the fastest decay."""
    short_enough = problem.duration / _RESTING_IMPLICIT_STEPS_PER_RUN
    at_rest = jnp.maximum(controller.resting_step, short_enough)
    return dataclasses.replace(controller, resting_step=at_rest)


def _skipped_unless(
    is_wanted: Bool[Array, ""] | bool, controller: AdaptiveController, start: Scalar
) -> AdaptiveController:
    """The controller, but ending its run at once if that is not wanted."""
    return dataclasses.replace(controller, end=jnp.where(is_wanted, controller.end, start))
