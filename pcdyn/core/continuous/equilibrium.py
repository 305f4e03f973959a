"""The point at which a model is linearised: a given state, or its rest under a constant input."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.flat import Field, Scalar, Vector, flatten
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import Constant, as_input
from pcdyn.core.model import State

MAX_LINEARISED_VARIABLES = 8192
_MOST_ITERATIONS = 200


def input_level(inputs: Any, state: State | None) -> Float[Array, "..."]:
    """A constant input's value, or any input's value at the time of `state`."""
    drive = as_input(inputs)
    if isinstance(drive, Constant):
        return drive.value
    if state is None:
        raise InputError(
            "An equilibrium needs a constant input. Give its level as a number, or give the "
            "state=... of a run to linearise there."
        )
    return drive(state.time)


def check_linearisable(variables: int, remedy: str) -> None:
    """Refuse a model whose Jacobian is too large to hold and factorise."""
    if variables > MAX_LINEARISED_VARIABLES:
        raise InputError(
            f"This needs the Jacobian of {variables:,} variables, and the limit is "
            f"{MAX_LINEARISED_VARIABLES:,}. {remedy}"
        )


def equilibrium(model: Any, flow: PyTree[Array], level: Array) -> tuple[PyTree[Array], Fault]:
    """Where the model comes to rest from `flow`. The derivative is the implicit one."""
    start, unravel, slope = flatten(model, flow)
    check_linearisable(start.size, "Give the state=... of a run that has settled.")
    rest, residual = jax.lax.custom_root(
        lambda y: slope(y, level), start, _settle, _least_norm_solve, has_aux=True
    )
    unsettled = Fault(
        ~(residual <= 1),
        "The model has no equilibrium that could be found under this input",
        "Use a weaker input, or give the state=... at which to linearise.",
    )
    return unravel(rest), unsettled


def _settle(field: Field, start: Vector) -> tuple[Vector, Scalar]:
    """Take implicit Euler steps that lengthen until they are Newton's.

    Unlike Newton's method alone, this follows the flow, and copes with a line of equilibria.
    It returns the point, and its residual in units of the rounding error.
    """
    rounding = 16 * jnp.finfo(start.dtype).eps

    def improve(carry: Any) -> Any:
        y, dt, _, count = carry
        slope, jacobian = field(y), jax.jacfwd(field)(y)
        rates = abs(jacobian).sum(axis=1)
        scale = rates * jnp.maximum(abs(y), abs(start)).max()
        residual = jnp.max(jnp.where(slope == 0, 0, abs(slope) / (rounding * scale)))
        dt = jnp.where(count == 0, 0.1 / jnp.maximum(rates.max(), 1e-12), dt)
        change = jnp.linalg.solve(jnp.eye(y.size) / dt - jacobian, slope)
        surprise = abs(field(y + change) - change / dt)
        is_linear = (
            surprise <= abs(slope).max() / 4 + rounding * (scale + rates * abs(change).max())
        ).all()
        y = jnp.where(is_linear & (residual > 1), y + change, y)
        return y, dt * jnp.where(is_linear, 3, 1 / 4), residual, count + 1

    y, _, residual, _ = jax.lax.while_loop(
        lambda carry: (carry[2] > 1) & (carry[3] < _MOST_ITERATIONS),
        improve,
        (start, jnp.zeros(()), jnp.full((), jnp.inf), 0),
    )
    return y, residual


def _least_norm_solve(linear: Field, target: Vector) -> Vector:
    matrix = jax.jacfwd(linear)(jnp.zeros_like(target))
    scale = abs(matrix).max(axis=1)  # A small mass would otherwise look like a loss of rank.
    scale = jnp.where(scale > 0, scale, 1)
    return jnp.linalg.pinv(matrix / scale[:, None]) @ (target / scale)
