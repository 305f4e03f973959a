"""Refusing a kind of neuron that does not fit the interface, with the reason."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.own_code import is_from_library

if TYPE_CHECKING:
    from pcdyn.spiking.neurons import AbstractNeuron

OPTIONAL_METHODS = ("diffusion", "hazard", "output")
"""These do nothing unless a class defines them, so their names are free for its parameters."""

# The engine has recordings and variables of these names, so a neuron's own cannot have them.
_RESERVED_NAMES = {
    "current",
    "spikes",
    "weight",
    "change",
    "in_flight",
    "refractory_until",
    "spike_times",
}

IMPOSED = "spikes"
"""An input under "cells.spikes" makes the cells fire at its events, and at no other time."""


def check_members(neuron: "AbstractNeuron", interface: type) -> None:
    """Refuse members that have a name of the interface's, and are something else."""
    kind = type(neuron).__name__
    own_fields = {field.name for field in dataclasses.fields(neuron)}
    own_fields -= {field.name for field in dataclasses.fields(interface)}
    for name in own_fields - {*OPTIONAL_METHODS}:
        if hasattr(interface, name):
            raise InputError(f'The name "{name}" is taken by AbstractNeuron. Rename it in {kind}.')
    if not isinstance(neuron.learned, tuple | list | str):
        raise InputError(f"{kind}.learned must be a tuple of the variables that it learns.")

    for name in OPTIONAL_METHODS:
        if neuron.defines(name):
            try:
                inspect.signature(getattr(type(neuron), name)).bind(neuron, "flow")
            except TypeError:
                raise InputError(
                    f"{kind}.{name} must take (self, flow). If it is a helper, rename it."
                ) from None
    if isinstance(neuron.diffusion, dict):
        raise InputError(f"{kind}.diffusion must be a method, which takes the flow.")


def check_single_values(neuron: "AbstractNeuron", results: Mapping[str, Any]) -> None:
    """Refuse a hazard or an output that is not a number, given what those methods returned."""
    for name in ("hazard", "output"):
        if isinstance(results.get(name, 0), dict | None):
            raise InputError(f"{type(neuron).__name__}.{name} must return the {name} itself.")


class CurrentsByPort(dict[str, Any]):
    """The currents in a probe, which name the ports when a neuron asks for another."""

    def __missing__(self, port: str) -> Any:
        raise unknown("port", port, self)


def check_refractory(neuron: "AbstractNeuron") -> None:
    if not isinstance(neuron.refractory, tuple):
        return check_time(neuron.refractory, "refractory")
    times = np.asarray(neuron.refractory)
    if times.shape not in (neuron.shape, (neuron.size,)):
        raise InputError(
            f"refractory has shape {times.shape}. Give one time, or an array with the "
            f"population's shape, {neuron.shape}."
        )
    check_time(float(times.min()), "refractory")
    check_time(float(times.max()), "refractory")


def check_ports(neuron: "AbstractNeuron") -> None:
    ports = neuron.ports
    are_names = isinstance(ports, tuple | list) and all(str(port).isidentifier() for port in ports)
    if not are_names or len(set(ports)) < len(ports) or IMPOSED in ports:
        raise InputError(
            f"{type(neuron).__name__}.ports must be a tuple of different Python names, such as "
            f'("soma", "dendrite"), and none may be "{IMPOSED}". It is {ports!r}.'
        )
    if ports and is_from_library(type(neuron).vector_field):
        raise InputError(f"{type(neuron).__name__} has ports, so it needs a vector_field for them.")


def refuse_signs_of_spiking(neuron: "AbstractNeuron", interface: type) -> None:
    """Refuse a neuron without a threshold that was evidently meant to have one."""
    own_names = {*dir(neuron)} - {*dir(interface)}
    is_rate_unit = neuron.defines("output")  # Its threshold is that of its output.
    signs = [] if is_rate_unit else sorted(name for name in own_names if "thresh" in name.lower())
    signs += ["reset"] if neuron.resets else []
    signs += ["refractory time"] if neuron.refractory else []
    signs += ["spikes_per_step"] if neuron.spikes_per_step else []
    if signs:
        raise InputError(
            f"{type(neuron).__name__} has a {signs[0]}, but no above_threshold, so it would never "
            f"spike. Define that method, or leave out the {signs[0]}."
        )


def check_variable_names(neuron: "AbstractNeuron", flow: Mapping[str, Any]) -> None:
    kind = type(neuron).__name__
    if "v" not in flow:
        raise InputError(f'{kind} needs a membrane potential named "v".')
    for name in flow:
        is_recorded_method = name in ("hazard", "output") and neuron.defines(name)
        if name in _RESERVED_NAMES or is_recorded_method:
            raise InputError(f'The name "{name}" is taken. Rename it in {kind}.')
    for setting in ("exponential", "learned"):
        names = getattr(neuron, setting)
        if isinstance(names, str) and len(names) > 1:
            raise InputError(f'{kind}.{setting} must be a tuple: ("{names}",), with a comma.')
        for name in names:
            if name not in flow:
                raise unknown(f"variable in {kind}.{setting}", name, flow)


def check_time(value: Any, name: str) -> None:
    """Refuse a delay or a refractory period that is not a plain, finite, non-negative number."""
    # NumPy counts a timedelta as a number, but its unit need not be ms.
    is_plain = isinstance(value, int | float | np.number) and not isinstance(value, np.timedelta64)
    if not (is_plain and 0 <= value < math.inf):
        raise InputError(f"{name} must be a plain number of ms, at least 0, but got {value!r}.")
