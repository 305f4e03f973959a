"""A hierarchy whose ends are held at data: the problem that relaxation solves for each sample."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.predictive import wiring
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.slopes import prior_curvature
from pcdyn.predictive.inference.vectors import Scalar, float_info, norm
from pcdyn.predictive.layers import AbstractLayer, Motion
from pcdyn.predictive.wrappers import ClampedLayer, predicts_logits

States = dict[str, Array]
"""An array for each free layer: its state, or anything of that shape, such as its force."""

# An error is a difference of states, so rounding puts it off by a few ulps of their size.
_ROUNDING_ULPS = 3


class Clamps(NamedTuple):
    """The data of one sample, or of a batch along a first axis. All else is free.

    Attributes:
        bottom: Values by the name of an input.
        top: The states at which layers are held, by their names.
        known: By the name of an input, True where `bottom` counts. Without an entry, all does.
        start: The states from which free layers start, by their names.
    """

    bottom: dict[str, Any]
    top: dict[str, Any]
    known: dict[str, Any]
    start: dict[str, Any]

    def is_fully_clamped(self, name: str) -> bool:
        """Whether the data give every value of an input."""
        return name in self.bottom and name not in self.known


class Term(NamedTuple):
    """One error in F: the layer that predicts, and which of its predictions."""

    layer: str
    position: int


class ClampedHierarchy(eqx.Module):
    """A hierarchy and one sample, as a function of the states that are free to move.

    Free values of an input are no such states. They follow their predictions at once.
    """

    model: Hierarchy
    clamps: Clamps

    def __init__(self, model: Hierarchy, clamps: Clamps) -> None:
        clamped = {}
        for name, state in clamps.top.items():
            layer = model.parts[name]
            clamped[name] = ClampedLayer(layer, layer.predictions(state))
        self.model = model.with_layers(clamped)
        self.clamps = clamps

    @property
    def free_layers(self) -> dict[str, AbstractLayer]:
        """The layers that move, from the bottom up."""
        return {name: x for name, x in self.model.parts.items() if name not in self.clamps.top}

    def predictors(self, level: str) -> list[Term]:
        """The errors in which a level is what is predicted."""
        return [
            Term(name, below.index(level))
            for name, below in self.model.below.items()
            if level in below
        ]

    def mean_prediction(self, level: str, states: States) -> Array | None:
        """The precision-weighted mean of what the layers among `states` predict of a level.

        Predicted logits give probabilities. If none of the layers predicts the level, it is None.
        """
        terms = [term for term in self.predictors(level) if term.layer in states]
        if not terms:
            return None

        layers = self.model.parts
        predictions = [layers[name].predictions(states[name])[position] for name, position in terms]
        mean: Any = predictions[0]
        if len(terms) > 1:
            precisions = [layers[term.layer].sigma ** -2 for term in terms]
            mean = sum(map(jnp.multiply, predictions, precisions)) / sum(precisions)

        # The weighted sum of Kullback-Leibler divergences is least at the softmax of the mean
        # logits. Under a cross-entropy all of an input's predictors are categorical, so ask one.
        if predicts_logits(layers[terms[0].layer]):
            return jax.nn.softmax(mean)
        return mean

    def all_states(self, states: States) -> States:
        """The states of the free layers together with those of the clamped ones."""
        return self.clamps.top | states

    def bottom(self, states: States) -> Any:
        """The value of the input, or a dictionary of them if the inputs have names."""
        all_states = self.all_states(states)
        values = {
            name: self._input_value(name, all_states)
            for name in wiring.input_names(self.model.parts)
        }
        if wiring.has_only_default_input(self.model.parts):
            return next(iter(values.values()))
        return values

    def free_energy(self, states: States) -> Scalar:
        """F."""
        return self.model.free_energy(self.all_states(states), self.bottom(states))

    def forces(self, states: States) -> States:
        """−∂F/∂u for each free layer. This is one force evaluation."""
        forces = self.model.forces(self.all_states(states), self.bottom(states))
        return {name: forces[name] for name in states}

    def net_forces(self, states: States, forces: States | None = None) -> States:
        """What acts on each free layer at rest: its force, and any that its `vector_field` adds.

        These vanish at an equilibrium. Pass the `forces` at these states if they are known.
        """
        if forces is None:
            forces = self.forces(states)
        return {name: x.pull(states[name], forces[name]) for name, x in self.free_layers.items()}

    def at_rest(self, states: States) -> dict[str, Motion]:
        """The variables of the free layers, with these states and no momentum."""
        return {name: layer.at_rest(states[name]) for name, layer in self.free_layers.items()}

    def vector_field(self, flow: dict[str, Motion], drive: None) -> dict[str, Motion]:
        """The time derivative of the free layers' variables.

        The data are in the clamps, so `drive` is unused. It lets a solver take this for a model.
        """
        forces = self.forces(states_of(flow))
        return {
            name: layer.vector_field(flow[name], forces[name])
            for name, layer in self.free_layers.items()
        }

    def precondition(self, forces: States) -> States:
        """Each unit's force over its stiffness: about how far it has to go.

        This is a diagonal preconditioner. A unit that has no stiffness keeps its force.
        """
        stiffness = {name: self._stiffness(name) for name in self.free_layers}
        return {name: forces[name] / jnp.where(k > 0, k, 1) for name, k in stiffness.items()}

    def residual(self, states: States, forces: States | None = None) -> Scalar:
        """How far the states are from rest. Pass the `forces` at them if they are known."""
        return self.residual_of(self.net_forces(states, forces))

    def residual_of(self, net_forces: States) -> Scalar:
        """The length of the preconditioned net forces, in which no precise layer hides the rest."""
        return norm(self.precondition(net_forces))

    def rounding_residual(self, states: States) -> Scalar:
        """The residual that rounding errors alone can give near `states`."""
        return _ROUNDING_ULPS * float_info().eps * norm((states, self.bottom(states)))

    def _stiffness(self, name: str) -> Array:
        """About ∂²F/∂u² for the units of a layer, if every prediction had a slope of 1."""
        layer = self.model.parts[name]
        # Its own sigma belongs to the values that it predicts, so every unit gets the mean.
        stiffness = len(self.model.below[name]) * jnp.mean(layer.sigma**-2)

        if layer.prior is not None:
            # The curvature at 0 as all units move together, shared out among them.
            total = prior_curvature(layer, jnp.zeros(layer.size), jnp.ones(layer.size))
            stiffness += total / np.prod(layer.size)

        for term in self.predictors(name):
            stiffness += self.model.parts[term.layer].sigma ** -2
        return stiffness

    def _input_value(self, name: str, all_states: States) -> Array:
        if self.clamps.is_fully_clamped(name):
            return self.clamps.bottom[name]

        # A free value is pulled only towards its predictions, so it rests at their mean.
        predicted = self.mean_prediction(name, all_states)
        assert predicted is not None
        if name not in self.clamps.bottom:
            return predicted
        return jnp.where(self.clamps.known[name], self.clamps.bottom[name], predicted)


def states_of(flow: dict[str, Motion]) -> States:
    """The layers' states without their velocities."""
    return {name: motion.state for name, motion in flow.items()}
