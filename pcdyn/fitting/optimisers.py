"""Two ways to minimise a fit's loss: optimistix's Levenberg-Marquardt, and any of optax's."""

import enum
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from jaxtyping import Array

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.problem import Loss, Problem, Values

T = TypeVar("T")


class Status(enum.IntEnum):
    """Why an optimiser stopped."""

    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    LEFT_THE_MODEL = 4
    NO_GRADIENT = 5
    FAILED_AT_START = 6


class Optimum(NamedTuple):
    """Where an optimiser ended, with its coordinates' `scales` and any `Linearised` there."""

    values: Any
    scales: Any
    loss: Any
    predicted: list[dict[str, Any]]
    linearised: Any
    status: Any
    steps: Any = 0


class _Stopping(optx.AbstractLeastSquaresSolver):
    """Stops a solver by the status of its last accepted point, or after a traced number of steps.

    optimistix stops when steps are small, but a fit is done when they are small beside the noise.
    """

    solver: optx.AbstractLeastSquaresSolver
    max_steps: Array
    rtol: float = 0.0
    atol: float = 0.0
    norm: Any = optx.max_norm

    def init(self, fn: Any, y: Any, args: Any, options: Any, *rest: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.solver.init(fn, y, args, options, *rest), jnp.array(False), jnp.array(-2)

    def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        inner, _, steps = state
        y, inner, (point, nearly) = self.solver.step(fn, y, args, options, inner, tags)
        stuck, _ = self.solver.terminate(fn, y, args, options, inner, tags)
        status = jnp.select(
            [point.status != Status.RUNNING, stuck & nearly, stuck, steps + 1 >= self.max_steps],
            [point.status, Status.CONVERGED, Status.STALLED, Status.OUT_OF_STEPS],
        ).astype(point.status.dtype)
        point = point._replace(status=status, steps=jnp.maximum(steps + 1, 0))
        return y, (inner, status != Status.RUNNING, steps + 1), (point, nearly)

    def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        return state[1], optx.RESULTS.successful

    def postprocess(self, fn: Any, y: Any, aux: Any, *_: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return y, aux, {}


def _solver(eps: float, least_share: float = 1e-4) -> optx.AbstractLeastSquaresSolver:
    """It accepts a step that gains `least_share` of what it promised."""
    search = optx.ClassicalTrustRegion(0.25, least_share, high_constant=10, low_constant=0.03)
    return eqx.tree_at(lambda x: x.search, optx.LevenbergMarquardt(eps**0.75, eps**0.75), search)


def _reined(residuals: Any, jacobian: Any) -> tuple[Any, Any, Any]:
    """A linear model for the solver, in NumPy or JAX, and what a full step would gain in it."""
    xp, slope = jacobian.__array_namespace__(), jacobian @ residuals
    # These rows keep a coordinate that hardly matters from moving by much more than 2.
    jacobian = xp.hstack([jacobian, xp.diag(xp.sqrt(abs(slope) / 2))])
    curvature, eps = jacobian @ jacobian.T, xp.finfo(jacobian.dtype).eps
    ridge = xp.where(xp.diag(curvature) > 0, 100 * eps * xp.diag(curvature), 1)
    gain = slope @ xp.linalg.solve(curvature + xp.diag(ridge), slope)
    return xp.append(residuals, xp.zeros_like(slope)), jacobian, gain


@eqx.filter_jit
def least_squares(problem: Problem, coordinates: Coordinates, max_steps: Array) -> Optimum:
    """Levenberg-Marquardt in one compiled loop. A step on which a run fails is just a bad step."""
    eps = float(jnp.finfo(jnp.zeros(()).dtype).eps)
    data = [(problem.weights.get(p, 1.0), x) for s in problem.stacks for p, x in s.observed.items()]
    count = sum(jnp.sum(~jnp.isnan(x)) for _, x in data)
    size = sum(weight * jnp.nansum(x**2) for weight, x in data)
    spread = sum(weight * jnp.nansum((x - jnp.nanmean(x)) ** 2) for weight, x in data)
    # optimistix starts with a damping of 1, which this makes slight in any unit.
    unit = jnp.sqrt(jnp.where(size > 0, jnp.maximum(spread, 1e-6 * size), 1) / 1e4)

    @jax.jit
    def evaluate(z: Values) -> Any:
        values, scales = coordinates.values(z), coordinates.scales(z)
        here = problem.linearised(values)
        cost, jacobian = here.residuals @ here.residuals, scales[:, None] * here.jacobian
        residuals, jacobian, gain = _reined(here.residuals, jacobian)
        # A sample's share of the cost is about the gain from moving by one standard error.
        converged = gain <= 1e-4 * cost / count + max(1e-18, eps**2) * size
        nearly = gain <= 1e-2 * cost / count + eps**0.75 * size
        failed = ~jnp.isfinite(here.steps + cost + jacobian.sum())
        status = jnp.select(
            [failed, ~here.jacobian.any() & ~z.any(), converged],
            [Status.FAILED_AT_START, Status.NO_GRADIENT, Status.CONVERGED],
        )
        point = Optimum(values, scales, cost / count, [], here, status, jnp.array(0))
        return jnp.where(failed, jnp.inf, residuals / unit), jacobian / unit, (point, nearly)

    def residuals(z: Values, _: None) -> Any:
        # With the Jacobian as a matrix, optimistix's products with it need no further runs.
        errors, jacobian, aux = evaluate(here := jax.lax.stop_gradient(z))
        return errors + (z - here) @ jacobian, aux

    start = jnp.zeros(len(coordinates.start))
    stopping = _Stopping(solver=_solver(eps), max_steps=max_steps)
    found = optx.least_squares(
        residuals, stopping, start, has_aux=True, max_steps=None, throw=False
    )
    return (point := found.aux[0])._replace(
        predicted=point.linearised.predicted, linearised=point.linearised._replace(predicted=[])
    )


def least_squares_on_host(
    start: T,
    move: Callable[[T, np.ndarray], T],
    linearised: Callable[[T], tuple[np.ndarray, np.ndarray]],
    tolerance: float,
    goal: float = np.inf,
) -> T:
    """The same search, a step at a time, for residuals that NumPy computes.

    The solver sees only their triangular factor, so it compiles once for any model and any data.

    Args:
        start: The first point.
        move: From a point and a step, in which 1 is a large change, to the next point.
        linearised: A point's residuals and their Jacobian, with a row for each coordinate.
        tolerance: It stops when a step would gain less than this share of one residual's square.
        goal: It gives up when this sum of squares is clearly out of reach.
    """
    best, base, trial, least = start, start, start, np.inf
    residuals, jacobian = linearised(start)
    free, size = len(jacobian), max(len(jacobian), 4)
    unit, (state, advance) = np.sqrt(np.mean(residuals**2) + 1e-30) / 3, _stepper(size)
    for _ in range(60):
        factor, table = np.zeros((size + 1, size + 1)), np.vstack([jacobian, residuals]).T
        factor[: free + 1, [*range(free), -1]] = np.linalg.qr(table, mode="r")
        errors, slopes, gain = _reined(factor[:, -1], factor[:, :-1].T)
        if (cost := errors @ errors) < least:
            best, promise, least = trial, min(gain, 5 * (least - cost)), cost
            if promise < tolerance * cost / len(residuals) + 1e-18 or cost - 5 * promise > goal:
                break
        with jax.enable_x64():
            state, step = advance(state, errors / unit, slopes / unit)
        base, step = trial if (step := np.asarray(step))[-1] else base, step[:free]
        if not abs(step).max() > 1e-7:
            break
        residuals, jacobian = linearised(trial := move(base, step))
    return best


@functools.cache
def _stepper(size: int) -> tuple[Any, Callable[..., Any]]:
    """The solver's first state, and a function from a state and a linear model to the next.

    That also gives the step to try, followed by whether the model's point was accepted.
    """
    solver, tags, origin = _solver(np.finfo(float).eps, 0.2), frozenset(), np.zeros(size)

    def model(z: Values, at: Any) -> Any:
        return at[0] + (z - jax.lax.stop_gradient(z)) @ at[1], None

    @eqx.filter_jit
    def begin(z: Values, at: Any) -> Any:
        shape = jax.ShapeDtypeStruct(at[0].shape, float)
        return z, solver.init(model, z, at, {}, shape, None, tags)

    blank = np.zeros(2 * size + 1), np.zeros((size, 2 * size + 1))
    with jax.enable_x64():
        first, rest = eqx.partition(begin(origin, blank), eqx.is_array)
    first, structure = jax.tree.flatten(first)

    def step(arrays: Any, at: Any) -> Any:
        z, state = eqx.combine(jax.tree.unflatten(structure, arrays), rest)
        z, state, _ = solver.step(model, z, at, {}, state, tags)
        return jax.tree.leaves(eqx.filter((z, state), eqx.is_array)), (arrays, z)

    @jax.jit
    def advance(state: Any, errors: Array, slopes: Array) -> Any:
        # A perfect fit is always accepted, so offering one reveals the point to be tried next.
        offers = jnp.stack([errors, jnp.zeros_like(errors)]), jnp.stack([slopes, slopes])
        _, (states, zs) = jax.lax.scan(step, state, offers)
        return [x[1] for x in states], jnp.append(zs[1] - zs[0], (zs[0] != state[0]).any())

    return first, advance


@eqx.filter_jit
def _loss_and_gradient(problem: Problem, space: Coordinates, z: Values, loss: Loss, _: Any) -> Any:
    both = jax.value_and_grad(lambda z: problem.loss(space.values(z), loss), has_aux=True)(z)
    return both, space.values(z), space.scales(z)


@eqx.filter_jit
def _update(
    problem: Problem, space: Coordinates, z: Values, loss: Loss, _: Any, optimizer: Any, *at: Any
) -> tuple[Values, Any]:
    value, grad, state = at
    # Line searches, as in optax.lbfgs, evaluate the loss themselves.
    extras = {"value": value, "grad": grad}
    extras["value_fn"] = lambda z: problem.loss(space.values(z), loss)[0]
    updates, state = optax.with_extra_args_support(optimizer).update(grad, state, z, **extras)
    return z + jnp.asarray(updates), state


def gradient_descent(
    problem: Problem, space: Coordinates, max_steps: int, optimizer: Any, loss: Loss, code: Hashable
) -> Optimum:
    """Follow an optax optimiser, and keep the best point. Ctrl-C works between steps."""
    z = jnp.zeros(len(space.start))
    state, recent = optimizer.init(z), deque(maxlen=10)
    best, steps, status = None, 0, Status.RUNNING
    while True:
        ((value, predicted), gradient), *point = _loss_and_gradient(problem, space, z, loss, code)
        if best is None or value < best.loss:
            best = Optimum(point[0], point[1], float(value), predicted, None, status)
        recent.append(np.asarray(z))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            status = Status.LEFT_THE_MODEL if steps else Status.FAILED_AT_START
        elif not np.any(gradient):
            is_least = value == 0 or not np.any(point[1])
            status = (
                Status.CONVERGED if is_least else Status.STALLED if steps else Status.NO_GRADIENT
            )
        elif steps >= 10 and np.ptp(recent, axis=0).max() <= 1e-4 * abs(recent[-1]).max():
            status = Status.CONVERGED
        elif steps >= max_steps:
            status = Status.OUT_OF_STEPS
        if status != Status.RUNNING:
            return best._replace(steps=steps, status=status)
        z, state = _update(problem, space, z, loss, code, optimizer, value, gradient, state)
        steps += 1
