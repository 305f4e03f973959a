"""Whether a column's learned inhibition deletes the spikes that say least."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often, mean
from pcdyn.studies.protocols.column_protocol import ORIENTATIONS, ColumnProtocol, experiment
from pcdyn.studies.protocols.figures import dots, entitle, mark_level, panels

MIN_OSI = 0.3
CONDITIONS = {"Learned\ninhibition": "", "Without": "_without", "Random\ndeletion": "_random"}

CRITERIA = (
    Criterion(
        "A1",
        "Simple cells become tuned: their median orientation selectivity index (OSI) is at least "
        f"{MIN_OSI}, and above the untrained one.",
        lambda run: (run["osi"] or 0) >= MIN_OSI and run["osi"] > (run["osi_untrained"] or 0),
        published="fails",
        numbers={"OSI": "osi", "Untrained": "osi_untrained"},
    ),
    Criterion(
        "A2",
        "Learned inhibition keeps at most 0.9 of the simple-cell spikes.",
        lambda run: run["kept"] is not None and run["kept"] <= 0.9,
        published="passes",
        numbers={"Share kept": "kept"},
    ),
    Criterion(
        "A3",
        "The spikes that inhibition keeps tell orientation better than as many kept at random.",
        lambda run: run["decoding"] > run["decoding_random"],
        published="passes",
        numbers={"Accuracy": "decoding", "With random deletion": "decoding_random"},
    ),
)


def column_study(seed: int, **settings: Any) -> Run:
    """Train a column in two phases, and test it under three conditions."""
    shared = experiment(seed, **settings)
    outcome, column = shared.outcome, shared.trained
    if shared.protocol.neuron == "lif":
        kernels = np.asarray(column.kernels("input_simple"))
    else:
        first_position = np.asarray(column.weights("input_simple"))[:16]
        kernels = first_position.reshape(16, 16, 16, 2)[:, :7, :7]
    mismatch = abs(outcome["spikes_random"] / outcome["spikes"] - 1) if outcome["spikes"] else None
    details = outcome["details"] | {"kernels": kernels}
    return outcome | {"mismatch": mismatch, "details": details}


def _answer(runs: Sequence[Run]) -> str:
    return (
        f"Learned inhibition keeps {mean(runs, 'kept', '.0%')} of the simple cells' spikes. "
        f"Orientation is read from them with {mean(runs, 'decoding', '.0%')} accuracy, against "
        f"{mean(runs, 'decoding_without', '.0%')} from all spikes and "
        f"{mean(runs, 'decoding_random', '.0%')} from as many kept at random. The cells become "
        f"tuned {how_often(runs, CRITERIA[0])}: their orientation selectivity index goes from "
        f"{mean(runs, 'osi_untrained')} to {mean(runs, 'osi')}, and {MIN_OSI} is needed."
    )


def osi_panel(
    ax: Axes, runs: Sequence[Run], keys: dict[str, str], *colours: str, criterion: str = "A1"
) -> None:
    """Median OSIs, against the level that the criterion asks for."""
    dots(ax, runs, keys, *colours, ylabel="Median selectivity (OSI)")
    mark_level(ax, MIN_OSI, f"needed for {criterion}")
    ax.set_ylim(bottom=0)


def _figure(runs: Sequence[Run]) -> Figure:
    details = runs[0]["details"]
    figure, axes = panels("abc;dee", 5.4)
    colours = (BLUE, ORANGE, GREY)
    spikes = {x: [run[f"spikes{end}"] / 1000 for run in runs] for x, end in CONDITIONS.items()}
    pc.plot.per_seed(spikes, axes["a"], colours=colours)
    axes["a"].set(ylabel="Simple-cell spikes (thousands)", ylim=0)
    decoding = {label: f"decoding{end}" for label, end in CONDITIONS.items()}
    dots(axes["b"], runs, decoding, *colours, ylabel="Accuracy (share of trials)")
    mark_level(axes["b"], 1 / ORIENTATIONS, "chance")
    axes["b"].set_ylim(0, 1.03)
    osi_panel(axes["c"], runs, {"Untrained": "osi_untrained", "Trained": "osi"}, GREY, ORANGE)
    pc.plot.kernels(details["kernels"], axes["d"], label="ON − OFF weight (model units)")
    pc.plot.tuning(details["tuning"], axes["e"])
    entitle(axes, "Spikes", "Decoding", "Selectivity", "Learned input kernels", "Tuning")
    return figure


def _study(published: Sequence[str | None], limits: Sequence[str], **fields: Any) -> Study:
    labels = {
        "kept": "Share of simple-cell spikes kept",
        "decoding": "Decoding accuracy, with learned inhibition",
        "decoding_without": "Decoding accuracy, without it",
        "decoding_random": "Decoding accuracy, with random deletion",
        "osi": "Median orientation selectivity index (OSI)",
        "osi_untrained": "Median OSI, untrained",
        "spikes_without": "Simple-cell spikes without inhibition",
        "mismatch": "Relative mismatch of the random control's count",
    }
    figures = dict(zip(labels, published, strict=False))
    return Study(
        run=column_study,
        answer=_answer,
        measures=[Measure(key, label, figures.get(key)) for key, label in labels.items()],
        criteria=CRITERIA,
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
        **fields,
    )


_LIF_LIMITS = (
    "The published random control kept too many spikes, because deleting a spike also lifts local "
    "inhibition. Ours matches the count within 2 %, which lowers its decoding.",
    "A bar at a multiple of 45° reaches a whole line of pixels in one step, and drives LIF cells "
    "harder. A zigzag in the tuning curves comes from that grid.",
)

COLUMN_LIF = _study(
    name="column-lif",
    title="A leaky integrate-and-fire (LIF) column on drifting bars",
    question="Does learned inhibition delete spikes while it keeps what they say about "
    "orientation, and do simple cells become tuned?",
    settings=asdict(ColumnProtocol()),
    published=("0.51–0.52", "0.89", "0.89", "0.48 (unmatched)", "0.10–0.12", "0.05"),
    limits=_LIF_LIMITS,
)
COLUMN_SEGMENTS = _study(
    name="column-segments",
    title="A LIF column on short segments",
    question="Do short bars at random places, with four times the training, give the tuning that "
    "long bars do not?",
    settings=asdict(ColumnProtocol(length=8.0, phase1=2400)),
    published=("0.56–0.58", "0.61", "0.64", "0.40 (unmatched)", "0.06–0.09"),
    limits=_LIF_LIMITS,
)
COLUMN_IZHIKEVICH = _study(
    name="column-izhikevich",
    title="An Izhikevich column on drifting bars",
    question="Does inhibition delete spikes and keep what they say with Izhikevich neurons too, "
    "which have current synapses and no shared kernels?",
    settings=asdict(ColumnProtocol("izhikevich")),
    published=("0.28–0.30", "0.68", "0.73", "0.28", "0.05", "0.05", "35,485 (one seed)"),
    limits=("The random control thins the counts after the run, so no cell feels the deletion.",),
    group="izhikevich-column",
)
