"""Random numbers from a hash of the seed, the step and the unit, which a kernel can vectorise."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

MAX_PER_STEP = 50
"""The largest mean of a Poisson count."""


def uniform(
    seed: UInt32[Array, ""], step: Int[Array, "..."], unit: Int[Array, "..."]
) -> Float[Array, "..."]:
    """A draw above 0 and at most 1, which is the same in either precision."""
    first = _mixed(_mixed(seed) ^ step.astype("uint32"))
    second = _mixed(first + seed + np.uint32(0x9E3779B9))
    bits = _mixed(_mixed(unit.astype("uint32") ^ first) + second) >> 1
    return ((bits.astype("int32").astype("float32") + 0.5) * 2.0**-31).astype(float)


def _mixed(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    # The constants of MurmurHash3's finaliser (Appleby, public domain).
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def poisson(draw: Float[Array, "..."], mean: Float[Array, "..."], most: int) -> Float[Array, "..."]:
    """The count, up to `most`, whose upper tail holds a uniform draw.

    Counting from the top keeps small means accurate.
    """
    mass, tail, count = jnp.exp(-mean), -jnp.expm1(-mean), jnp.zeros((), "int32")
    for k in range(1, most + 1):
        count += draw < tail
        mass *= mean * (1 / k)
        # A geometric series bounds the rest, which rounding could otherwise keep above 0.
        rest = jnp.where(k + 1 > mean, mass * mean / (k + 1 - mean), 1)
        tail = jnp.minimum(tail - mass, rest)
    return count.astype(float)


def largest_count(mean: float) -> int:
    """A count that no draw exceeds. It takes few values, so that new rates seldom recompile."""
    mean = next(x for x in (0.1, 2.5, 10, MAX_PER_STEP) if mean <= x or x == MAX_PER_STEP)
    log_mass = lambda k: k * math.log(mean) - mean - math.lgamma(k + 1)  # noqa: E731
    return next(k for k in range(math.ceil(mean), 200) if log_mass(k + 1) < -33 * math.log(2))
