"""Train a small circuit to fire at target rates, with a surrogate gradient.

A spike count does not change with a small change of weight, so its exact gradient is zero.
`surrogate` gives the threshold a slope, over a width in mV. That gradient is biased, but useful.
"""

import matplotlib.pyplot as plt
import numpy as np
import optax

import pcdyn as pc

TARGET_HZ, DT = np.array([10.0, 25.0, 40.0]), 0.5


def main(quick=False):
    until = 1_000.0 if quick else 4_000.0
    circuit = pc.Circuit(
        source=pc.SpikeSource(20),
        cells=pc.LIF(3),
        drive=pc.Projection("source", "cells", weight=1.0),
    )

    def rates(circuit, seed):
        noise = pc.Poisson(40.0, size=20, seed=seed)
        run = pc.simulate(circuit, noise, ts=[until], dt=DT, record="cells.spikes")
        return np.asarray(run["cells.spikes"][0]) * 1000 / until

    fit = pc.fit(
        circuit,
        pc.Poisson(40.0, size=20, seed=0),
        [until],
        {"cells.spikes": [TARGET_HZ * until / 1000]},
        free="drive.weight",
        optimizer=optax.adam(0.02, b1=0.5),
        steps=100,
        dt=DT,
        surrogate=2.0,
    )
    measured = {
        "target": TARGET_HZ,
        "before": rates(circuit, seed=0),
        "trained": rates(fit.model, seed=0),
        "trained, on new input": rates(fit.model, seed=1),
    }

    with pc.plot.styled():
        figure, ax = plt.subplots(figsize=(7, 3.4))
        for index, (label, values) in enumerate(measured.items()):
            print(f"{label:22}{values} Hz")
            ax.bar(np.arange(3) + 0.2 * (index - 1.5), values, 0.18, label=label)
        ax.set(xlabel="Cell", xticks=range(3), ylabel="Rate (Hz)")
        ax.legend()
        figure.savefig("train_rates.png", dpi=120)
    return measured


if __name__ == "__main__":
    main()
