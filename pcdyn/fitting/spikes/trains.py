"""Recorded spike times, on the steps of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.core.model import as_state
from pcdyn.core.stepping import step_size, whole_steps
from pcdyn.fitting.acquisition import Acquisition, Times
from pcdyn.spiking.neuron_checks import IMPOSED
from pcdyn.spiking.neurons import AbstractNeuron

# A spike just after the last sample is of use, as its upswing must be left out. In ms.
_MAX_OVERHANG = 5.0


class Clock(NamedTuple):
    """The steps of one run. A time is counted as the number of steps from time 0 to it.

    Attributes:
        dt: The step, in ms.
        start: The time at which the run starts.
        samples: The times of its samples.
    """

    dt: float
    start: int
    samples: Int[np.ndarray, " samples"]

    @classmethod
    def of(cls, ts: Times, options: Mapping[str, Any]) -> "Clock":
        """For these sample times, and these options of `simulate`."""
        state = None if options.get("state") is None else as_state(options["state"])
        dt = step_size(options.get("dt"), state)
        start = 0 if state is None else int(state.clock)
        samples = whole_steps(ts, dt, "ts", may_be_array=True)
        if samples[0] < start or samples[-1] == start:
            raise InputError(f"ts must follow the start of the run, at {start * dt:g} ms.")
        return cls(dt, start, samples)

    @property
    def end(self) -> int:
        return int(self.samples[-1])

    @property
    def first_watched(self) -> int:
        """The end of the first step for which the data say whether it had a spike.

        That is at the first sample. A lone time gives the length of the whole recording.
        """
        first_sample = int(self.samples[0]) if len(self.samples) > 1 else self.start
        return max(first_sample, self.start + 1)

    @property
    def times(self) -> Times:
        """The start and the end of every step, in ms."""
        return self.dt * np.arange(self.start, self.end + 1)

    def acquisition(self) -> Acquisition:
        """Every step, since a spike may fall in any."""
        return Acquisition(self.times, self.samples - self.start)


class Train(NamedTuple):
    """The spikes of one population in one run.

    Attributes:
        steps: The time of each on the `Clock`. As in a run, that is the end of its step.
        neurons: Who fired it.
        size: The number of neurons.
        names_neurons: Whether the user gave those, and so expects them in a prediction.
    """

    steps: Int[np.ndarray, " spikes"]
    neurons: Int[np.ndarray, " spikes"]
    size: int
    names_neurons: bool

    def raster(self, first: int, last: int) -> Bool[np.ndarray, "neurons steps"]:
        """Who fired in the steps that end at these times, and in those between."""
        is_inside = (self.steps >= first) & (self.steps <= last)
        fired = np.zeros((self.size, last - first + 1), bool)
        fired[self.neurons[is_inside], self.steps[is_inside] - first] = True
        return fired

    def in_same_form(self, counts: Float[np.ndarray, "neurons times"], ts: Times) -> Any:
        """The spike times in a recording of every step, in the form that the user gave these."""
        places, neurons = np.nonzero(counts.T)
        return (ts[places], neurons) if self.names_neurons else ts[places]


@dataclass(frozen=True)
class Spikes:
    """Those of one condition, by population."""

    clock: Clock
    trains: dict[str, Train]

    @property
    def cell_steps(self) -> int:
        """In how many places a spike could have been."""
        cells = sum(train.size for train in self.trains.values())
        return cells * (self.clock.end - self.clock.start)

    def imposed_on(self, circuit: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A circuit's inputs, and those that make it fire these spikes."""
        # Unlike events, counts have one shape for any number of spikes, and so share compiled code.
        counts = {
            f"{name}.{IMPOSED}": train.raster(1, self.clock.end).T.astype(np.float32)
            for name, train in self.trains.items()
        }
        return {**inputs, **circuit.as_inputs(counts)}


def as_train(given: Any, path: str, neuron: AbstractNeuron, clock: Clock) -> Train:
    """From the times of one cell, or from times and neurons as a run's `spike_times` gives them."""
    names_neurons = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) > 0
    if neuron.size > 1 and not names_neurons:
        raise InputError(f"There are {neuron.size} cells, so give {path} as (times, neurons).")
    times = _as_times(given[0] if names_neurons else given, path, clock)
    neurons = np.zeros(len(times), int)
    if names_neurons:
        neurons = _as_neurons(given[1], path, len(times), neuron.size)

    # The nearest end of a step is as often early as late, and gives a run's own times back.
    steps = np.maximum(np.round(times / clock.dt).astype(int), clock.start + 1)
    order = np.lexsort((steps, neurons))
    train = Train(steps[order], neurons[order], neuron.size, names_neurons)
    _require_time_to_recover(train, path, neuron, clock.dt)
    return train


def _as_times(given: Any, path: str, clock: Clock) -> Float[np.ndarray, " spikes"]:
    is_nested = isinstance(given, list | tuple) and any(np.ndim(item) for item in given)
    times = None if is_nested else as_doubles(given, path, "ms")
    if times is None or times.ndim != 1:
        raise InputError(
            f"{path} must be one list of times. Give each repeat or sweep as a condition: a list "
            "of dictionaries, each with its own spike times."
        )
    start = clock.start * clock.dt
    end = clock.end * clock.dt
    is_inside = (times >= start) & (times <= end + _MAX_OVERHANG)
    if not is_inside.all():
        raise InputError(
            f"{path} has a spike at {times[~is_inside][0]:g}, but the run lasts from {start:g} to "
            f"{end:g} ms. Give the spikes of that time, in ms."
        )
    return times


def _as_neurons(given: Any, path: str, count: int, size: int) -> Int[np.ndarray, " spikes"]:
    neurons = as_doubles(given, f"The neurons of {path}")
    if neurons.shape != (count,) or not np.isin(neurons, np.arange(size)).all():
        raise InputError(
            f"A pair under {path} is (times, neurons), with a neuron from 0 to {size - 1} for each "
            "time. Give repeats as conditions."
        )
    return neurons.astype(int)


def _require_time_to_recover(train: Train, path: str, neuron: AbstractNeuron, dt: float) -> None:
    """Refuse two spikes of a cell that it could not fire, whatever its parameters."""
    refractory = whole_steps(refractory_times(neuron), dt, "refractory", may_be_array=True)
    gaps = np.diff(train.steps)
    is_same_cell = np.diff(train.neurons) == 0
    too_soon = np.flatnonzero(is_same_cell & (gaps <= refractory[train.neurons[1:]]))
    if not too_soon.size:
        return

    first = too_soon[gaps[too_soon].argmin()]
    time = train.steps[first] * dt
    if not gaps[first]:
        raise InputError(
            f"{path} has two spikes of one cell in the step that ends at {time:g} ms. Give each "
            "spike once, in ms and not in seconds."
        )
    raise InputError(
        f"{path} has spikes at {time:g} and {time + gaps[first] * dt:g} ms, between which the cell "
        "is still refractory. Give it a refractory time that is shorter than that interval."
    )


def refractory_times(neuron: AbstractNeuron) -> Float[np.ndarray, " neurons"]:
    """That of each cell, in ms."""
    return np.broadcast_to(np.ravel(neuron.refractory), neuron.size)
