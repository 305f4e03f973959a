"""Two ways to minimise a fit's loss: optimistix's Levenberg-Marquardt, and any of optax's."""

import enum
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import Array

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.marquardt import levenberg_marquardt, reined
from pcdyn.fitting.problem import Loss, Problem, Values
from pcdyn.predictive.learning import update_rule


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
        residuals, jacobian, gain = reined(here.residuals, jacobian)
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
    stopping = _Stopping(solver=levenberg_marquardt(eps), max_steps=max_steps)
    found = optx.least_squares(
        residuals, stopping, start, has_aux=True, max_steps=None, throw=False
    )
    return (point := found.aux[0])._replace(
        predicted=point.linearised.predicted, linearised=point.linearised._replace(predicted=[])
    )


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
    updates, state = update_rule(optimizer)(grad, state, z, **extras)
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
