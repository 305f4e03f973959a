"""Learn a generative model of digits without labels, and fill in the hidden part of new ones."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pcdyn as pc

CAUSES = 16


def main(quick=False):
    images, unseen = train_test_split(load_digits().data / 16, random_state=0)
    network = pc.dense_hierarchy([CAUSES, 64, 64], jax.nn.tanh)
    network = pc.replace(network, {"u1.sigma": 0.15, "u2.sigma": 0.3})
    # A top layer held at zero gives the causes below it a standard normal prior.
    model = pc.Hierarchy(**network.parts, prior=pc.Massless(size=CAUSES))
    optimizer = optax.adamw(3e-3, weight_decay=0.5)
    epochs = 10 if quick else 40
    model = pc.learn(model, images, top=0.0, optimizer=optimizer, epochs=epochs).model

    known = np.arange(64) < 40  # The upper five of eight rows.
    masked = np.where(known, unseen, np.nan)
    filled = np.asarray(pc.relax(model, masked, top=0.0, known=known).bottom)
    for name, guess in {"the model": filled, "the mean image": images.mean(axis=0)}.items():
        error = np.sqrt(np.mean((guess - unseen)[:, ~known] ** 2))
        print(f"RMS error of the hidden pixels, from {name}: {error:.3f}")

    rows = {"shown": masked, "filled in": filled, "true": unseen}
    greys = plt.get_cmap("gray_r").with_extremes(bad="lightsteelblue")
    with pc.plot.styled():
        figure, grid = plt.subplots(
            3, 12, figsize=(8, 2.3), subplot_kw={"xticks": [], "yticks": []}
        )
        for axes, (label, digits) in zip(grid, rows.items(), strict=True):
            axes[0].set_ylabel(label)
            for ax, digit in zip(axes, digits, strict=False):
                ax.imshow(digit.reshape(8, 8), cmap=greys, vmin=0, vmax=1)
                ax.spines[:].set_visible(False)
        figure.savefig("fill_in_digits.png", dpi=120)
    return filled, unseen, known


if __name__ == "__main__":
    main()
