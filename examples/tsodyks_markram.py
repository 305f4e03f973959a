"""A depressing and a facilitating synapse (Markram, Wang and Tsodyks 1998, PNAS 95:5323).

Each hears a train at 20 Hz. A spike adds weight × u × x to the current.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

KINDS = {
    "depressing": pc.TsodyksMarkram(use=0.67, tau_recovery=450.0),
    "facilitating": pc.TsodyksMarkram(use=0.1, tau_recovery=100.0, tau_facilitation=1000.0),
}


def main(quick=False):
    synapses = {
        name: pc.Projection("input", "cell", weight=1.0, tau=3.0, short_term=x)
        for name, x in KINDS.items()
    }
    circuit = pc.Circuit(input=pc.SpikeSource(1), cell=pc.IntegrateAndFire(1), **synapses)
    train = pc.Events(np.arange(25.0, 2000.0, 50.0))
    run = pc.simulate(circuit, train, until=2000.0, dt=0.1, record="*.current")

    with pc.plot.styled():
        figure, axes = plt.subplots(2, sharex=True)
        for ax, name in zip(axes, KINDS, strict=True):
            ax.plot(run.ts, run[f"{name}.current"], linewidth=1)
            ax.set(title=f"A {name} synapse", ylabel="Current / weight")
        axes[1].set_xlabel("Time (ms)")
        figure.savefig("tsodyks_markram.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
