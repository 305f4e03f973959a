"""A hierarchy whose ends are held at data: the problem that relaxation solves for each sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pcdyn.predictive import wiring
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.kinks import find_kinks
from pcdyn.predictive.layers import AbstractLayer, Motion
from pcdyn.predictive.priors import Gaussian
from pcdyn.predictive.stand_ins import Held
from pcdyn.predictive.starts import Nudge, any_in_batch, may_be_flat, nudge

States = dict[str, Array]
Scalar = Float[Array, ""]


class Term(NamedTuple):
    """One error in F: the layer that predicts, and which of its predictions."""

    layer: str
    position: int


class Clamps(NamedTuple):
    """The data of one sample, or of a batch along a first axis, by name. All else is free."""

    bottom: dict[str, Any]
    top: dict[str, Any]
    known: dict[str, Any]
    start: dict[str, Any]

    def fixes(self, name: str) -> bool:
        """Whether the data give every value of an input."""
        return name in self.bottom and name not in self.known


class Clamped(eqx.Module):
    """A hierarchy and one sample, as a function of the states that are free to move."""

    model: Hierarchy
    clamps: Clamps

    def __init__(self, model: Hierarchy, clamps: Clamps) -> None:
        layers = model.parts
        held = {n: Held(layers[n], layers[n].predictions(x)) for n, x in clamps.top.items()}
        self.model, self.clamps = model.with_layers(held), clamps

    @property
    def free(self) -> dict[str, AbstractLayer]:
        """The layers that move, from the bottom up."""
        return {n: layer for n, layer in self.model.parts.items() if n not in self.clamps.top}

    def kinks(self) -> dict[str, Array]:
        """For each free layer, the units at whose 0 the free energy has a kink."""
        return {name: find_kinks(layer) for name, layer in self.free.items()}

    def predictors(self, level: str) -> list[Term]:
        """The layers that predict a level, each with the number of that prediction."""
        return [
            Term(n, below.index(level)) for n, below in self.model.below.items() if level in below
        ]

    def feedforward(self, given: States) -> States:
        """Unless given, states at the predictions from above, or else at the prior's mean or 0."""
        nudges: dict[str, Nudge] = {}

        def nudged(name: str, state: Array) -> Array:
            layer = self.model.parts[name]
            # Without data below, there is no error to pass back.
            if not (self.clamps.bottom and may_be_flat(layer)):
                return state
            nudges[name] = nudge(layer, state)
            return state + nudges[name].step

        states = self._from_top_down(given, nudged)

        # Under a clamped top, the error above a unit makes an inflection at 0 a minimum.
        has_free_top = any(not self.predictors(name) for name in self.free)
        if not (nudges and has_free_top):
            return states
        has_choice = any_in_batch([x.is_reversible for x in nudges.values()])
        return jax.lax.cond(
            has_choice, lambda: self._nudged_downhill(given, nudges), lambda: states
        )

    def _nudged_downhill(self, given: States, nudges: dict[str, Nudge]) -> States:
        """The feedforward start, with each reversible nudge taken to the side of lower F.

        From the higher side of an inflection, such as that of u³, a unit would slide back to it.
        """

        def start_after(steps: States) -> States:
            return self._from_top_down(given, lambda name, state: state + steps.get(name, 0))

        steps = {name: x.step for name, x in nudges.items()}
        opposite = {n: jnp.where(x.is_reversible, -x.step, x.step) for n, x in nudges.items()}
        both_sides = jax.tree.map(lambda *sides: jnp.stack(sides), steps, opposite)
        slopes = jax.vmap(jax.grad(lambda steps: self.free_energy(start_after(steps))))(both_sides)

        # In the sum over both sides, the slope of the part of F that is even about 0 cancels.
        downhill = {}
        for name, step in steps.items():
            rounding = precision().eps ** 0.5 * abs(slopes[name]).sum(axis=0)
            is_uphill = jnp.sign(step) * slopes[name].sum(axis=0) > rounding
            downhill[name] = jnp.where(is_uphill, opposite[name], step)
        return start_after(downhill)

    def _from_top_down(self, given: States, adjust: Callable[[str, Array], Array]) -> States:
        """Start each layer that is not given at ``adjust(name, what is expected of it)``."""
        states = self.clamps.top | given
        for name, layer in reversed(self.free.items()):
            if name in states:
                continue
            expected = self._expected(name, states)
            if expected is None:
                mean = layer.prior.mean if isinstance(layer.prior, Gaussian) else 0
                expected = jnp.zeros(layer.size) + mean
            states[name] = adjust(name, expected)
        return {name: states[name] for name in self.free}

    def whole(self, states: States) -> tuple[States, Any]:
        """The states of all layers, and the levels at the bottom."""
        states, levels = self.clamps.top | states, {}
        for name in wiring.input_names(self.model.parts):
            data = self.clamps.bottom.get(name)
            known = self.clamps.known.get(name)
            if self.clamps.fixes(name):
                levels[name] = data
                continue
            # A free value at the bottom is pulled only towards its predictions, so it rests there.
            expected = self._expected(name, states)
            levels[name] = expected if data is None else jnp.where(known, data, expected)  # pyright: ignore
        return states, next(iter(levels.values())) if wiring.is_bare(self.model.parts) else levels

    def _expected(self, level: str, states: States) -> Array | None:
        """The precision-weighted mean of what the layers among `states` predict of a level."""
        means, weights, is_logits = [], [], False
        for name, index in self.predictors(level):
            if name in states:
                layer = self.model.parts[name]
                is_logits = level not in self.model.parts and getattr(layer, "is_logits", False)
                means.append(layer.predictions(states[name])[index])
                weights.append(layer.sigma**-2)
        if not means:
            return None
        mean: Any = means[0]
        if len(means) > 1:
            mean = sum(map(jnp.multiply, means, weights)) / sum(weights)
        return jax.nn.softmax(mean) if is_logits else mean

    def free_energy(self, states: States) -> Scalar:
        """F."""
        return self.model.free_energy(*self.whole(states))

    def forces(self, states: States) -> States:
        """−∂F/∂u for each free layer. This is one force evaluation."""
        forces = self.model.forces(*self.whole(states))
        return {name: forces[name] for name in states}

    def vector_field(self, flow: dict[str, Motion], drive: None) -> dict[str, Motion]:
        """The time derivative of the free layers."""
        forces = self.forces({name: motion.state for name, motion in flow.items()})
        return {n: layer.vector_field(flow[n], forces[n]) for n, layer in self.free.items()}

    def pulls(self, states: States, forces: States | None = None) -> States:
        """What acts on each free layer at rest: its force, and anything that the layer adds."""
        forces = self.forces(states) if forces is None else forces
        return {name: layer.pull(states[name], forces[name]) for name, layer in self.free.items()}

    def yields(self, pulls: States) -> States:
        """How far each unit would move, against the precisions of the errors that it is in."""
        layers, below = self.model.parts, self.model.below
        stiffness = {n: len(below[n]) * jnp.mean(x.sigma**-2) for n, x in self.free.items()}
        for name, layer in layers.items():
            if name in stiffness and layer.prior is not None:
                stiffness[name] += prior_curvature(layer, jnp.ones(layer.size)) / np.prod(
                    layer.size
                )
            for level in stiffness.keys() & below[name]:
                stiffness[level] += layer.sigma**-2
        return {name: pulls[name] / jnp.where(x > 0, x, 1) for name, x in stiffness.items()}

    def strain(self, states: States, forces: States | None = None) -> Scalar:
        """How far the states are from rest."""
        return length(self.yields(self.pulls(states, forces)))

    def rounding(self, states: States) -> Scalar:
        """The strain that rounding errors alone can give near `states`."""
        return 3 * precision().eps * length((states, self.whole(states)[1]))


def prior_curvature(layer: AbstractLayer, direction: Array, state: Array | None = None) -> Scalar:
    """A prior's curvature along a direction, at a state or at 0, if that is above 0."""
    state = jnp.zeros_like(direction) if state is None else state
    change = jax.jvp(jax.grad(layer.prior_energy), (state,), (direction,))[1]
    return jnp.maximum(jnp.nan_to_num(dot(direction, change), posinf=0), 0)


def precision() -> Any:
    """The limits of JAX's default float type."""
    return jnp.finfo(jnp.result_type(float))


def ratio(top: Scalar, bottom: Scalar, where: Array, otherwise: float = 0.0) -> Scalar:
    """top / bottom where a condition holds. Elsewhere no division happens, so no NaN can leak."""
    return jnp.where(where, top / jnp.where(where, bottom, 1), otherwise)


def dot(first: Any, second: Any) -> Scalar:
    """The inner product of two pytrees."""
    return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.multiply, first, second)), float)


def length(tree: Any) -> Scalar:
    """The Euclidean length of a pytree, as a measurement that takes no part in derivatives."""
    tree = jax.lax.stop_gradient(tree)
    return jnp.sqrt(dot(tree, tree))
