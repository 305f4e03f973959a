"""A run with the user's fixed steps, and the test of whether those are stable."""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx

from pcdyn.core.continuous.control import Ending, Fixed
from pcdyn.core.continuous.flat import Field, Scalar, Vector
from pcdyn.core.continuous.method import MAX_STEPS
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.solvers import with_root_finder, with_terms
from pcdyn.core.continuous.stability import ROUGH_PRODUCTS, growths, instability
from pcdyn.core.continuous.timetable import Window
from pcdyn.core.continuous.watch import Stretch, Watch
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault

# The true course is followed for the time of at most so many steps, in twice as many shorter ones.
_COURSE_STEPS = 8


class FixedPath(NamedTuple):
    """A path, its longest step, and what may be wrong with that step."""

    path: Path
    dt: Scalar
    faults: list[Fault]


def fixed_path(problem: InitialValueProblem) -> FixedPath:
    """Step through the run, and test the step."""
    solver = problem.method.solver or diffrax.Tsit5()
    dt, grid = problem.method.grid(problem.start, problem.end)
    is_implicit = isinstance(solver, diffrax.AbstractImplicitSolver)
    if is_implicit:
        rtol, atol = problem.tolerances()  # What it solves for is a slope.
        solver = with_root_finder(solver, optx.Chord(rtol, atol / jax.lax.stop_gradient(dt)))
    prepared, terms = problem.prepared(solver)
    is_always_stable = is_implicit and isinstance(terms, diffrax.ODETerm)
    is_watched = not (is_always_stable or problem.is_linear)
    watched = problem.flat.y if is_watched else None
    controller = Fixed(**problem.limits(MAX_STEPS), grid=grid, watched=watched)
    path = problem.path(prepared, terms, controller)
    if is_always_stable:
        return FixedPath(path, dt, [])
    return FixedPath(path, dt, _instabilities(problem, solver, dt, path))


def _instabilities(
    problem: InitialValueProblem, solver: diffrax.AbstractSolver, dt: Scalar, path: Path
) -> list[Fault]:
    """Test the step where the run starts, where it ends, and where it was roughest."""

    def step(linear: Field) -> Field:
        method, terms = with_terms(solver, problem.model, problem.flat, lambda t, y, _: linear(y))
        window = Window(problem.timetable.first)

        def advance(y: Vector) -> Vector:
            state = method.init(terms, 0 * dt, dt, y, window)
            return method.step(terms, 0 * dt, dt, y, window, state, True)[0]

        return advance

    def growths_at(point: tuple[Scalar, Vector]) -> tuple[Scalar, Scalar]:
        time, y = point
        return growths(lambda y: problem.flat.slope(y, problem.drive(time)), y, step, dt)

    last = jnp.where(jnp.isfinite(path.y).all(), path.y, problem.flat.y)
    points = [(problem.start, problem.flat.y), (problem.end, last)]
    watch: Watch | None = path.progress.inner
    if watch is not None:
        points.append((watch.roughest.time, _true_course(problem, watch.roughest, dt)))
    stacked = jax.tree.map(lambda *values: jnp.stack(values), *points)
    by_step, by_model = constant(lambda: jax.lax.map(growths_at, stacked))
    excess = jnp.nan_to_num(by_step - by_model, nan=jnp.inf)

    faults = [instability(excess[:2], dt, problem.duration / dt)]
    if watch is not None:
        # A run that failed is rough where it did so, and has a fault that says when.
        midway = jnp.where(path.progress.ending == Ending.FINISHED, excess[2:], 0)
        # One unstable step can throw the variables to where nothing moves, which ends the stretch.
        steps = jnp.maximum(watch.roughest.steps, _COURSE_STEPS)
        # Where the model itself grows, as on part of a cycle, a little more does not add up.
        faults.append(instability(midway, dt, jnp.where(by_model[2] > 0, 0, steps)))
    return faults


def _true_course(problem: InitialValueProblem, stretch: Stretch, dt: Scalar) -> Vector:
    """Where the model would soon have gone from the centre of a stretch, by short, stable steps.

    Unstable steps swing about such a point, but may themselves visit only slower places.
    """

    # Any longer, and a brief pulse would lead where the run never went.
    duration = jnp.minimum(stretch.steps, _COURSE_STEPS) * dt
    count = 2 * _COURSE_STEPS

    def follow(y: Vector, _: None) -> tuple[Vector, None]:
        rate = problem.rate(stretch.time, y, products=ROUGH_PRODUCTS)
        slope = problem.flat.slope(y, problem.drive(stretch.time))
        return y + jnp.minimum(duration / count, 0.5 / rate) * slope, None

    course = constant(lambda: jax.lax.scan(follow, stretch.centre, length=count)[0])
    return jnp.where(jnp.isfinite(course).all(), course, stretch.centre)
