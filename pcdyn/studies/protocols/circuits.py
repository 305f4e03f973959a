"""Whether inhibition learns to suppress the most predictable neuron most."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_mean, yes_or_no
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol
from pcdyn.studies.protocols.common import MS_PER_SECOND
from pcdyn.studies.protocols.figures import make_panels, set_titles

_RECORD_EVERY_MS = 50.0
_TEST_SAMPLES = 35  # Of 1 s each.
_TRAINING_STREAM = 1
_TEST_STREAM = 2


def circuit_study(seed: int, *, test_samples: int, **settings: Any) -> Run:
    """Train the circuit, then count the targets' spikes with and without its inhibition.

    The test shows `test_samples` new samples once. The other settings are `CircuitProtocol`'s.
    """
    protocol = CircuitProtocol(**settings)
    circuit = protocol.circuit()
    training = protocol.run(
        circuit, [seed, _TRAINING_STREAM], record="inhibition.weight", every=_RECORD_EVERY_MS
    )
    ts = np.asarray(training.ts)
    weights_mv = np.asarray(training["inhibition.weight"]) / protocol.weight_per_mv

    if protocol.neuron == "lif":
        learned_weights = weights_mv[-1]
    else:
        # Between Izhikevich cells the weights keep fluctuating, so one instant says little.
        in_last_epoch = ts > ts[-1] - protocol.epoch
        learned_weights = weights_mv[in_last_epoch].mean(axis=0)

    test = replace(protocol, samples=test_samples, epochs=1)

    def count_target_spikes(tested: pc.Circuit) -> np.ndarray:
        result = test.run(tested, [seed, _TEST_STREAM], record="targets.spikes", every=test.epoch)
        return np.asarray(result["targets.spikes"])[0]

    inhibited = count_target_spikes(circuit.learned(training.state).freeze())
    uninhibited = count_target_spikes(circuit.without("inhibition"))

    in_first_epoch = ts <= protocol.epoch
    return {
        "weights": learned_weights,
        "final_weights": weights_mv[-1],
        "suppression": 1 - inhibited / uninhibited,
        "details": {
            "ts": ts[in_first_epoch],
            "weights": weights_mv[in_first_epoch],
            "fractions": protocol.fractions,
        },
    }


def _measure_each_target(key: str, label: str, published: Sequence[str]) -> list[Measure]:
    """A measure for each item of a list that has one for each target."""
    return [
        Measure(key, f"{label}, target {index + 1}", published=figure, index=index)
        for index, figure in enumerate(published)
    ]


def _falls_across_targets(
    name: str, key: str, quantity: str, unit: str, published: str | None = None
) -> Criterion:
    """The criterion that the list under `key` falls. `quantity` begins its statement."""

    def falls(run: Run) -> bool:
        values = run[key]
        return None not in values and all(one > following for one, following in pairwise(values))

    heading = quantity.removeprefix("The ").capitalize()
    return Criterion(
        name,
        f"{quantity} falls from the first target, which copies most, to the last.",
        falls,
        published=published,
        numbers={f"{heading} ({unit}), by target": key},
    )


_SUPPRESSION_FALLS = _falls_across_targets(
    "C1", "suppression", "Suppression", unit="share of spikes deleted"
)


def _answer(runs: Sequence[Run]) -> str:
    first_deleted = format_mean(runs, "suppression", ".0%", index=0)
    last_deleted = format_mean(runs, "suppression", ".0%", index=-1)
    fractions = runs[0]["details"]["fractions"]
    return (
        f"{yes_or_no(runs, _SUPPRESSION_FALLS)}. Inhibition deletes {first_deleted} of the spikes "
        f"of the neuron whose input is {_percent(fractions[0])} copies, and {last_deleted} of "
        f"those of the neuron with {_percent(fractions[-1])}."
    )


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g} %"


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = make_panels("abc", height=2.9, width_ratios=(2, 1, 1))

    pc.plot.weights(details["ts"], details["weights"], axes["a"])
    axes["a"].legend(
        axes["a"].lines,
        [f"{_percent(fraction)} copies" for fraction in details["fractions"]],
        loc="lower right",
        ncols=3,
        columnspacing=1,
        handlelength=1,
        handletextpad=0.4,
    )
    axes["a"].set(ylabel="Weight (mV)", xlim=(0, details["ts"][-1] / MS_PER_SECOND))

    _plot_by_target(axes["b"], runs, "weights", ylabel="Weight (mV)")
    _plot_by_target(axes["c"], runs, "suppression", ylabel="Share of spikes deleted")

    top_weight = max(axes["a"].get_ylim()[1], axes["b"].get_ylim()[1])
    axes["a"].set_ylim(0, top_weight)
    axes["b"].set_ylim(0, top_weight)

    set_titles(axes, a="Learning", b="Learned weights", c="Spikes deleted")
    return figure


def _plot_by_target(ax: Axes, runs: Sequence[Run], key: str, ylabel: str) -> None:
    """A column of dots for each target: its item of the list under `key`, in each seed."""
    values = {}
    for target, fraction in enumerate(runs[0]["details"]["fractions"]):
        values[_percent(fraction)] = [run[key][target] for run in runs]

    pc.plot.per_seed(values, ax)
    ax.set(xlabel="Events that are copies", ylabel=ylabel, ylim=0)


_FIXED_LAG_LIMIT = "Copies come at one fixed lag, which is the easiest prediction to learn."

CIRCUIT_LIF = Study(
    name="circuit-lif",
    title="Four leaky integrate-and-fire (LIF) neurons",
    question="One neuron inhibits three whose inputs copy its own, to different degrees. Does the "
    "rule of Predictive Coding Light (PCL) learn to suppress the most predictable one most?",
    answer=_answer,
    run=circuit_study,
    settings=asdict(CircuitProtocol()) | {"test_samples": _TEST_SAMPLES},
    measures=(
        *_measure_each_target("weights", "Final weight (mV)", published=("38.1", "23.9", "15.2")),
        *_measure_each_target("suppression", "Suppression", published=("0.69", "0.48", "0.32")),
    ),
    criteria=(
        _SUPPRESSION_FALLS,
        _falls_across_targets("C2", "weights", "The final weight", unit="mV"),
    ),
    figure=_figure,
    caption="(a) The three weights in the first epoch of the first seed. (b) The final weights and "
    "(c) the share of spikes that they delete on new samples. Dots are seeds, and bars means.",
    limits=(
        _FIXED_LAG_LIMIT,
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
    settings=asdict(CircuitProtocol("izhikevich")) | {"test_samples": _TEST_SAMPLES},
    measures=(
        *_measure_each_target(
            "weights", "Averaged weight (mV)", published=("22.0", "18.8", "16.0")
        ),
        *_measure_each_target("suppression", "Suppression", published=("0.39", "0.18", "0.10")),
    ),
    criteria=(
        _SUPPRESSION_FALLS,
        _falls_across_targets(
            "C2",
            "weights",
            "The weight averaged over the last epoch",
            unit="mV",
            published="holds in 3 of 3",
        ),
        _falls_across_targets(
            "C3",
            "final_weights",
            "The weight at the last instant",
            unit="mV",
            published="holds in 2 of 3",
        ),
    ),
    figure=_figure,
    caption="(a) The three weights in the first epoch of the first seed. (b) Their averages over "
    "the last epoch, and (c) the share of spikes deleted on new samples. Dots are seeds, and bars "
    "means.",
    limits=(
        _FIXED_LAG_LIMIT,
        "Weights are given in the mV of a LIF cell, through a calibration at this time step.",
        "The weights never stop fluctuating, so their order at one instant is partly chance.",
    ),
)
