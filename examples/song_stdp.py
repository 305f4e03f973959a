"""Competition through STDP (Song, Miller and Abbott 2000, Nat Neurosci 3:919).

    10 dv/dt = −g v − 74 − v

A thousand Poisson inputs compete to make one cell fire, and their weights gather at the two bounds.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

W_MAX = 0.01


def main(quick=False):
    circuit = pc.Circuit(
        input=pc.SpikeSource(1000),
        cell=pc.IntegrateAndFire(
            1, tau=10, v_rest=-74, v_threshold=-54, v_reset=-60, capacitance=10
        ),
        synapses=pc.Projection(
            "input",
            "cell",
            weight=np.random.default_rng(0).uniform(0, W_MAX, 1000),
            synapse="conductance",
            reversal=0.0,
            tau=5.0,
            rule=pc.STDP(a_plus=0.01 * W_MAX, a_minus=0.0105 * W_MAX, w_max=W_MAX),
        ),
    )
    inputs, dt = pc.Poisson(15.0, size=1000), 0.5 if quick else 0.1
    run = pc.simulate(circuit, inputs, until=1e5, dt=dt, record="synapses.weight", every=500.0)
    weights = run["synapses.weight"] / W_MAX

    with pc.plot.styled():
        figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True)
        pc.plot.weights(run.ts, weights[:, :12], left).set(
            title="Twelve weights, as shares of the bound"
        )
        right.hist(weights[-1], 20, range=(0, 1), orientation="horizontal")
        right.set(title="All after 100 s", xlabel="Synapses")
        figure.savefig("song_stdp.png", dpi=120)
    return weights


if __name__ == "__main__":
    main()
