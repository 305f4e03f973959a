"""An alpha rhythm from delays alone (Alamia and VanRullen 2019, PLoS Biol 17:e3000487).

Times are in seconds. Each level follows

    dy/dt = (below(t − d) − y(t − 2d)) / τ + (above(t − d) − y) / τ_D

and above the top is 0. One level rings at 10 Hz. In eight, the rhythm travels upwards.
"""

import diffrax
import jax
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

DELAY, TAU_D = 0.012, 0.2


def cortex(levels, tau):
    layers = {}
    for level in range(1, levels + 1):
        # The error above a level is τ / τ_D as precise as its own, and so pulls that much less.
        variance = (TAU_D / tau) ** (level - 1)
        prior = pc.Gaussian(0.0, np.sqrt(variance * TAU_D / tau)) if level == levels else None
        layers[f"y{level}"] = pc.Massless(tau / variance, variance**0.5, delay=DELAY, prior=prior)
    return pc.Hierarchy(**layers)


def ringing(y, dt):
    """The frequency and decay rate of a damped sinusoid, in which two samples give the next."""
    recurrence = np.linalg.lstsq(np.c_[y[1:-1], y[:-2]], y[2:])[0]
    pole = np.log(np.roots([1, *-recurrence])[0]) / dt
    return abs(pole.imag) / (2 * np.pi), -pole.real


@jax.enable_x64()
def main(quick=False):
    # Nothing here is stiff, and naming a solver saves compiling the one for stiff models.
    options = {"until": 1.0, "every": 0.001, "record": "*.state", "solver": diffrax.Tsit5()}
    flash = pc.Step(0.01, 0.02)
    levels = np.arange(1, 4 if quick else 9)
    models = cortex(1, 0.017), cortex(len(levels), 0.02)
    one, deep = (pc.simulate(model, flash, **options) for model in models)
    frequency, decay = ringing(np.asarray(one["y1.state"])[200::10], 0.01)
    print(f"One level rings at {frequency:.3f} Hz, and decays at {decay:.3f}/s.")

    waves = np.stack([deep[f"y{level}.state"] for level in levels])
    waves /= abs(waves).max(axis=1, keepdims=True)
    with pc.plot.styled():
        figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4))
        ms, y = 1000 * one.ts, one["y1.state"]
        left.plot(ms, y, label=f"y, at {frequency:.3f} Hz")
        envelope = y.max() * np.exp(-decay * (one.ts - one.ts[y.argmax()]))
        left.plot(ms, envelope, "--", color=pc.plot.GREY, lw=1, label=f"decay at {decay:.3f}/s")
        left.set(title="One level after a 10 ms flash, τ = 17 ms", ylabel="State / flash")
        left.legend()
        mesh = right.pcolormesh(ms, levels, waves, cmap="RdBu_r", vmin=-1, vmax=1)
        right.set(title=f"{len(levels)} levels, τ = 20 ms: the waves travel up", ylabel="Level")
        figure.colorbar(mesh, label="State / that level's peak")
        plt.setp([left, right], xlabel="Time (ms)", xlim=(0, 800))
        figure.savefig("alpha_rhythm.png", dpi=120)
    return frequency, decay, deep


if __name__ == "__main__":
    main()
