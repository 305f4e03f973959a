"""Inhibitory plasticity balances a network (Vogels and colleagues, 2011).

Units are mV, ms, nS, pF and pA. Inhibition onto the excitatory cells starts at 0, and grows until
they fire near target / (2 × 20 ms), which is 3 Hz. That formula takes spikes to be independent, and
the network settles about 1 Hz above it.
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


def network(rate=0.01):
    both = {"synapse": "conductance", "connectivity": pc.Random(0.02)}
    gaba = {"tau": 10, "reversal": -80, **both}
    circuit = pc.Circuit(
        cells=pc.IntegrateAndFire(10_000, refractory=5.0),
        excite=pc.Projection("cells[:8000]", "cells", weight=0.3, tau=5, reversal=0, **both),
        mutual=pc.Projection("cells[8000:]", "cells[8000:]", weight=3, **gaba),
        inhibit=pc.Projection("cells[8000:]", "cells[:8000]", weight=0, rule=Balance(rate), **gaba),
    )
    return circuit, 200.0


def main(quick=False):
    rate, until = (0.2, 8000.0) if quick else (0.01, 160_000.0)
    run = pc.simulate(*network(rate), until=until, dt=0.1, every=250.0, record="cells.spikes")
    rates = 4 * run["cells.spikes"][:, :8000].mean(axis=1)
    with pc.plot.styled():
        figure, axes = plt.subplots(figsize=(7, 3.4))
        axes.semilogy(run.ts / 1000, rates, label="Excitatory cells")
        axes.axhline(3, color="grey", linestyle="--", label="Target")
        axes.set(
            xlabel="Time (s)", ylabel="Rate (Hz)", title="Inhibition learns to balance excitation"
        )
        axes.legend()
        figure.savefig("vogels.png", dpi=120)
    return rates


if __name__ == "__main__":
    main()
