"""Both engines against a dense NumPy simulator that sums the rules over spike times."""

import numpy as np
import pytest

import pcdyn as pc

DT, STEPS = 0.5, 240
SOURCE, CELLS = (5, 5, 2), (3, 3, 3)
PCL = {"tau": 7.0, "w_max": 30.0, "rate": 0.05}
STDP = {"a_plus": 0.3, "a_minus": 0.25, "w_max": 9.0, "tau_plus": 8.0, "tau_minus": 12.0}
rng = np.random.default_rng(0)
COUNTS = rng.poisson(0.04, (STEPS, 50))
SHUFFLED = rng.permutation(50 * 27)[:200]

# For each case: the neuron, the projection from the source, and the one among the cells.
CASES = {
    "dense, with delays": (
        "izhikevich",
        {"rule": PCL, "incoming_total": 150.0, "delay": 1.5},
        {"rule": STDP, "sign": -1, "synapse": "jump", "delay": 1.0},
    ),
    "sparse": (
        "lif",
        {"rule": PCL, "connectivity": pc.Edges(*np.divmod(SHUFFLED, 27)), "incoming_mean": 6.0},
        {"rule": STDP, "connectivity": pc.Random(0.2), "synapse": "current", "outgoing_total": 9.0},
    ),
    "shared kernels": (
        "lif",
        {"rule": PCL, "connectivity": pc.ReceptiveField(3, shared=True), "incoming_total": 70.0},
        {
            "rule": STDP,
            "sign": -1,
            "synapse": "current",
            "connectivity": pc.ReceptiveField(3, padding=1, shared=True),
        },
    ),
    "ragged fields and a mask": (
        "izhikevich",
        {"rule": PCL, "connectivity": pc.ReceptiveField(5, 2, 2), "incoming_mean": 6.0},
        {"rule": PCL, "sign": -1, "connectivity": rng.random((27, 27)) < 0.5, "outgoing_total": 50},
    ),
}


def build(neuron, *options):
    draw = np.random.default_rng(1)
    cells = pc.LIF(CELLS) if neuron == "lif" else pc.Izhikevich(CELLS, v_floor=-85.0)
    projections = {}
    for name, source, given in zip(
        ("forward", "lateral"), ("source", "cells"), options, strict=True
    ):
        rule = (pc.PCL if given["rule"] is PCL else pc.STDP)(**given["rule"])
        projections[name] = pc.Projection(
            source, "cells", weight=lambda n: draw.uniform(2, 8, n), **given | {"rule": rule}
        )
    return pc.Circuit(source=pc.SpikeSource(SOURCE), cells=cells, **projections)


class Dense:
    """A projection as a matrix. Synapses that share a weight have the same label."""

    def __init__(self, circuit, name, options, neuron):
        self.options, self.rule = options, options["rule"]
        self.sign = options.get("sign", 1)
        self.jumps = options.get("synapse", "jump" if neuron == "lif" else "current") == "jump"
        self.lag = round(options.get("delay", 0) / DT) + (self.jumps and name == "lateral")
        self.w = np.array(circuit.weights(name))
        self.exists = self.w > 0
        self.label = np.unique(self.w, return_inverse=True)[1].reshape(self.w.shape)
        self.shared = getattr(options.get("connectivity"), "shared", False)
        self.arrived = np.zeros((STEPS, self.w.shape[1]))
        self.activation = np.zeros(self.w.shape[1])

    def change(self, change):
        summed = np.bincount(self.label.ravel(), (change * self.exists).ravel())[self.label]
        top = np.where(summed != 0, STDP["w_max"] if self.rule is STDP else np.inf, np.inf)
        self.w = np.clip(self.w + summed, 0, top)

    def pre(self, k, sent, spikes):
        self.arrived[k] = sent[k - self.lag] if k >= self.lag else 0
        if self.rule is STDP:
            earlier = np.exp(-(k - np.arange(k)) * DT / STDP["tau_minus"]) @ spikes[:k]
            self.change(-STDP["a_minus"] * np.outer(earlier, self.arrived[k]))

    def post(self, k, spikes):
        change, steps, fired = np.zeros_like(self.w), np.arange(k + 1), np.flatnonzero(spikes[k])
        for j in fired:
            if self.rule is STDP:
                window = np.exp(-(k - steps) * DT / STDP["tau_plus"])
                change[j] = STDP["a_plus"] * window @ self.arrived[steps]
                continue
            last = max(np.flatnonzero(spikes[:k, j]), default=-1)
            since = steps[last + 1 :]
            P = np.exp(-(k - since) * DT / PCL["tau"]) @ self.arrived[since]
            D = np.exp(-(since - last) * DT / PCL["tau"]) @ self.arrived[since] * (last >= 0)
            change[j] = PCL["rate"] * ((PCL["w_max"] - self.w[j]) * P - self.w[j] * D)
        self.change(change)
        if self.shared:
            fired = np.flatnonzero(np.isin(np.arange(27) % 3, fired % 3))
        for j in fired:
            mean = self.options.get("incoming_mean", 0) * self.exists[j].sum()
            if total := self.options.get("incoming_total", mean):
                self.w[j] *= total / self.w[j].sum()
        if total := self.options.get("outgoing_total"):
            heard = self.exists[fired].any(0) & (self.w.sum(0) > 0)
            self.w[:, heard] *= total / self.w[:, heard].sum(0)


def by_hand(circuit, neuron, *options):
    links = [Dense(circuit, *x, neuron) for x in zip(("forward", "lateral"), options, strict=True)]
    spikes = np.zeros((STEPS, 27))
    v, u, last = np.full(27, -65.0 * (neuron != "lif")), np.full(27, -13.0), np.full(27, -np.inf)
    for k in range(STEPS):
        jump = events = current = 0
        for link, sent in zip(links, (COUNTS, spikes), strict=True):
            if link.jumps:
                before = link.w
                link.pre(k, sent, spikes)
                jump += link.sign * before @ link.arrived[k]
                events += link.exists @ link.arrived[k]
            else:
                current += link.sign * link.w @ link.activation  # At the start of the step.
        if neuron == "lif":
            leak = np.exp(-DT / 18)
            drop = events * 10 * np.exp(-(k - last) * DT / 5)
            response = (leak - np.exp(-DT / 2)) / (1 / 2 - 1 / 18)
            v = np.maximum(-20, v * leak + current * response + jump - drop)
            fired = v >= 10
            v[fired], last[fired] = -10, k
        else:
            current *= 2 / DT * (1 - np.exp(-DT / 2))
            v, u = v + DT * (0.04 * v**2 + 5 * v + 140 - u + current), u + DT * 0.02 * (0.2 * v - u)
            v = np.maximum(v + jump, -85)
            fired = v >= 30
            v[fired], u[fired] = -65, u[fired] + 8
        spikes[k] = fired
        for link, sent in zip(links, (COUNTS, spikes), strict=True):
            if not link.jumps:
                link.pre(k, sent, spikes)
                link.activation = link.activation * np.exp(-DT / 2) + link.arrived[k]
            link.post(k, spikes)
    return spikes, v, [link.w for link in links]


def events():
    steps, channels = np.nonzero(COUNTS)
    repeats = COUNTS[steps, channels]
    return pc.Events(np.repeat(steps, repeats) * DT, np.repeat(channels, repeats), 50)


@pytest.mark.parametrize("engine", ["events", "masked"])
@pytest.mark.parametrize("case", CASES)
def test_an_engine_matches_direct_sums_over_spike_times(x64, case, engine):
    circuit = build(*CASES[case])
    spikes, v, weights = by_hand(circuit, *CASES[case])
    assert spikes.sum() > 50 and COUNTS.max() > 1

    run = pc.simulate(circuit, events(), until=STEPS * DT, dt=DT, record="*.spikes", engine=engine)

    np.testing.assert_array_equal(run["source.spikes"].reshape(STEPS, -1), COUNTS)
    np.testing.assert_array_equal(run["cells.spikes"].reshape(STEPS, -1), spikes)
    np.testing.assert_allclose(run.state["cells.v"].ravel(), v, atol=1e-7)
    for name, expected in zip(("forward", "lateral"), weights, strict=True):
        assert abs(expected - circuit.weights(name)).max() > 0.1
        np.testing.assert_allclose(circuit.weights(name, run.state), expected, atol=1e-9)


@pytest.mark.slow
def test_a_run_split_in_two_equals_the_whole_run_bit_for_bit():
    circuit = build(*CASES["dense, with delays"]).thinned("cells", keep=0.7, seed=3)
    noise = pc.Poisson(120.0, size=50, seed=5)
    whole = pc.simulate(circuit, noise, until=120.0, dt=DT, record="cells.spikes")
    first = pc.simulate(circuit, noise, until=60.0, dt=DT, record="cells.spikes")
    second = pc.simulate(circuit, noise, until=120.0, state=first.state, record="cells.spikes")

    assert first.state["source.in_flight"].sum() > 0
    joined = np.concatenate([first["cells.spikes"], second["cells.spikes"]])
    np.testing.assert_array_equal(joined, whole["cells.spikes"])
    np.testing.assert_array_equal(np.concatenate([first.ts, second.ts]), whole.ts)
    for path, value in whole.state.variables().items():
        np.testing.assert_array_equal(second.state[path], value, err_msg=path)
