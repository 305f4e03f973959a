"""A function that NumPy computes with its gradient, as one that JAX can compile and differentiate.

optax's line searches call their objective from compiled loops. The function reaches them as a
number, so their code is compiled once for any objective of the same size.

A callback may occupy one of XLA's threads, and the function's own compiled code may need another.
So callbacks that run side by side can deadlock, by occupying them all.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

WithGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

_LENT: dict[int, WithGradient] = {}
_TICKETS = itertools.count()


@contextlib.contextmanager
def lent(function: WithGradient) -> Iterator[np.ndarray]:
    """A ticket by which `host_value` finds the function, for as long as the block lasts."""
    ticket = next(_TICKETS)
    _LENT[ticket] = function
    try:
        yield np.array(ticket, np.int32)
    finally:
        del _LENT[ticket]


@jax.custom_jvp
def host_value(ticket: ArrayLike, point: Float[Array, " values"]) -> Float[Array, ""]:
    """The value of the function that was lent under this ticket. It needs float64."""
    return _value_and_gradient(ticket, point)[0]


@host_value.defjvp
def _host_value_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, gradient = _value_and_gradient(*primals)
    return value, gradient @ tangents[1]


def _value_and_gradient(ticket: ArrayLike, point: Array) -> tuple[Array, Array]:
    # A callback may run on a thread for which float64 is off, and JAX would round its numbers. So
    # each one travels as two 32-bit words.
    words = jax.lax.bitcast_convert_type(point, jnp.uint32)
    shape = jax.ShapeDtypeStruct((1 + len(point), 2), jnp.uint32)
    answer = jax.pure_callback(_answer, shape, ticket, words, vmap_method="sequential")
    numbers = jax.lax.bitcast_convert_type(answer, jnp.float64)
    return numbers[0], numbers[1:]


def _answer(ticket: Array, words: Array) -> np.ndarray:
    point = np.array(words).view(np.float64).ravel()
    value, gradient = _LENT[int(ticket)](point)
    return np.append(value, gradient).view(np.uint32).reshape(-1, 2)
