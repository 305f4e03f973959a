"""Local probes of a layer's prediction and prior, which may be any function of the user's."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.predictive.inference.vectors import Scalar, dot
from pcdyn.predictive.layers import AbstractLayer, Units


def prediction_slope(layer: AbstractLayer, state: Units) -> Units:
    """For each unit, the slope along it of a weighted sum of all that the layer predicts.

    It is 0 only where no prediction changes, since the weights are too irregular to cancel.
    """

    def weighted_sum(state: Units) -> Scalar:
        terms = [jnp.sum(x * irregular_numbers(jnp.shape(x))) for x in layer.predictions(state)]
        return sum(terms, jnp.zeros(()))

    return jax.grad(weighted_sum)(state)


def prior_curvature(layer: AbstractLayer, state: Units, direction: Units) -> Scalar:
    """The second derivative of a layer's prior along a direction, or 0 if that is negative."""
    _, slope_change = jax.jvp(jax.grad(layer.prior_energy), (state,), (direction,))
    # A prior with a cusp has no finite curvature there.
    curvature = jnp.nan_to_num(dot(direction, slope_change), posinf=0)
    return jnp.maximum(curvature, 0)


def irregular_numbers(shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Fixed numbers from 1 to 2 that never repeat, in the place of random ones."""
    return 1.5 + 0.5 * jnp.cos(jnp.arange(math.prod(shape), dtype=float)).reshape(shape)
