"""Bogacz's tutorial (2017, J Math Psychol 76:198): infer a size φ from a brightness of φ².

The prior is N(3, 1), and the brightness is 2. φ slides down F to the most likely size. With error
neurons it finds the same one, but rings on the way.
"""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import pcdyn as pc


def perceiver(error_time=None):
    prior = pc.Gaussian(3.0, 1.0)
    return pc.Hierarchy(phi=pc.Massless(predict=jnp.square, prior=prior, error_time=error_time))


@jax.enable_x64()
def main(quick=False):
    runs = {}
    for title, model in {"Instant errors": perceiver(), "Error neurons": perceiver(1.0)}.items():
        start = pc.replace(model.initial_state(), {"phi.state": 3.0})
        options = {"until": 5.0, "every": 0.01, "solver": diffrax.Tsit5()}
        runs[title] = run = pc.simulate(model, 2.0, state=start, **options)
        print(f"{title}: φ(0.5) = {run['phi.state'][50]:.8f}, φ(5) = {run['phi.state'][-1]:.8f}")

    labels = {"state": "size φ", "error": "brightness error", "prior_error": "prior's error"}
    with pc.plot.styled():
        figure, axes = plt.subplots(1, 2, sharey=True, figsize=(9, 3.4))
        for ax, (title, run) in zip(axes, runs.items(), strict=True):
            for name, label in labels.items():
                if f"phi.{name}" in run:
                    ax.plot(run.ts, run[f"phi.{name}"], label=label)
            best = runs["Instant errors"]["phi.state"][-1]
            ax.axhline(best, color=pc.plot.GREY, lw=0.8, ls="--", label=f"most likely, {best:.4f}")
            ax.set(title=title, xlabel="Time (time constants)", xlim=(0, 5), ylim=(-2.5, 3.2))
        axes[0].set_ylabel("Activity")
        axes[1].legend(ncols=2, loc="upper right")
        figure.savefig("bogacz_tutorial.png", dpi=120)
    return runs


if __name__ == "__main__":
    main()
