"""A run with adaptive steps: explicit ones, or implicit ones if it is or becomes stiff."""

import dataclasses
import functools
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.control import EXPLICIT_REACH, Adaptive, Ending
from pcdyn.core.continuous.flat import Scalar, inertial_slope
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.solvers import SideSteps
from pcdyn.core.continuous.stability import resting_step
from pcdyn.core.continuous.stiff import (
    MAX_DENSE_VARIABLES,
    LinearlyImplicit,
    fastest_decay,
    implicit_friction,
    nonlinear_decays,
)
from pcdyn.core.derivatives import constant, is_differentiated
from pcdyn.core.model import AbstractDampedModel

# An implicit step costs about so many explicit ones.
_IMPLICIT_COST = 10


def adaptive_path(problem: InitialValueProblem) -> tuple[Path, Bool[Array, ""]]:
    """The path, and whether it needs implicit steps."""
    method = problem.method
    solver = method.solver or diffrax.Tsit5()
    controller = _controller(problem)
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        controller = _for_implicit_steps(problem, controller)
        return problem.path(*problem.prepared(solver), controller), jnp.array(False)

    explicit = dataclasses.replace(controller, rate=None if problem.is_linear else problem.rate)
    decay = None
    if type(solver) is diffrax.Tsit5:
        decay = fastest_decay(problem.model, problem.flat, problem.drive(problem.start))
    if decay is None:
        return problem.path(*problem.prepared(solver), explicit), jnp.array(False)

    # A pure integrator has a decay of −0, whose sign XLA would keep even through `abs`.
    stable = jax.lax.stop_gradient(jnp.where(decay > 0, EXPLICIT_REACH / decay, jnp.inf))
    explicit = dataclasses.replace(explicit, longest=jnp.minimum(explicit.longest, stable))
    if method.solver is not None:
        return problem.path(*problem.prepared(solver), explicit), jnp.array(False)
    return _default_path(problem, explicit, _for_implicit_steps(problem, controller), stable)


def _default_path(
    problem: InitialValueProblem, explicit: Adaptive, implicit: Adaptive, stable: Scalar
) -> tuple[Path, Bool[Array, ""]]:
    """Choose the cheaper kind of step, given the longest explicit one that is stable at first."""
    edges = jnp.sum(problem.timetable.times < problem.end)
    implicit_steps = 200 + problem.ts.size + 10 * edges + problem.duration / implicit.longest
    implicit_cost = _IMPLICIT_COST * implicit_steps
    starts_stiff = problem.duration / stable > implicit_cost
    if problem.memory is not None:
        starts_stiff |= problem.memory.times.max() / stable > len(problem.memory.first.starts) / 2

    # Only the full Jacobian helps with the stiffness that a nonlinear model comes to on its way.
    may_stiffen = not problem.is_linear and problem.flat.y.size <= MAX_DENSE_VARIABLES
    if may_stiffen:
        explicit = dataclasses.replace(explicit, patience=implicit_cost)

    def implicit_path(is_wanted: Any) -> Path:
        controller = dataclasses.replace(
            _ending_unless(is_wanted, implicit, problem.start), land=True
        )
        return problem.path(*_implicit_solver(problem), controller)

    if problem.method.stiff:
        return implicit_path(True), jnp.array(True)
    explicit = _ending_unless(~starts_stiff, explicit, problem.start)
    tried = problem.path(*problem.prepared(diffrax.Tsit5()), explicit)._replace(solver_state=None)
    stiff = starts_stiff | (tried.progress.ending == Ending.STIFF)
    if may_stiffen:
        stiff |= _was_stalled_by_a_decay(problem, tried)
    if problem.method.stiff is not None:
        return tried, stiff

    # In reverse mode, diffrax's loop would fail in a branch that only some members of a vmap take.
    return only_if(stiff, lambda: implicit_path(stiff)._replace(solver_state=None), tried), stiff


def _was_stalled_by_a_decay(problem: InitialValueProblem, path: Path) -> Bool[Array, ""]:
    """Whether explicit steps ended at a decay that is too fast for the clock's resolution."""
    time = path.progress.time
    flat = problem.flat._replace(y=path.y)
    decay: Any = constant(lambda: fastest_decay(problem.model, flat, problem.drive(time)))
    is_too_fast = decay * jnp.finfo(time.dtype).eps * abs(time) > 1 / EXPLICIT_REACH
    return is_too_fast & (path.progress.ending != Ending.FINISHED)


def _controller(problem: InitialValueProblem) -> Adaptive:
    method = problem.method
    rtol, atol = problem.tolerances()
    longest = problem.drive.longest_step(problem.duration, problem.ts.size)
    if problem.memory is not None:
        longest = jnp.minimum(longest, problem.memory.shortest)
    level = problem.drive(problem.start)
    resting = resting_step(problem.model, problem.flow, level, problem.drive)
    # By default, what a few seconds buy a small model, since nothing interrupts compiled code.
    budget = max(10**7 // (1 + problem.flat.y.size // 32), 10**5)
    return Adaptive(
        **problem.limits(budget + 100 * (problem.timetable.times.size + problem.ts.size)),
        controller=method.controller or diffrax.PIDController(rtol, atol, norm=optx.max_norm),
        rtol=rtol,
        atol=atol,
        first=problem.duration / 1000 if method.dt is None else method.dt,
        longest=longest,
        resting=jax.lax.stop_gradient(resting),
        samples=problem.ts,
    )


def _for_implicit_steps(problem: InitialValueProblem, controller: Adaptive) -> Adaptive:
    """At rest, implicit steps need not be as short as the fastest decay."""
    resting = jnp.maximum(controller.resting, problem.duration / 500)
    return dataclasses.replace(controller, resting=resting)


def _implicit_solver(problem: InitialValueProblem) -> tuple[Any, diffrax.AbstractTerm]:
    model = problem.model
    flat = problem.flat
    equations = jax.jit(inertial_slope(model, problem.flow))
    slope = jax.jit(functools.partial(problem.evaluate, equations))
    if flat.y.size > MAX_DENSE_VARIABLES:
        assert isinstance(model, AbstractDampedModel)  # No other has a `fastest_decay`.
        solver = LinearlyImplicit(slope, implicit_friction(model, flat))
    elif problem.is_linear:
        solver = LinearlyImplicit(slope, None)
    else:
        level = problem.drive(problem.start)
        _, inertia = equations(flat.y, level)
        slowed = jnp.where(is_differentiated(inertia), nonlinear_decays(flat, level), 0)
        solver = LinearlyImplicit(slope, None, slowed)
    solver, terms = problem.prepared(solver)
    return solver if problem.memory is None else SideSteps(solver, terms), terms


def _ending_unless(is_wanted: Any, controller: Adaptive, start: Scalar) -> Adaptive:
    return dataclasses.replace(controller, end=jnp.where(is_wanted, controller.end, start))
