"""Where a model comes to rest, and the derivative of such a point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from pcdyn.core.continuous.flat import Field, Vector, flatten, inertial_slope
from pcdyn.core.derivatives import constant
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Constant, is_term
from pcdyn.core.model import State

MAX_LINEARISED_VARIABLES = 8192


def input_level(drive: AbstractInput, state: State | None) -> Any:
    """A constant input's value, or any input's value at the time of `state`."""
    parts = jax.tree.leaves(drive, is_leaf=is_term)
    if all(isinstance(part, Constant) for part in parts):
        return drive(jnp.zeros(()))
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


def as_root(
    field: Callable[[Any], Any], rest: Any, solve: Callable[[Field, Vector], Vector]
) -> Any:
    """`rest`, which in derivatives moves with all that `field` reads so as to keep that at 0.

    The path that led there plays no part. `solve` inverts a linear map at a vector.
    """
    y, unravel = ravel_pytree(jax.lax.stop_gradient(rest))

    def invert(linear: Field, target: Vector) -> Vector:
        return jax.lax.custom_linear_solve(linear, target, solve, transpose_solve=solve)

    flat_field = lambda y: ravel_pytree(field(unravel(y)))[0]  # noqa: E731
    return unravel(jax.lax.custom_root(flat_field, y, lambda _, y: y, invert))


def equilibrium(model: Any, flow: PyTree[Array], level: Array) -> tuple[PyTree[Array], Fault]:
    """Where the model comes to rest from `flow`."""
    start, unravel, slope = flatten(model, flow)
    check_linearisable(start.size, "Give the state=... of a run that has settled.")
    field = jax.jit(lambda y: slope(y, level))
    rest, found = constant(lambda: _settle(field, start))
    unsettled = Fault(
        ~found,
        "The model has no equilibrium that could be found under this input",
        "Use a weaker input, or give the state=... at which to linearise.",
    )
    # No mass moves an equilibrium. In this form, rounding does not say otherwise.
    equations = inertial_slope(model, flow)
    return unravel(as_root(lambda y: equations(y, level)[0], rest, _least_norm_solve)), unsettled


def _settle(field: Field, start: Vector) -> tuple[Vector, Array]:
    """Follow the flow with long, rough implicit steps, and finish by Newton's method.

    Newton's method alone would as soon find a saddle, or stall where the slope has a dip.
    """
    import diffrax  # Not at the top: a linearisation at a given state needs no solver.

    eps = jnp.finfo(start.dtype).eps

    def rates(y: Vector) -> Vector:
        """Each variable's own scale, without which a small mass would hide all else."""
        sums = abs(jax.jacfwd(field)(y)).sum(axis=1)
        return jnp.where(sums > 0, sums, 1)

    def is_near(y: Vector, scale: Vector, share: Any) -> Array:
        return (abs(field(y)) <= share * scale * jnp.maximum(abs(y), abs(start)).max()).all()

    scale = rates(start)
    size = jnp.maximum(abs(start), abs(field(start) / scale)).max()
    flowed: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: field(y)),
        diffrax.ImplicitEuler(),
        t0=0.0,
        t1=jnp.inf,
        dt0=0.1 / scale.max(),
        y0=start,
        stepsize_controller=diffrax.PIDController(0.2, 0.05 * size + eps**2, norm=optx.max_norm),
        event=diffrax.Event(lambda t, y, args, **_: is_near(y, scale, 1e-4)),
        max_steps=200,
        throw=False,
    )
    # A flow that runs away leaves an unstable equilibrium to be sought from the start.
    near = jnp.where(abs(flowed.ys[0]).max() < size / eps**0.5, flowed.ys[0], start)
    scale, tolerance = rates(near), eps**0.75 * (abs(near).max() + size)
    newton = optx.Newton(0.0, tolerance, linear_solver=lx.SVD())  # pyright: ignore[reportArgumentType]
    y = optx.root_find(lambda y, _: field(y) / scale, newton, near, max_steps=30, throw=False).value
    return y, is_near(y, rates(y), 16 * eps)


def _least_norm_solve(linear: Field, target: Vector) -> Vector:
    matrix = jax.jacfwd(linear)(jnp.zeros_like(target))
    rows = abs(matrix).max(axis=1)  # A small mass would otherwise look like a loss of rank.
    matrix /= (rows := jnp.where(rows > 0, rows, 1))[:, None]
    columns = abs(matrix).max(axis=0)
    columns = jnp.where(columns > 0, columns, 1)
    return jnp.linalg.lstsq(matrix / columns, target / rows)[0] / columns
