"""The spikes of a run in one form, whether it listed them or counted them in each sample."""

from typing import Any, NamedTuple, Protocol, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.errors import InputError, SimulationError
from pcdyn.core.faults import Diagnosis, is_traced
from pcdyn.core.model import State
from pcdyn.core.slices import population_of, units_of

TIMES = ".spike_times"
"""Ends the path of a list of spikes."""

_COUNTS = ".spikes"  # Ends the path of a recording of each neuron's spikes in each sample.


class SpikeList(eqx.Module):
    """The spikes of a population.

    Attributes:
        entries: Rows of a step, a unit and its count of spikes. A count of 0 is padding.
        first: The step at which the run began.
        size: The number of units.
    """

    entries: Int[Array | np.ndarray, "entries 3"]
    first: Int[Array | np.ndarray, ""]
    size: int = eqx.field(static=True)


class Run(Protocol):
    """The fields of a `Result`, whose methods are built on this module and on `exports`."""

    ts: Any
    recordings: dict[str, Array]
    state: State
    stats: dict[str, Any]
    spikes: dict[str, SpikeList]
    diagnosis: Diagnosis | None


RunT = TypeVar("RunT", bound=Run)


class Trains(NamedTuple):
    """The spikes of one population. Times are in ms.

    Attributes:
        times: The end of each spike's step or sample, in order.
        neurons: The flat index of its neuron.
        counts: How many spikes that entry stands for.
        size: The number of neurons.
        boundaries: The times at which samples begin and end. With a `step`, only the first and
            the last of them.
        step: The run's step, if the step of each spike is known.
    """

    times: Float[np.ndarray, " entries"]
    neurons: Int[np.ndarray, " entries"]
    counts: Float[np.ndarray, " entries"]
    size: int
    boundaries: Float[np.ndarray, " boundaries"]
    step: float | None = None

    @classmethod
    def counted(cls, counts: Float[np.ndarray, "samples size"], boundaries: np.ndarray) -> "Trains":
        """From each neuron's count in each sample, and the boundaries of the samples."""
        samples, neurons = np.nonzero(counts)
        return cls(
            times=boundaries[samples + 1],
            neurons=neurons,
            counts=counts[samples, neurons],
            size=counts.shape[1],
            boundaries=boundaries,
        )

    def by_neuron(self) -> list[Float[np.ndarray, " spikes"]]:
        """The times of each neuron's spikes."""
        counts = np.ceil(self.counts).astype(int)
        times = np.repeat(self.times, counts)
        neurons = np.repeat(self.neurons, counts)

        order = np.argsort(neurons, stable=True)  # A stable sort keeps each train in order.
        ends = np.cumsum(np.bincount(neurons, minlength=self.size))
        return np.split(times[order], ends[:-1])


def members(run: RunT) -> list[RunT]:
    """The runs of a batch from `vmap` in row-major order, or the run itself."""
    if is_traced(run):
        raise InputError("This needs a finished run. Return the run from jit or vmap first.")
    if run.ts.ndim == 1:
        return [run]
    batch = jax.device_get(run)

    def member(index: tuple[int, ...]) -> RunT:
        return jax.tree.map(lambda leaf: leaf[index] if np.ndim(leaf) else leaf, batch)

    return [member(index) for index in np.ndindex(batch.ts.shape[:-1])]


def require_success(run: Run) -> None:
    """Refuse to read the spikes of one failed run, which would pass for silence."""
    diagnosis = run.diagnosis
    if diagnosis is None or is_traced(diagnosis) or diagnosis.index.ndim:
        return
    if not diagnosis.succeeded:
        raise SimulationError(f"This run failed, so it has no spikes. {diagnosis.exception()}")


def populations(run: Run) -> list[str]:
    """The populations and slices whose spikes were recorded. There must be one."""
    paths = list(run.spikes)
    is_circuit = run.state.dt is not None
    if is_circuit:
        paths += [path for path in run.recordings if path.endswith(_COUNTS)]
    if not paths:
        raise InputError('The run has no spikes. Simulate a circuit with record="*.spike_times".')
    names = [path.rpartition(".")[0] for path in paths]
    return list(dict.fromkeys(names))


def listed_spikes(run: Run, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The time and the neuron of each spike of a population or a slice, from the run's lists."""
    # A slice may have a list of its own. Otherwise it is cut from its population's.
    whole_list = run.spikes.get(population_of(name) + TIMES)
    spike_list = run.spikes.get(name + TIMES, whole_list)
    if spike_list is None:
        raise InputError(f'This run lists no spikes of "{name}". Pass record="{name}.spike_times".')
    if is_traced(spike_list) or spike_list.entries.ndim != 2:
        raise InputError(
            "Spike times need one finished run. Pick one of a batch with jax.tree.map."
        )

    steps, neurons, counts = np.asarray(spike_list.entries).T
    units = units_of(name, spike_list.size) if spike_list is whole_list else None
    if units is not None:
        is_inside = (neurons >= units.start) & (neurons < units.stop)
        counts = np.where(is_inside, counts, 0)
        neurons = neurons - units.start

    step_ends = np.repeat(steps, counts) + 1.0
    return step_ends * _dt_of(run), np.repeat(neurons, counts)


def trains_of(run: Run, name: str) -> Trains:
    """The spikes of a population, or of a slice such as "cells[:800]"."""
    known = populations(run)
    is_known = isinstance(name, str) and (name in known or population_of(name) in known)
    if not is_known:
        raise InputError(f"The run has the spikes of {known}, and not of {name!r}.")
    if members(run)[0] is not run:
        raise InputError("This is a batch of runs. Pick one: jax.tree.map(lambda x: x[0], runs).")
    require_success(run)

    recorded = name if name in known else population_of(name)
    if recorded + TIMES in run.spikes:
        return _trains_from_list(run, name, recorded)
    return _trains_from_counts(run, name, recorded)


def _trains_from_list(run: Run, name: str, recorded: str) -> Trains:
    """The trains of `name`, which is `recorded` or a slice of it, from a list of spikes."""
    times, neurons = listed_spikes(run, name)
    size = run.spikes[recorded + TIMES].size
    if name != recorded:
        size = len(units_of(name, size) or ())
    dt = _dt_of(run)
    boundaries = np.array(_first_and_last_step(run)) * dt
    return Trains(times, neurons, np.ones(len(times)), size, boundaries, dt)


def _trains_from_counts(run: Run, name: str, recorded: str) -> Trains:
    """The trains of `name`, which is `recorded` or a slice of it, from counts in each sample."""
    counts = np.asarray(run.recordings[recorded + _COUNTS]).reshape(len(run.ts), -1)
    if name != recorded:
        counts = counts[:, units_of(name, counts.shape[1])]

    # After jit, float32 times may not resolve a step. So if every step has a sample, they are
    # counted, and `ts` is not used.
    dt = _dt_of(run)
    first, last = _first_and_last_step(run)
    has_every_step = len(counts) == last - first and run.ts[0] > (first + 0.5) * dt
    if has_every_step:
        end_steps = first + 1 + np.arange(len(counts))
    else:
        end_steps = np.round(np.float64(run.ts) / dt)
    boundary_steps = np.append(first, end_steps)

    trains = Trains.counted(counts, boundary_steps * dt)
    if max(np.diff(boundary_steps)) > 1:
        return trains  # Some sample sums several steps.
    return trains._replace(boundaries=trains.boundaries[[0, -1]], step=dt)


def _dt_of(run: Run) -> float:
    assert run.state.dt is not None, "Only a circuit has spikes."
    return run.state.dt


def _first_and_last_step(run: Run) -> tuple[int, int]:
    """The circuit's clock at the start and at the end of the run."""
    last = int(run.state.clock)
    return last - int(run.stats["steps"]), last
