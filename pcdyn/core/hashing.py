"""Counter-based random numbers: each is a hash of the seed, the step and the unit.

They need no state and only elementwise arithmetic, so the spiking kernel can vectorise them.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

MAX_PER_STEP = 50
"""The largest mean of a Poisson count."""

# 2³² over the golden ratio, the usual constant for setting two hashes of one value apart.
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
# `largest_count` rounds a mean up to one of these, so that new rates seldom recompile.
_ROUNDED_MEANS = (0.1, 0.5, 2.5, 10, MAX_PER_STEP)
# Half the smallest draw of `uniform`, which is 2⁻³².
_LOG_NEGLIGIBLE = -33 * math.log(2)
# The Taylor series of sin(x)/x in x², which is within 10⁻⁷ up to a right angle. A call of the sine
# itself cannot be vectorised, and would take most of a noisy neuron's step.
_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(6)))


def uniform(
    seed: UInt32[Array, ""], step: Int[Array, "..."], unit: Int[Array, "..."]
) -> Float[Array, "..."]:
    """A draw above 0 and at most 1, which is the same in either precision."""
    # With only one key, two steps could give the same draws to different units.
    first_key = _mix(_mix(seed) ^ step.astype("uint32"))
    second_key = _mix(first_key + seed + _GOLDEN_RATIO)
    bits = _mix(_mix(unit.astype("uint32") ^ first_key) + second_key)

    # 31 bits fit in an int32, and the half keeps the draw above 0.
    whole = (bits >> 1).astype("int32")
    return ((whole.astype("float32") + 0.5) * 2.0**-31).astype(float)


def normal(
    seed: UInt32[Array, ""], step: Int[Array, "..."], unit: Int[Array, "..."]
) -> Float[Array, "..."]:
    """A standard normal draw, by the Box-Muller transform of two uniform ones."""
    radius = jnp.sqrt(-2 * jnp.log(uniform(seed, step, unit)))
    # Over half a turn, the sine takes each of its values once.
    angle = math.pi * (uniform(_mix(seed + _GOLDEN_RATIO), step, unit) - 0.5)
    series = 0.0
    for coefficient in _SINE_SERIES:
        series = series * angle * angle + coefficient
    return radius * angle * series


def _mix(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's 32-bit finaliser (Appleby, public domain). Each bit affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def poisson(draw: Float[Array, "..."], tails: list[Array]) -> Float[Array, "..."]:
    """A Poisson count N, by inverse transform sampling of a uniform draw.

    It is the number of k ≥ 1 with draw < P(N ≥ k). Upper tails are used since they are small for
    a small mean, where floats are finest, while P(N < k) would round to 1.
    """
    count = jnp.zeros((), "int32")
    for tail in tails:
        count += (draw < tail).astype("int32")
    return count.astype(float)


def poisson_tails(mean: Float[Array, "..."], max_count: int) -> list[Array]:
    """P(N ≥ k) for each k from 1 to `max_count`."""
    probability = jnp.exp(-mean)  # P(N = k - 1) at the start of each turn.
    tail = -jnp.expm1(-mean)  # P(N ≥ k).
    tails = []
    for k in range(1, max_count + 1):
        tails.append(tail)
        probability *= mean * (1 / k)
        # A geometric series bounds the rest of the tail, which rounding could keep above 0.
        bound = jnp.where(k + 1 > mean, probability * mean / (k + 1 - mean), 1)
        tail = jnp.minimum(tail - probability, bound)
    return tails


def largest_count(mean: float) -> int:
    """A count that no draw of `poisson` exceeds, for a mean of up to `mean`."""
    rounded = next((x for x in _ROUNDED_MEANS if mean <= x), MAX_PER_STEP)
    count = math.ceil(rounded)
    while _log_probability(count + 1, rounded) >= _LOG_NEGLIGIBLE:
        count += 1
    return count


def _log_probability(count: int, mean: float) -> float:
    return count * math.log(mean) - mean - math.lgamma(count + 1)
