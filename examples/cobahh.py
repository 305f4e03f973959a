"""The Hodgkin-Huxley network of Brette and colleagues (2007), with a neuron of your own.

Units are mV, ms, nS, pF and pA. The neuron has no reset, and all its variables step exponentially.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc


def ramp(x, width):
    """x / (exp(x / width) − 1), which is 0 / 0 at x = 0."""
    x = jnp.where(abs(x) < 1e-2, 1e-2, x)
    return x / (jnp.exp(x / width) - 1)


class HodgkinHuxley(pc.AbstractNeuron):
    v_start: jax.Array = pc.parameter(-65.0)
    exponential = ("v", "m", "h", "n")

    def initial_flow(self):
        return {"v": self.v_start, "m": 0.0, "h": 0.0, "n": 0.0}

    def vector_field(self, flow, current):
        v, m, h, n = (flow[name] for name in "vmhn")
        u = v + 63
        ionic = 10 * (-60 - v) - 20_000 * m**3 * h * (v - 50) - 6000 * n**4 * (v + 90)
        return {
            "v": (ionic + current) / 200,
            "m": 0.32 * ramp(13 - u, 4) * (1 - m) - 0.28 * ramp(u - 40, 5) * m,
            "h": 0.128 * jnp.exp((17 - u) / 18) * (1 - h) - 4 / (1 + jnp.exp((40 - u) / 5)) * h,
            "n": 0.032 * ramp(15 - u, 5) * (1 - n) - 0.5 * jnp.exp((10 - u) / 40) * n,
        }

    def above_threshold(self, flow):
        return flow["v"] + 20


def network():
    start = np.random.default_rng(0).normal(-65, 5, 4000)
    both = {"synapse": "conductance", "connectivity": pc.Random(0.02)}
    circuit = pc.Circuit(
        cells=HodgkinHuxley(4000, start, refractory=3.0),
        excite=pc.Projection("cells[:3200]", "cells", weight=6, tau=5, reversal=0, **both),
        inhibit=pc.Projection("cells[3200:]", "cells", weight=67, tau=10, reversal=-80, **both),
    )
    return circuit, 0.0


def main(quick=False):
    until, record = 400.0 if quick else 1000.0, ["cells.spike_times", "cells[:3].v"]
    run = pc.simulate(*network(), until=until, dt=0.1, record=record)
    rate = len(run.spike_times("cells")[0]) / 4 / until
    with pc.plot.styled():
        figure, axes = plt.subplots(3, sharex=True, sharey=True, figsize=(8, 4))
        for ax, v in zip(axes, run["cells[:3].v"].T, strict=True):
            ax.plot(run.ts, v, linewidth=0.6)
            ax.set_ylabel("v (mV)")
        axes[0].set_title(f"Three of 4,000 cells, which fire at {rate:.1f} Hz")
        axes[2].set_xlabel("Time (ms)")
        figure.savefig("cobahh.png", dpi=120)
    return rate


if __name__ == "__main__":
    main()
