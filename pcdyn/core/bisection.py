"""Binary search in compiled code, over lists whose length is a power of two."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int


def padded_length(length: int) -> int:
    """The smallest power of two, from 2 on, that holds this many items."""
    return 1 << max(length - 1, 1).bit_length()


def count_leading(length: int, holds: Callable[[Array], Array]) -> Int[Array, ""]:
    """For how many indices `holds` is true, if it is true up to some index and false after.

    Unlike `jnp.searchsorted`, it needs no array of the values: it works out those that it visits.
    """

    def halve(level: Array, count: Array) -> Array:
        """`count` indices are known to hold. Try half as many more as at the level before."""
        candidate = count + (jnp.int32(length) >> level.astype("int32"))
        return jnp.where(holds(candidate - 1), candidate, count)

    count = lax.fori_loop(1, length.bit_length(), halve, jnp.int32(0))
    # The halves add up to length - 1, which leaves one index to test.
    return jnp.where(holds(count), count + 1, count)


def count_below(ordered: Int[Array, " n"], value: ArrayLike) -> Int[Array, ""]:
    """How many items of a sorted list are less than `value`."""
    return count_leading(len(ordered), lambda index: ordered[index] < value)
