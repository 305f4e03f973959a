"""Where a model comes to rest, and the derivative of such a point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

from pcdyn.core.continuous.flat import Field, Scalar, Vector, flatten, inertial_slope, ravel
from pcdyn.core.derivatives import constant
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Constant, is_term
from pcdyn.core.model import State

MAX_LINEARISED_VARIABLES = 8192

# The flow need only be followed into the right basin, so its tolerances are very loose. The
# absolute one is a share of the variables' size, and the first step one of their shortest time.
_FLOW_RTOL = 0.2
_FLOW_ATOL = 0.05
_FLOW_FIRST_STEP = 0.1
_MAX_FLOW_STEPS = 200
# Newton's method takes over at this distance from rest, as a share of the variables' size.
_HANDOVER_DISTANCE = 1e-4
_MAX_NEWTON_STEPS = 30
# A point within so many rounding units of rest is an equilibrium.
_ROUNDING_UNITS = 16


def input_level(drive: AbstractInput, state: State | None) -> Any:
    """A constant input's value, or any input's value at the time of `state`."""
    terms = jax.tree.leaves(drive, is_leaf=is_term)
    if all(isinstance(term, Constant) for term in terms):
        return drive(jnp.zeros(()))
    if state is None:
        raise InputError(
            "An equilibrium needs a constant input. Give its level, and any sigma, as a number, "
            "or give the state=... of a run to linearise there."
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
    """`rest`, with the derivative that the implicit function theorem gives a root of `field`.

    So it moves with all that `field` closes over, and the path that led there plays no part.

    Args:
        field: Maps a tree of variables to a tree of the same size.
        rest: Variables at which that is 0.
        solve: From a linear map A and a vector b, the solution x of A x = b.
    """
    root, unravel = ravel_pytree(jax.lax.stop_gradient(rest))

    def flat_field(y: Vector) -> Vector:
        return ravel(field(unravel(y)))

    def already_solved(function: Field, guess: Vector) -> Vector:
        return guess

    def tangent_solve(linear_map: Field, target: Vector) -> Vector:
        return jax.lax.custom_linear_solve(linear_map, target, solve, transpose_solve=solve)

    return unravel(jax.lax.custom_root(flat_field, root, already_solved, tangent_solve))


def equilibrium(model: Any, flow: PyTree[Array], level: Array) -> tuple[PyTree[Array], Fault]:
    """Where the model comes to rest from `flow` at a constant level, and a fault if nowhere."""
    flat = flatten(model, flow)
    check_linearisable(flat.y.size, "Give the state=... of a run that has settled.")
    field = jax.jit(lambda y: flat.slope(y, level))
    rest, is_found = constant(lambda: _settle(field, flat.y))
    unsettled = Fault(
        ~is_found,
        "The model has no equilibrium that could be found under this input",
        "Use a weaker input, or give the state=... at which to linearise.",
    )

    # No mass moves an equilibrium. With the masses in M, rounding does not say otherwise.
    equations = inertial_slope(model, flow)

    def without_inertia(y: Vector) -> Vector:
        slope, _ = equations(y, level)
        return slope

    return flat.unravel(as_root(without_inertia, rest, _least_norm_solve)), unsettled


def _settle(field: Field, start: Vector) -> tuple[Vector, Bool[Array, ""]]:
    """A root of `field`, and whether it was found, by pseudo-transient continuation.

    That follows the flow with long, rough implicit steps, and finishes by Newton's method, which
    alone would as soon find a saddle, or stall where the slope has a dip.
    """
    eps = jnp.finfo(start.dtype).eps
    first_rates = _own_rates(field, start)
    # How large the variables are, or are about to become.
    size = jnp.maximum(abs(start), abs(field(start) / first_rates)).max()
    flowed = _follow_flow(field, start, first_rates, size)

    # A flow that runs away leaves an unstable equilibrium to be sought from the start.
    has_stayed = abs(flowed).max() < size / eps**0.5
    guess = jnp.where(has_stayed, flowed, start)

    rates = _own_rates(field, guess)
    atol: Any = eps**0.75 * (abs(guess).max() + size)
    newton = optx.Newton(rtol=0.0, atol=atol, linear_solver=lx.SVD())
    solution = optx.root_find(
        lambda y, _: field(y) / rates, newton, guess, max_steps=_MAX_NEWTON_STEPS, throw=False
    )
    root = solution.value
    return root, _is_near_rest(field, root, _own_rates(field, root), start, _ROUNDING_UNITS * eps)


def _follow_flow(field: Field, start: Vector, rates: Vector, size: Scalar) -> Vector:
    """Where implicit Euler steps from `start` come near to rest, or else where they run out."""
    import diffrax  # Not at the top: a linearisation at a given state needs no solver.

    def is_near(t: Scalar, y: Vector, args: None, **unused: Any) -> Bool[Array, ""]:
        return _is_near_rest(field, y, rates, start, _HANDOVER_DISTANCE)

    least_atol = jnp.finfo(start.dtype).eps ** 2  # The size is 0 for a model that rests at 0.
    atol = _FLOW_ATOL * size + least_atol
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: field(y)),
        diffrax.ImplicitEuler(),
        t0=0.0,
        t1=jnp.inf,
        dt0=_FLOW_FIRST_STEP / rates.max(),
        y0=start,
        stepsize_controller=diffrax.PIDController(_FLOW_RTOL, atol, norm=optx.max_norm),
        event=diffrax.Event(is_near),
        max_steps=_MAX_FLOW_STEPS,
        throw=False,
    )
    return solution.ys[0]


def _own_rates(field: Field, y: Vector) -> Vector:
    """The size of each variable's row of the Jacobian. A slope over this is a distance from rest.

    Without such a scale for each, a small mass would hide all else.
    """
    return _nonzero(abs(jax.jacfwd(field)(y)).sum(axis=1))


def _is_near_rest(
    field: Field, y: Vector, rates: Vector, start: Vector, share: Any
) -> Bool[Array, ""]:
    """Whether each variable's distance from rest is within this share of the variables' size."""
    size = jnp.maximum(abs(y), abs(start)).max()
    return (abs(field(y)) <= share * rates * size).all()


def _least_norm_solve(linear_map: Field, target: Vector) -> Vector:
    """Solve a linear system that may be singular, by least squares.

    The matrix is equilibrated first, since a small mass would look like a loss of rank.
    """
    matrix = jax.jacfwd(linear_map)(jnp.zeros_like(target))
    row_scales = _nonzero(abs(matrix).max(axis=1))
    matrix = matrix / row_scales[:, None]
    column_scales = _nonzero(abs(matrix).max(axis=0))
    scaled_solution, *_ = jnp.linalg.lstsq(matrix / column_scales, target / row_scales)
    return scaled_solution / column_scales


def _nonzero(scales: Vector) -> Vector:
    """The scales, with 1 in place of 0."""
    return jnp.where(scales > 0, scales, 1)
