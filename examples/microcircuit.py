"""The cortical microcircuit of Potjans and Diesmann (2014): 77,169 cells, 0.3 billion synapses.

Units are mV, ms, pF and pA. A `scale` below 1 has fewer cells, each with all of its synapses.
They then share more input, and a small network fires in bursts at other rates.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

NAMES = ["L23E", "L23I", "L4E", "L4I", "L5E", "L5I", "L6E", "L6I"]
SIZES = np.array([20683, 5834, 21915, 5479, 4850, 1065, 14395, 2948])
RATES = [0.90, 2.97, 4.41, 5.88, 7.57, 8.63, 1.11, 7.83]  # In Hz, from a run in NEST.
OUTSIDE = np.array([1600, 1500, 2100, 1900, 2000, 1900, 2900, 2100])
V_MEAN = [-68.28, -63.16, -63.33, -63.45, -63.11, -61.66, -66.72, -61.43]
V_SD = [5.36, 4.57, 4.74, 4.94, 4.94, 4.55, 5.46, 4.48]
CHANCE = [  # By target and source.
    [0.1009, 0.1689, 0.0437, 0.0818, 0.0323, 0.0, 0.0076, 0.0],
    [0.1346, 0.1371, 0.0316, 0.0515, 0.0755, 0.0, 0.0042, 0.0],
    [0.0077, 0.0059, 0.0497, 0.135, 0.0067, 0.0003, 0.0453, 0.0],
    [0.0691, 0.0029, 0.0794, 0.1597, 0.0033, 0.0, 0.1057, 0.0],
    [0.1004, 0.0622, 0.0505, 0.0057, 0.0831, 0.3726, 0.0204, 0.0],
    [0.0548, 0.0269, 0.0257, 0.0022, 0.06, 0.3158, 0.0086, 0.0],
    [0.0156, 0.0066, 0.0211, 0.0166, 0.0572, 0.0197, 0.0396, 0.2252],
    [0.0364, 0.001, 0.0034, 0.0005, 0.0277, 0.008, 0.0658, 0.1443],
]
SYNAPSES = np.log1p(-np.array(CHANCE)) / np.log1p(-1 / np.outer(SIZES, SIZES))
WEIGHTS = 87.81 * np.tile([1.0, -4.0], (8, 4))
WEIGHTS[0, 2] *= 2
DELAYS = [1.5, 0.75] * 4
CURRENTS = 0.004 * 87.81 * OUTSIDE


def network(scale=1.0):
    rng, parts = np.random.default_rng(0), {}
    cell = {"tau": 10, "v_rest": -65, "v_threshold": -50, "capacitance": 250, "refractory": 2.0}
    for name, size, mean, sd in zip(NAMES, SIZES, V_MEAN, V_SD, strict=True):
        start = rng.normal(mean, sd, round(size * scale))
        parts[name] = pc.IntegrateAndFire(len(start), v_start=start, **cell)
    for to, of in np.argwhere(SYNAPSES):
        parts[f"{NAMES[of]}_{NAMES[to]}"] = pc.Projection(
            NAMES[of],
            NAMES[to],
            connectivity=pc.FixedTotal(round(SYNAPSES[to, of] * scale)),
            weight=lambda n, w=WEIGHTS[to, of]: w * rng.normal(1, 0.1, n),
            # A spike takes one step before any delay.
            delay=lambda n, d=DELAYS[of]: rng.normal(d - 0.1, d / 2, n).clip(0).round(1),
            sign=None,
            tau=0.5,
        )
    return pc.Circuit(**parts), dict(zip(NAMES, CURRENTS, strict=True))


def main(quick=False):
    scale = 0.02 if quick else 1.0
    circuit, inputs = network(scale)
    run = pc.simulate(circuit, inputs, until=1500.0, dt=0.1, record="*.spike_times", progress=True)
    with pc.plot.styled():
        figure, (raster, bars) = plt.subplots(1, 2, figsize=(9, 4))
        rates, first = [], 0
        for name in NAMES:
            (times, cells), size = run.spike_times(name), circuit.parts[name].size
            rates.append((times > 500).sum() / size)
            shown, colour = (times > 1200) & (cells % 10 == 0), "C3" if "I" in name else "C0"
            raster.scatter(
                times[shown], first + cells[shown], s=1 / scale**0.5, color=colour, linewidths=0
            )
            first += size
        raster.set(xlabel="Time (ms)", ylabel="Cell", ylim=(first, 0), title="Every tenth cell")
        bars.barh(NAMES, rates, label=f"pcdyn, {scale:.0%} of the cells")
        bars.plot(RATES, NAMES, "k|", markersize=20, label="NEST, all cells")
        bars.set(xlabel="Rate (Hz)", ylim=(7.5, -0.5), title="Rates after the first 500 ms")
        bars.legend()
        figure.savefig("microcircuit.png", dpi=120)
    return np.array(rates)


if __name__ == "__main__":
    main()
