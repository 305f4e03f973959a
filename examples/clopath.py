"""Plasticity that follows the potential (Clopath and colleagues 2010, Nat Neurosci 13:344).

Units are mV, ms, nS, pF and pA. With x a trace of the presynaptic spikes X, u the postsynaptic
potential, and u₋ and u₊ two running means of it:

    dw/dt = A₊ x [u − θ₊]₊ [u₊ − θ₋]₊ − A₋ X [u₋ − θ₋]₊

Each of twelve synapses gets bursts of five pairs of spikes, 10 ms apart, in one order and at one
frequency. The rule has no homeostasis here.

The numbers are those of NEST's example clopath_synapse_spike_pairing. NEST delays the running means
by exactly 4 ms, and here a chain of fast filters does so on average.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

REST = -70.6
THETA_MINUS = REST
THETA_PLUS = -45.3
PEAK = 33.0
SPIKE_WIDTH = 2.0
FIRST_WEIGHT = 0.5
FREQUENCIES = np.array([1, 10, 20, 30, 40, 50])
LAGS = {"Pre, then post": 10.0, "Post, then pre": -10.0}

# Without the delay, u₊ would rise within a spike, and one spike alone would potentiate.
CHAIN = [f"delayed_{stage}" for stage in range(8)]
STAGE_TAU = 4.0 / len(CHAIN)


class Pyramidal(pc.AbstractNeuron):
    """An adaptive exponential cell. For a while after a spike, the current "after" depolarises it.

    "age" is the time since its last spike.
    """

    def initial_flow(self):
        at_rest = dict.fromkeys(["v", "u_minus", "u_plus", *CHAIN], REST)
        return at_rest | {"threshold": -50.4, "adaptation": 0.0, "after": 0.0, "age": SPIKE_WIDTH}

    def output(self, flow):
        """The potential with its spikes, during which v itself waits at the reset."""
        return jnp.where(flow["age"] < SPIKE_WIDTH, PEAK, flow["v"])

    def vector_field(self, flow, current):
        v = flow["v"]
        upswing = 2 * jnp.exp((v - flow["threshold"]) / 2)
        total = 30 * (REST - v + upswing) - flow["adaptation"] + flow["after"] + current
        rates = {
            "v": total / 281,
            "threshold": (-50.4 - flow["threshold"]) / 50,
            "adaptation": (4 * (v - REST) - flow["adaptation"]) / 144,
            "after": -flow["after"] / 40,
            "age": 1.0,
        }

        u = self.output(flow)
        for stage in CHAIN:
            rates[stage] = (u - flow[stage]) / STAGE_TAU
            u = flow[stage]
        rates["u_minus"] = (u - flow["u_minus"]) / 10
        rates["u_plus"] = (u - flow["u_plus"]) / 7
        return rates

    def above_threshold(self, flow):
        return flow["v"] - PEAK

    def reset(self, flow):
        adaptation = flow["adaptation"] + 0.0805
        return {"v": -49.6, "threshold": 30.4, "adaptation": adaptation, "after": 400.0, "age": 0.0}


class VoltageRule(pc.AbstractRule):
    def pre_traces(self):
        return {"pre": pc.Trace(tau=15.0)}

    def on_pre(self, synapse):
        return {"change": -14e-5 * jnp.maximum(synapse.target["u_minus"] - THETA_MINUS, 0)}

    def vector_field(self, synapse):
        x = synapse.pre / 15  # Each spike's trace has an area of 1.
        now = jnp.maximum(synapse.target["output"] - THETA_PLUS, 0)
        lately = jnp.maximum(synapse.target["u_plus"] - THETA_MINUS, 0)
        return {"change": 8e-5 * x * now * lately}


def pairings(n_bursts):
    """The presynaptic and postsynaptic spikes of all synapses. A burst comes every 10 s."""
    pre, post, synapses = [], [], []
    protocols = [(lag, frequency) for lag in LAGS.values() for frequency in FREQUENCIES]
    for synapse, (lag, frequency) in enumerate(protocols):
        for burst in range(n_bursts):
            times = 20 + 10_000 * burst + np.arange(5) * 1000 / frequency
            pre.extend(times)
            post.extend(times + lag)
            synapses.extend([synapse] * 5)
    return pc.Events(pre, synapses), pc.Events(post, synapses)


def main(quick=False):
    size = len(LAGS) * len(FREQUENCIES)
    circuit = pc.Circuit(
        input=pc.SpikeSource(size),
        cells=Pyramidal(size, refractory=SPIKE_WIDTH),
        synapses=pc.Projection(
            "input",
            "cells",
            weight=FIRST_WEIGHT,
            connectivity=pc.OneToOne(),
            synapse="jump",
            rule=VoltageRule(),
        ),
    )
    n_bursts = 1 if quick else 15
    pre, post = pairings(n_bursts)
    inputs = {"input": pre, "cells.spikes": post}
    run = pc.simulate(circuit, inputs, until=10_000.0 * n_bursts, dt=0.1)
    weights = np.reshape(run.state["synapses.weight"], (len(LAGS), -1))
    changes = 100 * (weights / FIRST_WEIGHT - 1)
    for order, row in zip(LAGS, changes, strict=True):
        print(f"{order}: {row[0]:+.1f} % at 1 Hz, and {row[-1]:+.1f} % at 50 Hz")

    with pc.plot.styled():
        figure, axes = plt.subplots(figsize=(6, 3.4))
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.plot(FREQUENCIES, changes.T, "o-", label=list(LAGS))
        axes.set(xlabel="Frequency of pairing (Hz)", ylabel="Change in weight (%)")
        axes.set_title(f"After {5 * n_bursts} pairs of spikes")
        axes.legend()
        figure.savefig("clopath.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
