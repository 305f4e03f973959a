"""Dither, which keeps slow variables moving in float32.

A leak of 10⁷ ms changes its variable by a part in 10⁸ in each step. That is less than the *gap*
between two float32 numbers (one unit in the last place), so the sum rounds back to where it was.
With noise of one gap's width added first, the sum rounds up or down in the right proportion: this
is stochastic rounding.

Unlike a compensated sum, it needs no second array in the state, so it can be switched on by a
parameter's value. The noise depends only on the step's number, so a split run equals the whole.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

# A change of this many gaps in a step is rounded by at most 0.05 %, and needs no dither.
_MIN_GAPS = 1024
# 2³² over the golden ratio, as a signed integer.
_GOLDEN_STEP = -1640531527


class Dither(NamedTuple):
    """A step's noise, and whether some variables need it. The kernel leaves it out if not."""

    noise: Float[Array, ""]
    is_needed: Bool[Array, ""]


def is_slow(share: ArrayLike) -> Bool[Array, "..."]:
    """Whether rounding would bias a variable that relaxes by this share in each step."""
    return jnp.abs(share) < _MIN_GAPS * jnp.finfo(jnp.result_type(float)).eps


@jax.jit  # So that it is traced once, and not for each variable.
def dither_at(step: Int[Array, ""]) -> Float[Array, ""]:
    """This step's noise, from −1/2 to 1/2.

    Multiples of the golden ratio fill that range far more evenly than random draws do. So the
    error of a slow variable stays at a few gaps, however long the run.
    """
    wrapped = step * jnp.int32(_GOLDEN_STEP)  # Overflow drops the whole part of the multiple.
    return wrapped.astype(float) * 2.0**-32


def dithered(change: Array, value: Array, noise: Array | None) -> Array:
    """A change that is about to be added to `value`, with `noise` gaps added, unless it is None."""
    return change if noise is None else _with_noise(change, value, noise)


def where_needed(dither: Dither | None, change: Array, value: Array) -> Array:
    """As `dithered`, but the change stays exact unless `dither.is_needed`."""
    if dither is None:
        return change
    return jnp.where(dither.is_needed, _with_noise(change, value, dither.noise), change)


@jax.custom_jvp
@jax.jit
def _with_noise(change: Array, value: Array, noise: Array) -> Array:
    """Add `noise` times the gap between the floats at `value`. A change of 0 stays 0."""
    size = abs(value)
    eps = float(jnp.finfo(size.dtype).eps)
    # This adds between half a gap and a whole one, and so rounds to the next number up.
    gap = (size + size * (eps / 2 * (1 + eps))) - size
    noisy = change + noise * gap

    # Below a power of two the floats are twice as close. Noise that reversed a change would there
    # round the wrong way, and could trap the variable. So it may at most cancel the change.
    lowest = jnp.where(change < 0, -jnp.inf, 0)
    highest = jnp.where(change > 0, jnp.inf, 0)
    # The kernel's `clip` takes longer, since it must handle NaN in any of its arguments.
    noisy = jnp.where(noisy < lowest, lowest, noisy)
    return jnp.where(noisy > highest, highest, noisy)


@_with_noise.defjvp
def _as_without_noise(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    noisy = _with_noise(*primals)
    return noisy, jnp.broadcast_to(tangents[0], noisy.shape)
