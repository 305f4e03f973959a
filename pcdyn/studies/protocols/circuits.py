"""Whether inhibition learns to suppress the most predictable neuron most."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import mean, whether
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol
from pcdyn.studies.protocols.figures import entitle, panels

_EVERY_MS = 50.0
_SHARE = "Share of spikes deleted"


def circuit_study(seed: int, *, test_samples: int, **settings: Any) -> Run:
    """Train the circuit, then count the targets' spikes on new samples, with and without it."""
    protocol = CircuitProtocol(**settings)
    circuit = protocol.circuit()
    training = protocol.run(circuit, [seed, 1], record="inhibition.weight", every=_EVERY_MS)
    ts, weights = np.asarray(training.ts), np.asarray(training["inhibition.weight"]) / protocol.unit

    test = replace(protocol, samples=test_samples, epochs=1)

    def spikes(circuit: pc.Circuit) -> np.ndarray:
        run = test.run(circuit, [seed, 2], record="targets.spikes", every=test.epoch)
        return np.asarray(run["targets.spikes"])[0]

    inhibited = spikes(circuit.learned(training.state).freeze())
    averaged = weights[ts > ts[-1] - protocol.epoch].mean(axis=0)
    shown = ts <= protocol.epoch
    return {
        "weights": weights[-1] if protocol.neuron == "lif" else averaged,
        "final_weights": weights[-1],
        "suppression": 1 - inhibited / spikes(circuit.without("inhibition")),
        "details": {"ts": ts[shown], "weights": weights[shown], "fractions": protocol.fractions},
    }


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("abc", 2.9, width_ratios=(2, 1, 1))
    labels = [f"{100 * fraction:g} %" for fraction in details["fractions"]]
    pc.plot.weights(details["ts"], details["weights"], axes["a"])
    tight = {"ncols": 3, "columnspacing": 1, "handlelength": 1, "handletextpad": 0.4}
    axes["a"].legend(axes["a"].lines, [f"{x} copies" for x in labels], loc="lower right", **tight)
    axes["a"].set(ylabel="Weight (mV)", xlim=(0, details["ts"][-1] / 1000))
    for letter, key, name in (("b", "weights", "Weight (mV)"), ("c", "suppression", _SHARE)):
        values = {label: [run[key][i] for run in runs] for i, label in enumerate(labels)}
        pc.plot.per_seed(values, axes[letter])
        axes[letter].set(xlabel="Events that are copies", ylabel=name, ylim=0)
    for letter in "ab":
        axes[letter].set_ylim(0, max(axes[either].get_ylim()[1] for either in "ab"))
    entitle(axes, "Learning", "Learned weights", "Spikes deleted")
    return figure


def _measures(key: str, label: str, *published: str) -> list[Measure]:
    return [Measure(key, f"{label}, target {i + 1}", x, i) for i, x in enumerate(published)]


def _in_order(name: str, key: str, what: str, unit: str, published: str | None = None) -> Criterion:
    return Criterion(
        name,
        f"{what} falls from the first target, which copies most, to the last.",
        lambda run: None not in run[key] and all(a > b for a, b in pairwise(run[key])),
        published,
        numbers={f"{what.removeprefix('The ').capitalize()} ({unit}), by target": key},
    )


_SUPPRESSION = _in_order("C1", "suppression", "Suppression", "share of spikes deleted")


def _answer(runs: Sequence[Run]) -> str:
    first, last = (mean(runs, "suppression", ".0%", index) for index in (0, -1))
    copied = runs[0]["details"]["fractions"]
    return (
        f"{whether(runs, _SUPPRESSION)}. Inhibition deletes {first} of the spikes of the neuron "
        f"whose input is {100 * copied[0]:g} % copies, and {last} of those of the neuron with "
        f"{100 * copied[-1]:g} %."
    )


_FIXED_LAG = "Copies come at one fixed lag, which is the easiest prediction to learn."

CIRCUIT_LIF = Study(
    name="circuit-lif",
    title="Four leaky integrate-and-fire (LIF) neurons",
    question="One neuron inhibits three whose inputs copy its own, to different degrees. Does the "
    "rule of Predictive Coding Light (PCL) learn to suppress the most predictable one most?",
    answer=_answer,
    run=circuit_study,
    settings=asdict(CircuitProtocol()) | {"test_samples": 35},
    measures=(
        *_measures("weights", "Final weight (mV)", "38.1", "23.9", "15.2"),
        *_measures("suppression", "Suppression", "0.69", "0.48", "0.32"),
    ),
    criteria=(
        _SUPPRESSION,
        _in_order("C2", "weights", "The final weight", "mV"),
    ),
    figure=_figure,
    caption="(a) The three weights in the first epoch of the first seed. (b) The final weights and "
    "(c) the share of spikes that they delete on new samples. Dots are seeds, and bars means.",
    limits=(
        _FIXED_LAG,
        "By default the weights are not normalised. The PCL authors' code rescales their sum, "
        "which the setting outgoing_total does here.",
    ),
)
CIRCUIT_IZHIKEVICH = Study(
    name="circuit-izhikevich",
    title="Four Izhikevich neurons",
    question="Does the most predictable of three neurons still get suppressed most, if they have "
    "their own spike dynamics and slow synapses?",
    answer=_answer,
    run=circuit_study,
    settings=asdict(CircuitProtocol("izhikevich")) | {"test_samples": 35},
    measures=(
        *_measures("weights", "Averaged weight (mV)", "22.0", "18.8", "16.0"),
        *_measures("suppression", "Suppression", "0.39", "0.18", "0.10"),
    ),
    criteria=(
        _SUPPRESSION,
        _in_order(
            "C2", "weights", "The weight averaged over the last epoch", "mV", "holds in 3 of 3"
        ),
        _in_order("C3", "final_weights", "The weight at the last instant", "mV", "holds in 2 of 3"),
    ),
    figure=_figure,
    caption="(a) The three weights in the first epoch of the first seed. (b) Their averages over "
    "the last epoch, and (c) the share of spikes deleted on new samples. Dots are seeds, and bars "
    "means.",
    limits=(
        _FIXED_LAG,
        "Weights are given in the mV of a LIF cell, through a calibration at this time step.",
        "The weights never stop fluctuating, so their order at one instant is partly chance.",
    ),
)
