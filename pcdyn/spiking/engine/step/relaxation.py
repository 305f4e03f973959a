"""The exponential Euler step, for a variable whose rate is linear in itself, or nearly so.

With ẋ = a + b x, a step of h moves x by h ẋ / `inverse_mean_decay`(−b h).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.spiking.engine.step.stages import broadcast


def relaxed_change(rate: Callable[[Array], Any], value: Array, step: float) -> Array:
    """How far a variable moves in a step. It never overshoots, however fast it relaxes."""
    exponent = -step * slope_of(rate, value)
    # The approximation holds only for a decay. Growth takes a plain Euler step, and so does an
    # infinite slope, such as a square root's at 0, which would hold the variable there.
    is_decay = (exponent > 0) & (exponent < jnp.inf)
    slowing = inverse_mean_decay(jnp.where(is_decay, exponent, 0))
    # As a factor of its own, this is worked out once if it is the same at every place.
    return rate(value) * (step / slowing)


def slope_of(function: Callable[[Array], Any], x: Array) -> Array:
    """The derivative of an elementwise function."""

    def value(x: Array) -> Array:
        return broadcast(jnp.asarray(function(x), float), x.shape)

    _, slope = jax.jvp(value, (x,), (jnp.ones_like(x),))
    return slope


def inverse_mean_decay(x: Array) -> Array:
    """x / (1 − exp(−x)), to 10⁻⁶ at x = 0.01, and to 0.15 % at any x above 0.

    An exponential would double the time of the kernel's loop over neurons. The function starts
    as 1 + x/2 + x²/12 and tends to x. Its cubic here is a minimax fit, and it is never below x, so
    that a step never overshoots.
    """
    cubic = 1 + x * (1 / 2 + x * (0.0892 - 0.00552 * x))
    return jnp.where(cubic > x, cubic, x)
