"""Relax digits in deeper and deeper networks, with and without mass."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import pcdyn as pc


def main(quick=False):
    digits = load_digits()
    images, labels = digits.data[:16] / 16, np.eye(10)[digits.target[:16]]
    depths = [3] if quick else [3, 5, 10, 20]
    counts = {"massless": [], "massive": []}
    for depth in depths:
        model = pc.dense_hierarchy([64] * depth + [10], jax.nn.tanh)
        twins = {"massless": model.massless(), "massive": model}
        for name, twin in twins.items():
            counts[name].append(np.mean(pc.relax(twin, labels, images, tolerance=1e-3).steps))
        print(f"depth {depth}:", *(f"{name} {each[-1]:.0f}" for name, each in counts.items()))

    with pc.plot.styled():
        figure, (forces, costs) = plt.subplots(1, 2, figsize=(8, 3.2))
        for name, twin in twins.items():
            history = pc.relax(twin, labels, images, steps=150).history
            forces.semilogy(np.median(history, axis=0), label=name)
            costs.plot(depths, counts[name], "o-")
        forces.set(title=f"At depth {depth}", xlabel="force evaluations", ylabel="share of force")
        forces.legend()
        costs.set(title="To cut the force to 0.001", xlabel="depth", ylabel="force evaluations")
        costs.set_xticks(depths)
        figure.savefig("relaxation_depth.png", dpi=120)
    return counts


if __name__ == "__main__":
    main()
