"""The cortical network of Izhikevich (2003, IEEE Trans Neural Netw 14:1569).

800 excitatory and 200 inhibitory cells, each a little different, are joined all to all and driven
by noise. A spike delivers the charge of the paper's 1 ms current as a jump.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc


def main(quick=False):
    rng = np.random.default_rng(0)
    r, is_e = rng.random(1000), np.arange(1000) < 800
    cells = pc.Izhikevich(
        1000,
        a=np.where(is_e, 0.02, 0.02 + 0.08 * r),
        b=np.where(is_e, 0.2, 0.25 - 0.05 * r),
        c=np.where(is_e, -65 + 15 * r**2, -65),
        d=np.where(is_e, 8 - 6 * r**2, 2),
    )
    weight = rng.random((1000, 1000)) * np.where(is_e, 0.5, -1)
    everyone = pc.AllToAll(self_connections=True)
    synapses = pc.Projection(
        "cells", "cells", weight=weight, sign=None, synapse="jump", connectivity=everyone
    )
    circuit, noise = pc.Circuit(cells=cells, synapses=synapses), pc.Noise(0, np.where(is_e, 5, 2))
    run = pc.simulate(circuit, noise, until=1000.0, dt=0.5, record="cells.spike_times")
    print(f"Mean rate: {len(run.spike_times('cells')[0]) / 1000:.2f} Hz")

    with pc.plot.styled():
        figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=[3, 1])
        pc.plot.raster(run, ax=top).set(title="Izhikevich (2003)", xlabel="")
        pc.plot.psth(run, ax=bottom, width=2.0)
        figure.savefig("izhikevich_2003.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
