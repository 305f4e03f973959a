"""Unconstrained coordinates for parameters, derived from their domains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Coordinates(NamedTuple):
    """Starting values, and the ends of the domain of each."""

    start: Any
    low: Any
    high: Any

    def values(self, z: Any) -> Any:
        """The values at `z`: `start` at 0, and inside the domain for any finite `z`.

        A step of 1 is a large change on a value's own scale, such as a factor e for a mass. One
        that starts on a bound has no such scale, and stays there until `z` leads inwards.
        """
        start, low, high = self
        below, above = start - low, high - start
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        room = jnp.where(has_low, below, 1), jnp.where(has_high, above, 1)
        odds = room[1] + room[0] * jnp.exp(z)
        logistic = room[0] * room[1] * jnp.expm1(z) / jnp.where(odds > 0, odds, 1)
        on_bound = (below == 0) | (above == 0)
        change = jnp.select(
            [on_bound | ~(has_low | has_high), has_low & has_high, has_low],
            [jnp.where(on_bound | (start == 0), 1, abs(start)) * jnp.sinh(z), logistic, 0],
            -room[1] * jnp.expm1(-z),
        )
        # From the bound, a value keeps its digits as it falls by many factors.
        value = jnp.where(
            has_low & ~has_high & ~on_bound, low + room[0] * jnp.exp(z), start + change
        )
        return jnp.where(value < low, low, jnp.where(value > high, high, value))

    def scales(self, z: Any) -> Any:
        """How fast each value moves with its coordinate."""
        return jax.jvp(self.values, (z,), (jnp.ones_like(z),))[1]
