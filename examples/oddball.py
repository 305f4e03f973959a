"""A mismatch response from weights and a precision that adapt while tones play.

Times are in seconds. Each of ten tones has a channel. A context, which its prior holds near 1,
predicts them all: its weights learn how often each tone comes, and its σ how well that predicts.
One tone is always measured, in three roles:

- the deviant, with probability q among repeats of another tone;
- the standard, with the two tones swapped;
- one of many standards, each with probability q. It is as rare, but breaks no regularity.

The weights tell the first from the second. Only the precision tells it from the third.
"""

import diffrax
import jax
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

TONES, TRIALS, LENGTH, SAMPLES = 10, 2400, 0.2, 10


def listener():
    steady = pc.Gaussian(1.0, 0.01)
    context = pc.Massless(1e3, 0.25, TONES, predict=np.zeros(TONES), prior=steady, error_time=0.03)
    rates = {"context.predict.theta": 2e-3, "context.sigma": 4e-5}
    return pc.Hierarchy(context=context).adapting(rates)


def listen(block):
    """Play shuffled blocks of tones. Also gives the mean error around tone 0, once adapted."""
    blocks = np.random.default_rng(0).permuted(np.tile(block, (TRIALS // len(block), 1)), axis=1)
    tones = blocks.ravel()
    sound = pc.Sampled(LENGTH * np.arange(TRIALS), np.eye(TONES)[tones])
    options = {"until": TRIALS * LENGTH, "every": LENGTH / SAMPLES, "rtol": 1e-4}
    run = pc.simulate(listener(), sound, solver=diffrax.Tsit5(), **options)
    onsets = SAMPLES * (TRIALS // 2 + np.flatnonzero(tones[TRIALS // 2 : -2] == 0))
    around = onsets[:, None] + np.arange(-SAMPLES // 2, 2 * SAMPLES + 1)
    return run, np.asarray(run["context.error"])[around, 0].mean(axis=0)


@jax.enable_x64()
def main(quick=False):
    periods = [2, 4, 10] if quick else [2, 3, 4, 6, 10]
    roles = {
        "deviant": lambda n: [0] + [1] * (n - 1),
        "one of many standards": lambda n: list(range(n)),
        "standard": lambda n: [1] + [0] * (n - 1),
    }
    heard = {role: [listen(block(n)) for n in periods] for role, block in roles.items()}
    q = 1 / np.array(periods)
    ends = {role: np.array([x[3 * SAMPLES // 2] for _, x in heard[role]]) for role in roles}
    for rarity, mismatch in zip(q, ends["deviant"] - ends["one of many standards"], strict=True):
        print(f"q = {rarity:.2f}: deviant minus many standards = {mismatch:.1f}")

    with pc.plot.styled():
        figure, axes = plt.subplot_mosaic("wrg;srg", figsize=(11, 3.8))
        weight, wave, growth, sigma = (axes[key] for key in "wrgs")
        for (role, results), colour in zip(heard.items(), ("C1", "C2", "C0"), strict=True):
            run, average = results[-1]
            line = {"color": colour, "linewidth": 3 if role == "deviant" else 1}
            weight.plot(run.ts, run["context.predict.theta"][:, 0], **line)
            sigma.plot(run.ts, run["context.sigma"], **line)
            wave.plot(np.linspace(-500, 2000, len(average)) * LENGTH, average, color=colour)
            growth.plot(q, ends[role], "o-", color=colour, label=role)
        weight.set(title="What adapts, at q = 0.1", ylabel="The tone's weight")
        sigma.set(xlabel="Time (s)", ylabel="σ")
        wave.axvspan(0, 1000 * LENGTH, color=pc.plot.GREY, alpha=0.12, linewidth=0)
        wave.set(title="Mean response, at q = 0.1", xlabel="Time from the tone's onset (ms)")
        wave.set(ylabel="Error neuron, (tone − prediction) / σ²")
        growth.set(title="The mismatch grows with rarity", xlabel="Deviant probability q")
        growth.set(ylabel="Error neuron at the tone's end", ylim=0)
        growth.legend(title="The same tone as", title_fontsize=8)
        figure.savefig("oddball.png", dpi=120)
    return q, ends


if __name__ == "__main__":
    main()
