"""Inhibition learns to make prediction-error neurons (Hertäg and Sprekeler 2020, eLife 9:e57541).

Time is in ms, and rates and inputs are in Hz. All cells are rate units. Vision excites the somata
of 70 pyramidal cells, and the PV and SOM interneurons. A motor prediction excites the pyramidal
dendrites and the VIP interneurons. In training, vision comes with a matching prediction or with
none, and inhibition learns to hold the pyramidal cells at their baseline. Afterwards they respond
only to a prediction that vision does not meet.

The numbers are those of the authors' program for their Figure 6, whose rules are local. Here there
is no noise, a step is 1 ms, and the currents that a rule reads are smoothed over 2 ms. A rate is
the positive part of v, where the authors hold the rate itself at 0.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

SIZES = {"pyramidal": 70, "pv": 10, "som": 10, "vip": 10}
BASELINE = 1.25  # The rate that the pyramidal cells learn to keep.
STRONGEST = 7.0  # The largest stimulus.
PHASE = 1000.0  # How long a stimulus lasts, and a pause.
TESTS = {"Match": (1, 1), "Prediction alone": (0, 1), "Vision alone": (1, 0)}


class Pyramidal(pc.AbstractNeuron):
    ports = ("soma", "dendrite")

    def initial_flow(self):
        return {"v": 0.0, "dendrite": 0.0}

    def vector_field(self, flow, current):
        reaches_calcium_spike = 0.31 * current["soma"] + 0.73 * current["dendrite"] > 28
        # Excess inhibition in the dendrite does not reach the soma.
        dendrite = jnp.maximum(current["dendrite"] + 7.0 * reaches_calcium_spike, 0)
        drive = 0.69 * current["soma"] + 0.27 * dendrite - 14
        return {"v": (drive - flow["v"]) / 60, "dendrite": (dendrite - flow["dendrite"]) / 2}

    def output(self, flow):
        return jnp.maximum(flow["v"], 0)


class Interneuron(pc.AbstractNeuron):
    """It keeps track of what the pyramidal cells give it, which has a port of its own."""

    ports = ("other", "local")

    def initial_flow(self):
        return {"v": 0.0, "excitation": 0.0}

    def vector_field(self, flow, current):
        return {
            "v": (current["other"] + current["local"] - flow["v"]) / 2,
            "excitation": (current["local"] - flow["excitation"]) / 2,
        }

    def output(self, flow):
        return jnp.maximum(flow["v"], 0)


class Homeostasis(pc.AbstractRule):
    """dw/dt = rate × (the target's variable `reads` − goal) × the source's output."""

    reads: str = eqx.field(static=True)
    goal: jax.Array = pc.parameter()
    rate: jax.Array = pc.parameter()

    def vector_field(self, synapse):
        excess = synapse.target[self.reads] - self.goal
        return {"change": self.rate * excess * synapse.source["output"]}


def network(speed=1, seed=0):
    """`speed` is a factor on the rates of the two slow rules."""
    rng = np.random.default_rng(seed)

    def connect(source, target, probability, total, **options):
        """Each target gets the same number of synapses, whose weights sum to about `total`."""
        n = round(probability * SIZES[source])
        return pc.Projection(
            source,
            target,
            weight=rng.uniform(0.5, 1.5, n * SIZES[target]) * total / n,
            sign=1 if source == "pyramidal" else -1,
            connectivity=pc.FixedInDegree(n, seed),
            synapse="graded",
            **options,
        )

    excite_pv = connect("pyramidal", "pv", 0.45, 2.5, port="local")
    cells = {name: Interneuron(size) for name, size in SIZES.items()}
    cells["pyramidal"] = Pyramidal(SIZES["pyramidal"])
    # A PV cell's goal is the excitation that it gets when all pyramidal cells are at baseline.
    weights = pc.Circuit(**cells, excite_pv=excite_pv).weights("excite_pv")
    at_baseline = BASELINE * weights.sum(axis=1, keepdims=True)

    onto_soma = Homeostasis("output", BASELINE, rate=3.5e-5)
    onto_dendrite = Homeostasis("dendrite", 0.007, rate=5e-6 * speed)
    # Too much excitation means that the pyramidal cells need more of this PV cell, not less.
    onto_pv = Homeostasis("excitation", at_baseline, rate=-1.6e-7 * speed)
    return pc.Circuit(
        **cells,
        excite_pv=excite_pv,
        excite_som=connect("pyramidal", "som", 0.35, 1.0, port="local"),
        excite_vip=connect("pyramidal", "vip", 0.1, 1.0, port="local"),
        recurrent=connect("pyramidal", "pyramidal", 0.1, 0.42, port="dendrite"),
        pv_soma=connect("pv", "pyramidal", 0.6, 1.75, port="soma", rule=onto_soma),
        som_dendrite=connect("som", "pyramidal", 0.55, 0.35, port="dendrite", rule=onto_dendrite),
        pv_pv=connect("pv", "pv", 0.5, 0.5),
        som_pv=connect("som", "pv", 0.6, 0.3, rule=onto_pv),
        vip_pv=connect("vip", "pv", 0.5, 0.6, rule=onto_pv),
        vip_som=connect("vip", "som", 0.5, 0.6),
        som_vip=connect("som", "vip", 0.45, 0.5),
    )


def present(circuit, stimuli, **options):
    """Run through rows of (vision, prediction), with a pause before each and after the last."""
    phases = np.zeros((2 * len(stimuli) + 1, 2))
    phases[1::2] = stimuli
    vision, prediction = phases.T
    onsets = PHASE * np.arange(len(phases))
    inputs = {
        "pyramidal.soma": pc.Sampled(onsets, 28 + vision),
        "pyramidal.dendrite": pc.Sampled(onsets, prediction),
        "pv": pc.Sampled(onsets, 2 + vision),
        "som": pc.Sampled(onsets, 2 + vision),
        "vip": pc.Sampled(onsets, 2 + prediction),
    }
    return pc.simulate(circuit, inputs, until=PHASE * len(phases), dt=1.0, **options)


def main(quick=False, seed=0):
    rng = np.random.default_rng(seed)
    n_stimuli, speed = (300, 10) if quick else (5400, 1)
    vision = rng.uniform(0, STRONGEST, n_stimuli)
    is_predicted = rng.random(n_stimuli) < 0.5
    circuit = network(speed, seed)
    training = present(circuit, np.column_stack([vision, vision * is_predicted]))

    tests = STRONGEST * np.array(list(TESTS.values()))
    options = {"record": "pyramidal.output", "every": 10.0}
    runs = {
        "Before training": present(circuit.freeze(), tests, **options),
        "After training": present(circuit.learned(training.state).freeze(), tests, **options),
    }

    with pc.plot.styled():
        figure, axes = plt.subplots(2, sharex=True, sharey=True, figsize=(7, 4.4))
        for ax, (title, run) in zip(axes, runs.items(), strict=True):
            rates = run["pyramidal.output"]
            ax.plot(run.ts / 1000, rates, color="C0", linewidth=0.4, alpha=0.4)
            ax.plot(run.ts / 1000, rates.mean(axis=1), color="black")
            ax.set(title=f"{title}: 70 pyramidal cells and their mean", ylabel="Rate (Hz)")
            for start in (1, 3, 5):
                ax.axvspan(start, start + 1, color="grey", alpha=0.15, linewidth=0)
        axes[1].set_xticks([1.5, 3.5, 5.5], [f"{name}\n(1 s)" for name in TESTS])
        figure.savefig("hertaeg.png", dpi=120)
    return training, *runs.values()


if __name__ == "__main__":
    main()
