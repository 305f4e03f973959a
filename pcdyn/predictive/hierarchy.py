"""Layers that predict each other and their inputs, as a chain or as any graph."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core import holding
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import INPUT, AbstractDampedModel, Lag, State, as_recalled, as_state
from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.core.printing import brief
from pcdyn.predictive import attention, coasting, coordinates, error_signals, wiring
from pcdyn.predictive.adaptation import Adaptation, adaptations, log_normalisers, with_values
from pcdyn.predictive.damping import as_ratio, critical_friction
from pcdyn.predictive.error_signals import error_paths
from pcdyn.predictive.generalised import Generalised
from pcdyn.predictive.layers import AbstractLayer, Massive, Massless, Motion, Terms, Units
from pcdyn.predictive.wrappers import ExternalErrorLayer, unwrapped

Flow = Mapping[str, Any]
"""Each layer's `Motion` by name, then by path its derivatives, error neurons and what adapts."""
States = Mapping[str, Units]
"""Each layer's state by name, and by path any derivatives of those. See `coordinates`."""


class _Instant(NamedTuple):
    """What a hierarchy's variables and its past amount to at one moment."""

    states: dict[str, Units]
    inputs: Any
    adapted: "Hierarchy"
    """The model with the present values of the parameters that adapt."""
    acting: "Hierarchy"
    """The same, with errors as delays and error neurons deliver them. It gives the forces."""
    neuron_slopes: dict[str, Array]
    """The time derivative of each error neuron, by path."""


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
        # The order has a meaning, and JAX would sort the keys of a plain dictionary.
        self.parts = OrderedDict(layers)
        self.adaptation = {}
        # This is not part of `check`, since a saved model with such names must still open.
        wiring.refuse_slips_of_case(layers)

    def check(self) -> None:
        if not self.parts:
            raise InputError("A Hierarchy needs a layer, as in Hierarchy(u1=Massive(mass=0.1)).")
        for name, layer in self.parts.items():
            if not isinstance(layer, AbstractLayer):
                raise InputError(
                    f"{name} must be a Massive or a Massless layer, or a Generalised one, not "
                    f"{layer!r}."
                )
            if not name.isidentifier():
                raise InputError(f"Name layers with letters, digits and underscores, not {name!r}.")
        wiring.input_shapes(self.parts)  # It refuses predictions that do not fit their levels.
        coordinates.check(self.parts)

    @property
    def below(self) -> dict[str, tuple[str, ...]]:
        """For each layer, the layers and inputs that it predicts."""
        return wiring.levels_below(self.parts)

    def free_energy(self, states: States, drive: Any) -> Float[Array, ""]:
        """F, given each layer's state by name, and the input's value or the inputs' by name."""
        layers = self.parts.items()
        holding.report_energy(
            delayed=tuple(name for name, x in layers if x.delay is not None and self.below[name]),
            heated=tuple(name for name, x in layers if x.temperature is not None),
        )

        states = _as_arrays(states)
        attending = self._with_sigmas(drive)
        levels = self.levels(states, drive)
        first, *others = [x.term(states[name], levels[name]) for name, x in attending.items()]
        if any(layer.is_generalised for layer in attending.values()):
            others += self._generalised_energies(attending, states, drive)
        return sum(others, first)

    def forces(self, states: States, drive: Any) -> dict[str, Units]:
        """−∂F/∂u for each layer."""
        return jax.grad(lambda u: -self.free_energy(u, drive))(_as_arrays(states))

    def errors(self, states: States, drive: Any) -> dict[str, tuple[Any, ...]]:
        """Each layer's precision-weighted errors of order 0 about the levels below it.

        A prediction that is a cause has None for its error.
        """
        return {
            name: tuple(terms[0] if terms else None for terms in errors)
            for name, errors in self._error_terms(_as_arrays(states), drive).items()
        }

    def levels(self, states: States, drive: Any) -> dict[str, list[Any]]:
        """For each layer, the values that it predicts, or None where it gives a cause."""
        inputs = wiring.inputs_by_name(self.parts, drive)
        wiring.check_input_values(self.parts, inputs)
        caused = [name for name, layer in self.parts.items() if layer.takes_cause]
        values = {**inputs, **states, **dict.fromkeys(caused)}
        return {name: [values[level] for level in below] for name, below in self.below.items()}

    def initial_state(self) -> State:
        """The model at rest at 0, at time 0. Change it with `replace` to start elsewhere."""
        return State(self.initial_flow())

    def initial_flow(self) -> Flow:
        flow: OrderedDict[str, Any] = OrderedDict()
        for name, layer in self.parts.items():
            flow[name] = layer.at_rest(jnp.zeros(layer.size))
        for name, layer in self.parts.items():
            for path in coordinates.derivative_paths(name, layer.term_count):
                flow[path] = jnp.zeros(layer.size)
        for name, counts in coordinates.error_counts(self.parts).items():
            flow.update(error_signals.initial_error_neurons(name, self.parts[name], counts))
        if self.adaptation:
            values = parameters(self.parts)
            flow.update((path, values[path]) for path in sorted(self.adaptation))
        return flow

    def vector_field(self, flow: Flow, drive: Any) -> Flow:
        holding.report_motion(self, self._noise_sources)
        now = self._instant(flow, drive)
        forces = now.acting.forces(now.states, now.inputs)

        slopes = now.neuron_slopes | self._layer_slopes(flow, now.states, forces)
        if self.adaptation:
            slopes |= self._adaptation_slopes(flow, now)
        return OrderedDict((key, slopes[key]) for key in flow)

    def observables(self, flow: Flow, drive: Any) -> dict[str, Array]:
        """The inputs, two energies, each layer's motion, errors and force, and all that adapts."""
        now = self._instant(flow, drive)
        forces = now.acting.forces(now.states, now.inputs)
        slopes = self._layer_slopes(flow, now.states, forces)
        errors = now.adapted._error_terms(now.states, now.inputs)

        inputs = wiring.inputs_by_name(self.parts, now.inputs)
        names = wiring.input_names(self.parts)
        if wiring.has_only_default_input(self.parts):
            observed = {INPUT: inputs[names[0]]}
        else:
            observed = {f"{INPUT}.{name}": inputs[name] for name in sorted(names)}

        for name, counts in coordinates.error_counts(self.parts).items():
            acting = now.acting.parts[name]
            if isinstance(acting, ExternalErrorLayer):
                errors[name] = acting.errors_below
            observed[f"{name}.state"] = now.states[name]
            observed[f"{name}.velocity"] = slopes[name].state
            for paths, error in zip(error_paths(name, counts), errors[name], strict=True):
                observed.update(zip(paths, error, strict=True))
            observed[f"{name}.force"] = forces[name]
            sigma = attention.sigma_value(name, self.parts[name], inputs)
            if sigma is not None:
                observed[f"{name}.sigma"] = sigma
        observed |= coordinates.dynamics_errors(now.adapted.parts, now.states)

        kinetic = sum(layer.kinetic_energy(flow[name]) for name, layer in self.parts.items())
        observed["free_energy"] = now.adapted._normalised_energy(now.states, now.inputs)
        observed["total_energy"] = observed["free_energy"] + kinetic
        return observed | {path: x for path, x in flow.items() if path not in self.parts}

    def as_input(self, inputs: Any) -> AbstractInput:
        return wiring.as_inputs(self.parts, inputs)

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = wiring.input_shapes(self.parts)
        if wiring.has_only_default_input(self.parts):
            return {INPUT: next(iter(shapes.values()))}
        return shapes

    def input_orders(self) -> dict[str, int]:
        if not any(layer.is_generalised for layer in self.parts.values()):
            return {}  # Every run asks, so this case is kept quick.
        orders = coordinates.input_orders(self.parts)
        if orders and wiring.has_only_default_input(self.parts):
            return {INPUT: next(iter(orders.values()))}
        return orders

    def own_inputs(self) -> dict[str, AbstractInput]:
        return attention.own_sigmas(self.parts)

    def drive_faults(self, flow: Flow, drive: Any) -> list[Fault]:
        present, past = as_recalled(drive)
        inputs = wiring.inputs_by_name(self.parts, present)
        faults = []
        for name, layer in self.parts.items():
            faults += attention.sigma_faults(name, layer, inputs)
            earlier = error_signals.past_inputs(self.parts, name, past)
            if earlier is not None:
                faults += attention.sigma_faults(name, layer, earlier)
        return faults

    def lags(self) -> dict[str, Lag]:
        if all(layer.delay is None for layer in self.parts.values()):
            return {}  # Every run asks, so this case is kept quick.
        lags = {}
        for name, counts in coordinates.error_counts(self.parts).items():
            lags |= error_signals.layer_lags(self.parts, name, counts, sorted(self.adaptation))
        return lags

    @property
    def is_stochastic(self) -> bool:
        return type(self).diffusion is not Hierarchy.diffusion or bool(self._noise_sources)

    def diffusion(self) -> Flow:
        holding.report_diffusion(self._noise_sources)
        noise = OrderedDict(super().diffusion())  # It is 0 for every variable.
        for name, layer in self.parts.items():
            noise[name] = layer.diffusion()
            for path in coordinates.derivative_paths(name, layer.term_count):
                noise[path] = noise[name].state
        return noise

    def positions(self) -> Flow:
        marks = OrderedDict(super().diffusion())  # It is 0 for every variable.
        for name in self.parts:
            motion = marks[name]
            if motion.velocity is not None:
                marks[name] = motion._replace(state=jnp.ones_like(motion.state))
        return marks

    def coasting(self, flow: Flow) -> Flow:
        return coasting.slopes(self.parts, self.adaptation, flow)

    def coast(self, flow: Flow, dt: Float[Array, ""]) -> Flow:
        return coasting.implicit_step(self.parts, self.adaptation, flow, dt)

    def fastest_decay(self) -> Float[Array, ""]:
        # With every variable but the positions at 1, each slope is minus a rate of decay.
        ones = jax.tree.map(lambda is_position: 1 - is_position, self.positions())
        slopes = jax.tree.leaves(self.coasting(ones))
        return jnp.array([-slope.min() for slope in slopes]).max()

    @property
    def is_plain(self) -> bool:
        """Whether F and the motion are built in and have no dynamics, whatever is predicted."""
        if any(layer.has_dynamics for layer in self.parts.values()):
            return False
        methods = [type(self).free_energy, type(self).forces, type(self).vector_field]
        for layer in self.parts.values():
            kind = type(unwrapped(layer))
            methods += [kind.term, kind.energy, kind.prior_energy, kind.vector_field]
        return all(method.__module__.startswith("pcdyn.") for method in methods)

    def adapting_paths(self) -> tuple[str, ...]:
        return tuple(self.adaptation)

    def adapting(self, rates: Mapping[str, Any]) -> Self:
        """A copy in which some parameters descend F during a run: θ̇ = −rate ∂F/∂θ.

        They become variables, which can be recorded by path. F gains log σ for a σ that adapts.
        Each rate is a parameter, with the path "adaptation.PATH.rate".

        σ² moves towards the mean squared residual. Where the model can explain all of that away,
        σ reaches 0 in a finite time, and the run fails there.

        Args:
            rates: By pattern, such as ``{"u1.predict.*": 0.01, "*.sigma": 0.001}``, per unit of the
                model's time. They replace any earlier ones, so ``{}`` stops all adaptation.
        """
        return eqx.tree_at(lambda model: model.adaptation, self, adaptations(self.parts, rates))

    def learned(self, state: State) -> Self:
        """A copy with the values that adapted in the run that gave `state`."""
        known = parameters(self.parts)
        variables = as_state(state).variables()
        values = {path: value for path, value in variables.items() if path in known}
        if not values:
            raise InputError("Nothing adapted in that run. Simulate model.adapting({...}).")
        return replace(self, values)

    def massless(self) -> Self:
        """The twin of this model that keeps its friction, and has no mass and no derivatives.

        A `Generalised` layer with dynamics keeps those, at order 1. Any other becomes `Massless`.
        """
        layers = self.parts.copy()
        for name, layer in self.parts.items():
            if type(layer) is Generalised and layer.has_dynamics:
                layers[name] = dataclasses.replace(layer, order=1)
            elif type(layer) in (Massive, Generalised):
                shared = [field.name for field in dataclasses.fields(Massless)]
                layers[name] = Massless(**{field: getattr(layer, field) for field in shared})
            elif layer.has_velocity or layer.term_count > 1:
                raise InputError(f"{name} is a {type(layer).__name__}, whose twin is not known.")
        return self.with_layers(layers)

    def instantaneous(self) -> Self:
        """The twin with the same F, and no delays, error neurons, temperature or adaptation."""

        def timed_fields(layer: AbstractLayer) -> tuple[Any, Any, Any]:
            return layer.delay, layer.error_time, layer.temperature

        # A field that is None already must count as a leaf, or `tree_at` cannot point at it.
        layers = {
            name: eqx.tree_at(timed_fields, layer, (None, None, None), is_leaf=lambda x: x is None)
            for name, layer in self.parts.items()
        }
        return self.with_layers(layers).adapting({})

    def with_layers(self, layers: Mapping[str, Any]) -> Self:
        """A copy with some layers replaced. Nothing is checked."""
        if not layers:
            return self
        parts = OrderedDict({**self.parts, **layers})
        return eqx.tree_at(lambda model: model.parts, self, parts)

    def damping_ratios(self, inputs: Any = 0.0, *, state: State | None = None) -> dict[str, Units]:
        """The local ζ = γ / (2 √(m k)) of each massive layer's units, where k = ∂²F/∂u².

        It treats the other units as held still. `modes` gives the ratios of the coupled system.

        Args:
            inputs: The constant input at whose equilibrium k is taken.
            state: Take k at this state instead. `inputs` may then vary in time.
        """
        ratios = {}
        for name, critical in critical_friction(self, inputs, state).items():
            friction = self.parts[name].friction
            # A unit without friction has the ratio 0, even if it has no stiffness either.
            ratios[name] = friction / jnp.where(friction > 0, critical, 1)
        return ratios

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
        ratios = zeta if isinstance(zeta, Mapping) else dict.fromkeys(critical, zeta)

        layers = self.parts.copy()
        for name, ratio in ratios.items():
            if name not in critical:
                raise unknown("massive layer", name, critical)
            friction = as_ratio(ratio, layers[name].size) * critical[name]
            layers[name] = eqx.tree_at(lambda layer: layer.friction, layers[name], friction)
        return self.with_layers(layers)

    def __repr__(self) -> str:
        layers = "".join(f"    {name}={layer!r},\n" for name, layer in self.parts.items())
        text = f"Hierarchy(\n{layers})"
        if self.adaptation:
            rates = ", ".join(f"{path!r}: {brief(x.rate)}" for path, x in self.adaptation.items())
            text += f".adapting({{{rates}}})"
        return text

    def _instant(self, flow: Flow, drive: Any) -> _Instant:
        holding.require_past(self.lags(), drive)
        inputs, past = as_recalled(drive)
        adapted = with_values(self, {path: flow[path] for path in self.adaptation})

        def instant_of(states: dict[str, Units]) -> _Instant:
            signals = error_signals.signals_at(
                adapted.parts,
                flow,
                states=self._state_terms(states),
                levels=self._level_terms(states, inputs),
                inputs=wiring.inputs_by_name(self.parts, inputs),
                past=past,
            )
            acting = adapted.with_layers(signals.layers)
            return _Instant(states, inputs, adapted, acting, signals.neuron_slopes)

        states = {name: flow[name].state for name in self.parts}
        for name, layer in self.parts.items():
            states |= {x: flow[x] for x in coordinates.derivative_paths(name, layer.term_count)}
        velocity_paths = coordinates.offered_velocities(self.parts)
        if not velocity_paths:
            return instant_of(states)

        # A plain layer's velocity needs its force. That comes from errors of order 0, which no
        # velocity enters, so it can be found first, with 0 in place of each.
        still = {path: jnp.zeros_like(states[name]) for name, path in velocity_paths.items()}
        first = instant_of(states | still)
        forces = first.acting.forces(first.states, inputs)
        for name, path in velocity_paths.items():
            states[path] = self.parts[name].vector_field(flow[name], forces[name]).state
        return instant_of(states)

    def _layer_slopes(self, flow: Flow, states: States, forces: States) -> dict[str, Any]:
        """The time derivative of each layer's `Motion` by name, and of its derivatives by path."""
        slopes: dict[str, Any] = {}
        for name, layer in self.parts.items():
            if not isinstance(layer, Generalised):
                slopes[name] = layer.vector_field(flow[name], forces[name])
                continue
            first, *others = layer.term_slopes(
                coordinates.state_terms(states, name, layer.order),
                coordinates.state_terms(forces, name, layer.order),
            )
            slopes[name] = Motion(first)
            slopes.update(zip(coordinates.derivative_paths(name, layer.order), others, strict=True))
        return slopes

    def _with_sigmas(self, drive: Any) -> dict[str, AbstractLayer]:
        """The layers, with the present value of each sigma that is an input."""
        inputs = wiring.inputs_by_name(self.parts, drive)
        return {name: attention.with_sigma(name, x, inputs) for name, x in self.parts.items()}

    def _state_terms(self, states: States) -> dict[str, Terms]:
        """Each layer's state, with the derivatives that it holds itself."""
        return {
            name: coordinates.state_terms(states, name, layer.term_count)
            for name, layer in self.parts.items()
        }

    def _level_terms(self, states: States, drive: Any) -> dict[str, list[Terms]]:
        """The `levels`, each with the derivatives that are predicted of it."""
        signals = wiring.signals_by_name(self.parts, drive)
        return coordinates.level_terms(self.parts, self.levels(states, drive), states, signals)

    def _error_terms(self, states: States, drive: Any) -> dict[str, tuple[Terms, ...]]:
        """The `errors`, each with all of its orders."""
        own = self._state_terms(states)
        levels = self._level_terms(states, drive)
        return {
            name: error_signals.errors(layer, own[name], levels[name])
            for name, layer in self._with_sigmas(drive).items()
        }

    def _generalised_energies(
        self, layers: Mapping[str, Any], states: States, drive: Any
    ) -> list[Float[Array, ""]]:
        """What generalised coordinates add to F: the orders above 0, and the dynamics."""
        own = self._state_terms(states)
        levels = self._level_terms(states, drive)
        energies = [
            layer.higher_term(own[name], levels[name])
            for name, layer in layers.items()
            if layer.is_generalised
        ]
        for name, residuals in coordinates.dynamics_residuals(layers, states).items():
            energies.append(layers[name].dynamics_energy(residuals))
        return energies

    def _adaptation_slopes(self, flow: Flow, now: _Instant) -> dict[str, Array]:
        """−rate ∂F/∂θ for each parameter θ that adapts, by path."""

        def negative_energy(values: dict[str, Array]) -> Float[Array, ""]:
            return -with_values(self, values)._normalised_energy(now.states, now.inputs)

        downhill = jax.grad(negative_energy)({path: flow[path] for path in self.adaptation})
        return {path: x.rate * downhill[path] for path, x in self.adaptation.items()}

    def _normalised_energy(self, states: States, drive: Any) -> Float[Array, ""]:
        """F with the term log σ of each width that adapts."""
        return self.free_energy(states, drive) + log_normalisers(self.parts, self.adaptation)

    @property
    def _noise_sources(self) -> dict[str, Any]:
        """For each layer with noise, its temperature, or the class that defines other noise."""
        sources: dict[str, Any] = {}
        for name, layer in self.parts.items():
            if layer.temperature is not None:
                sources[name] = layer.temperature
            elif layer.is_noisy:
                sources[name] = type(layer)
        return sources


def _as_arrays(states: Mapping[str, Any]) -> dict[str, Units]:
    """States that may be plain numbers or lists, as arrays of floats."""
    return {
        name: state if isinstance(state, jax.Array) else as_floats(state, name)
        for name, state in states.items()
    }
