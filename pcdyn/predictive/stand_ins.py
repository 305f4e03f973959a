"""Layers with one thing changed, so that the hierarchy's own free energy serves every purpose."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.predictive.layers import AbstractLayer, Below, Units


class StandIn(eqx.Module):
    """Whatever a subclass does not define is the layer's."""

    layer: Any

    predictions = AbstractLayer.predictions

    def term(self, state: Units, below: Sequence[Below]) -> Float[Array, ""]:
        """The term of the layer's own class, which calls this stand-in's methods."""
        return type(self.original).term(self, state, below)  # pyright: ignore[reportArgumentType]

    @property
    def original(self) -> AbstractLayer:
        return self.layer.original if isinstance(self.layer, StandIn) else self.layer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)


class Held(StandIn):
    """A clamped layer. What it predicts cannot change, so that is computed once."""

    predicted: tuple[Below, ...]

    def prediction(self, state: Units) -> tuple[Below, ...]:
        return self.predicted


class Categorical(StandIn):
    """A layer whose prediction is the logits of the probabilities below, along their last axis.

    Each class counts with its own precision, 1/σ².

    Attributes:
        sigma: It replaces the layer's.
        has_data: Whether the probabilities below are clamped.
    """

    sigma: Float[Array, "*#below"]
    has_data: bool = eqx.field(static=True)

    is_logits: ClassVar = True
    error = AbstractLayer.error

    def energy(self, below: Below, prediction: Below) -> Float[Array, ""]:
        log_ratio = jax.nn.log_softmax(prediction)
        if not self.has_data:
            # The Kullback-Leibler divergence, which is least where free probabilities rest. The
            # cross-entropy adds their entropy, which learning would lower with no data to go on.
            log_ratio -= jnp.log(jnp.maximum(below, jnp.finfo(below.dtype).tiny))
        return -jnp.sum(below * log_ratio / self.sigma**2)


class Relayed(StandIn):
    """A layer whose errors are given, because they come late or from error neurons.

    Attributes:
        sent: The errors that push the levels below.
        arrived: Those that push the layer itself.
        prior_error: The prior's, unless that acts at once.
        beyond: The rest of each push, where the energy depends on more than the difference.
    """

    sent: tuple[Below, ...]
    arrived: tuple[Below, ...]
    prior_error: Units | None
    beyond: tuple[Below, ...]

    def term(self, state: Units, below: Sequence[Below]) -> Float[Array, ""]:
        pushes = map(jnp.add, self.sent, self.beyond)
        levels = zip(pushes, below, self.arrived, self.predictions(state), strict=True)
        prior = self.prior_energy(state) if self.prior_error is None else self.prior_error * state
        return sum((jnp.sum(a * x - b * g) for a, x, b, g in levels), jnp.sum(prior))
