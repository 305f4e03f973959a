"""A run with the user's fixed steps, and the test of whether those are stable.

diffrax reports success for a solve that has diverged, and an unstable step may give a wrong answer
long before anything overflows. So the step is tested on the linearised model.
"""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx

from pcdyn.core.continuous.control import Ending, FixedController
from pcdyn.core.continuous.flat import Field, Scalar, Vector
from pcdyn.core.continuous.method import MAX_STEPS
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.roughness import RoughnessTracker, Segment
from pcdyn.core.continuous.solvers import with_root_finder, with_terms
from pcdyn.core.continuous.stability import ROUGH_ITERATIONS, Growth, growth, instability
from pcdyn.core.continuous.wrappers import StepContext
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault

# The true course is followed for the time of at most so many steps, in twice as many shorter ones.
_COURSE_STEPS = 8
# Those are Euler steps of at most this over the rate. Stability allows 2, but the rate is rough.
_COURSE_STEP_LIMIT = 0.5

# Where the step is tested, as places along the first axis of the results.
_AT_BOTH_ENDS = slice(0, 2)
_AT_ROUGHEST = slice(2, 3)


class FixedPath(NamedTuple):
    """A path, its longest step, and what may be wrong with that step."""

    path: Path
    dt: Scalar
    faults: list[Fault]


class _Point(NamedTuple):
    time: Scalar
    y: Vector


def fixed_path(problem: InitialValueProblem) -> FixedPath:
    """Step through the run, and test the step."""
    solver = problem.options.solver or diffrax.Tsit5()
    dt, grid = problem.options.grid(problem.start, problem.end)
    is_implicit = isinstance(solver, diffrax.AbstractImplicitSolver)
    if is_implicit:
        rtol, atol = problem.tolerances()
        slope_atol = atol / jax.lax.stop_gradient(dt)  # A stage's unknown is a slope.
        chord = optx.Chord(rtol, slope_atol)  # pyright: ignore[reportArgumentType]
        solver = with_root_finder(solver, chord)
    prepared, terms = problem.prepared(solver)

    # A solver with two terms treats one of them explicitly.
    is_always_stable = is_implicit and isinstance(terms, diffrax.ODETerm)
    needs_tracking = not (is_always_stable or problem.is_linear)
    controller = FixedController(
        discontinuities=problem.discontinuities,
        end=problem.end,
        max_steps=problem.max_steps(default=MAX_STEPS),
        grid=grid,
        tracked_from=problem.flat.y if needs_tracking else None,
    )
    path = problem.path(prepared, terms, controller)
    faults = [] if is_always_stable else _instabilities(problem, solver, dt, path)
    return FixedPath(path, dt, faults)


def _instabilities(
    problem: InitialValueProblem, solver: diffrax.AbstractSolver, dt: Scalar, path: Path
) -> list[Fault]:
    """Test the step where the run starts, where it ends, and where it was roughest."""
    last_y = jnp.where(jnp.isfinite(path.y).all(), path.y, problem.flat.y)
    points = [_Point(problem.start, problem.flat.y), _Point(problem.end, last_y)]
    tracker: RoughnessTracker | None = path.controller_state.own.tracker
    if tracker is not None:
        points.append(_Point(tracker.roughest.time, _true_course(problem, tracker.roughest, dt)))

    def growth_at(point: _Point) -> Growth:
        return _growth_at(point, problem, solver, dt)

    stacked = jax.tree.map(lambda *values: jnp.stack(values), *points)
    growths: Growth = constant(lambda: jax.lax.map(growth_at, stacked))
    excess = growths.excess
    at_ends = instability(excess[_AT_BOTH_ENDS], dt, steps=problem.duration / dt)
    if tracker is None:
        return [at_ends]

    # A run that failed is rough where it did so, and has a fault that says when.
    has_finished = path.controller_state.ending == Ending.FINISHED
    excess_midway = jnp.where(has_finished, excess[_AT_ROUGHEST], 0)
    # One unstable step can throw the variables to where nothing moves, which ends the segment.
    steps = jnp.maximum(tracker.roughest.steps, _COURSE_STEPS)
    # Where the model itself grows, as on part of a cycle, a little more does not add up.
    model_grows = growths.of_model[_AT_ROUGHEST.start] > 0
    return [at_ends, instability(excess_midway, dt, steps=jnp.where(model_grows, 0, steps))]


def _growth_at(
    point: _Point, problem: InitialValueProblem, solver: diffrax.AbstractSolver, dt: Scalar
) -> Growth:
    """How much one step of the solver, and the model itself, amplify a motion near a point."""

    def field(y: Vector) -> Vector:
        return problem.flat.slope(y, problem.drive(point.time))

    def stepper(linearised: Field) -> Field:
        stepping, terms = with_terms(
            solver, problem.model, problem.flat, lambda t, y, context: linearised(y)
        )
        context = StepContext(problem.discontinuities.first)
        t0 = 0 * dt

        def one_step(y0: Vector) -> Vector:
            state = stepping.init(terms, t0, dt, y0, context)
            y1, *_ = stepping.step(terms, t0, dt, y0, context, state, made_jump=True)
            return y1

        return one_step

    return growth(field, point.y, stepper, dt)


def _true_course(problem: InitialValueProblem, segment: Segment, dt: Scalar) -> Vector:
    """Where the model would soon have gone from the centre of a segment, by short, stable steps.

    Unstable steps swing about such a point, but may themselves visit only slower places.
    """
    # Any longer, and a brief pulse would lead where the run never went.
    duration = jnp.minimum(segment.steps, _COURSE_STEPS) * dt
    count = 2 * _COURSE_STEPS

    def euler_step(y: Vector, _: None) -> tuple[Vector, None]:
        rate = problem.rate(segment.time, y, iterations=ROUGH_ITERATIONS)
        length = jnp.minimum(duration / count, _COURSE_STEP_LIMIT / rate)
        return y + length * problem.flat.slope(y, problem.drive(segment.time)), None

    reached, _ = constant(lambda: jax.lax.scan(euler_step, segment.centre, length=count))
    return jnp.where(jnp.isfinite(reached).all(), reached, segment.centre)
