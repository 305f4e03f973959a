"""Rao and Ballard's model (1999, Nat Neurosci 2:79) learns receptive fields from photographs.

`pc.studies.RaoBallard.model` defines it, for this example and for `pcdyn reproduce end-stopping`.
Here its prior is sparse, which makes the fields local and oriented. The photographs are
scikit-learn's two, by danielbuechele and vultilion (CC BY 2.0).
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc


def scaled(images):
    return images / abs(images).max(axis=(1, 2), keepdims=True)


def main(quick=False):
    patches = 15_000 if quick else 100_000
    cortex = pc.studies.RaoBallard(
        prior=pc.Cauchy(0.25), contrast=2.0, rate=2.0, steps=30, patches=patches
    )
    model, _, energies = cortex.train(seed=0)
    print(model)

    before, after = cortex.fields(cortex.model(seed=0)), cortex.fields(model)
    with pc.plot.styled():
        figure, axes = plt.subplot_mosaic("gvf;gef", figsize=(12, 3.6), width_ratios=(4, 3, 6))
        pc.plot.graph(model, axes["g"]).set_title("The model")
        seen = cortex.inputs(cortex.views()[:18])["centre_patch"].reshape(-1, 16, 16)
        pc.plot.kernels(scaled(seen), axes["v"], columns=6).set_title("Patches of 16 × 16 pixels")
        means = energies.reshape(-1, 20).mean(axis=1)
        axes["e"].plot(np.linspace(0, patches / 1000, len(means) + 1)[1:], means)
        axes["e"].set(xlabel="Patches seen (thousands)", ylabel="Free energy per patch")
        pc.plot.kernels(scaled(after), axes["f"], columns=8)
        axes["f"].set_title(
            "Learned receptive fields of the centre, from dark (blue) to bright (red)"
        )
        figure.savefig("rao_ballard.png", dpi=120)
    return before, after


if __name__ == "__main__":
    main()
