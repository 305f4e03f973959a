"""A circuit: named populations, projections and modulators."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractSteppedModel, State, as_state
from pcdyn.core.own_code import own_code
from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.core.paths import listed, select
from pcdyn.core.slices import population_of
from pcdyn.spiking.checks import (
    check_ends,
    check_modulator,
    check_one_spike_a_step,
    checked_input,
    find_part,
    naming_part,
)
from pcdyn.spiking.coupled import Coupled
from pcdyn.spiking.members import named
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.origin import without_untouched_weights
from pcdyn.spiking.pooling import poolings
from pcdyn.spiking.printing import describe
from pcdyn.spiking.probes import projection_probes
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.wired import Synapses
from pcdyn.spiking.wiring import Rows, Wiring

Member = AbstractPopulation | AbstractModulator | Synapses | Thinning
"""What a circuit holds. A `Projection` becomes `Synapses` when it is put in one."""

_MAX_DENSE_ENTRIES = 500_000_000  # That is 2 GB in float32.


class Circuit(AbstractSteppedModel):
    """A spiking network. Each keyword names a population, a `Projection` or a modulator.

    The names begin the paths of its parameters ("inhibition.rule.rate"), its state
    ("inhibition.weight") and its recordings ("targets.spikes"). A circuit never changes: its
    methods return copies, and what a run learns is in that run's state.
    """

    # JAX would sort the keys of a plain dict, and the first population takes a bare input.
    parts: OrderedDict[str, Member]

    def __init__(self, **parts: Member | Projection) -> None:
        self.parts = OrderedDict()
        for name, part in parts.items():
            _check_part(name, part)
            with naming_part(name):
                self.parts[name] = _as_member(name, parts)
        if not any(isinstance(part, AbstractNeuron) for part in parts.values()):
            raise InputError("A circuit needs neurons, as in Circuit(cells=Izhikevich(10)).")

    def check(self) -> None:
        for name in named(self.parts, AbstractModulator):
            with naming_part(name):
                check_modulator(self.parts, name)
        for name in named(self.parts, AbstractNeuron):
            with naming_part(name):
                check_one_spike_a_step(self.parts, name)

    def freeze(self, *names: str | Iterable[str]) -> "Circuit":
        """A copy in which these parts, or with no argument all, do not learn.

        Give the names of projections, of `Coupled` models and of neurons that learn, or lists of
        them. `*` is a wildcard.
        """
        neurons = self._learning_neurons()
        chosen = [*named(self.parts, Synapses | Coupled), *neurons]
        if names:
            chosen = select(_flattened(names), chosen, "projection or other part that learns")

        circuit = self._with_field("frozen", {name: True for name in chosen if name not in neurons})
        frozen = {name: neurons[name].without_learning() for name in chosen if name in neurons}
        return circuit._with_parts(frozen) if frozen else circuit

    def without(self, *names: str | Iterable[str]) -> "Circuit":
        """A copy that leaves out these parts. Give names or lists of them. `*` is a wildcard."""
        dropped = select(_flattened(names), self.parts, "part")
        kept = {name: part for name, part in self.parts.items() if name not in dropped}
        return Circuit(**kept)

    def learned(self, state: State) -> "Circuit":
        """A copy that starts from the weights in `state`, and from what its other parts learned."""
        variables = as_state(state).variables()
        projections = [name for name in self._projections() if f"{name}.weight" in variables]
        adapted = self._adapted_parameters(variables)
        neurons = self._taught_neurons(variables)
        if not (projections or adapted or neurons):
            raise InputError("The state has no weights for this circuit. Pass one of its runs'.")

        weights = {name: self._weight(name, state) for name in projections}
        circuit = self._with_field("weight", weights)
        if neurons:
            circuit = circuit._with_parts(neurons)
        return replace(circuit, adapted) if adapted else circuit

    def normalised(self) -> "Circuit":
        """A copy whose first weights are rescaled to their incoming or outgoing totals."""
        return self._with_field("weight", _normalised_weights(self._projections()))

    def thinned(self, population: str, keep: ArrayLike, seed: int = 0) -> "Circuit":
        """A copy that keeps each spike of a population with probability `keep`.

        The neuron still resets, but no synapse, rule or recording hears a deleted spike. The
        events that a `SpikeSource` unit emits in one step are kept or deleted together.
        """
        thinning = Thinning(population, as_floats(keep), seed)
        return self._with_parts({f"{population}_thinning": thinning})

    def synapses(self, name: str) -> tuple[Int[Array, " synapses"], Int[Array, " synapses"]]:
        """The source and target of each synapse of a projection, in the order of its weights."""
        return jax.jit(Wiring.pairs)(self._projection(name).wiring)

    def weights(self, name: str, state: State | None = None) -> Float[Array, "targets sources"]:
        """A projection's weights as a dense matrix: the first ones, or those in `state`."""
        wiring = self._projection(name).wiring
        if wiring.n_targets * wiring.n_sources > _MAX_DENSE_ENTRIES:
            shape = (wiring.n_targets, wiring.n_sources)
            raise InputError(
                f'A dense matrix of shape {shape} is too large. Use state["{name}.weight"] with '
                f'circuit.synapses("{name}").'
            )
        return _dense_matrix(self._weight(name, state), wiring)

    def kernels(
        self, name: str, state: State | None = None
    ) -> Float[Array, "features height width channels"]:
        """A projection's shared kernels: the first ones, or those in `state`."""
        wiring = self._projection(name).wiring
        layout = wiring.kernels
        if layout is None or wiring.kernel_shape is None:
            raise InputError(f'"{name}" shares no kernels. Use circuit.weights("{name}").')
        column_per_feature = layout.pack(self._weight(name, state)).reshape(layout.shape)
        return column_per_feature.T.reshape(-1, *wiring.kernel_shape)

    def as_inputs(self, inputs: Any) -> dict[str, AbstractInput]:
        if inputs is None:
            return {}
        if not isinstance(inputs, Mapping):
            first_population = next(iter(named(self.parts, AbstractPopulation)))
            inputs = {first_population: inputs}
        return {name: checked_input(self.parts, name, given) for name, given in inputs.items()}

    def probe(self) -> list[Any]:
        parts = named(self.parts, AbstractNeuron | AbstractModulator).values()
        results = [part.probe() for part in parts if own_code(part)]
        return results + [probe.on_one_place() for probe in projection_probes(self.parts)]

    def needs_masks(self) -> str | None:
        # Neither engine can run a part of a projection that mixes synapses, so that is an error.
        for probe in projection_probes(self.parts):
            if not probe.is_elementwise():
                raise InputError(
                    f"{type(probe.part).__name__} is not elementwise: it sees one synapse at a "
                    "time, so it cannot sum, index or draw over synapses, nor read an array with "
                    "an entry for each. Declare such an array with pc.parameter, and normalise "
                    "with incoming_total."
                )

        for neuron in named(self.parts, AbstractNeuron).values():
            if own_code(neuron) and not neuron.is_elementwise():
                return f"{type(neuron).__name__} is not elementwise"
        return None

    def advance(
        self, inputs: Any, state: State | None, surrogate: Any, seed: Any, plan: Any
    ) -> Any:
        from pcdyn.spiking.engine import run  # Numba takes a while to import.

        is_noisy = any(neuron.is_noisy for neuron in named(self.parts, AbstractNeuron).values())
        if seed is not None and not is_noisy:
            raise InputError(
                "seed is for neurons with a diffusion or a hazard, and this circuit has none. "
                "Poisson and Noise have their own."
            )
        state = without_untouched_weights(state, self.parts)
        pooled = poolings(self._projections(), state)
        return run.advance(run.Simulation(self, inputs, state, surrogate, seed, pooled), plan)

    def __repr__(self) -> str:
        lines = [f"  {name}: {describe(part)}" for name, part in self.parts.items()]
        return "\n".join(["Circuit", *lines])

    def _projections(self) -> dict[str, Synapses]:
        return named(self.parts, Synapses)

    def _projection(self, name: str) -> Synapses:
        return find_part(self.parts, name, Synapses, "projection")

    def _learning_neurons(self) -> dict[str, AbstractNeuron]:
        neurons = named(self.parts, AbstractNeuron)
        return {name: neuron for name, neuron in neurons.items() if neuron.learned}

    def _taught_neurons(self, variables: Mapping[str, Array]) -> dict[str, AbstractNeuron]:
        """The populations whose learned variables are among a state's, starting from those."""
        taught = {}
        for name, neuron in self._learning_neurons().items():
            paths = {variable: f"{name}.{variable}" for variable in neuron.learned}
            if all(path in variables for path in paths.values()):
                taught[name] = neuron.starting_from({x: variables[paths[x]] for x in paths})
                with naming_part(name):
                    taught[name].check()
        return taught

    def _weight(self, name: str, state: State | None) -> Float[Array, " weights"]:
        """A projection's flat weights: the first ones, or those in `state`."""
        first = self._projection(name).weight
        weight = first if state is None else as_state(state)[f"{name}.weight"]
        if weight.shape != first.shape:
            raise InputError(
                f'The state has {weight.size} weights for "{name}", but the circuit has '
                f"{first.size}. Pass a state of the same circuit."
            )
        return weight

    def _adapted_parameters(self, variables: Mapping[str, Array]) -> dict[str, Array]:
        """By path, the values that a state's variables give to parameters of `Coupled` models."""
        adapted = {}
        for name, part in named(self.parts, Coupled).items():
            known = parameters(part.model)
            for variable in part.adapting_paths():
                key = f"{name}.{variable}"
                if key not in variables:
                    continue

                path = part.adapted_parameter(variable)
                if path is None:
                    raise InputError(
                        f"It is not clear which parameter {key} belongs to. Keep each inner "
                        "model's variables under the name of its field, or continue with state=...."
                    )
                if variables[key].shape != known[path].shape:
                    raise InputError(f"Each cell has its own {key}. Continue with state=....")
                adapted[f"{name}.model.{path}"] = variables[key]
        return adapted

    def _with_field(self, field: str, values: Mapping[str, Any]) -> "Circuit":
        """A copy in which some parts, by name, have a new value in one field."""
        changed = {
            name: dataclasses.replace(self.parts[name], **{field: value})
            for name, value in values.items()
        }
        return self._with_parts(changed)

    def _with_parts(self, parts: Mapping[str, Member]) -> "Circuit":
        """A copy with these parts, which are added or take the place of those of their names."""
        return Circuit(**{**self.parts, **parts})


def _check_part(name: str, part: Any) -> None:
    """Refuse a name or an object that no circuit can hold."""
    if not name.isidentifier():
        raise InputError(f"A part's name must be like a Python name, not {name!r}.")
    if isinstance(part, type):
        raise InputError(f'"{name}" is a class. Call it: {name}={part.__name__}(...).')
    if not isinstance(part, Member | Projection):
        raise InputError(
            f'"{name}" is a {type(part).__name__}. A circuit takes populations, '
            "projections and modulators."
        )


def _as_member(name: str, parts: Mapping[str, Member | Projection]) -> Member:
    """A part, with the names that it mentions checked, and wired if it is a projection."""
    part = parts[name]
    if isinstance(part, AbstractModulator | Thinning):
        find_part(parts, part.population, AbstractPopulation, "population")
    if not isinstance(part, Projection | Synapses):
        return part

    source = find_part(parts, population_of(part.source), AbstractPopulation, "population")
    target = find_part(parts, population_of(part.target), AbstractNeuron, "population of neurons")
    if part.modulator is not None:
        find_part(parts, part.modulator, AbstractModulator, "modulator")
    if isinstance(part, Projection):
        part = part.connect(name, source, target)

    # It may come from another circuit, whose populations of these names were different.
    if (part.wiring.n_sources, part.wiring.n_targets) != (source.size, target.size):
        raise InputError("It was wired between populations of other sizes. Make a new Projection.")
    check_ends(part, source, target)
    return part


def _flattened(names: Iterable[str | Iterable[str]]) -> list[str]:
    """One list, from arguments that are each a name or a list of names."""
    return [name for argument in names for name in listed(argument)]


@jax.jit
def _normalised_weights(projections: dict[str, Synapses]) -> dict[str, Array]:
    return {name: synapses.normalised() for name, synapses in projections.items()}


@jax.jit
def _dense_matrix(
    weight: Float[Array, " weights"], wiring: Wiring
) -> Float[Array, "targets sources"]:
    """The weights as a matrix. Several synapses between one pair give their sum."""
    weight_at_place = Rows(wiring).spread(wiring.weights.pack(weight)).ravel()
    weight_of_synapse = wiring.synapses.unpack(weight_at_place)
    sources, targets = wiring.pairs()
    matrix = jnp.zeros((wiring.n_targets, wiring.n_sources))
    return matrix.at[targets, sources].add(weight_of_synapse)
