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


def as_count(value: Any, name: str, least: int = 1, most: int = 2**31 - 1) -> int:
    """A whole number from `least` to `most`."""
    whole = type(value) is int or (
        hasattr(value, "__index__") and not np.ndim(value) and np.asarray(value).dtype.kind in "iu"
    )
    if not whole or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def as_size(size: Any) -> int:
    """The number of units along one axis."""
    return as_count(size, "size", most=MAX_UNITS)


def as_shape(size: Any) -> tuple[int, ...]:
    """The shape of a layer or a population, from one number or several."""
    shape = tuple(map(as_size, size if np.iterable(size) else (size,)))
    if math.prod(shape) > MAX_UNITS:
        raise InputError(f"The shape {shape} has over {MAX_UNITS:,} units. Use a smaller one.")
    return shape


def as_seed(seed: Any) -> Int[Array, ""]:
    """A seed as an array, so that changing it does not recompile."""
    if is_traced(seed):
        return jnp.asarray(seed, "uint32")
    return jax.device_put(np.uint32(as_count(seed, "A seed", least=0, most=2**32 - 1)))


def stream(seed: Int[Array, ""], name: str | None) -> Int[Array, ""]:
    """The seed of a target's own random draws, so that equal seeds on two targets differ."""
    return seed if name is None else seed ^ np.uint32(zlib.crc32(name.encode()))
