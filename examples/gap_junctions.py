"""Gap junctions share a current between two cells, and synchronise many.

Units are mV and ms, with a capacitance of 1. A junction adds the current w (v_source − v_target).
Of two passive cells with τ = 10 and w = 0.05, the first gets a current of 1. Their potentials then
sum to τ = 10 mV, and differ by 1 / (1/τ + 2w) = 5 mV.

The network is no paper's. Each of its noisy Izhikevich cells has about ten junctions.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

SHOWN = 200


class NoisyIzhikevich(pc.Izhikevich):
    def diffusion(self, flow):
        return {"v": 2.0}


def pair():
    gap = pc.Projection("cells", "cells", weight=0.05, synapse="gap")
    return pc.Circuit(cells=pc.LeakyIntegrator(2, tau=10.0), gap=gap), [1.0, 0.0]


def network(size=1000, weight=0.05, seed=0):
    junctions = pc.Random(10 / size, seed, symmetric=True)
    gaps = pc.Projection("cells", "cells", weight=weight, synapse="gap", connectivity=junctions)
    return pc.Circuit(cells=NoisyIzhikevich(size), gaps=gaps), 5.0


def synchrony(v):
    """The SD of the mean potential over that of one cell. Independent cells give 1 / √cells."""
    return float(np.sqrt(v.mean(axis=1).var() / v.var(axis=0).mean()))


def main(quick=False, seed=0):
    two = pc.simulate(*pair(), until=100.0, dt=0.1, record="cells.v")

    size = SHOWN if quick else 1000
    options = {"dt": 0.1, "every": 1.0, "record": ["cells.v", "cells.spike_times"], "seed": seed}
    runs = {
        "Without gaps": pc.simulate(*network(size, 0.0, seed), until=3000.0, **options),
        "With gaps": pc.simulate(*network(size, 0.05, seed), until=3000.0, **options),
    }

    with pc.plot.styled():
        layout = [["pair", name] for name in runs]
        figure, axes = plt.subplot_mosaic(layout, figsize=(8, 4), width_ratios=[1, 2])
        axes["pair"].plot(two.ts, two["cells.v"], label=["Gets the current", "Its neighbour"])
        axes["pair"].set(title="Two cells", xlabel="Time (ms)", ylabel="v (mV)")
        axes["pair"].legend(loc="lower right")
        for name, run in runs.items():
            # All cells start alike, so only the last second is judged.
            title = f"{name}: synchrony {synchrony(run['cells.v'][-1000:]):.2f}"
            print(title)
            pc.plot.raster(run, ax=axes[name], population=f"cells[:{SHOWN}]")
            axes[name].set(title=title, xlim=(2000, 3000))
        figure.savefig("gap_junctions.png", dpi=120)
    return two, *runs.values()


if __name__ == "__main__":
    main()
