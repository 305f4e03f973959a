"""The spiking networks that are timed, and their plain description for other simulators.

Their currents are stepwise, as the peers' are, so that the spikes can be compared.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.spiking.column import FEEDFORWARD, PREDICTIVE

TARGETS = 80


class Workload(NamedTuple):
    """A circuit and how to run it. Times are in ms, and spikes are counted in each `window`."""

    circuit: pc.Circuit
    inputs: dict
    dt: float
    window: float
    windows: int
    reset: bool = False

    @property
    def steps(self):
        return round(self.window / self.dt) * self.windows

    @property
    def populations(self):
        return {k: x for k, x in self.circuit.parts.items() if isinstance(x, pc.AbstractNeuron)}

    @property
    def projections(self):
        return {k: x for k, x in self.circuit.parts.items() if hasattr(x, "weight")}

    def simulate(self, **options):
        return pc.simulate(
            self.circuit,
            self.inputs,
            until=self.window * self.windows,
            dt=self.dt,
            every=self.window,
            reset_every=self.window if self.reset else None,
            record=[f"{name}.spikes" for name in self.populations],
            **options,
        )


class PairRule(pc.AbstractRule):
    """Additive STDP over all pairs of spikes, as a user would write it."""

    gain: float = pc.parameter(1e-4)
    loss: float = pc.parameter(1.1e-4)
    w_max: float = pc.parameter(0.2)
    tau: float = pc.parameter(20.0)

    def pre_traces(self):
        return {"pre": pc.Trace(self.tau)}

    def post_traces(self):
        return {"post": pc.Trace(self.tau)}

    def on_pre(self, synapse):
        return {"change": -self.loss * synapse.post}

    def on_post(self, synapse):
        return {"change": self.gain * synapse.pre}

    def largest_weight(self):
        return self.w_max


def column(windows, phase, neuron="izhikevich", pixels=16):
    """An untrained PCL column that watches one drifting bar in each window."""
    circuit = pc.column(neuron, sensor=(pixels, pixels))
    if phase == 1:
        circuit = circuit.without(*PREDICTIVE)
    else:
        circuit = circuit.freeze(*FEEDFORWARD) if phase == 2 else circuit.freeze()
    events = pc.studies.drifting_bars(
        np.arange(windows) * np.pi / 8,
        sensor=(pixels, pixels),
        speed=0.13 * pixels / 16,
        quiet_end=0.5,
    )
    drive = events if neuron == "lif" else pc.calibrate(0.5).pulses(events)
    return Workload(circuit, {"input": drive}, 0.5, 200.0, windows, reset=True)


def four_neurons(windows):
    """One neuron learns to inhibit three that copy 90, 50 and 10 % of its 20 Hz input."""
    rng, window, scale = np.random.default_rng(0), 10_000.0, pc.calibrate(0.1)
    lead, *others = rng.uniform(0, window * windows, (4, 200 * windows))
    copied = rng.random((3, len(lead))) < np.array([[0.9], [0.5], [0.1]])
    targets = pc.Events(np.where(copied, lead + 1, others), np.repeat(np.arange(3), len(lead)))
    rule = pc.PCL(tau=7.0, w_max=50 * scale.unit, rate=0.02 * 2.652)
    circuit = pc.Circuit(
        lead=pc.Izhikevich(1),
        targets=pc.Izhikevich(3),
        inhibition=pc.Projection(
            "lead", "targets", sign=-1, weight=scale.unit, rule=rule, synapse=pc.Stepwise()
        ),
    )
    inputs = {"lead": scale.pulses(pc.Events(lead)), "targets": scale.pulses(targets)}
    return Workload(circuit, inputs, 0.1, window, windows)


def sparse(windows, size, plastic=False, threshold=-1.0):
    """Current-based LIF cells with 80 random targets each. A fifth of them inhibit.

    The cells rest at 0, above their threshold, so they fire without input.
    """
    rng = np.random.default_rng(0)
    others = np.array([rng.choice(size - 1, TARGETS, replace=False) for _ in range(size)], "int32")
    sources = np.repeat(np.arange(size, dtype="int32"), TARGETS)
    targets = np.sort(others + (others >= np.arange(size)[:, None])).ravel()
    split = size * 4 // 5 * TARGETS
    cells = pc.LIF(
        size,
        tau=20.0,
        v_threshold=threshold,
        v_reset=threshold - 10,
        v_start=threshold - rng.uniform(0, 10, size),
        v_floor=None,
        refractory_drop=None,
        refractory=5.0,
    )

    def projection(part, **options):
        edges = pc.Edges(sources[part], targets[part])
        return pc.Projection("cells", "cells", connectivity=edges, synapse=pc.Stepwise(), **options)

    rule = PairRule() if plastic else None
    circuit = pc.Circuit(
        cells=cells,
        excitation=projection(slice(split), weight=0.081, tau=5.0, rule=rule),
        inhibition=projection(slice(split, None), weight=0.45, tau=10.0, sign=-1),
    )
    return Workload(circuit, {}, 0.1, 50.0, windows)


# The first argument is the number of windows. The Izhikevich column runs as long as in its study.
WORKLOADS = {
    "column-frozen": partial(column, 160, phase=None),
    "column-phase1": partial(column, 600, phase=1),
    "column-phase2": partial(column, 300, phase=2),
    "four-neurons": partial(four_neurons, 40),
    "lif-column-frozen": partial(column, 160, phase=None, neuron="lif"),
    "lif-column-phase1": partial(column, 100, phase=1, neuron="lif"),
    "large-column-phase1": partial(column, 24, phase=1, pixels=46),
    "large-column-phase2": partial(column, 24, phase=2, pixels=46),
    "sparse-4k": partial(sparse, 100, size=4_000),
    "sparse-40k": partial(sparse, 20, size=40_000),
    "sparse-160k": partial(sparse, 4, size=160_000),
    "sparse-4k-stdp": partial(sparse, 60, size=4_000, plastic=True),
    "sparse-40k-stdp": partial(sparse, 8, size=40_000, plastic=True),
    "busy-4k": partial(sparse, 20, size=4_000, threshold=-60.0),
    "busy-4k-stdp": partial(sparse, 8, size=4_000, plastic=True, threshold=-60.0),
}


def describe(workload):
    """The workload as plain data, with the neurons of all populations in one numbering.

    A parameter is one number where all neurons share it. Times are in ms, but events have steps.
    Synapses are sorted by source, so that a peer reads memory in order at a presynaptic spike.
    """
    populations, dt = workload.populations, workload.dt
    sizes = [x.size for x in populations.values()]
    start = dict(zip(populations, np.cumsum([0, *sizes[:-1]]), strict=True))
    first = next(iter(populations.values()))

    def per_neuron(name):
        each = [np.broadcast_to(getattr(x, name), x.size) for x in populations.values()]
        return _compact(np.concatenate(each))

    description = {
        "dt": dt,
        "window": round(workload.window / dt),
        "steps": workload.steps,
        "reset": workload.reset,
        "size": sum(sizes),
        "neuron": type(first).__name__,
        "refractory": round(first.refractory / dt),
        "parameters": {name: per_neuron(name) for name in pc.parameters(first)},
        "projections": {k: _projection(workload, k, start) for k in workload.projections},
        "input": None,
    }
    rows = []
    for name, given in workload.inputs.items():
        events = getattr(given, "onsets", given)
        row = np.stack([events.steps(dt), events.channels + start.get(name, 0)], axis=1)
        rows.append(row[row[:, 0] < workload.steps])
        if events is given:
            description["input"] = {"size": events.size}
        else:
            width, amplitude = round(float(given.width) / dt), float(given.amplitude)
            description["input"] = {"size": sum(sizes), "width": width, "amplitude": amplitude}
    if rows:
        size = description["input"]["size"]
        codes, count = np.unique(np.vstack(rows) @ np.array([size, 1]), return_counts=True)
        description["input"] |= {"step": codes // size, "channel": codes % size, "count": count}
    return description


def _projection(workload, name, start):
    circuit, part = workload.circuit, workload.projections[name]
    sources, targets = map(np.asarray, circuit.synapses(name))
    order = np.lexsort((targets, sources))
    sources, targets = sources[order], targets[order]
    rule, total, kernel = part.active_rule, part.incoming_total, None
    if part.weight.size < len(sources):
        numbered = pc.replace(circuit, {f"{name}.weight": np.arange(part.weight.size) * 1.0})
        kernel = np.asarray(numbered.weights(name))[targets, sources].astype("int32")
    if rule is not None and total is not None:
        totals = np.resize(total, circuit.parts[part.target].size)
        total = _compact(totals)
        if np.ndim(total):
            total = np.zeros(sum(x.size for x in workload.populations.values()), "float32")
            total[start[part.target] :][: len(totals)] = totals
    return {
        "external": part.source not in start,
        "source": (sources + start.get(part.source, 0)).astype("int32"),
        "target": (targets + start[part.target]).astype("int32"),
        "sign": part.sign,
        "tau": None if part.tau is None else float(part.tau),
        "weight": np.asarray(part.weight)[order if kernel is None else ...],
        "kernel": kernel,
        "total": None if rule is None else total,
        "rule": rule and {"name": type(rule).__name__} | _numbers(pc.parameters(rule)),
    }


def _numbers(arrays):
    return {name: float(x) for name, x in arrays.items()}


def _compact(values):
    return float(values[0]) if (values == values[0]).all() else values
