"""A circuit: named populations, projections and modulators."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.events import Raster
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.model import AbstractSteppedModel, State, as_state
from pcdyn.core.own_code import own_code
from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.core.paths import listed, select
from pcdyn.core.slices import population_of
from pcdyn.spiking.coupled import Coupled
from pcdyn.spiking.elementwise import is_elementwise
from pcdyn.spiking.engine.schedule import named
from pcdyn.spiking.modulators import CURRENT, AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, SpikeSource
from pcdyn.spiking.origin import without_untouched_weights
from pcdyn.spiking.projection import Projection, Synapses
from pcdyn.spiking.synapses import Current
from pcdyn.spiking.wiring import Rows, Wiring

Member = AbstractPopulation | AbstractModulator | Synapses | Thinning
_LARGEST_DENSE = 500_000_000


class Circuit(AbstractSteppedModel):
    """A spiking network. Each keyword names a population, a `Projection` or a modulator.

    The names begin the paths of its parameters ("inhibition.rule.rate"), its state
    ("inhibition.weight") and its recordings ("targets.spikes"). A circuit never changes: its
    methods return copies, and what a run learns is in that run's state.
    """

    parts: OrderedDict[str, Member]

    def __init__(self, **parts: Member | Projection) -> None:
        self.parts = OrderedDict()
        for name, part in parts.items():
            if not name.isidentifier():
                raise InputError(f"A part's name must be like a Python name, not {name!r}.")
            if isinstance(part, type):
                raise InputError(f'"{name}" is a class. Call it: {name}={part.__name__}(...).')
            if not isinstance(part, Member | Projection):
                raise InputError(
                    f'"{name}" is a {type(part).__name__}. A circuit takes populations, '
                    "projections and modulators."
                )
            try:
                self.parts[name] = _joined(name, parts)
            except InputError as error:
                raise InputError(f'In "{name}": {error}') from None
        if not any(isinstance(part, AbstractNeuron) for part in parts.values()):
            raise InputError("A circuit needs neurons, as in Circuit(cells=Izhikevich(10)).")

    def check(self) -> None:
        for name in named(self.parts, AbstractModulator):
            try:
                _check_modulator(name, self.parts)
            except InputError as error:
                raise InputError(f'In "{name}": {error}') from None

    def freeze(self, *names: str | Iterable[str]) -> "Circuit":
        """A copy in which these parts, or with no argument all, do not learn.

        Give the names of projections and of `Coupled` models, or lists of them. `*` is a wildcard.
        """
        known = named(self.parts, Synapses | Coupled)
        patterns = list(chain(*map(listed, names)))
        chosen = select(patterns, known, "projection or coupled model") if names else known
        return self._changed({name: {"frozen": True} for name in chosen})

    def without(self, *names: str | Iterable[str]) -> "Circuit":
        """A copy that leaves out these parts. Give names or lists of them. `*` is a wildcard."""
        dropped = select(chain(*map(listed, names)), self.parts, "part")
        return Circuit(**{name: part for name, part in self.parts.items() if name not in dropped})

    def learned(self, state: State) -> "Circuit":
        """A copy that starts from the weights in `state`, and from what adapted in its models."""
        variables = as_state(state).variables()
        names = [name for name in self._projections() if f"{name}.weight" in variables]
        known, adapted = parameters(self), {}
        for key, value in variables.items():
            if (path := key.replace(".", ".model.", 1)) in known:
                if value.shape != known[path].shape:
                    raise InputError(f"Each cell has its own {key}. Continue with state=....")
                adapted[path] = value
        if not names and not adapted:
            raise InputError("The state has no weights for this circuit. Pass one of its runs'.")
        circuit = self._changed({name: {"weight": self._weight(name, state)} for name in names})
        return replace(circuit, adapted) if adapted else circuit

    def normalised(self) -> "Circuit":
        """A copy whose first weights are rescaled to their incoming or outgoing totals."""
        weights = _normalised_weights(self._projections())
        return self._changed({name: {"weight": weight} for name, weight in weights.items()})

    def thinned(self, population: str, keep: ArrayLike, seed: int = 0) -> "Circuit":
        """A copy that keeps each spike of a population with probability `keep`.

        The neuron still resets, but no synapse, rule or recording hears a deleted spike. The
        events that a `SpikeSource` unit emits in one step are kept or deleted together.
        """
        thinning = Thinning(population, as_floats(keep), seed)
        return Circuit(**self.parts | {f"{population}_thinning": thinning})

    def synapses(self, name: str) -> tuple[Int[Array, " synapses"], Int[Array, " synapses"]]:
        """The source and target of each synapse of a projection, in the order of its weights."""
        return jax.jit(Wiring.pairs)(self._projection(name).wiring)

    def weights(self, name: str, state: State | None = None) -> Float[Array, "targets sources"]:
        """A projection's weights as a dense matrix: the first ones, or those in `state`."""
        wiring = self._projection(name).wiring
        shape = wiring.n_targets, wiring.n_sources
        if shape[0] * shape[1] > _LARGEST_DENSE:
            raise InputError(
                f'A dense matrix of shape {shape} is too large. Use state["{name}.weight"] with '
                f'circuit.synapses("{name}").'
            )
        return _dense(self._weight(name, state), wiring)

    def kernels(
        self, name: str, state: State | None = None
    ) -> Float[Array, "features height width channels"]:
        """A projection's shared kernels: the first ones, or those in `state`."""
        wiring = self._projection(name).wiring
        if wiring.kernels is None or wiring.kernel_shape is None:
            raise InputError(f'"{name}" shares no kernels. Use circuit.weights("{name}").')
        rows = wiring.kernels.pack(self._weight(name, state)).reshape(wiring.kernels.shape)
        return rows.T.reshape(-1, *wiring.kernel_shape)

    def as_inputs(self, inputs: Any) -> dict[str, AbstractInput]:
        populations = named(self.parts, AbstractPopulation)
        if not isinstance(inputs, Mapping):
            inputs = {} if inputs is None else {next(iter(populations)): inputs}
        checked = {}
        for name, given in inputs.items():
            population = _find(
                self.parts, name, AbstractPopulation | AbstractModulator, "population"
            )
            is_raster = isinstance(population, SpikeSource) and not callable(given)
            is_raster = is_raster and np.ndim(as_floats(given, f'The input to "{name}"')) > 1
            given = checked[name] = Raster(given) if is_raster else as_input(given)
            if isinstance(population, AbstractModulator):
                if not population.takes_input or given.event_channels:
                    raise InputError(
                        f'"{name}" cannot take this input. A modulator takes a signal, such as a '
                        "Step, if its vector_field has a third argument for it, or it reads None."
                    )
                continue
            if (given.event_channels is not None) != isinstance(population, SpikeSource):
                raise InputError(
                    f'"{name}" cannot take a {type(given).__name__}. A SpikeSource takes Events, '
                    "Poisson or an array of counts by step and unit. Neurons take currents, such "
                    "as Step or Pulses(Events(...))."
                )
            if given.event_channels not in (None, population.size):
                remedy = (
                    "Give counts as [step, unit]"
                    if is_raster
                    else f"Give it size={population.size}"
                )
                raise InputError(
                    f'The input to "{name}" has {given.event_channels} channels, but the '
                    f"population has {population.size} units. {remedy}."
                )
        return checked

    def probe(self) -> list[Any]:
        own = filter(own_code, named(self.parts, AbstractNeuron | AbstractModulator).values())
        return [x.probe() for x in own] + [probe(jnp.zeros(1)) for _, probe in self._own_probes()]

    def needs_masks(self) -> str | None:
        for part, probe in self._own_probes():
            if not is_elementwise(probe, np.zeros(1, "float32")):
                raise InputError(
                    f"{type(part).__name__} is not elementwise: it sees one synapse at a time, so "
                    "it cannot sum, index or draw over synapses, nor read an array with an entry "
                    "for each. Keep such values in variables, and normalise with incoming_total."
                )
        own = filter(own_code, named(self.parts, AbstractNeuron).values())
        mixing = [x for x in own if not x.is_elementwise()]
        return f"{type(mixing[0]).__name__} is not elementwise" if mixing else None

    def advance(self, inputs: Any, state: State | None, surrogate: Any, plan: Any) -> Any:
        from pcdyn.spiking.engine import run  # Numba takes a while to import.

        state = without_untouched_weights(state, self.parts)
        return run.advance(run.Given(self, inputs, state, surrogate), plan)

    def __repr__(self) -> str:
        return "\n".join(["Circuit", *(f"  {n}: {_describe(x)}" for n, x in self.parts.items())])

    def _projections(self) -> dict[str, Synapses]:
        return named(self.parts, Synapses)

    def _own_probes(self) -> list[tuple[Any, Callable[[Any], Any]]]:
        """Users' parts of projections, each with a call of all its methods on an array."""
        found: list[Any] = []
        for synapses in self._projections().values():
            found += [(x, x.probe) for x in (synapses.synapse, synapses.short_term) if x]
            if (rule := synapses.active_rule) is not None and own_code(rule):
                target: Any = self.parts[synapses.target]
                found.append((rule, partial(rule.probe, tuple(target.initial_flow()))))
        return [(part, probe) for part, probe in found if own_code(part)]

    def _projection(self, name: str) -> Synapses:
        return _find(self.parts, name, Synapses, "projection")

    def _weight(self, name: str, state: State | None) -> Float[Array, " weights"]:
        first = self._projection(name).weight
        weight = first if state is None else as_state(state)[f"{name}.weight"]
        if weight.shape != first.shape:
            raise InputError(
                f'The state has {weight.size} weights for "{name}", but the circuit has '
                f"{first.size}. Pass a state of the same circuit."
            )
        return weight

    def _changed(self, changes: dict[str, dict[str, Any]]) -> "Circuit":
        changed = {name: dataclasses.replace(self.parts[name], **x) for name, x in changes.items()}
        return Circuit(**self.parts | changed)


@jax.jit
def _normalised_weights(projections: dict[str, Synapses]) -> dict[str, Array]:
    return {name: synapses.normalised() for name, synapses in projections.items()}


@jax.jit
def _dense(weight: Float[Array, " weights"], wiring: Wiring) -> Float[Array, "targets sources"]:
    each = wiring.synapses.unpack(Rows(wiring).spread(wiring.weights.pack(weight)).ravel())
    sources, targets = wiring.pairs()
    return jnp.zeros((wiring.n_targets, wiring.n_sources)).at[targets, sources].add(each)


def _find(parts: Mapping[str, Any], name: str, kind: Any, label: str) -> Any:
    if not isinstance(name, str):
        raise InputError(f"Give the {label}'s name, as a string, not a {type(name).__name__}.")
    if "[" in name:
        raise InputError(f'"{name}" is a slice, and this takes a whole {label}.')
    if not isinstance(parts.get(name), kind):
        raise unknown(label, name, named(parts, kind))
    return parts[name]


def _joined(name: str, parts: Mapping[str, Any]) -> Member:
    """A part, with the names that it mentions checked, and wired if it is a projection."""
    part = parts[name]
    if isinstance(part, AbstractModulator | Thinning):
        _find(parts, part.population, AbstractPopulation, "population")
    if not isinstance(part, Projection | Synapses):
        return part
    source = _find(parts, population_of(part.source), AbstractPopulation, "population")
    target = _find(parts, population_of(part.target), AbstractNeuron, "population of neurons")
    if part.modulator is not None:
        _find(parts, part.modulator, AbstractModulator, "modulator")
    if isinstance(part, Projection):
        return part.connect(name, source, target)
    if (part.wiring.n_sources, part.wiring.n_targets) != (source.size, target.size):
        raise InputError("It was wired between populations of other sizes. Make a new Projection.")
    return part


def _check_modulator(name: str, parts: Mapping[str, Any]) -> None:
    """Refuse a modulator that does not fit what it reads, drives or gates."""
    modulator: AbstractModulator = parts[name]
    readings, outputs = modulator.readings(), modulator.output_shapes()
    copies = parts[modulator.population].size if modulator.per_cell else 1
    if modulator.per_cell and any(x.shape for x in [*modulator.first_flow().values(), *readings]):
        raise InputError(
            "per_cell=True copies a model of scalars, and this one has arrays. Leave it out for a "
            "model that has a unit for each cell."
        )
    if sum(reading.path is None for reading in readings) > 1:
        raise InputError("It can take only one signal from simulate.")

    def check_fit(label: str, shape: tuple[int, ...], population: str) -> None:
        size, cells = copies * math.prod(shape), parts[population].size
        if modulator.per_cell and shape:
            raise InputError(f"With per_cell=True, its {label} must be one number in each copy.")
        if size not in (1, cells):
            raise InputError(
                f"Its {label} has {size} values. It needs one, or one for each of the {cells} "
                f'cells of "{population}".'
            )

    for reading in (x for x in readings if x.path is not None):
        heard = _find(parts, reading.population, AbstractPopulation, "population")
        own = ["current", *heard.initial_flow()] if isinstance(heard, AbstractNeuron) else []
        if reading.variable not in ("rate", *own):
            raise unknown(f'variable of "{reading.population}"', reading.variable, ["rate", *own])
        check_fit("input", reading.shape, reading.population)
    for output, shape in outputs.items():
        if (driven := output.removeprefix(CURRENT)) != output:
            _find(parts, driven, AbstractNeuron, "population of neurons")
            check_fit("current", shape, driven)
    for synapses in (x for x in named(parts, Synapses).values() if x.modulator == name):
        if not modulator.has_gate:
            raise InputError("A projection obeys it, but it has no gate. Give it gate=Output(...).")
        check_fit("factor on learning", outputs["multiplier"], population_of(synapses.target))


def _describe(part: Member) -> str:
    kind = type(part).__name__
    if isinstance(part, AbstractPopulation):
        return f"{kind}, {' × '.join(map(str, part.shape))}"
    if not isinstance(part, Synapses):
        return f"{kind} of {part.population}"
    is_plain = part.sign is not None and (part.filter is None or type(part.filter) is Current)
    verb = "reaches" if not is_plain else "excites" if part.sign == 1 else "inhibits"
    synapse = type(part.filter).__name__.lower() if part.filter else "jump"
    synapse = f"stepwise {synapse}" if part.stepwise else synapse
    delays = " to ".join(f"{x:g}" for x in sorted({part.delays[0], part.delays[-1]}))
    facts = [
        f"{part.source} {verb} {part.target}",
        f"{part.wiring.synapses.size:,} {synapse} synapses",
        "shared kernels" if part.wiring.kernels else None,
        f"delay {delays} ms" if part.delay else None,
        part.short_term and type(part.short_term).__name__,
        type(part.rule).__name__ + " (frozen)" * part.frozen if part.rule else None,
        f"modulated by {part.modulator}" if part.modulator else None,
    ]
    return ", ".join(filter(None, facts))
