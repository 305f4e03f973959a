"""Whether simple cells become tuned to orientation when they learn from photographs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import (
    Camera,
    Criterion,
    Measure,
    Run,
    Study,
    drifting_gratings,
    drifting_photographs,
)
from pcdyn.studies.protocols.answers import mean, whether
from pcdyn.studies.protocols.column_protocol import ORIENTATIONS
from pcdyn.studies.protocols.columns import MIN_OSI, osi_panel
from pcdyn.studies.protocols.figures import entitle, panels

_DT = 0.5


def natural_tuning(
    seed: int,
    *,
    sequences: int = 2400,
    input_speedup: float = 50.0,
    threshold: float = 0.08,
    speed: float = 0.13,
    blur: float = 1.0,
    surround: float | None = 2.0,
    period: float = 8.0,
    amplitude: float = 0.18,
    repeats: int = 20,
) -> Run:
    """Train the small LIF column's features on photographs, and test them with gratings."""
    camera = Camera(threshold=threshold, speed=speed)

    def present(column: pc.Circuit, events: pc.Events, count: int, **recording: Any) -> pc.Result:
        times = {"duration": count * camera.duration, "reset_every": camera.duration}
        return pc.simulate(column, {"input": events}, dt=_DT, **times, **recording)

    untrained = pc.column(seed=seed).without(*pc.PREDICTIVE)
    rate = "input_simple.rule.rate"
    untrained = pc.replace(untrained, {rate: input_speedup * pc.parameters(untrained)[rate]})
    photographs = drifting_photographs(
        sequences, camera, blur=blur, surround=surround, seed=[seed, 1]
    )
    trained = untrained.learned(present(untrained, photographs, sequences).state)

    # Each kernel keeps its own weights, and so its noise and its sparseness, in other places.
    kernels = np.asarray(trained.kernels("input_simple"))
    mixed = np.random.default_rng([seed, 2]).permuted(kernels.reshape(len(kernels), -1), axis=1)
    mixed = mixed.reshape(kernels.shape)
    weights = pc.parameters(pc.column(weights={"input_simple": mixed}))["input_simple.weight"]
    shuffled = pc.replace(trained, {"input_simple.weight": weights})

    labels = np.arange(ORIENTATIONS * repeats) % ORIENTATIONS
    angles = labels * np.pi / ORIENTATIONS
    faint, strong = (
        drifting_gratings(angles, camera, period=period, amplitude=x, seed=[seed, 3])
        for x in (amplitude, 2 * amplitude)
    )
    tests = {
        "": (trained, faint),
        "_untrained": (untrained, faint),
        "_shuffled": (shuffled, faint),
        "_strong": (trained, strong),
        "_strong_shuffled": (shuffled, strong),
    }
    found: dict[str, Any] = {}
    counts = {}
    for suffix, (column, gratings) in tests.items():
        recording = {"record": "simple.spikes", "every": camera.duration}
        run = present(column.freeze(), gratings, len(labels), **recording)
        counts[suffix] = np.asarray(run["simple.spikes"]).reshape(len(labels), -1)
        found[f"osi{suffix}"], responsive = pc.analysis.median_osi(counts[suffix], labels)
        found[f"responsive{suffix}"] = responsive / counts[suffix].shape[1]
    unrelated = np.random.default_rng([seed, 4]).permutation(labels)
    found["osi_chance"] = pc.analysis.median_osi(counts[""], unrelated)[0]
    tuning = pc.analysis.tuning_curves(counts[""], labels)
    return found | {"details": {"kernels": kernels, "shuffled": mixed, "tuning": tuning}}


def _exceeds(run: Run, control: str) -> bool:
    """A control without responsive cells shows nothing, so it is not counted as beaten."""
    return None not in (run["osi"], run[control]) and run["osi"] > run[control]


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("ab;cd", 6.0)
    keys = {"Untrained": "osi_untrained", "Shuffled": "osi_shuffled", "Trained": "osi"}
    osi_panel(axes["a"], runs, keys, GREY, BLUE, ORANGE, criterion="N1")
    pc.plot.tuning(details["tuning"], axes["b"])
    for letter, key in {"c": "kernels", "d": "shuffled"}.items():
        pc.plot.kernels(details[key], axes[letter], columns=6, label="ON − OFF weight (mV)")
    entitle(axes, "Selectivity", "Tuning", "Learned input kernels", "The same, shuffled")
    return figure


_CRITERIA = (
    Criterion(
        "N1",
        f"The median orientation selectivity index (OSI) is at least {MIN_OSI}.",
        lambda run: (run["osi"] or 0) >= MIN_OSI,
        numbers={"OSI": "osi"},
    ),
    Criterion(
        "N2",
        "The median OSI is above the untrained network's, and above that with shuffled kernels.",
        lambda run: _exceeds(run, "osi_untrained") and _exceeds(run, "osi_shuffled"),
        numbers={"OSI": "osi", "Untrained": "osi_untrained", "Shuffled": "osi_shuffled"},
    ),
    Criterion(
        "N3",
        "A share of at least 0.5 of the cells respond.",
        lambda run: run["responsive"] >= 0.5,
        numbers={"Share that respond": "responsive"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    return (
        f"{whether(runs, *_CRITERIA)}. The median orientation selectivity index is "
        f"{mean(runs, 'osi')} after learning, against {mean(runs, 'osi_untrained')} before and "
        f"{mean(runs, 'osi_shuffled')} with shuffled kernels, and "
        f"{mean(runs, 'responsive', '.0%')} of the cells respond."
    )


NATURAL_TUNING = Study(
    name="natural-tuning",
    title="Orientation tuning from photographs",
    question="Do simple cells become tuned to orientation when they learn from drifting "
    "photographs?",
    run=natural_tuning,
    settings=natural_tuning.__kwdefaults__ or {},
    measures=(
        Measure("osi", "Median OSI"),
        Measure("osi_untrained", "Median OSI, untrained"),
        Measure("osi_shuffled", "Median OSI, with shuffled kernels"),
        Measure("osi_chance", "Median OSI, with the gratings' labels shuffled"),
        Measure("osi_strong", "Median OSI at twice the contrast"),
        Measure("osi_strong_shuffled", "The same, with shuffled kernels"),
        Measure("responsive", "Share of cells that respond"),
        Measure("responsive_untrained", "The same, untrained"),
        Measure("responsive_shuffled", "The same, with shuffled kernels"),
    ),
    answer=_answer,
    criteria=_CRITERIA,
    figure=_figure,
    caption="(a) Each dot is a seed, and each bar a mean. (b) The first seed's simple cells (grey) "
    "and their mean (blue). (c) That seed's kernels, as ON minus OFF weights. "
    "(d) The control: each kernel's weights in a random order.",
    limits=(
        "Every seed learns from the same two photographs, through an ideal camera.",
        "The photographs pass a centre-surround filter first. In the pilot, the kernels were noisy "
        "without its blur, and mostly of one polarity without its surround.",
        "The criteria use faint gratings, which draw one or two spikes from a cell. Stronger ones "
        "drive every feature, and the OSI falls.",
        "Only the features are learned and tested, without the predictive inhibition.",
    ),
)
