"""What an implicit step needs from a model: how stiff it is, and a solve with its Jacobian."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.flat import Field, Flat, Scalar, Vector
from pcdyn.core.model import AbstractModel

MAX_DENSE_VARIABLES = 32


class AbstractDampedModel(AbstractModel):
    """A model whose friction can be stepped implicitly at any width, without a Jacobian."""

    @abc.abstractmethod
    def fastest_decay(self) -> Scalar:
        """The highest rate at which friction slows a variable."""

    @abc.abstractmethod
    def coast(self, flow: PyTree[Array], dt: Scalar) -> PyTree[Array]:
        """One implicit Euler step with friction and no force. It is linear in `flow`."""


class Stiffness(NamedTuple):
    """A model's fast dynamics, for a matrix A that is its Jacobian or the stiff part of it.

    Attributes:
        rate: The fastest decay of any variable at the start.
        resolvent: Given the vector field and a point, a function from dt to the map (1 − dt A)⁻¹.
    """

    rate: Scalar
    resolvent: Callable[[Field, Vector], Callable[[Scalar], Field]]


def stiffness(model: AbstractModel, flat: Flat, level: Any) -> Stiffness | None:
    """The full Jacobian of a small model, the friction of a wide one, or None."""
    start, unravel, slope = flat
    if start.size <= MAX_DENSE_VARIABLES:
        return Stiffness(
            jnp.max(-jnp.diag(jax.jacfwd(slope)(start, level)), initial=0), _dense_resolvent
        )
    if isinstance(model, AbstractDampedModel):

        def coasting(dt: Scalar) -> Field:
            return lambda y: ravel_pytree(model.coast(unravel(y), dt))[0]

        return Stiffness(model.fastest_decay(), lambda field, y: coasting)
    return None


def _dense_resolvent(field: Field, y: Vector) -> Callable[[Scalar], Field]:
    jacobian = jax.jacfwd(field)(y)

    def at(dt: Scalar) -> Field:
        inverse = _invert(jnp.eye(y.size) - dt * jacobian)
        return lambda change: jnp.sum(inverse * change, axis=1)

    return at


def _invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Gauss-Jordan elimination, since a call to LAPACK would keep the loop from being fused.

    It needs no pivoting here: a bad pivot spoils only one step, which is then retried shorter.
    """
    size = len(matrix)

    def eliminate(index: Any, rows: Array) -> Array:
        pivot = rows[index] / rows[index, index]
        is_pivot = (jnp.arange(size) == index)[:, None]
        return jnp.where(is_pivot, pivot, rows - rows[:, index, None] * pivot)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]
