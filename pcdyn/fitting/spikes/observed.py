"""Taking the spike times from what was observed, and the spikes' waveforms from the potential."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.core.trains import TIMES
from pcdyn.fitting.conditions import Condition, is_spike_times
from pcdyn.fitting.spikes.trains import Clock, Spikes, Train, as_train, refractory_times
from pcdyn.spiking.checks import find_part
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.neuron_checks import IMPOSED
from pcdyn.spiking.neurons import AbstractNeuron

# A cortical spike leaves its threshold under a ms before it crosses 0 mV, and is back within 4 ms.
_BEFORE = 2.0
_AFTER = 4.0
_ROUNDING = 1e-6  # In steps.


class Window(NamedTuple):
    """For how many ms around a spike the potential is left out."""

    before: float
    after: float


def has_spike_times(observed: Any) -> bool:
    """Whether there are any in one condition or several, as `fit` takes them."""
    return any(_paths_of_spikes(own) for own in _by_condition(observed))


def recorded_spikes(
    model: Any, conditions: list[Condition], observed: Any, options: Mapping[str, Any]
) -> list[Spikes]:
    """Those of each condition. The list is empty if no spike times were observed."""
    each = _by_condition(observed)
    paths = sorted({path for own in each for path in _paths_of_spikes(own)})
    if not paths:
        return []
    if not isinstance(model, Circuit):
        raise InputError(f"Only a Circuit can be fitted to spike times, such as {paths[0]}.")

    found = []
    for number, (condition, own) in enumerate(zip(conditions, each, strict=True)):
        lacking = [path for path in paths if path not in own]
        if lacking:
            raise InputError(f"Condition {number} has no {lacking[0]}. Give [] if it has none.")
        given = {path: own[path] for path in paths}
        try:
            found.append(as_spikes(model, condition.inputs, given, Clock.of(condition.ts, options)))
        except InputError as error:
            raise error if len(each) == 1 else InputError(f"Condition {number}: {error}") from None
    return found


def as_spikes(
    circuit: Circuit, inputs: Mapping[str, Any], times: Mapping[str, Any], clock: Clock
) -> Spikes:
    """From the spike times of one run, by their paths."""
    trains = {}
    for path, given in times.items():
        name = path.removesuffix(TIMES)
        neuron = find_part(circuit.parts, name, AbstractNeuron, "population of neurons")
        if not neuron.can_spike:
            raise InputError(f'"{name}" has neither a threshold nor a hazard, so it has no {path}.')
        if f"{name}.{IMPOSED}" in inputs:
            raise InputError(f'{path} is imposed already. Leave out the input "{name}.{IMPOSED}".')
        trains[name] = as_train(given, path, neuron, clock)
    return Spikes(clock, trains)


def between_spikes(
    circuit: Circuit, conditions: list[Condition], spikes: list[Spikes], window: Any
) -> list[Condition]:
    """The conditions, with NaN in each cell's potential around any spikes."""
    found = list(conditions)
    for number, own in enumerate(spikes):
        observed = dict(found[number].observed)
        for name, train in own.trains.items():
            path = f"{name}.v"
            around = _as_window(window, circuit.parts[name])
            if path in observed:
                observed[path] = _blanked(observed[path], path, train, own.clock, around)
        found[number] = found[number]._replace(observed=observed)
    return found


def _blanked(v: np.ndarray, path: str, train: Train, clock: Clock, window: Window) -> np.ndarray:
    count = len(clock.samples)
    if len(v) != count or v.size != count * train.size:
        raise InputError(
            f"The observed {path} has shape {v.shape}, for {count} times and {train.size} cells. "
            "With spike times, give each repeat or sweep as a condition: a list of dictionaries."
        )
    before, after = np.array(window) / clock.dt + _ROUNDING
    firsts = np.searchsorted(clock.samples, train.steps - before)
    ends = np.searchsorted(clock.samples, train.steps + after)
    blanked = v.reshape(count, train.size).copy()
    for first, end, neuron in zip(firsts, ends, train.neurons, strict=True):
        blanked[first:end, neuron] = np.nan

    if np.isnan(blanked).all():
        raise InputError(
            f"All samples of {path} lie between {window.before:g} ms before a spike and "
            f"{window.after:g} ms after it. Give a narrower spike_window=(before, after)."
        )
    return blanked.reshape(v.shape)


def _as_window(given: Any, neuron: Any) -> Window:
    if given is None:
        return Window(_BEFORE, max(_AFTER, refractory_times(neuron).max()))
    times = as_doubles(given, "spike_window", "ms")
    if times.shape != (2,) or not np.all((times >= 0) & (times < np.inf)):
        raise InputError(
            f"spike_window must be (before, after), in ms and at least 0, not {given!r}."
        )
    return Window(*times)


def _by_condition(observed: Any) -> list[Any]:
    return list(observed) if isinstance(observed, list | tuple) else [observed]


def _paths_of_spikes(observed: Any) -> list[str]:
    return list(filter(is_spike_times, observed)) if isinstance(observed, Mapping) else []
