"""Kinks of F where a unit is 0, as ReLU and the prior |u| make them.

A minimum often lies on such a kink. The force does not vanish there: it points towards the kink
from both sides. So these functions treat kinks as orthant-wise methods for L1 penalties do. A
step stops each unit at its kink, and a unit on a kink feels only a force that leads away from it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.predictive.layers import AbstractLayer, Units
from pcdyn.predictive.starts import prediction_slope

Kinks = Any
"""True for each unit with a kink at 0: an array for one layer, or a dictionary for several."""

# Slopes that differ by less than this share of the largest are the same, but for rounding.
_SLOPE_TOLERANCE = 1e-4


class OneSidedForces(NamedTuple):
    """The forces with each unit on a kink just above it, and just below. Others feel the same."""

    above: Any
    below: Any

    def steepest(self) -> Any:
        """The force down the steeper side, which is 0 where both sides lead back to the kink."""

        def steeper(above: Array, below: Array) -> Array:
            rising = jnp.maximum(above, 0)
            falling = jnp.minimum(below, 0)
            downhill = jnp.where(rising >= -falling, rising, falling)
            # Off a kink these agree, but a maximum would halve the derivative of a force of 0.
            return jnp.where(above == below, above, downhill)

        return jax.tree.map(steeper, self.above, self.below)

    def on_side(self, side: Any) -> Any:
        """For each unit, the force above its kink if `side` is positive, and else that below."""
        return jax.tree.map(lambda x, above, below: jnp.where(x > 0, above, below), side, *self)


def find_kinks(layer: AbstractLayer) -> Bool[Array, "*units"]:
    """The units along which the slope of a layer's prediction or prior jumps at 0.

    It finds none if one unit's slope depends on which side of 0 another is, as in relu(u @ w).
    Those kinks do not follow the axes, so a test along each axis would not prove a minimum.
    """
    if layer.is_elementwise:
        return jnp.zeros(layer.size, bool)

    def slope(state: Units) -> Units:
        return prediction_slope(layer, state) + jax.grad(layer.prior_energy)(state)

    offsets = jnp.full(layer.size, _offset())
    is_even = jnp.arange(offsets.size).reshape(layer.size) % 2 == 0
    points = jnp.stack([offsets, -offsets, jnp.where(is_even, offsets, -offsets)])
    above, below, alternating = jax.vmap(slope)(points)

    # A smooth slope changes by about the offset, which is far less than its square root.
    tolerance = _SLOPE_TOLERANCE * jnp.maximum(abs(above), abs(below)).max() + _offset() ** 0.5
    follows_axes = (abs(alternating - jnp.where(is_even, above, below)) <= tolerance).all()
    return follows_axes & (abs(above - below) > tolerance)


def has_kinks(kinks: Kinks) -> Bool[Array, ""]:
    """Whether any unit has a kink. It is the same for all samples, so a `cond` can skip work."""
    return jnp.array([x.any() for x in jax.tree.leaves(kinks)], bool).any()


def on_kinks(kinks: Kinks, states: Any) -> Any:
    """True for each unit that is exactly on its kink."""
    return jax.tree.map(lambda has_kink, state: has_kink & (state == 0), kinks, states)


def beside_kinks(kinks: Kinks, states: Any, side: Any) -> Any:
    """The states, with each unit on a kink just above it if `side` is positive, and else below."""

    def beside(is_on_kink: Array, state: Array, side: Array) -> Array:
        return jnp.where(is_on_kink, jnp.where(side > 0, _offset(), -_offset()), state)

    return jax.tree.map(beside, on_kinks(kinks, states), states, side)


def one_sided_forces(force: Callable[[Any], Any], kinks: Kinks, states: Any) -> OneSidedForces:
    """Evaluate ``force(states)`` on both sides of the kinks, or just once if there are none."""

    def force_on(side: float) -> Any:
        return force(beside_kinks(kinks, states, jax.tree.map(lambda _: side, states)))

    above = force_on(1.0)
    below = jax.lax.cond(has_kinks(kinks), lambda: force_on(-1.0), lambda: above)
    return OneSidedForces(above, below)


def stopped_at_kinks(kinks: Kinks, start: Any, end: Any) -> Any:
    """The end of a step, with each unit that would cross its kink left on it."""

    def stopped(has_kink: Array, start: Array, end: Array) -> Array:
        crosses = jnp.sign(start) * jnp.sign(end) < 0
        return jnp.where(has_kink & crosses, 0, end)

    return jax.tree.map(stopped, kinks, start, end)


def _offset() -> float:
    """A distance from 0 that rounding loses in any sum, and that survives being multiplied."""
    return float(jnp.finfo(jnp.result_type(float)).tiny) ** 0.5
