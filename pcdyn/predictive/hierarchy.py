"""Layers that predict each other and their inputs, as a chain or as any graph."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core import holding
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractDampedModel, Lag, Recalled, State, as_state
from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.core.printing import brief
from pcdyn.predictive import messages, wiring
from pcdyn.predictive.adaptation import Adaptation, adaptations, having, log_scales
from pcdyn.predictive.damping import as_ratio, critical_friction
from pcdyn.predictive.layers import AbstractLayer, Massive, Massless, Motion, Units

Flow = Mapping[str, Any]
"""Each layer's `Motion` by name, then any error neurons and adapting parameters by path."""
States = Mapping[str, Units]


class Hierarchy(AbstractDampedModel):
    """Layers that move to lower one free energy, F = Σ |u_below − g(u)|² / (2σ²) + priors.

    Name the layers from the bottom up. Each predicts the one before it, and the first predicts the
    input, unless its `below` says otherwise.

    Example:
        >>> model = Hierarchy(u1=Massive(mass=0.08), u2=Massive(mass=0.08, sigma=1.5))
    """

    parts: OrderedDict[str, AbstractLayer]
    adaptation: dict[str, Adaptation]
    reports_use: ClassVar[bool] = True

    def __init__(self, **layers: AbstractLayer) -> None:
        self.parts, self.adaptation = OrderedDict(layers), {}

    def check(self) -> None:
        if not self.parts:
            raise InputError("A Hierarchy needs a layer, as in Hierarchy(u1=Massive(mass=0.1)).")
        for name, layer in self.parts.items():
            if not isinstance(layer, AbstractLayer):
                raise InputError(f"{name} must be a Massive or a Massless layer, not {layer!r}.")
            if not name.isidentifier():
                raise InputError(f"Name layers with letters, digits and underscores, not {name!r}.")
        wiring.input_shapes(self.parts)

    @property
    def below(self) -> dict[str, tuple[str, ...]]:
        """For each layer, the layers and inputs that it predicts."""
        return wiring.levels_below(self.parts)

    def free_energy(self, states: States, drive: Any) -> Float[Array, ""]:
        """F, given each layer's state by name, and the input's value or the inputs' by name."""
        holding.report_energy(
            delayed=tuple(
                n for n, x in self.parts.items() if x.delay is not None and self.below[n]
            ),
            heated=tuple(n for n, x in self.parts.items() if x.temperature is not None),
        )
        levels = self.levels(states := _as_arrays(states), drive)
        terms = [layer.term(states[name], levels[name]) for name, layer in self.parts.items()]
        return sum(terms[1:], terms[0])

    def forces(self, states: States, drive: Any) -> dict[str, Units]:
        """−∂F/∂u for each layer."""
        return jax.grad(lambda u: -self.free_energy(u, drive))(_as_arrays(states))

    def errors(self, states: States, drive: Any) -> dict[str, tuple[Array, ...]]:
        """Each layer's precision-weighted errors about the levels below it."""
        levels = self.levels(states := _as_arrays(states), drive)
        return {n: messages.errors(x, states[n], levels[n]) for n, x in self.parts.items()}

    def levels(self, states: States, drive: Any) -> dict[str, list[Array]]:
        """For each layer, the values that it predicts."""
        named = self._by_name(drive)
        wiring.check_values(self.parts, named)
        known = {**named, **states}
        return {name: [known[level] for level in below] for name, below in self.below.items()}

    def initial_state(self) -> State:
        """The model at rest at 0, at time 0. Change it with `replace` to start elsewhere."""
        return State(self.initial_flow())

    def initial_flow(self) -> Flow:
        flow: Any = OrderedDict((n, x.at_rest(jnp.zeros(x.size))) for n, x in self.parts.items())
        for name, below in self.below.items():
            flow |= messages.error_neurons(name, self.parts[name], below)
        values = parameters(self.parts) if self.adaptation else {}
        return flow | {path: values[path] for path in sorted(self.adaptation)}

    def vector_field(self, flow: Flow, drive: Any) -> Flow:
        holding.report_motion(self, self._noises)
        _, now, relayed, slopes = self._moment(flow, drive)
        forces = relayed.forces(states := self._states(flow), now)
        slopes |= {n: layer.vector_field(flow[n], forces[n]) for n, layer in self.parts.items()}
        if self.adaptation:
            values = {path: flow[path] for path in self.adaptation}
            pulls = jax.grad(lambda x: -having(self, x)._whole_energy(states, now))(values)
            slopes |= {path: x.rate * pulls[path] for path, x in self.adaptation.items()}
        return OrderedDict((key, slopes[key]) for key in flow)

    def observables(self, flow: Flow, drive: Any) -> dict[str, Array]:
        """The inputs, two energies, each layer's motion, errors and force, and all that adapts."""
        (model, now, relayed, _), states = self._moment(flow, drive), self._states(flow)
        forces, errors = relayed.forces(states, now), model.errors(states, now)
        named = self._by_name(now)
        seen = {f"input.{name}": x for name, x in named.items()}
        seen = {"input": next(iter(named.values()))} if wiring.is_bare(self.parts) else seen
        for name, below in self.below.items():
            sent = getattr(relayed.parts[name], "sent", errors[name])
            seen[f"{name}.state"] = states[name]
            seen[f"{name}.velocity"] = self.parts[name].vector_field(flow[name], forces[name]).state
            seen |= zip(messages.error_paths(name, below), sent, strict=True)
            seen[f"{name}.force"] = forces[name]
        kinetic = sum(layer.kinetic_energy(flow[name]) for name, layer in self.parts.items())
        seen["free_energy"] = model._whole_energy(states, now)
        seen["total_energy"] = seen["free_energy"] + kinetic
        return seen | {path: x for path, x in flow.items() if path not in self.parts}

    def as_input(self, inputs: Any) -> AbstractInput:
        return wiring.as_inputs(self.parts, inputs)

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = wiring.input_shapes(self.parts)
        return {wiring.INPUT: shapes.popitem()[1]} if wiring.is_bare(self.parts) else shapes

    def lags(self) -> dict[str, Lag]:
        found, adapting = {}, sorted(self.adaptation)
        for name, below in self.below.items():
            found |= messages.lags(name, self.parts[name], below, self.parts, adapting)
        return found

    @property
    def is_stochastic(self) -> bool:
        return type(self).diffusion is not Hierarchy.diffusion or bool(self._noises)

    def diffusion(self) -> Flow:
        holding.report_diffusion(self._noises)
        return self._each(super().diffusion(), lambda layer, _: layer.diffusion())

    def positions(self) -> Flow:
        zeros = super().diffusion()
        return self._each(zeros, lambda _, x: x._replace(state=x.state + (x.velocity is not None)))

    def coasting(self, flow: Flow) -> Flow:
        decayed = OrderedDict(
            (key, x if key in self.parts else -x * self._decay(key)) for key, x in flow.items()
        )
        return self._each(decayed, lambda layer, x: _without_force(layer, layer.vector_field, x))

    def coast(self, flow: Flow, dt: Float[Array, ""]) -> Flow:
        decayed = OrderedDict(
            (key, x if key in self.parts else x / (1 + dt * self._decay(key)))
            for key, x in flow.items()
        )

        def coasted(layer: AbstractLayer, motion: Motion) -> Motion:
            step = partial(layer.step_about, jnp.zeros(layer.size), dt=dt)
            return _without_force(layer, step, motion)

        return self._each(decayed, coasted)

    def fastest_decay(self) -> Float[Array, ""]:
        moving = jax.tree.map(lambda x: 1 - x, self.positions())
        return jnp.array([-x.min() for x in jax.tree.leaves(self.coasting(moving))]).max()

    @property
    def is_plain(self) -> bool:
        """Whether F and the motion are those of the built-in classes, whatever the predictions."""
        owners = [type(self).free_energy, type(self).forces, type(self).vector_field]
        for layer in self.parts.values():
            kind = type(getattr(layer, "original", layer))
            owners += [kind.term, kind.energy, kind.prior_energy, kind.vector_field]
        return all(method.__module__.startswith("pcdyn.") for method in owners)

    def adapting_paths(self) -> tuple[str, ...]:
        return tuple(self.adaptation)

    def adapting(self, rates: Mapping[str, Any]) -> Self:
        """A copy in which some parameters descend F during a run: θ̇ = −rate ∂F/∂θ.

        They become variables, which can be recorded by path. F gains log σ for a σ that adapts.
        Each rate is a parameter, with the path "adaptation.PATH.rate".

        σ² moves towards the mean squared residual. Where the model can explain all of that away,
        σ reaches 0 in a finite time, and the run fails there.

        Args:
            rates: By pattern, such as ``{"u1.predict.*": 0.01, "*.sigma": 0.001}``. They replace
                any earlier ones, so ``{}`` stops all adaptation.
        """
        return eqx.tree_at(lambda model: model.adaptation, self, adaptations(self.parts, rates))

    def learned(self, state: State) -> Self:
        """A copy with the values that adapted in the run that gave `state`."""
        known, variables = parameters(self.parts), as_state(state).variables()
        if not (values := {path: x for path, x in variables.items() if path in known}):
            raise InputError("Nothing adapted in that run. Simulate model.adapting({...}).")
        return replace(self, values)

    def massless(self) -> Self:
        """The twin of this model that keeps its friction and has no mass."""
        layers = self.parts.copy()
        for name, layer in self.parts.items():
            if type(layer) is Massive:
                kept = (field.name for field in dataclasses.fields(Massless))
                layers[name] = Massless(**{field: getattr(layer, field) for field in kept})
            elif layer.at_rest(jnp.zeros(layer.size)).velocity is not None:
                raise InputError(f"{name} is a {type(layer).__name__}, whose twin is not known.")
        return self.with_layers(layers)

    def instantaneous(self) -> Self:
        """The twin with the same F, and no delays, error neurons, temperature or adaptation."""
        timed = lambda x: (x.delay, x.error_time, x.temperature)  # noqa: E731
        layers = {
            name: eqx.tree_at(timed, layer, (None,) * 3, is_leaf=lambda x: x is None)
            for name, layer in self.parts.items()
        }
        return self.with_layers(layers).adapting({})

    def with_layers(self, layers: Mapping[str, Any]) -> Self:
        """A copy with some layers replaced. Nothing is checked."""
        return (
            eqx.tree_at(lambda model: model.parts, self, OrderedDict({**self.parts, **layers}))
            if layers
            else self
        )

    def damping_ratios(self, inputs: Any = 0.0, *, state: State | None = None) -> dict[str, Units]:
        """The local ζ = γ / (2 √(m k)) of each massive layer's units, where k = ∂²F/∂u².

        It treats the other units as held still. `modes` gives the ratios of the coupled system.

        Args:
            inputs: The constant input at whose equilibrium k is taken.
            state: Take k at this state instead. `inputs` may then vary in time.
        """
        critical = critical_friction(self, inputs, state)
        return {
            name: self.parts[name].friction / jnp.where(self.parts[name].friction > 0, friction, 1)
            for name, friction in critical.items()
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
        critical = critical_friction(self, inputs, state)
        if not critical:
            raise InputError("Only a Massive layer has a damping ratio, and this model has none.")
        layers = self.parts.copy()
        for name, ratio in (
            zeta if isinstance(zeta, Mapping) else dict.fromkeys(critical, zeta)
        ).items():
            if name not in critical:
                raise unknown("massive layer", name, critical)
            friction = as_ratio(ratio, layers[name].size) * critical[name]
            layers[name] = eqx.tree_at(lambda layer: layer.friction, layers[name], friction)
        return self.with_layers(layers)

    def __repr__(self) -> str:
        layers = "".join(f"    {name}={layer!r},\n" for name, layer in self.parts.items())
        rates = ", ".join(f"{path!r}: {brief(x.rate)}" for path, x in self.adaptation.items())
        return f"Hierarchy(\n{layers})" + f".adapting({{{rates}}})" * bool(rates)

    def _moment(self, flow: Flow, drive: Any) -> tuple[Self, Any, Self, dict[str, Any]]:
        """The adapted model, the input, the model with its errors in transit, and their slopes."""
        holding.require_past(self.lags(), drive)
        now, past = drive if isinstance(drive, Recalled) else (drive, {})
        model = having(self, {path: flow[path] for path in self.adaptation})
        levels, relayed, slopes = self.levels(self._states(flow), now), {}, {}
        for name, below in self.below.items():
            layer, earlier = model.parts[name], None
            if f"{name}.twice" in past:
                values, level = past[f"{name}.once"]
                named = {} if level is None else self._by_name(level)
                then = [named[x] if x in named else values[f"{x}.state"] for x in below]
                earlier = having(layer, values, f"{name}."), then
            if layer.error_time is not None or earlier is not None:
                relayed[name], own = messages.relayed(
                    name, layer, below, flow, levels[name], past, earlier
                )
                slopes |= own
        return model, now, model.with_layers(relayed), slopes

    @property
    def _noises(self) -> dict[str, Any]:
        """For each layer with noise, its temperature, or the class that defines other noise."""
        noises: dict[str, Any] = {}
        for name, layer in self.parts.items():
            if layer.temperature is not None:
                noises[name] = layer.temperature
            elif type(layer).diffusion is not AbstractLayer.diffusion:
                noises[name] = type(layer)
        return noises

    def _whole_energy(self, states: States, drive: Any) -> Float[Array, ""]:
        return self.free_energy(states, drive) + log_scales(self.parts, self.adaptation)

    def _states(self, flow: Flow) -> dict[str, Units]:
        return {name: flow[name].state for name in self.parts}

    def _by_name(self, drive: Any) -> dict[str, Array]:
        named = (
            drive
            if isinstance(drive, Mapping)
            else dict.fromkeys(wiring.input_names(self.parts), drive)
        )
        return {name: jnp.asarray(x) for name, x in named.items()}

    def _each(self, flow: Flow, change: Callable[[AbstractLayer, Motion], Motion]) -> Flow:
        return OrderedDict(
            (key, change(self.parts[key], x) if key in self.parts else x) for key, x in flow.items()
        )

    def _decay(self, path: str) -> Any:
        """The rate at which a variable that is no layer's motion decays by itself."""
        time = None if path in self.adaptation else self.parts[path.partition(".")[0]].error_time
        return 0 if time is None else 1 / time


def _as_arrays(states: Mapping[str, Any]) -> dict[str, Units]:
    return {n: x if isinstance(x, jax.Array) else as_floats(x, n) for n, x in states.items()}


def _without_force(layer: AbstractLayer, move: Callable[..., Motion], motion: Motion) -> Motion:
    """``move(motion, force)`` for no force, linearised about rest."""
    zero = jnp.zeros(layer.size)
    return jax.jvp(lambda x: move(x, zero), (layer.at_rest(zero),), (motion,))[1]
