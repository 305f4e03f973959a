"""Unconstrained coordinates for parameters, derived from their domains."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.parameters import Domain


def moved(start: Float[Array, "..."], z: Float[Array, "..."], domain: Domain) -> Array:
    """The value at coordinate `z`: `start` at 0, and inside the domain for any finite `z`.

    A step of 1 is a large change on the parameter's own scale, such as a factor e for a mass. A
    value that starts on a bound is reflected there, so that it can leave it.
    """
    low, high = domain.low, domain.high
    if low == -math.inf and high == math.inf:
        return start + jnp.where(start == 0, 1, abs(start)) * jnp.sinh(z)
    if low == -math.inf:
        return -moved(-start, -z, Domain(low=-high))
    reflected = jnp.sinh(jnp.where(z < 0, -z, z))
    if high == math.inf:
        return low + jnp.where(start > low, (start - low) * jnp.exp(z), reflected)
    share = (start - low) / (high - low)
    inside = (share > 0) & (share < 1)
    odds = jax.scipy.special.logit(jnp.where(inside, share, 0.5))
    share = jnp.where(
        inside, jax.nn.sigmoid(odds + z), share + (1 - 2 * share) * jnp.tanh(reflected)
    )
    return low + (high - low) * share
