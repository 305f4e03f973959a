"""The spikes of a run in one form, whether it listed them or counted them."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.slices import population_of, units_of

if TYPE_CHECKING:
    from pcdyn.core.result import Result


class Trains(NamedTuple):
    """The spikes of one population.

    Attributes:
        times: The end of each spike's step or sample, in order.
        neurons: The flat index of its neuron.
        counts: How many spikes that entry stands for.
        size: The number of neurons.
        edges: Where the samples begin and end or, with a `step`, only where all of them do.
        step: The run's step, if the step of each spike is known.
    """

    times: Float[np.ndarray, " entries"]
    neurons: Int[np.ndarray, " entries"]
    counts: Float[np.ndarray, " entries"]
    size: int
    edges: Float[np.ndarray, " edges"]
    step: float | None = None

    @classmethod
    def counted(cls, counts: Float[np.ndarray, "samples size"], edges: np.ndarray) -> "Trains":
        """From each neuron's count in each sample."""
        samples, neurons = np.nonzero(counts)
        return cls(edges[samples + 1], neurons, counts[samples, neurons], counts.shape[1], edges)

    def by_neuron(self) -> list[Float[np.ndarray, " spikes"]]:
        """The times of each neuron's spikes."""
        counts = np.ceil(self.counts).astype(int)
        times, neurons = np.repeat(self.times, counts), np.repeat(self.neurons, counts)
        ends = np.cumsum(np.bincount(neurons, minlength=self.size))
        return np.split(times[np.argsort(neurons, stable=True)], ends[:-1])


def members(run: "Result") -> list["Result"]:
    """The runs of a batch in row-major order, or the run itself."""
    if is_traced(run):
        raise InputError("This needs a finished run. Return the run from jit or vmap first.")
    if run.ts.ndim == 1:
        return [run]
    run = jax.device_get(run)
    pick = lambda at: jax.tree.map(lambda x: x[at] if np.ndim(x) else x, run)  # noqa: E731
    return [pick(at) for at in np.ndindex(run.ts.shape[:-1])]


def populations(run: "Result") -> list[str]:
    """The populations and slices whose spikes were recorded. There must be one."""
    counted = [] if run.state.dt is None else [x for x in run.recordings if x.endswith(".spikes")]
    if not (paths := [*run.spikes, *counted]):
        raise InputError('The run has no spikes. Simulate a circuit with record="*.spike_times".')
    return list(dict.fromkeys(path.rpartition(".")[0] for path in paths))


def trains_of(run: "Result", name: str) -> Trains:
    """The spikes of a population, or of a slice such as "cells[:800]"."""
    known = populations(run)
    if not isinstance(name, str) or not {name, population_of(name)} & {*known}:
        raise InputError(f"The run has the spikes of {known}, and not of {name!r}.")
    if members(run)[0] is not run:
        raise InputError("This is a batch of runs. Pick one: jax.tree.map(lambda x: x[0], runs).")
    owner, dt, last = name if name in known else population_of(name), run.state.dt, run.state.clock
    assert dt is not None
    first, listed = int(last) - int(run.stats["steps"]), run.spikes.get(f"{owner}.spike_times")
    if listed is not None:
        times, neurons = run.spike_times(name)
        size = listed.size if owner == name else len(units_of(name, listed.size) or ())
        span = np.array([first, int(last)]) * dt
        return Trains(times, neurons, np.ones(len(times)), size, span, dt)

    counts = np.asarray(run[f"{owner}.spikes"]).reshape(len(run.ts), -1)
    if owner != name:
        counts = counts[:, units_of(name, counts.shape[1])]
    # After jit, float32 times may not resolve a step.
    has_all = len(counts) == last - first and run.ts[0] > (first + 0.5) * dt
    ends = first + 1 + np.arange(len(counts)) if has_all else np.round(np.float64(run.ts) / dt)
    found = Trains.counted(counts, (edges := np.append(first, ends)) * dt)
    return (
        found._replace(edges=found.edges[[0, -1]], step=dt) if max(np.diff(edges)) <= 1 else found
    )
