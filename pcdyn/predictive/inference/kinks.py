"""Kinks of F where a unit is 0, as ReLU and the prior |u| make them.

A minimum often lies on such a kink. The force does not vanish there: it points towards the kink
from both sides. So these functions treat kinks as orthant-wise methods for L1 penalties do. A
step stops each unit at its kink, and a unit on a kink feels only a force that leads away from it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.predictive.inference.slopes import prediction_slope
from pcdyn.predictive.inference.vectors import float_info
from pcdyn.predictive.layers import AbstractLayer, Units

PerUnit = Any
"""A value for each unit: an array for one layer, or a dictionary of arrays for several."""
Kinks = PerUnit
"""True for each unit with a kink at 0."""

# Slopes that differ by less than this share of the largest are the same, but for rounding.
_SLOPE_TOLERANCE = 1e-4


class OneSidedForces(NamedTuple):
    """The forces with each unit on a kink just above it, and just below. Others feel the same."""

    above: PerUnit
    below: PerUnit

    def steepest(self) -> PerUnit:
        """The force down the steeper side, which is 0 where both sides lead back to the kink."""

        def steeper(above: Array, below: Array) -> Array:
            rising = jnp.maximum(above, 0)
            falling = jnp.minimum(below, 0)
            downhill = jnp.where(rising >= -falling, rising, falling)
            # Off a kink these agree, but a maximum would halve the derivative of a force of 0.
            return jnp.where(above == below, above, downhill)

        return jax.tree.map(steeper, self.above, self.below)

    def on_side(self, side: PerUnit) -> PerUnit:
        """For each unit, the force above its kink if `side` is positive, and else that below."""

        def chosen(side: Array, above: Array, below: Array) -> Array:
            return jnp.where(side > 0, above, below)

        return jax.tree.map(chosen, side, self.above, self.below)


def find_kinks(layers: Mapping[str, AbstractLayer]) -> dict[str, Array]:
    """For each layer, True for the units at whose 0 the free energy has a kink."""
    return {name: _kinks_of(layer) for name, layer in layers.items()}


def _kinks_of(layer: AbstractLayer) -> Bool[Array, "*units"]:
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
    largest = jnp.maximum(abs(above), abs(below)).max()
    tolerance = _SLOPE_TOLERANCE * largest + _offset() ** 0.5

    if_independent = jnp.where(is_even, above, below)
    follows_axes = (abs(alternating - if_independent) <= tolerance).all()
    return follows_axes & (abs(above - below) > tolerance)


def has_kinks(kinks: Kinks) -> Bool[Array, ""]:
    """Whether any unit has a kink. It is the same for all samples, so a `cond` can skip work."""
    return jnp.array([x.any() for x in jax.tree.leaves(kinks)], bool).any()


def on_kinks(kinks: Kinks, states: PerUnit) -> PerUnit:
    """True for each unit that is exactly on its kink."""
    return jax.tree.map(lambda has_kink, state: has_kink & (state == 0), kinks, states)


def beside_kinks(kinks: Kinks, states: PerUnit, side: PerUnit) -> PerUnit:
    """The states, with each unit on a kink just above it if `side` is positive, and else below."""

    def beside(is_on_kink: Array, state: Array, side: Array) -> Array:
        offset = jnp.where(side > 0, _offset(), -_offset())
        return jnp.where(is_on_kink, offset, state)

    return jax.tree.map(beside, on_kinks(kinks, states), states, side)


def one_sided_forces(
    force: Callable[[PerUnit], PerUnit], kinks: Kinks, states: PerUnit
) -> OneSidedForces:
    """Evaluate ``force(states)`` on both sides of the kinks, or just once if there are none."""

    def force_on(side: float) -> PerUnit:
        sides = jax.tree.map(lambda _: side, states)
        return force(beside_kinks(kinks, states, sides))

    above = force_on(1.0)
    below = jax.lax.cond(has_kinks(kinks), lambda: force_on(-1.0), lambda: above)
    return OneSidedForces(above, below)


def stopped_at_kinks(kinks: Kinks, start: PerUnit, end: PerUnit) -> PerUnit:
    """The end of a step, with each unit that would cross its kink left on it."""

    def stopped(has_kink: Array, start: Array, end: Array) -> Array:
        crosses = jnp.sign(start) * jnp.sign(end) < 0
        return jnp.where(has_kink & crosses, 0, end)

    return jax.tree.map(stopped, kinks, start, end)


def _offset() -> float:
    """A distance from 0 that rounding loses in any sum, and that survives being multiplied."""
    return float(float_info().tiny) ** 0.5
