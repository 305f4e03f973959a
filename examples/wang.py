"""A decision by slow reverberation (Wang 2002, Neuron 36:955).

Units are mV, ms, nS, pF and pA. Of 1,600 excitatory cells, two pools of 240 each excite themselves
and compete through 400 inhibitory cells. Both get a noisy stimulus, and the first a little more.
One pool wins, and its slow NMDA synapses keep it active after the stimulus has ended.

The numbers are those of Brian 2's example Wang_2002, by Klaus Wimmer and Marcel Stimberg.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

POOL = np.repeat([0, 1, 2], [240, 240, 1120])  # The last pool prefers neither choice.


class NMDA(pc.AbstractSynapse):
    per_source = True  # The gate s saturates, so it cannot be summed over sources first.

    def time_constants(self):
        return {"x": 2.0, "s": 100.0}

    def coupling(self, flow):
        return {"s": 0.5 * flow["x"] * (1 - flow["s"])}

    def current(self, flow, v):
        magnesium_block = 1 + jnp.exp(-0.062 * v) / 3.57
        return flow["s"] * (0 - v) / magnesium_block


def relative_weights(within=1.7):
    """As [target, source]. What a pool gains from itself it loses from the others."""
    between = 1 - 0.15 * (within - 1) / (1 - 0.15)
    by_pool = np.array([[within, between, between], [between, within, between], [1, 1, 1]])
    return by_pool[np.ix_(POOL, POOL)]


def stimulus(mean_hz, on, off, seed, rng):
    """Poisson trains for one pool, whose rate is drawn anew every 50 ms."""
    ts = np.arange(0, off + 50, 50)
    is_on = (on <= ts) & (ts < off)
    rates = is_on * rng.normal(mean_hz, 4, len(ts))
    return pc.Poisson(pc.Sampled(ts, rates), size=240, seed=seed)


def network(coherence=0.128, on=1000.0, off=3000.0, seed=0):
    cell = {"v_rest": -70, "v_threshold": -50, "v_reset": -55, "v_start": -52}
    ampa = {"synapse": "conductance", "tau": 2, "reversal": 0}
    gaba = {"synapse": "conductance", "tau": 5, "reversal": -70}
    recurrent = {"connectivity": pc.AllToAll(self_connections=True), "delay": 0.5}
    external = {"connectivity": pc.OneToOne(), **ampa}
    weights = relative_weights()

    circuit = pc.Circuit(
        e=pc.IntegrateAndFire(1600, tau=20, capacitance=500, refractory=2.0, **cell),
        i=pc.IntegrateAndFire(400, tau=10, capacitance=200, refractory=1.0, **cell),
        background=pc.SpikeSource(2000),
        stimulus_a=pc.SpikeSource(240),
        stimulus_b=pc.SpikeSource(240),
        drive_e=pc.Projection("background[:1600]", "e", weight=2.1, **external),
        drive_i=pc.Projection("background[1600:]", "i", weight=1.62, **external),
        drive_a=pc.Projection("stimulus_a", "e[:240]", weight=2.1, **external),
        drive_b=pc.Projection("stimulus_b", "e[240:480]", weight=2.1, **external),
        ampa_e=pc.Projection("e", "e", weight=0.05 * weights, **ampa, **recurrent),
        ampa_i=pc.Projection("e", "i", weight=0.04, **ampa, **recurrent),
        nmda_e=pc.Projection("e", "e", weight=0.165 * weights, synapse=NMDA(), **recurrent),
        nmda_i=pc.Projection("e", "i", weight=0.13, synapse=NMDA(), **recurrent),
        gaba_e=pc.Projection("i", "e", weight=1.3, **gaba, **recurrent),
        gaba_i=pc.Projection("i", "i", weight=1.0, **gaba, **recurrent),
    )
    rng = np.random.default_rng(seed)
    inputs = {
        "background": pc.Poisson(2400.0, size=2000, seed=seed),
        "stimulus_a": stimulus(40 * (1 + coherence), on, off, seed, rng),
        "stimulus_b": stimulus(40 * (1 - coherence), on, off, seed, rng),
    }
    return circuit, inputs


def main(quick=False, seed=0):
    coherence, on, off = (0.512, 300.0, 1300.0) if quick else (0.128, 1000.0, 3000.0)
    circuit, inputs = network(coherence, on, off, seed)
    record = ["e.spike_times", "e.spikes"]
    run = pc.simulate(circuit, inputs, until=off + 1000, dt=0.1, record=record, every=50.0)
    rates = np.array([20 * run["e.spikes"][:, pool == POOL].mean(axis=1) for pool in (0, 1)])
    print("Rates in the last 500 ms (Hz):", rates[:, -10:].mean(axis=1).round(1))

    with pc.plot.styled():
        figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.6))
        times, cells = run.spike_times("e")
        for pool, name in enumerate(["Favoured pool", "Other pool"]):
            is_shown = (POOL[cells] == pool) & (cells % 4 == 0)
            top.plot(times[is_shown], cells[is_shown], ".", markersize=1)
            bottom.plot(run.ts - 25, rates[pool], label=name)
        top.set(ylabel="Cell (every fourth)", title=f"A decision at {coherence:.1%} coherence")
        bottom.axvspan(on, off, color="grey", alpha=0.15, linewidth=0, label="Stimulus")
        bottom.set(xlabel="Time (ms)", ylabel="Rate (Hz)")
        bottom.legend(loc="upper left")
        figure.savefig("wang.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
