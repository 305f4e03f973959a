"""Checks that the parts of a circuit fit each other, and that inputs fit the parts."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import UnionType
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.events import Raster
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.parameters import as_floats
from pcdyn.core.slices import population_of
from pcdyn.spiking.members import named
from pcdyn.spiking.modulators import CURRENT, AbstractModulator, Reading
from pcdyn.spiking.neuron_checks import IMPOSED
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, SpikeSource
from pcdyn.spiking.wired import Synapses

Parts = Mapping[str, Any]


@contextmanager
def naming_part(name: str) -> Iterator[None]:
    """Begin the message of any `InputError` with the name of the part that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f'In "{name}": {error}') from None


def find_part(parts: Parts, name: str, kind: type | UnionType, label: str) -> Any:
    """The part with this name, which must be of this `kind`. Errors call that kind `label`."""
    if not isinstance(name, str):
        raise InputError(f"Give the {label}'s name, as a string, not a {type(name).__name__}.")
    if "[" in name:
        raise InputError(f'"{name}" is a slice, and this takes a whole {label}.')
    if not isinstance(parts.get(name), kind):
        raise unknown(label, name, named(parts, kind))
    return parts[name]


def checked_input(parts: Parts, name: str, given: Any) -> AbstractInput:
    """What the user gave under `name`, as an input that can be taken there.

    The name is that of a part, or "cells.PORT", or "cells.spikes".
    """
    owner, has_dot, entry = name.partition(".") if isinstance(name, str) else (name, "", "")
    part = find_part(parts, owner, AbstractPopulation | AbstractModulator, "population")
    if has_dot:
        _check_entry(owner, part, entry)
    is_source = isinstance(part, SpikeSource) or entry == IMPOSED

    is_raster = False
    if is_source and not callable(given):
        is_raster = np.ndim(as_floats(given, f'The input to "{name}"')) > 1
    checked = Raster(given) if is_raster else as_input(given)
    has_events = checked.event_channels is not None

    if isinstance(part, AbstractModulator):
        if has_events or not part.takes_input:
            raise InputError(
                f'"{name}" cannot take this input. A modulator takes a signal, such as a '
                "Step, if its vector_field has a third argument for it, or it reads None."
            )
    elif has_events != is_source:
        raise InputError(
            f'"{name}" cannot take a {type(checked).__name__}. A SpikeSource takes Events, '
            "Poisson or an array of counts by step and unit. Neurons take currents, such "
            f'as Step or Pulses(Events(...)), and spikes to impose under "cells.{IMPOSED}".'
        )
    elif has_events and checked.event_channels != part.size:
        remedy = "Give counts as [step, unit]" if is_raster else f"Give it size={part.size}"
        raise InputError(
            f'The input to "{name}" has {checked.event_channels} channels, but the '
            f"population has {part.size} units. {remedy}."
        )
    return checked


def _check_entry(name: str, part: Any, entry: str) -> None:
    """Refuse an input to a port that a part lacks, or spikes that it cannot have."""
    if not isinstance(part, AbstractNeuron):
        raise InputError(f'Give the input of "{name}" under that name, without ".{entry}".')
    entries = [*part.ports, IMPOSED] if part.can_spike else list(part.ports)
    if entry == IMPOSED and not part.can_spike:
        raise InputError(f'"{name}" has neither a threshold nor a hazard, so it takes no spikes.')
    if entry not in entries:
        raise unknown("input", f"{name}.{entry}", [name, *(f"{name}.{x}" for x in entries)])


def check_ends(synapses: Synapses, source: AbstractPopulation, target: AbstractNeuron) -> None:
    """Refuse a projection that does not fit the populations at its two ends."""
    _check_source(synapses, source)
    _check_port(synapses, target)
    if synapses.rule is None:
        return

    has_total = synapses.incoming_total is not None or synapses.outgoing_total is not None
    if has_total and not target.can_spike:
        raise InputError(
            f'A total is restored when a target spikes, and "{synapses.target}" never does. Bound '
            "the weights in the rule, as Oja's does."
        )
    source_spikes = not isinstance(source, AbstractNeuron) or source.can_spike
    if not (source_spikes or target.can_spike or synapses.rule.has_vector_field):
        raise InputError("Neither of its populations spikes, so its rule needs a vector_field.")


def _check_source(synapses: Synapses, source: AbstractPopulation) -> None:
    name = synapses.source
    if not isinstance(source, AbstractNeuron):
        if synapses.continuous is not None:
            raise InputError(f'"{name}" has only spikes, which no "{synapses.continuous}" carries.')
    elif synapses.continuous is None and not source.can_spike:
        raise InputError(
            f'"{name}" has no threshold, so it has no spikes to send. For a rate unit, give '
            'synapse="graded".'
        )
    elif synapses.continuous == "graded" and not source.defines("output"):
        raise InputError(f"A graded synapse needs {type(source).__name__} to define output(flow).")


def _check_port(synapses: Synapses, target: AbstractNeuron) -> None:
    port = synapses.port
    if not target.ports:
        if port is not None:
            raise InputError(f"{type(target).__name__} has no ports. Leave out port={port!r}.")
        return
    if port is not None and port not in target.ports:
        raise unknown("port", port, target.ports)

    port = port or target.ports[0]
    potential = target.potential_at(port)
    bypasses_port = potential is None or (potential == "v" and port != target.ports[0])
    if synapses.makes_jumps and bypasses_port:
        raise InputError(
            f'The port "{port}" has no potential of its own to jump. Give synapse="current".'
        )
    if potential is None and (synapses.is_conductance or synapses.continuous == "gap"):
        raise InputError(
            f'A conductance needs the potential at "{port}", but its current acts neither on v nor '
            "on just one other variable."
        )


def check_one_spike_a_step(parts: Parts, name: str) -> None:
    """Refuse a population in which the same neuron would win every step."""
    neuron: AbstractNeuron = parts[name]
    if not neuron.spikes_per_step or neuron.resets or neuron.refractory or neuron.has_hazard:
        return
    if not any(x.source == x.target == name for x in named(parts, Synapses).values()):
        raise InputError(
            "With spikes_per_step=1, the cell furthest above its threshold fires in every step. "
            "Give it a reset, a refractory time, or a projection onto itself that brings it down."
        )


def check_modulator(parts: Parts, name: str) -> None:
    """Refuse a modulator that does not fit what it reads, drives or gates."""
    modulator: AbstractModulator = parts[name]
    readings = modulator.readings()
    output_shapes = modulator.output_shapes()

    if modulator.per_cell:
        shapes = [value.shape for value in modulator.first_flow().values()]
        shapes += [reading.shape for reading in readings]
        if any(shape != () for shape in shapes):
            raise InputError(
                "per_cell=True copies a model of scalars, and this one has arrays. Leave it out "
                "for a model that has a unit for each cell."
            )

    signals = [reading for reading in readings if reading.path is None]
    if len(signals) > 1:
        raise InputError("It can take only one signal from simulate.")
    for reading in readings:
        if reading.path is not None:
            _check_readable(parts, reading)
            _check_size(parts, modulator, "input", reading.shape, reading.population)

    for output, shape in output_shapes.items():
        if output.startswith(CURRENT):
            driven = output.removeprefix(CURRENT)
            find_part(parts, driven, AbstractNeuron, "population of neurons")
            _check_size(parts, modulator, "current", shape, driven)

    for synapses in named(parts, Synapses).values():
        if synapses.modulator != name:
            continue
        if not modulator.has_gate:
            raise InputError("A projection obeys it, but it has no gate. Give it gate=Output(...).")
        target = population_of(synapses.target)
        _check_size(parts, modulator, "factor on learning", output_shapes["multiplier"], target)


def _check_readable(parts: Parts, reading: Reading) -> None:
    """Refuse a reading of a population, or of a variable, that does not exist."""
    population = find_part(parts, reading.population, AbstractPopulation, "population")
    readable = ["rate"]
    if isinstance(population, AbstractNeuron):
        readable += ["current", *population.readable()]
    if reading.variable not in readable:
        raise unknown(f'variable of "{reading.population}"', reading.variable, readable)


def _check_size(
    parts: Parts, modulator: AbstractModulator, label: str, shape: tuple[int, ...], population: str
) -> None:
    """Refuse a value of a modulator that is neither one number nor one for each cell.

    Args:
        parts: The parts of the circuit.
        modulator: The modulator that reads or gives the value.
        label: What an error calls the value.
        shape: Its shape in one copy of the modulator.
        population: The population that it comes from or goes to.
    """
    if modulator.per_cell and shape != ():
        raise InputError(f"With per_cell=True, its {label} must be one number in each copy.")

    copies = parts[modulator.population].size if modulator.per_cell else 1
    n_values = copies * math.prod(shape)
    n_cells = parts[population].size
    if n_values not in (1, n_cells):
        raise InputError(
            f"Its {label} has {n_values} values. It needs one, or one for each of the {n_cells} "
            f'cells of "{population}".'
        )
