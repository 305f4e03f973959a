"""With a temperature of 1, states sample the posterior (Oliviers, Bogacz and Meulemans 2024).

The prior is N(0.2, 1), the prediction 2u and the input 1, so the posterior is N(0.44, 0.2) at any
mass. Less friction gives more effective samples of the mean, but those of the variance peak at
ζ = 1/2: an oscillation averages u out quickly, and keeps its energy for long.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import pcdyn as pc

MEAN, VARIANCE = 0.44, 0.2
OMEGA = VARIANCE**-0.5  # The natural frequency for a mass of 1.


def sampler(mass, zeta, chains):
    friction = 2 * zeta * np.sqrt(mass / VARIANCE)
    prior = pc.Gaussian(0.2, 1.0)
    layer = pc.Massive(mass, friction, size=chains, predict=2.0, prior=prior, temperature=1.0)
    return pc.Hierarchy(u=layer)


def main(quick=False):
    chains, duration = (500, 60.0) if quick else (1000, 150.0)

    def sample(mass, zeta, seed):
        model, times = sampler(mass, zeta, chains), {"until": 20 + duration, "every": 0.125}
        run = pc.simulate(model, 1.0, seed=seed, record="u.state", **times)
        return np.asarray(run["u.state"])[run.ts > 20]  # By then the start is forgotten.

    def effective(values):
        """Independent samples per unit time, from how much the chains' averages differ."""
        return values.var() / values.mean(axis=0).var() / duration

    samples = {mass: sample(mass, 0.7, seed) for seed, mass in enumerate((0.1, 1.0, 10.0))}
    zetas = 2.0 ** np.arange(-3, 3)
    runs = (sample(1.0, zeta, seed) for seed, zeta in enumerate(zetas, start=3))
    rates = np.array([(effective(u), effective((u - MEAN) ** 2)) for u in runs])

    with pc.plot.styled():
        figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6))
        grid = np.linspace(-1.2, 2.1, 67)
        for mass, u in samples.items():
            print(label := f"mass {mass:g}: mean {u.mean():.3f}, variance {u.var():.3f}")
            left.hist(u.ravel(), grid, density=True, histtype="step", label=label)
        exact = norm.pdf(grid, MEAN, VARIANCE**0.5)
        left.plot(
            grid, exact, "--", color=pc.plot.INK, lw=1, label=f"posterior: {MEAN}, {VARIANCE}"
        )
        left.set(title="The same posterior at every mass", xlabel="State u", ylabel="Density")
        left.set_ylim(0, 1.3)
        left.legend(loc="upper left")

        fine = np.geomspace(0.1, 5, 100)
        theory = {"mean": OMEGA / (4 * fine), "variance": OMEGA / (2 * fine + 1 / (2 * fine))}
        for (name, curve), measured in zip(theory.items(), rates.T, strict=True):
            (line,) = right.loglog(fine, curve, linewidth=1)
            right.plot(zetas, measured, "o", color=line.get_color(), label=f"of the {name}")
        right.set(title="How fast a mass of 1 samples", xlabel="Damping ratio ζ")
        right.set(ylabel="Effective samples per unit time")
        right.set_xticks(zetas, [f"{zeta:g}" for zeta in zetas])
        right.set_yticks(ticks := [0.1, 0.2, 0.5, 1, 2, 5], map(str, ticks))
        right.minorticks_off()
        right.legend(title="Measured (dots) and exact (lines)", title_fontsize=8)
        figure.savefig("sampling.png", dpi=120)
    return samples, zetas, rates


if __name__ == "__main__":
    main()
