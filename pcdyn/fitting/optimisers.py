"""Two ways to minimise a fit's loss: Levenberg-Marquardt, and any optax optimiser."""

import enum
from collections import deque
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from pcdyn.fitting.problem import Loss, Problem, Signals, Vector


class Status(enum.IntEnum):
    """Why an optimiser stopped."""

    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    LEFT_THE_MODEL = 4
    NO_GRADIENT = 5
    FAILED_AT_START = 6


class Outcome(NamedTuple):
    """Where an optimiser ended. Only Levenberg-Marquardt has a Jacobian at hand."""

    z: Any
    values: Any
    loss: Any
    steps: Any
    status: Any
    predicted: list[Signals]
    linearised: tuple[Any, Any] | None


class _Trial(NamedTuple):
    z: Vector
    cost: Float[Array, ""]
    jacobian: Float[Array, "coordinates n"]
    residuals: Float[Array, " n"]
    predicted: list[Signals]


class _Search(NamedTuple):
    best: _Trial
    step: Vector
    promised: Float[Array, ""]
    damping: Float[Array, ""]
    rough: Any
    steps: Any
    status: Any


def levenberg_marquardt(problem: Problem, max_steps: ArrayLike) -> Outcome:
    """Least squares in one compiled loop. A step on which a run fails is just a bad step.

    Far from the minimum, a rough solve finds the way as well as a precise one, and sooner.
    """
    eps = float(jnp.finfo(jnp.zeros(()).dtype).eps)
    data = jax.tree.leaves(problem.observed)
    count = sum(jnp.sum(~jnp.isnan(x)) for x in data)
    size = sum(
        problem.weights.get(path, 1.0) * jnp.nansum(x**2)
        for observed in problem.observed
        for path, x in observed.items()
    )

    @jax.jit
    def attempt(z: Vector, rough: Array) -> _Trial:
        jacobian, residuals, predicted, failed = problem.roughly(rough).linearised(z)
        cost = residuals @ residuals
        usable = ~failed & jnp.isfinite(cost + jnp.sum(jacobian))
        return _Trial(z, jnp.where(usable, cost, jnp.inf), jacobian, residuals, predicted)

    def propose(at: _Trial, damping: Array) -> tuple[Vector, Array]:
        """A step, and by how much it would lower the cost of a linear model."""
        slope, curvature = at.jacobian @ at.residuals, at.jacobian @ at.jacobian.T
        # The slope's term keeps a coordinate that hardly matters from moving by much more than 2.
        ridge = damping * jnp.diag(curvature) + abs(slope) / 2
        step = -jnp.linalg.solve(curvature + jnp.diag(jnp.where(ridge > 0, ridge, 1)), slope)
        step /= jnp.maximum(1, abs(step).max() / 2)
        return step, -step @ (2 * slope + curvature @ step)

    def advance(now: _Search) -> _Search:
        trial = attempt(now.best.z + now.step, now.rough)
        gain = now.best.cost - trial.cost
        best = jax.tree.map(lambda new, old: jnp.where(gain > 0, new, old), trial, now.best)
        damping = jnp.where(
            gain > 0,
            jnp.maximum(now.damping * jnp.where(gain > now.promised / 4, 0.1, 2), 100 * eps),
            jnp.maximum(now.damping * 10, 1e-3),
        )
        dampings = jnp.array([damping, 100 * eps])
        (step, boldest), (promised, left) = jax.vmap(propose, (None, 0))(best, dampings)

        # A sample's share of the cost is about the gain from moving by one standard error.
        share, distance, stuck = best.cost / count, abs(boldest).max(), damping > 1e4
        converged = (left <= 1e-4 * share) | (distance < eps**0.5)
        converged |= stuck & (left <= 1e-2 * share + eps**0.75 * size)
        status = jnp.select(
            [best.cost == jnp.inf, (now.steps == 0) & ~best.jacobian.any(), converged, stuck],
            [Status.FAILED_AT_START, Status.NO_GRADIENT, Status.CONVERGED, Status.STALLED],
            jnp.where(now.steps >= max_steps, Status.OUT_OF_STEPS, Status.RUNNING),
        ).astype(int)

        # Rough solves end near the minimum, or at any trouble. Their cost is then forgotten.
        near = (left <= share) | (distance < 1e-3)
        refine = now.rough & (near | (damping > 1) | (status != Status.RUNNING))
        goes_on = near & (distance < 0.1) & (status == Status.RUNNING)
        return _Search(
            best=best._replace(cost=jnp.where(refine, jnp.inf, best.cost)),
            step=jnp.where(refine & ~goes_on, 0, step),
            promised=promised,
            damping=damping,
            rough=now.rough & ~refine,
            steps=now.steps + (~refine | goes_on),
            status=jnp.where(refine, Status.RUNNING, status),
        )

    z, rough = jnp.zeros(problem.size), jnp.array(problem.is_adaptive)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, z, rough))
    start = _Search(blank._replace(cost=z[0] + jnp.inf), z, z[0], z[0] + 1e-3, rough, 0, 0)
    end = jax.lax.while_loop(lambda now: now.status == Status.RUNNING, advance, start)
    best = end.best
    return Outcome(
        z=best.z,
        values=problem.values(best.z),
        loss=best.cost / count,
        steps=end.steps - 1,
        status=end.status,
        predicted=best.predicted,
        linearised=(best.jacobian, best.residuals),
    )


@eqx.filter_jit
def _loss_and_gradient(problem: Problem, z: Vector, loss: Loss) -> Any:
    return jax.value_and_grad(problem.loss, has_aux=True)(z, loss), problem.values(z)


@eqx.filter_jit
def _update(
    problem: Problem, loss: Loss, optimizer: Any, z: Vector, value: Any, grad: Vector, state: Any
) -> tuple[Vector, Any]:
    # Line searches, as in optax.lbfgs, evaluate the loss themselves.
    extras = {"value": value, "grad": grad, "value_fn": lambda z: problem.loss(z, loss)[0]}
    updates, state = optax.with_extra_args_support(optimizer).update(grad, state, z, **extras)
    return z + jnp.asarray(updates), state


def gradient_descent(problem: Problem, optimizer: Any, loss: Loss, max_steps: int) -> Outcome:
    """Follow an optax optimiser, and keep the best point. Ctrl-C works between steps."""
    z = jnp.zeros(problem.size)
    state, recent = optimizer.init(z), deque(maxlen=10)
    best, steps, status = None, 0, Status.RUNNING
    while True:
        ((value, predicted), gradient), values = _loss_and_gradient(problem, z, loss)
        if best is None or value < best.loss:
            best = Outcome(z, values, float(value), steps, status, predicted, None)
        recent.append(np.asarray(z))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            status = Status.LEFT_THE_MODEL if steps else Status.FAILED_AT_START
        elif not np.any(gradient):
            status = (
                Status.CONVERGED if value == 0 else Status.STALLED if steps else Status.NO_GRADIENT
            )
        elif steps >= 10 and np.ptp(recent, axis=0).max() <= 1e-4 * abs(recent[-1]).max():
            status = Status.CONVERGED
        elif steps >= max_steps:
            status = Status.OUT_OF_STEPS
        if status != Status.RUNNING:
            return best._replace(steps=steps, status=status)
        z, state = _update(problem, loss, optimizer, z, value, gradient, state)
        steps += 1
