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
from pcdyn.studies.protocols.answers import format_mean, yes_or_no
from pcdyn.studies.protocols.columns import MIN_OSI, plot_osi, reaches_min_osi
from pcdyn.studies.protocols.common import keyword_defaults, orientation_angles, orientation_labels
from pcdyn.studies.protocols.figures import make_panels, set_titles
from pcdyn.studies.protocols.photograph_protocol import (
    STEP_MS,
    count_simple_spikes,
    with_faster_input,
    with_kernels,
)

_MIN_SHARE_RESPONSIVE = 0.5
_STRONG_CONTRAST = 2  # The amplitude of the strong gratings, over that of the faint ones.

_PHOTOGRAPH_STREAM = 1
_KERNEL_SHUFFLE_STREAM = 2
_GRATING_STREAM = 3
_LABEL_SHUFFLE_STREAM = 4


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
    """Train the small LIF column's features on photographs, and test them with gratings.

    Args:
        seed: Draws the first weights, the stimuli and the shuffled controls.
        sequences: How many drifting patches of photographs the column learns from.
        input_speedup: The factor on the learning rate of the simple cells' input weights.
        threshold: The change in log intensity at which the camera makes an event.
        speed: How fast the scenes drift, in pixels per ms.
        blur: The standard deviation of the photographs' blur, in pixels.
        surround: That of the local mean which is subtracted from them, or None.
        period: The gratings' period, in pixels.
        amplitude: The faint gratings' amplitude, in log intensity.
        repeats: The test sequences for each orientation.
    """
    camera = Camera(threshold=threshold, speed=speed)
    photographs = drifting_photographs(
        sequences, camera, blur=blur, surround=surround, seed=[seed, _PHOTOGRAPH_STREAM]
    )

    # A column without the predictive inhibition has only the first phase of training.
    untrained = pc.column(seed=seed).without(*pc.PREDICTIVE)
    untrained = with_faster_input(untrained, input_speedup)
    trained = pc.train_column(
        untrained,
        photographs,
        duration=sequences * camera.duration,
        reset_every=camera.duration,
        dt=STEP_MS,
    )

    kernels = np.asarray(trained.kernels("input_simple"))
    shuffled_kernels = _shuffle_each(kernels, np.random.default_rng([seed, _KERNEL_SHUFFLE_STREAM]))
    shuffled = with_kernels(trained, "input_simple", shuffled_kernels)

    labels = orientation_labels(repeats)

    def gratings(amplitude: float) -> pc.Events:
        angles = orientation_angles(labels)
        return drifting_gratings(
            angles, camera, period=period, amplitude=amplitude, seed=[seed, _GRATING_STREAM]
        )

    def count_spikes(column: pc.Circuit, events: pc.Events) -> np.ndarray:
        counts = count_simple_spikes(column.freeze(), events, len(labels), camera)
        return counts.reshape(len(labels), -1)  # [sequence, cell]

    faint = gratings(amplitude)
    strong = gratings(_STRONG_CONTRAST * amplitude)
    trained_counts = count_spikes(trained, faint)
    counts_by_suffix = {
        "": trained_counts,
        "_untrained": count_spikes(untrained, faint),
        "_shuffled": count_spikes(shuffled, faint),
        "_strong": count_spikes(trained, strong),
        "_strong_shuffled": count_spikes(shuffled, strong),
    }

    values: dict[str, Any] = {}
    for suffix, counts in counts_by_suffix.items():
        osi, responsive_cells = pc.analysis.median_osi(counts, labels)
        values[f"osi{suffix}"] = osi
        values[f"responsive{suffix}"] = responsive_cells / counts.shape[1]

    # With labels that are unrelated to the gratings, what is left of the OSI comes from noise.
    shuffled_labels = np.random.default_rng([seed, _LABEL_SHUFFLE_STREAM]).permutation(labels)
    values["osi_chance"], _ = pc.analysis.median_osi(trained_counts, shuffled_labels)

    details = {
        "kernels": kernels,
        "shuffled": shuffled_kernels,
        "tuning": pc.analysis.tuning_curves(trained_counts, labels),
    }
    return values | {"details": details}


def _shuffle_each(kernels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each kernel with its own weights, and so its noise and its sparseness, in other places."""
    flattened = kernels.reshape(len(kernels), -1)
    return rng.permuted(flattened, axis=1).reshape(kernels.shape)


def _osi_exceeds(run: Run, control_key: str) -> bool:
    """Whether the OSI is above a control's. One without responsive cells shows nothing."""
    if run["osi"] is None or run[control_key] is None:
        return False
    return run["osi"] > run[control_key]


_CRITERIA = (
    Criterion(
        "N1",
        f"The median orientation selectivity index (OSI) is at least {MIN_OSI}.",
        reaches_min_osi,
        numbers={"OSI": "osi"},
    ),
    Criterion(
        "N2",
        "The median OSI is above the untrained network's, and above that with shuffled kernels.",
        lambda run: _osi_exceeds(run, "osi_untrained") and _osi_exceeds(run, "osi_shuffled"),
        numbers={"OSI": "osi", "Untrained": "osi_untrained", "Shuffled": "osi_shuffled"},
    ),
    Criterion(
        "N3",
        f"A share of at least {_MIN_SHARE_RESPONSIVE} of the cells respond.",
        lambda run: run["responsive"] >= _MIN_SHARE_RESPONSIVE,
        numbers={"Share that respond": "responsive"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    return (
        f"{yes_or_no(runs, *_CRITERIA)}. The median orientation selectivity index is "
        f"{format_mean(runs, 'osi')} after learning, against {format_mean(runs, 'osi_untrained')} "
        f"before and {format_mean(runs, 'osi_shuffled')} with shuffled kernels, and "
        f"{format_mean(runs, 'responsive', '.0%')} of the cells respond."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = make_panels("ab;cd", height=6.0)

    osi_keys = {"Untrained": "osi_untrained", "Shuffled": "osi_shuffled", "Trained": "osi"}
    plot_osi(axes["a"], runs, osi_keys, colours=(GREY, BLUE, ORANGE), criterion_name="N1")
    pc.plot.tuning(details["tuning"], axes["b"])
    pc.plot.kernels(details["kernels"], axes["c"], columns=6, label="ON − OFF weight (mV)")
    pc.plot.kernels(details["shuffled"], axes["d"], columns=6, label="ON − OFF weight (mV)")

    set_titles(axes, a="Selectivity", b="Tuning", c="Learned input kernels", d="The same, shuffled")
    return figure


NATURAL_TUNING = Study(
    name="natural-tuning",
    title="Orientation tuning from photographs",
    question="Do simple cells become tuned to orientation when they learn from drifting "
    "photographs?",
    run=natural_tuning,
    settings=keyword_defaults(natural_tuning),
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
