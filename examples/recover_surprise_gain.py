"""Recover a known surprise gain from the weights that it produced, by gradient.

The gradient is exact with the spike times held fixed. A wrong gain also moves some spikes, which
makes the loss jagged. Learning here is slow enough for the trend to lead to the true gain. With
much faster learning, a fit can stop in a dip beside it.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

TRUE_GAIN, DT = 4.0, 0.1


def build(gain):
    return pc.Circuit(
        lead=pc.Izhikevich(1),
        targets=pc.Izhikevich(3),
        surprise=pc.Surprise("targets", gain=gain),
        inhibition=pc.Projection(
            "lead",
            "targets",
            sign=-1,
            weight=5.0,
            rule=pc.PCL(tau=7.0, w_max=243.0, rate=0.0005),
            modulator="surprise",
        ),
    )


def pulses(until):
    """The lead's train, which starts late and so surprises. The targets copy 90, 50 and 10 %."""
    random = np.random.default_rng(0)
    start = until / 3
    lead = random.uniform(start, until, round(until / 50))
    copied = random.random((3, lead.size)) < np.array([[0.9], [0.5], [0.1]])
    targets = np.where(copied, lead + 1, random.uniform(start, until, copied.shape))
    events = pc.Events(targets.ravel(), np.repeat(np.arange(3), lead.size), 3)
    return {"lead": pc.Pulses(lead, 1.0, 29.5), "targets": pc.Pulses(events, 1.0, 29.5)}


def main(quick=False):
    until = 1_000.0 if quick else 10_000.0
    inputs, ts = pulses(until), np.arange(50.0, until + 1, 50)

    def weights(circuit):
        run = pc.simulate(circuit, inputs, ts=ts, dt=DT, record="inhibition.weight")
        return run["inhibition.weight"]

    observed, guess = weights(build(TRUE_GAIN)), build(1.0)
    fit = pc.fit(guess, inputs, ts, {"inhibition.weight": observed}, free="surprise.gain", dt=DT)
    print(f"{fit}\n\nThe true gain is {TRUE_GAIN}.")

    with pc.plot.styled():
        figure, ax = plt.subplots(figsize=(7, 3.4))
        for label, values, style in [
            (f"observed, gain {TRUE_GAIN:g}", observed, {"color": "0.75", "linewidth": 5}),
            ("first guess, gain 1", weights(guess), {"color": "C1", "linestyle": ":"}),
            (f"fitted, gain {fit['surprise.gain']:.3f}", weights(fit.model), {"color": "C0"}),
        ]:
            ax.plot(ts / 1000, values, **style)[0].set_label(label)
        ax.set(xlabel="Time (s)", ylabel="Inhibitory weights")
        ax.legend()
        figure.savefig("recover_surprise_gain.png", dpi=120)
    return fit


if __name__ == "__main__":
    main()
