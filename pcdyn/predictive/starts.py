"""Moving a start off 0, where a prediction such as ReLU's or u² passes no force back."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.predictive.layers import AbstractLayer, Units

SAMPLES = "samples"
"""The name of the axis along which `vmap` relaxes a batch."""

# In units of sigma, if that is below 1. Much nearer to a saddle, relaxation is slow to leave it.
NUDGE = 0.1


def nudged(layer: AbstractLayer, state: Units) -> Units:
    """A layer's start, with a small step for each unit at 0 on which its prediction has no slope.

    No error could ever move such a unit, although 0 is seldom a minimum of F. It would look
    converged, and the weights on both sides of it would learn nothing.
    """
    if layer.is_elementwise or layer.below == ():
        return state
    # Exact zeros are rare once there are data or biases, so the whole batch usually skips this.
    has_zero = jax.lax.pmax((state == 0).any().astype(int), SAMPLES) > 0
    step = jax.lax.cond(has_zero, lambda: _step(layer, state), lambda: jnp.zeros_like(state))
    return state + step


def _step(layer: AbstractLayer, state: Units) -> Units:
    size = NUDGE * jnp.minimum(jax.lax.stop_gradient(layer.sigma).min(), 1)
    # Unequal steps also leave saddles that are symmetric in two units.
    step = (state == 0) * size * _irregular(state.shape)
    points = jnp.stack([state, state + step, state - step])
    here, above, below = jax.vmap(lambda point: _has_slope(layer, point))(points)
    # A unit with no slope on either side plays no part in the prediction, and stays.
    return jnp.select([here, above, below], [0, step, -step])


def _has_slope(layer: AbstractLayer, state: Units) -> Bool[Array, "*units"]:
    """For each unit, whether any prediction changes along it. A slope of NaN counts as none."""

    def summed(state: Units) -> Float[Array, ""]:
        terms = [jnp.sum(x * _irregular(jnp.shape(x))) for x in layer.predictions(state)]
        return jnp.stack(terms).sum()

    return abs(jax.grad(summed)(state)) > 0


def _irregular(shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Numbers from 1 to 2 with no pattern, so that weighted slopes do not cancel."""
    return 1.5 + 0.5 * jnp.cos(jnp.arange(math.prod(shape), dtype=float)).reshape(shape)
