"""Moving a start off 0, where a prediction such as ReLU's or u² passes no force back."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.predictive.layers import AbstractLayer, Units

SAMPLES = "samples"
"""The name of the axis along which `vmap` relaxes a batch."""

# In units of sigma, if that is below 1. Much nearer to a saddle, relaxation is slow to leave it.
NUDGE = 0.1


class Nudge(NamedTuple):
    """The step that each unit of a layer takes from its start, which for most is 0."""

    step: Units
    is_reversible: Bool[Array, "*units"]
    """Where the opposite step would find a slope too, as with u³ and unlike ReLU."""


def nudge(layer: AbstractLayer, state: Units) -> Nudge:
    """A small step for each unit at 0 on which the layer's prediction has no slope.

    No error could ever move such a unit, although 0 is seldom a minimum of F. It would look
    converged, and the weights on both sides of it would learn nothing.
    """
    no_nudge = Nudge(jnp.zeros_like(state), jnp.zeros(state.shape, bool))
    # Exact zeros are rare once there are data or biases, so the whole batch usually skips this.
    return jax.lax.cond(any_in_batch(state == 0), lambda: _to_slope(layer, state), lambda: no_nudge)


def may_be_flat(layer: AbstractLayer) -> bool:
    """Whether a layer's prediction could lack a slope at 0 and have one beside it."""
    return not layer.is_elementwise and layer.below != ()


def any_in_batch(flags: Any) -> Bool[Array, ""]:
    """Whether a pytree of flags has one set in any sample.

    `vmap` runs both branches of a `cond` whose condition differs between samples. This does not.
    """
    in_sample = jnp.array([x.any() for x in jax.tree.leaves(flags)]).any()
    return jax.lax.pmax(in_sample.astype(int), SAMPLES) > 0


def prediction_slope(layer: AbstractLayer, state: Units) -> Units:
    """For each unit, the slope along it of a weighted sum of all that the layer predicts."""

    def weighted_sum(state: Units) -> Float[Array, ""]:
        terms = [jnp.sum(x * _irregular(jnp.shape(x))) for x in layer.predictions(state)]
        return sum(terms, jnp.zeros(()))

    return jax.grad(weighted_sum)(state)


def _to_slope(layer: AbstractLayer, state: Units) -> Nudge:
    size = NUDGE * jnp.minimum(jax.lax.stop_gradient(layer.sigma).min(), 1)
    # Unequal steps also leave saddles that are symmetric in two units.
    step = jnp.where(state == 0, size * _irregular(state.shape), 0)

    points = jnp.stack([state, state + step, state - step])
    slopes = jax.vmap(lambda point: prediction_slope(layer, point))(points)
    # A slope of NaN counts as none.
    slopes_here, slopes_above, slopes_below = abs(slopes) > 0

    # A unit with no slope on either side plays no part in the prediction, and stays.
    step = jnp.select([slopes_here, slopes_above, slopes_below], [0, step, -step])
    return Nudge(step, is_reversible=~slopes_here & slopes_above & slopes_below)


def _irregular(shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Numbers from 1 to 2 with no pattern, so that weighted slopes do not cancel."""
    return 1.5 + 0.5 * jnp.cos(jnp.arange(math.prod(shape), dtype=float)).reshape(shape)
