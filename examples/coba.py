"""The conductance-based network of Vogels and Abbott (2005), with a steady drive.

Units are mV, ms, nS, pF and pA. Its cells fire irregularly, at about 20 Hz.
"""

import numpy as np

import pcdyn as pc


def network(size=4000, delay=0.0):
    """Four fifths of the cells excite, and each cell hears about 80 others."""
    start = np.random.default_rng(0).uniform(-60, -50, size)
    split = size * 4 // 5
    both = {"synapse": "conductance", "connectivity": pc.Random(80 / size), "delay": delay}
    circuit = pc.Circuit(
        cells=pc.IntegrateAndFire(size, v_start=start, refractory=5.0),
        excite=pc.Projection(f"cells[:{split}]", "cells", weight=6, tau=5, reversal=0, **both),
        inhibit=pc.Projection(f"cells[{split}:]", "cells", weight=67, tau=10, reversal=-80, **both),
    )
    return circuit, 200.0


def main(quick=False):
    run = pc.simulate(*network(), until=1000.0, dt=0.1, record="cells.spike_times")
    rate = len(run.spike_times("cells")[0]) / 4000
    with pc.plot.styled():
        axes = pc.plot.raster(run, population="cells[:200]")
        axes.set(title=f"200 of 4,000 cells, which fire at {rate:.1f} Hz")
        axes.figure.savefig("coba.png", dpi=120)
    return rate


if __name__ == "__main__":
    main()
