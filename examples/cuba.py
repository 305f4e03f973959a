"""The current-based benchmark network (Vogels and Abbott 2005; Brette et al. 2007).

    20 dv/dt = −(v + 49) + g_e + g_i

The cells rest above their threshold, and inhibition holds them to irregular firing at about 6 Hz.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc


def main(quick=False):
    start = np.random.default_rng(0).uniform(-60, -50, 4000)
    sparse = {"connectivity": pc.Random(0.02)}
    circuit = pc.Circuit(
        cells=pc.IntegrateAndFire(
            4000, v_rest=-49, v_reset=-60, capacitance=20, v_start=start, refractory=5.0
        ),
        excite=pc.Projection("cells[:3200]", "cells", weight=1.62, tau=5, **sparse),
        inhibit=pc.Projection("cells[3200:]", "cells", weight=9, sign=-1, tau=10, **sparse),
    )
    run = pc.simulate(circuit, until=1000.0, dt=0.1, record="cells.spike_times")
    print(f"Mean rate: {len(run.spike_times('cells')[0]) / 4000:.2f} Hz")

    with pc.plot.styled():
        figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=[3, 1])
        pc.plot.raster(run, ax=top, population="cells[:400]").set(title="CUBA", xlabel="")
        pc.plot.psth(run, ax=bottom, width=5.0)
        figure.savefig("cuba.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
