"""A stack of layers, each of which predicts the one below."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.compiling import stamp
from pcdyn.core.continuous.equilibrium import equilibrium, input_level
from pcdyn.core.continuous.flat import starting_flow
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.model import AbstractDampedModel, State
from pcdyn.core.parameters import Domain, as_floats
from pcdyn.predictive.layers import AbstractLayer, Massive, Massless, Motion, Units, fits

Flow = Mapping[str, Motion]
States = Mapping[str, Units]


class Hierarchy(AbstractDampedModel):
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
            layer.energy(*self.compared(name, states, drive)) for name, layer in self.parts.items()
        ]
        return sum(terms[1:], terms[0])

    def forces(self, states: States, drive: ArrayLike) -> dict[str, Units]:
        """−∂F/∂u for each layer."""
        return jax.grad(lambda u: -self.free_energy(u, drive))(dict(states))

    def errors(self, states: States, drive: ArrayLike) -> dict[str, Array]:
        """Each layer's precision-weighted error about the level below."""
        return {n: layer.error(*self.compared(n, states, drive)) for n, layer in self.parts.items()}

    @property
    def is_plain(self) -> bool:
        """Whether F and the motion are those of the built-in classes, whatever the predictions."""
        owners = [type(self).free_energy, type(self).forces, type(self).vector_field]
        owners += [x for part in self.parts.values() for x in (part.energy, part.vector_field)]
        return all(method.__module__.startswith("pcdyn.") for method in owners)

    def initial_state(self) -> State:
        """The model at rest at 0, at time 0. Change it with `replace` to start elsewhere."""
        return State(self.initial_flow())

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
        forces, errors = self.forces(states, drive), self.errors(states, drive)
        seen = {"input": jnp.asarray(drive)}
        for name, layer in self.parts.items():
            seen[f"{name}.state"] = states[name]
            seen[f"{name}.velocity"] = layer.vector_field(flow[name], forces[name]).state
            seen[f"{name}.error"] = errors[name]
            seen[f"{name}.force"] = forces[name]
        kinetic = sum(layer.kinetic_energy(flow[name]) for name, layer in self.parts.items())
        seen["free_energy"] = self.free_energy(states, drive)
        seen["total_energy"] = seen["free_energy"] + kinetic
        return seen

    def positions(self) -> Flow:
        return self._each(lambda _, x: x._replace(state=x.state + (x.velocity is not None)))

    def coasting(self, flow: Flow) -> Flow:
        return self._without_force(flow, lambda layer, *point: layer.vector_field(*point))

    def coast(self, flow: Flow, dt: Float[Array, ""]) -> Flow:
        return self._without_force(flow, lambda layer, *point: layer.step(*point, dt))

    def fastest_decay(self) -> Float[Array, ""]:
        slopes = self.coasting(
            self._each(lambda _, x: jax.tree.map(jnp.ones_like, x)._replace(state=x.state))
        )
        return jnp.array(
            [0.0, *(-x.velocity.min() for x in slopes.values() if x.velocity is not None)]
        ).max()

    def massless(self) -> Self:
        """The twin of this model that keeps its friction and has no mass."""
        layers = self.parts.copy()
        for name, layer in self.parts.items():
            if type(layer) is Massive:
                layers[name] = Massless(layer.friction, layer.sigma, layer.size, layer.predict)
            elif layer.at_rest(jnp.zeros(layer.size)).velocity is not None:
                raise InputError(
                    f"{name} is a {type(layer).__name__}, whose twin is not known. Build it."
                )
        return eqx.tree_at(lambda model: model.parts, self, layers)

    def damping_ratios(self, inputs: Any = 0.0, *, state: State | None = None) -> dict[str, Units]:
        """The local ζ = γ / (2 √(m k)) of each massive layer's units, where k = ∂²F/∂u².

        It treats the other units as held still. `modes` gives the ratios of the coupled system.

        Args:
            inputs: The constant input at whose equilibrium k is taken.
            state: Take k at this state instead. `inputs` may then vary in time.
        """
        critical, diagnosis = _critical_friction(
            self, level := input_level(inputs, state), state, stamp(type(self).probe, self, level)
        )
        return {
            name: self.parts[name].friction / jnp.where(self.parts[name].friction > 0, friction, 1)
            for name, friction in diagnosis.enforce(critical).items()
        }

    def with_damping(
        self,
        zeta: ArrayLike | Mapping[str, ArrayLike],
        inputs: Any = 0.0,
        *,
        state: State | None = None,
    ) -> Self:
        """A copy with the same masses, and the frictions that give the local damping ratio `zeta`.

        Args:
            zeta: One ratio for all massive layers, or ratios by layer name.
            inputs: As for `damping_ratios`.
            state: As for `damping_ratios`.
        """
        critical, diagnosis = _critical_friction(
            self, level := input_level(inputs, state), state, stamp(type(self).probe, self, level)
        )
        if not critical:
            raise InputError("Only a Massive layer has a damping ratio, and this model has none.")
        critical = diagnosis.enforce(critical)
        layers = self.parts.copy()
        for name, ratio in (
            zeta if isinstance(zeta, Mapping) else dict.fromkeys(critical, zeta)
        ).items():
            if name not in critical:
                raise unknown("massive layer", name, critical)
            friction = _as_ratio(ratio, layers[name].size) * critical[name]
            layers[name] = eqx.tree_at(lambda layer: layer.friction, layers[name], friction)
        return eqx.tree_at(lambda model: model.parts, self, layers)

    def __repr__(self) -> str:
        layers = "".join(f"    {name}={layer!r},\n" for name, layer in self.parts.items())
        return f"Hierarchy(\n{layers})"

    def _each(self, change: Callable[[AbstractLayer, Motion], Motion]) -> Flow:
        return OrderedDict((n, change(self.parts[n], x)) for n, x in self.initial_flow().items())

    def _without_force(self, flow: Flow, move: Callable[..., Motion]) -> Flow:
        """``move(layer, motion, force)`` for no force, linearised about rest."""

        def moved(flow: Flow) -> Flow:
            parts = self.parts.items()
            return OrderedDict(
                (n, move(layer, flow[n], jnp.zeros(layer.size))) for n, layer in parts
            )

        return jax.jvp(moved, (self.initial_flow(),), (flow,))[1]

    def compared(self, name: str, states: States, drive: ArrayLike) -> tuple[Array, Array]:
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


@eqx.filter_jit
def _critical_friction(
    model: Hierarchy, level: Array, state: State | None, code: Hashable
) -> tuple[OrderedDict[str, Units], Diagnosis]:
    """2 √(m k) for each massive layer."""
    flow, faults, critical = starting_flow(model, state), [], OrderedDict()
    # With elementwise predictions F is quadratic, so k is the same everywhere.
    is_linear = model.is_plain and all(layer.is_elementwise for layer in model.parts.values())
    if state is None and not is_linear:
        flow, unsettled = equilibrium(model, flow, level)
        faults.append(unsettled)
    for name, layer in model.parts.items():
        if isinstance(layer, Massive):

            def restoring(u: Units, name: str = name, layer: Massive = layer) -> Units:
                slopes: Any = model.vector_field(
                    OrderedDict(flow, **{name: layer.at_rest(u)}), level
                )
                return -layer.mass * slopes[name].velocity

            k = curvature(
                restoring, flow[name].state, not (model.is_plain and layer.is_elementwise)
            )
            critical[name] = 2 * jnp.sqrt(layer.mass * k)
            cause = f"The free energy curves downwards in {name}, so it has no damping ratio"
            faults.append(Fault(~(k >= 0), cause, "Choose an input or a state near a minimum."))
    return critical, diagnose(faults)


def curvature(restoring: Callable[[Units], Units], state: Units, coupled: bool) -> Units:
    """k = ∂²F/∂u² for each unit of a layer, without forming the Hessian.

    One product with it serves all units, unless they are `coupled` by what they predict.
    """
    _, multiply = jax.linearize(restoring, state)
    if not coupled:
        return multiply(jnp.ones_like(state))

    def along(unit: Array) -> Array:
        return multiply(jax.nn.one_hot(unit, state.size).reshape(state.shape)).ravel()[unit]

    return jax.lax.map(along, jnp.arange(state.size), batch_size=64).reshape(state.shape)


def _as_ratio(zeta: Any, size: tuple[int, ...]) -> Float[Array, "*#units"]:
    ratio = as_floats(zeta)
    if ratio is None or not fits(ratio.shape, size):
        raise InputError(f"Give one damping ratio, or one per unit of shape {size}, not {zeta!r}.")
    if not is_traced(ratio) and not Domain(0).contains(np.asarray(ratio)).all():
        raise InputError(f"A damping ratio must be {Domain(0)}, but got {zeta}.")
    return ratio


def _states(flow: Flow) -> dict[str, Units]:
    return {name: motion.state for name, motion in flow.items()}
