"""Lets compiled code use a function that NumPy computes with its gradient.

NumPyro's sampler and optax's line searches call their objective from compiled loops. A callback
cannot answer them: it holds one of XLA's threads, and would wait for ever for another on which to
run the model. So the loop reads a table of answers. Where one is missing, it only notes the point.
That is then computed outside, and the loop runs again, which takes it one answer further.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

T = TypeVar("T")
WithGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

# By ticket, the first point that a run has missed. A run that misses none has no entry.
_MISSED: dict[int, np.ndarray] = {}
_TICKETS = itertools.count()


class Answers(NamedTuple):
    """The function at the points that have been asked for, in the first `filled` rows.

    A point is held as two 32-bit words for each number. Those compare equal even for NaN, and pass
    whole through a callback on a thread for which float64 is off.
    """

    ticket: Int[ArrayLike, ""]
    filled: Int[ArrayLike, ""]
    points: UInt32[np.ndarray, "rows values 2"]
    results: Float[np.ndarray, "rows 1+values"]


def replayed(compiled: Callable[[Answers], T], function: WithGradient, size: int, rows: int) -> T:
    """The result of compiled code that reads a function by `look_up`. It needs float64.

    Args:
        compiled: It must do the same each time that it gets the same answers.
        function: The value and the gradient at a point.
        size: The number of values in a point.
        rows: How many points it is expected to ask for at most. More are compiled for anew.
    """
    ticket = next(_TICKETS) % 2**31
    points = np.zeros((rows, size, 2), np.uint32)
    results = np.zeros((rows, 1 + size))
    filled = 0
    while True:
        result = jax.block_until_ready(
            compiled(Answers(np.int32(ticket), np.int32(filled), points, results))
        )
        missed = _MISSED.pop(ticket, None)
        if missed is None:
            return result

        if filled == len(points):
            points = np.concatenate([points, points])
            results = np.concatenate([results, results])
        points[filled] = missed
        results[filled] = np.append(*function(missed.view(np.float64).ravel()))
        filled += 1


@jax.custom_jvp
def look_up(answers: Answers, point: Float[Array, " values"]) -> Float[Array, ""]:
    """The function's value. It is infinite where it is not known yet."""
    return _value_and_gradient(answers, point)[0]


@look_up.defjvp
def _look_up_jvp(
    primals: tuple[Answers, Array], tangents: tuple[Answers, Array]
) -> tuple[Array, Array]:
    result = _value_and_gradient(*primals)
    return result[0], result[1:] @ tangents[1]


def _value_and_gradient(answers: Answers, point: Array) -> Float[Array, " 1+values"]:
    words = jax.lax.bitcast_convert_type(point, jnp.uint32)
    is_filled = jnp.arange(len(answers.points)) < answers.filled
    is_match = is_filled & (words == answers.points).all(axis=(1, 2))

    def known() -> Array:
        return jnp.asarray(answers.results)[is_match.argmax()]

    def unknown() -> Array:
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        infinity = jax.pure_callback(_note, shape, answers.ticket, words)
        return jnp.append(infinity, jnp.zeros_like(point))

    return jax.lax.cond(is_match.any(), known, unknown)


def _note(ticket: Array, words: Array) -> np.float32:
    _MISSED.setdefault(int(ticket), np.array(words))
    return np.float32(np.inf)
