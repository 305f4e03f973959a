"""Arguments that are whole numbers: counts, shapes and seeds."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced

MAX_UNITS = 50_000_000
"""The most units in a layer or a population, so that a slip is refused before it fills memory."""

_MAX_INT32 = 2**31 - 1
_MAX_UINT32 = 2**32 - 1


def as_count(value: Any, name: str, least: int = 1, most: int = _MAX_INT32) -> int:
    """A whole number from `least` to `most`. `name` is what an error calls it."""
    if not (_is_integer(value) and least <= int(value) <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def _is_integer(value: Any) -> bool:
    """Whether this is one integer of Python, NumPy or JAX. A Boolean is not."""
    if type(value) is int:
        return True
    if not hasattr(value, "__index__") or np.ndim(value):
        return False
    return np.asarray(value).dtype.kind in "iu"


def as_size(size: Any) -> int:
    """The number of units along one axis."""
    return as_count(size, "size", most=MAX_UNITS)


def as_shape(size: Any) -> tuple[int, ...]:
    """The shape of a layer or a population, from one number or several."""
    lengths = size if np.iterable(size) else (size,)
    shape = tuple(as_size(length) for length in lengths)
    if math.prod(shape) > MAX_UNITS:
        raise InputError(f"The shape {shape} has over {MAX_UNITS:,} units. Use a smaller one.")
    return shape


def as_seed(seed: Any) -> Int[Array, ""]:
    """A seed as an array, so that changing it does not recompile."""
    if is_traced(seed):
        return jnp.asarray(seed, "uint32")
    checked = as_count(seed, "A seed", least=0, most=_MAX_UINT32)
    return jax.device_put(np.uint32(checked))


def seed_for(seed: Int[Array, ""], name: str | None) -> Int[Array, ""]:
    """The seed of a named target's own draws, so that one seed gives two targets different ones."""
    if name is None:
        return seed
    # Python's `hash` of a string differs between processes, and a checksum does not.
    return seed ^ np.uint32(zlib.crc32(name.encode()))
