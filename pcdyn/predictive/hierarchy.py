"""A stack of layers, each of which predicts the one below."""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractModel
from pcdyn.predictive.layers import AbstractLayer, Massive, Massless, Motion, Units, fits

Flow = Mapping[str, Motion]
States = Mapping[str, Units]


class Hierarchy(AbstractModel):
    """Layers that move to lower one free energy, F = Σ |u_below − g(u)|² / (2σ²).

    Name the layers from the bottom up. The first predicts the input.

    Example:
        >>> model = Hierarchy(u1=Massive(mass=0.08), u2=Massive(mass=0.08, sigma=1.5))
    """

    parts: OrderedDict[str, AbstractLayer]

    def __init__(self, **layers: AbstractLayer) -> None:
        self.parts = OrderedDict(layers)

    def check(self) -> None:
        if not self.parts:
            raise InputError("A Hierarchy needs a layer, as in Hierarchy(u1=Massive(mass=0.1)).")
        for name, layer in self.parts.items():
            if not isinstance(layer, AbstractLayer):
                raise InputError(f"{name} must be a Massive or a Massless layer, not {layer!r}.")
            if not name.isidentifier():
                raise InputError(f"Name layers with letters, digits and underscores, not {name!r}.")
        for (lower, below), (name, layer) in itertools.pairwise(self.parts.items()):
            if (predicted := layer.prediction_shape()) != below.size:
                raise InputError(
                    f"{name} predicts shape {predicted}, but {lower} below it has size "
                    f"{below.size}. Give {name} a predict=... that maps one to the other."
                )

    def free_energy(self, states: States, drive: ArrayLike) -> Float[Array, ""]:
        """F, given each layer's state by name and the input's value."""
        terms = [
            layer.energy(*self._compared(name, states, drive)) for name, layer in self.parts.items()
        ]
        return sum(terms[1:], terms[0])

    def forces(self, states: States, drive: ArrayLike) -> dict[str, Units]:
        """−∂F/∂u for each layer."""
        return jax.grad(lambda u: -self.free_energy(u, drive))(dict(states))

    def initial_flow(self) -> Flow:
        return OrderedDict(
            (name, layer.at_rest(jnp.zeros(layer.size))) for name, layer in self.parts.items()
        )

    def vector_field(self, flow: Flow, drive: ArrayLike) -> Flow:
        forces = self.forces(_states(flow), drive)
        return OrderedDict(
            (name, layer.vector_field(flow[name], forces[name]))
            for name, layer in self.parts.items()
        )

    def observables(self, flow: Flow, drive: ArrayLike) -> dict[str, Array]:
        """The input, the two energies, and each layer's state, velocity, error and force."""
        states = _states(flow)
        forces = self.forces(states, drive)
        seen = {"input": jnp.asarray(drive)}
        for name, layer in self.parts.items():
            seen[f"{name}.state"] = states[name]
            seen[f"{name}.velocity"] = layer.vector_field(flow[name], forces[name]).state
            seen[f"{name}.error"] = layer.error(*self._compared(name, states, drive))
            seen[f"{name}.force"] = forces[name]
        kinetic = sum(layer.kinetic_energy(flow[name]) for name, layer in self.parts.items())
        seen["free_energy"] = self.free_energy(states, drive)
        seen["total_energy"] = seen["free_energy"] + kinetic
        return seen

    def massless(self) -> "Hierarchy":
        """The twin of this model that keeps its friction and has no mass."""
        return Hierarchy(
            **{
                name: Massless(layer.friction, layer.sigma, layer.size, layer.predict)
                for name, layer in self.parts.items()
            }
        )

    def damping_ratios(self) -> dict[str, Units]:
        """The local ζ = γ / (2 √(m k)) of each massive layer's units."""
        return {
            name: self.parts[name].friction / critical
            for name, critical in self._critical_friction().items()
        }

    def with_damping(self, zeta: ArrayLike) -> "Hierarchy":
        """A copy in which each massive layer's friction gives it the local damping ratio `zeta`."""
        damped = {
            name: dataclasses.replace(self.parts[name], friction=zeta * critical)
            for name, critical in self._critical_friction().items()
        }
        return Hierarchy(**(self.parts | damped))

    def _critical_friction(self) -> dict[str, Units]:
        states = _states(self.initial_flow())
        hessian = jax.hessian(self.free_energy)(states, 0.0)
        return {
            name: 2
            * jnp.sqrt(
                layer.mass
                * jnp.diag(hessian[name][name].reshape(states[name].size, -1)).reshape(layer.size)
            )
            for name, layer in self.parts.items()
            if isinstance(layer, Massive)
        }

    def _compared(self, name: str, states: States, drive: ArrayLike) -> tuple[Array, Array]:
        """The level below a layer, and the layer's prediction of it."""
        prediction = self.parts[name].prediction(states[name])
        names = list(self.parts)
        if level := names.index(name):
            return states[names[level - 1]], prediction
        if not fits(jnp.shape(drive), prediction.shape):
            raise InputError(
                f"The input has shape {jnp.shape(drive)}, but {name} predicts {prediction.shape}. "
                "Give an input of that shape or one number, or change the layer's size."
            )
        return jnp.asarray(drive), prediction


def _states(flow: Flow) -> dict[str, Units]:
    return {name: motion.state for name, motion in flow.items()}
