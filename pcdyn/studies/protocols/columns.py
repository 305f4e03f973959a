"""Whether a column's learned inhibition deletes the spikes that say least."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_mean, how_often
from pcdyn.studies.protocols.column_protocol import (
    ColumnExperiment,
    ColumnProtocol,
    shared_experiment,
)
from pcdyn.studies.protocols.common import FIELD_SIDE, ORIENTATIONS
from pcdyn.studies.protocols.figures import (
    Condition,
    make_panels,
    mark_level,
    plot_conditions,
    plot_seeds,
    set_titles,
)

MIN_OSI = 0.3
"""The median orientation selectivity index from which cells count as tuned."""

MAX_SHARE_KEPT = 0.9
"""The largest share of the simple cells' spikes that an effective inhibition may leave."""

CONDITIONS = (
    Condition("Learned\ninhibition", "", BLUE),
    Condition("Without", "_without", ORANGE),
    Condition("Random\ndeletion", "_random", GREY),
)

_SIMPLE_FEATURES = 16  # Simple cells at each position of the small column.
_INPUT_SHAPE = (16, 16, 2)  # Its (y, x, ON/OFF).


def column_study(seed: int, **settings: Any) -> Run:
    """Train a column in two phases, and test it under the three `CONDITIONS`.

    The settings are `ColumnProtocol`'s. The run has the keys of `ColumnExperiment.evaluate`, and
    "mismatch": by what share the random control misses the spike count that it should match.
    """
    experiment = shared_experiment(seed, **settings)
    evaluation = experiment.evaluation

    mismatch = None
    if evaluation["spikes"]:
        mismatch = abs(evaluation["spikes_random"] / evaluation["spikes"] - 1)

    details = evaluation["details"] | {"kernels": _input_kernels(experiment)}
    return evaluation | {"mismatch": mismatch, "details": details}


def _input_kernels(experiment: ColumnExperiment) -> Float[np.ndarray, "features y x 2"]:
    """The learned input weights of the simple cells at one position."""
    column = experiment.trained
    if experiment.protocol.neuron == "lif":
        return np.asarray(column.kernels("input_simple"))

    # Izhikevich cells share no kernels. Take the first position's, in the top left corner.
    first_position = np.asarray(column.weights("input_simple"))[:_SIMPLE_FEATURES]
    over_sensor = first_position.reshape(_SIMPLE_FEATURES, *_INPUT_SHAPE)
    return over_sensor[:, :FIELD_SIDE, :FIELD_SIDE]


def reaches_min_osi(run: Run) -> bool:
    """Whether a run's "osi" is at least `MIN_OSI`. It is None if no cell responds."""
    return run["osi"] is not None and run["osi"] >= MIN_OSI


_BECOMES_TUNED = Criterion(
    "A1",
    "Simple cells become tuned: their median orientation selectivity index (OSI) is at least "
    f"{MIN_OSI}, and above the untrained one.",
    lambda run: reaches_min_osi(run) and run["osi"] > (run["osi_untrained"] or 0),
    published="fails",
    numbers={"OSI": "osi", "Untrained": "osi_untrained"},
)
_DELETES_SPIKES = Criterion(
    "A2",
    f"Learned inhibition keeps at most {MAX_SHARE_KEPT} of the simple-cell spikes.",
    lambda run: run["kept"] is not None and run["kept"] <= MAX_SHARE_KEPT,
    published="passes",
    numbers={"Share kept": "kept"},
)
_KEEPS_INFORMATION = Criterion(
    "A3",
    "The spikes that inhibition keeps tell orientation better than as many kept at random.",
    lambda run: run["decoding"] > run["decoding_random"],
    published="passes",
    numbers={"Accuracy": "decoding", "With random deletion": "decoding_random"},
)
COLUMN_CRITERIA = (_BECOMES_TUNED, _DELETES_SPIKES, _KEEPS_INFORMATION)


def _answer(runs: Sequence[Run]) -> str:
    def percent(key: str) -> str:
        return format_mean(runs, key, ".0%")

    return (
        f"Learned inhibition keeps {percent('kept')} of the simple cells' spikes. Orientation is "
        f"read from them with {percent('decoding')} accuracy, against "
        f"{percent('decoding_without')} from all spikes and {percent('decoding_random')} from as "
        f"many kept at random. The cells become tuned {how_often(runs, _BECOMES_TUNED)}: their "
        f"orientation selectivity index goes from {format_mean(runs, 'osi_untrained')} to "
        f"{format_mean(runs, 'osi')}, and {MIN_OSI} is needed."
    )


def plot_osi(
    ax: Axes,
    runs: Sequence[Run],
    keys: Mapping[str, str],
    colours: Sequence[str],
    criterion_name: str = "A1",
) -> None:
    """Median OSIs as in `plot_seeds`, against the level that the named criterion asks for."""
    plot_seeds(ax, runs, keys, colours)
    ax.set_ylabel("Median selectivity (OSI)")
    mark_level(ax, MIN_OSI, f"needed for {criterion_name}")
    ax.set_ylim(bottom=0)


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = make_panels("abc;dee", height=5.4)

    thousands = {}
    for condition in CONDITIONS:
        thousands[condition.label] = [run[f"spikes{condition.suffix}"] / 1000 for run in runs]
    pc.plot.per_seed(thousands, axes["a"], colours=[condition.colour for condition in CONDITIONS])
    axes["a"].set(ylabel="Simple-cell spikes (thousands)", ylim=0)

    plot_conditions(axes["b"], runs, "decoding", CONDITIONS)
    mark_level(axes["b"], 1 / ORIENTATIONS, "chance")
    axes["b"].set(ylabel="Accuracy (share of trials)", ylim=(0, 1.03))

    osi_keys = {"Untrained": "osi_untrained", "Trained": "osi"}
    plot_osi(axes["c"], runs, osi_keys, colours=(GREY, ORANGE))
    pc.plot.kernels(details["kernels"], axes["d"], label="ON − OFF weight (model units)")
    pc.plot.tuning(details["tuning"], axes["e"])

    set_titles(
        axes, a="Spikes", b="Decoding", c="Selectivity", d="Learned input kernels", e="Tuning"
    )
    return figure


_MEASURE_LABELS = {
    "kept": "Share of simple-cell spikes kept",
    "decoding": "Decoding accuracy, with learned inhibition",
    "decoding_without": "Decoding accuracy, without it",
    "decoding_random": "Decoding accuracy, with random deletion",
    "osi": "Median orientation selectivity index (OSI)",
    "osi_untrained": "Median OSI, untrained",
    "spikes_without": "Simple-cell spikes without inhibition",
    "mismatch": "Relative mismatch of the random control's count",
}


def _declare_study(
    *,
    name: str,
    title: str,
    question: str,
    protocol: ColumnProtocol,
    published: Mapping[str, str],
    limits: Sequence[str],
    group: str | None = None,
) -> Study:
    """A column study, with what all three have in common. `published` is by a measure's key."""
    measures = [Measure(key, label, published.get(key)) for key, label in _MEASURE_LABELS.items()]
    return Study(
        name=name,
        title=title,
        question=question,
        run=column_study,
        settings=asdict(protocol),
        group=group,
        answer=_answer,
        measures=measures,
        criteria=COLUMN_CRITERIA,
        figure=_figure,
        caption="(a to c) Dots are seeds, and bars means. (d) ON minus OFF weights of the "
        "simple features at one position in the first seed. (e) "
        "That seed's simple cells without the predictive inhibition (grey), and their mean (blue).",
        limits=(
            "Hand-set oriented kernels can miss the tuning criterion on bars too, as the study "
            "oriented-control tests. So missing it does not alone show that learning failed: "
            "compare the two OSIs.",
            *limits,
        ),
    )


_LIF_LIMITS = (
    "The published random control kept too many spikes, because deleting a spike also lifts local "
    "inhibition. Ours matches the count within 2 %, which lowers its decoding.",
    "A bar at a multiple of 45° reaches a whole line of pixels in one step, and drives LIF cells "
    "harder. A zigzag in the tuning curves comes from that grid.",
)

COLUMN_LIF = _declare_study(
    name="column-lif",
    title="A leaky integrate-and-fire (LIF) column on drifting bars",
    question="Does learned inhibition delete spikes while it keeps what they say about "
    "orientation, and do simple cells become tuned?",
    protocol=ColumnProtocol(),
    published={
        "kept": "0.51–0.52",
        "decoding": "0.89",
        "decoding_without": "0.89",
        "decoding_random": "0.48 (unmatched)",
        "osi": "0.10–0.12",
        "osi_untrained": "0.05",
    },
    limits=_LIF_LIMITS,
)
COLUMN_SEGMENTS = _declare_study(
    name="column-segments",
    title="A LIF column on short segments",
    question="Do short bars at random places, with four times the training, give the tuning that "
    "long bars do not?",
    protocol=ColumnProtocol(length=8.0, phase1=2400),
    published={
        "kept": "0.56–0.58",
        "decoding": "0.61",
        "decoding_without": "0.64",
        "decoding_random": "0.40 (unmatched)",
        "osi": "0.06–0.09",
    },
    limits=_LIF_LIMITS,
)
COLUMN_IZHIKEVICH = _declare_study(
    name="column-izhikevich",
    title="An Izhikevich column on drifting bars",
    question="Does inhibition delete spikes and keep what they say with Izhikevich neurons too, "
    "which have current synapses and no shared kernels?",
    protocol=ColumnProtocol("izhikevich"),
    published={
        "kept": "0.28–0.30",
        "decoding": "0.68",
        "decoding_without": "0.73",
        "decoding_random": "0.28",
        "osi": "0.05",
        "osi_untrained": "0.05",
        "spikes_without": "35,485 (one seed)",
    },
    limits=("The random control thins the counts after the run, so no cell feels the deletion.",),
    group="izhikevich-column",
)
