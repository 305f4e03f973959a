"""A loop in JAX whose gradient takes memory that grows with the square root of its length."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

T = TypeVar("T")

# A scan of up to this length keeps all its carries for a gradient.
_MAX_FLAT_SCAN = 16


def checkpointed_scan(
    function: Callable[[T], tuple[T, Any]], carry: T, length: int
) -> tuple[T, Any]:
    """A scan whose gradient keeps about 2 √length carries, by checkpoints on two levels.

    It runs in whole groups, so it may call the function more than `length` times.
    """
    # Inside a scan, XLA cannot undo a checkpoint, so it need not be guarded against that.
    checkpoint: Any = partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    body = checkpoint(lambda carry, _: function(carry))
    if length <= _MAX_FLAT_SCAN:
        return lax.scan(body, carry, length=length)
    size = group_size(length)
    group = checkpoint(lambda carry, _: lax.scan(body, carry, length=size))
    carry, outputs = lax.scan(group, carry, length=math.ceil(length / size))
    return carry, jax.tree.map(lambda by_group: joined(by_group, length), outputs)


def group_size(length: int) -> int:
    """The length of `checkpointed_scan`'s inner scan: near √length, and if possible a divisor."""
    if length <= _MAX_FLAT_SCAN:
        return 1
    root = math.isqrt(length)
    divisors = (size for size in range(root, root // 3, -1) if length % size == 0)
    return next(divisors, root)


def joined(nested: Array, length: int) -> Array:
    """The outputs of two nested scans as one sequence, cut to a length."""
    return nested.reshape(-1, *nested.shape[2:])[:length]
