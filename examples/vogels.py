"""Inhibitory plasticity balances a network (Vogels and colleagues, 2011).

Units are mV, ms, nS, pF and pA. Inhibition onto the excitatory cells starts at 0, and grows until
they fire at target / (2 × 20 ms), which is 3 Hz.
"""

import jax
import matplotlib.pyplot as plt

import pcdyn as pc


class Balance(pc.AbstractRule):
    rate: jax.Array = pc.parameter(0.01)
    target: jax.Array = pc.parameter(0.12)

    def pre_traces(self):
        return {"pre": pc.Trace(tau=20.0)}

    def post_traces(self):
        return {"post": pc.Trace(tau=20.0)}

    def on_pre(self, synapse):
        return {"change": self.rate * (synapse.post - self.target)}

    def on_post(self, synapse):
        return {"change": self.rate * synapse.pre}

    def largest_weight(self):
        return 100.0


def network():
    both = {"synapse": "conductance", "connectivity": pc.Random(0.02)}
    gaba = {"tau": 10, "reversal": -80, **both}
    circuit = pc.Circuit(
        cells=pc.IntegrateAndFire(10_000, refractory=5.0),
        excite=pc.Projection("cells[:8000]", "cells", weight=0.3, tau=5, reversal=0, **both),
        mutual=pc.Projection("cells[8000:]", "cells[8000:]", weight=3, **gaba),
        inhibit=pc.Projection("cells[8000:]", "cells[:8000]", weight=0, rule=Balance(), **gaba),
    )
    return circuit, 200.0


def main(quick=False):
    until = 10_000.0 if quick else 30_000.0
    run = pc.simulate(*network(), until=until, dt=0.1, every=100.0, record="cells[:8000].spikes")
    rates = 10 * run["cells[:8000].spikes"].mean(axis=1)
    figure, axes = plt.subplots()
    axes.semilogy(run.ts / 1000, rates, label="Excitatory cells")
    axes.axhline(3, color="grey", linestyle="--", label="Target")
    axes.set(xlabel="Time (s)", ylabel="Rate (Hz)", title="Inhibition learns to balance excitation")
    axes.legend()
    figure.savefig("vogels.png", dpi=120)
    return rates


if __name__ == "__main__":
    main()
