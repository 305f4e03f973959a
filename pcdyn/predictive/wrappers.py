"""Layers with one thing changed, so that the hierarchy's own free energy serves every purpose.

Users subclass both layers and hierarchies. Swapping a wrapper in for a layer lets clamping,
cross-entropies and delayed errors go through their code, where a second F of ours would bypass it.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.predictive.layers import AbstractLayer, Below, Terms, Units


class LayerWrapper(eqx.Module):
    """Acts as its `layer`, except in the methods that a subclass defines."""

    layer: "AbstractLayer | LayerWrapper"

    # A forwarded method is bound to the inner layer, and would miss this wrapper's changes. So
    # each method that calls a changed one is bound to the wrapper instead.
    predictions = AbstractLayer.predictions
    predicted_terms = AbstractLayer.predicted_terms

    def term(self, state: Units, below: Sequence[Below | None]) -> Float[Array, ""]:
        """The `term` of the layer's own class, which calls this wrapper's methods."""
        return type(unwrapped(self)).term(self, state, below)  # pyright: ignore[reportArgumentType]

    def __getattr__(self, name: str) -> Any:
        # `self.layer` would come back here for ever while the field is not yet set.
        layer = object.__getattribute__(self, "layer")
        return getattr(layer, name)


class ClampedLayer(LayerWrapper):
    """A layer whose state is held. What it predicts cannot change, so that is computed once."""

    predicted: tuple[Below, ...]

    def prediction(self, state: Units) -> tuple[Below, ...]:
        return self.predicted


class CategoricalLayer(LayerWrapper):
    """A layer whose prediction is the logits of the probabilities below, along their last axis.

    Each class counts with its own precision, 1/σ².

    Attributes:
        sigma: It replaces the layer's.
        has_data: Whether the probabilities below are clamped.
    """

    sigma: Float[Array, "*#below"]
    has_data: bool = eqx.field(static=True)

    is_categorical: ClassVar = True
    error = AbstractLayer.error

    def energy(self, below: Below, prediction: Below) -> Float[Array, ""]:
        log_predicted = jax.nn.log_softmax(prediction)
        if self.has_data:
            return -jnp.sum(below * log_predicted / self.sigma**2)

        # The Kullback-Leibler divergence, which is least where free probabilities rest. The
        # cross-entropy adds their entropy, which learning would lower with no data to go on.
        log_below = jnp.log(jnp.maximum(below, jnp.finfo(below.dtype).tiny))
        return -jnp.sum(below * (log_predicted - log_below) / self.sigma**2)


class ExternalErrorLayer(LayerWrapper):
    """A layer whose errors are given, because they come late or from error neurons.

    Its `term` is no energy. It is linear in the levels below and in the predictions, with the given
    errors as coefficients, so that its gradient gives the forces that those errors exert. The same
    holds for its `higher_term`, with the errors of the orders above 0.

    Attributes:
        errors_below: The errors as they reach the levels below.
        errors_here: The errors as they reach this layer, which with a delay is later.
        prior_error: The error of the prior, or None if that acts at once.
        corrections: For each level below, what its ∂F/∂level has beyond the error. It is 0 unless
            the energy depends on more than the difference of level and prediction.
    """

    errors_below: tuple[Terms, ...]
    errors_here: tuple[Terms, ...]
    prior_error: Terms | None
    corrections: tuple[tuple[Below | float, ...], ...]

    def term(self, state: Units, below: Sequence[Any]) -> Float[Array, ""]:
        predictions = self.predictions(state)
        if self.prior_error is None:
            total = self.prior_energy(state)
        else:
            total = jnp.sum(self.prior_error[0] * state)

        for index, level in enumerate(below):
            total += self._linear_term(index, 0, level, predictions[index])
        return total

    def higher_term(self, state: Terms, below: Sequence[Terms]) -> Float[Array, ""]:
        """What the orders above 0 add to `term`."""
        predictions = self.predicted_terms(state)
        if self.prior_error is None:
            total = self.higher_prior_energy(state)
        else:
            products = map(jnp.multiply, self.prior_error[1:], state[1:])
            total = sum(map(jnp.sum, products), jnp.zeros(()))

        for index, level in enumerate(below):
            for order in range(1, len(level)):
                total += self._linear_term(index, order, level[order], predictions[index][order])
        return total

    def _linear_term(self, index: int, order: int, level: Below, prediction: Below) -> Array:
        """The part that belongs to one order of one level's error."""
        level_slope = self.errors_below[index][order] + self.corrections[index][order]
        return jnp.sum(level_slope * level - self.errors_here[index][order] * prediction)


def unwrapped(layer: AbstractLayer | LayerWrapper) -> AbstractLayer:
    """The layer inside any number of wrappers."""
    while isinstance(layer, LayerWrapper):
        layer = layer.layer
    return layer


def predicts_logits(layer: AbstractLayer | LayerWrapper) -> bool:
    """Whether a layer is a `CategoricalLayer`, or a wrapper around one."""
    return getattr(layer, "is_categorical", False)
