"""optimistix's Levenberg-Marquardt as every fit uses it, and a way to drive it from NumPy."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import Array

T = TypeVar("T")


def levenberg_marquardt(eps: float, least_share: float = 1e-4) -> optx.AbstractLeastSquaresSolver:
    """It accepts a step that gains `least_share` of what it promised."""
    search = optx.ClassicalTrustRegion(0.25, least_share, high_constant=10, low_constant=0.03)
    return eqx.tree_at(lambda x: x.search, optx.LevenbergMarquardt(eps**0.75, eps**0.75), search)


def reined(residuals: Any, jacobian: Any) -> tuple[Any, Any, Any]:
    """A linear model for the solver, in NumPy or JAX, and what a full step would gain in it."""
    xp, slope = jacobian.__array_namespace__(), jacobian @ residuals
    # These rows keep a coordinate that hardly matters from moving by much more than 2.
    jacobian = xp.hstack([jacobian, xp.diag(xp.sqrt(abs(slope) / 2))])
    curvature, eps = jacobian @ jacobian.T, xp.finfo(jacobian.dtype).eps
    ridge = xp.where(xp.diag(curvature) > 0, 100 * eps * xp.diag(curvature), 1)
    gain = slope @ xp.linalg.solve(curvature + xp.diag(ridge), slope)
    return xp.append(residuals, xp.zeros_like(slope)), jacobian, gain


def least_squares_on_host(
    start: T,
    move: Callable[[T, np.ndarray], T],
    linearised: Callable[[T], tuple[np.ndarray, np.ndarray]],
    samples: int,
    tolerance: float,
    goal: float = np.inf,
) -> T:
    """Minimise a sum of squares, a step at a time, for residuals that NumPy computes.

    The solver sees only their triangular factor, so it compiles once for any model and any data.

    Args:
        start: The first point.
        move: From a point and a step, in which 1 is a large change, to the next point.
        linearised: A point's residuals and their Jacobian, with a row for each coordinate. Any
            shorter vectors with the same inner products do as well.
        samples: How many residuals there really are.
        tolerance: It stops when a step would gain less than this share of one residual's square.
        goal: It gives up when this sum of squares is clearly out of reach.
    """
    best, base, trial, least = start, start, start, np.inf
    residuals, jacobian = linearised(start)
    free, size = len(jacobian), max(len(jacobian), 4)
    unit, (state, advance) = np.sqrt(residuals @ residuals / samples + 1e-30) / 3, _stepper(size)
    for _ in range(60):
        factor, table = np.zeros((size + 1, size + 1)), np.vstack([jacobian, residuals]).T
        factor[: free + 1, [*range(free), -1]] = np.linalg.qr(table, mode="r")
        errors, slopes, gain = reined(factor[:, -1], factor[:, :-1].T)
        if (cost := errors @ errors) < least:
            best, promise, least = trial, min(gain, 5 * (least - cost)), cost
            if promise < tolerance * cost / samples + 1e-18 or cost - 5 * promise > goal:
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
    solver, tags, origin = (
        levenberg_marquardt(np.finfo(float).eps, 0.2),
        frozenset(),
        np.zeros(size),
    )

    def model(z: Array, at: Any) -> Any:
        return at[0] + (z - jax.lax.stop_gradient(z)) @ at[1], None

    @eqx.filter_jit
    def begin(z: Any, at: Any) -> Any:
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
