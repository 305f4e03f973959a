"""Whether feedback makes error units prefer short bars, in Rao and Ballard's model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, RaoBallard, Run, Study
from pcdyn.studies.protocols.answers import format_mean, how_often, yes_or_no
from pcdyn.studies.protocols.figures import (
    Condition,
    make_panels,
    mark_level,
    plot_conditions,
    set_titles,
    shade_span,
)
from pcdyn.studies.protocols.rao_ballard import MODULE_OFFSETS, MODULE_UNITS, VIEW_SHAPE, Images

_BAR_LENGTHS_PIXELS = np.arange(2, VIEW_SHAPE[1] + 1, 2)
_PLATEAU_PIXELS = 18  # The responses to longer bars form the plateau.
_MARGIN_PIXELS = 40  # Of background around a view, so that the filter sees no border.
_BACKGROUND_INTENSITY = 0.5
_BAR_INTENSITY = 0.0

_END_STOPPED_PERCENT = 50  # A unit is end-stopped if its index is above this.
_MIN_RISE_POINTS = 10  # By which feedback should raise the whole module's index.
_PUBLISHED_WITH_FEEDBACK = 28  # End-stopped units, in Rao and Ballard (1999).
_PUBLISHED_WITHOUT_FEEDBACK = 5

_FEEDBACK_PATHS = [f"cause.predict.{module}.weight" for module in range(len(MODULE_OFFSETS))]
_RELAXATION_TOLERANCE = 1e-6
_SHUFFLE_STREAM = 1

_PLOTTED_CONDITIONS = (
    Condition("Without feedback", "_without", BLUE),
    Condition("With feedback", "", ORANGE),
)


def bars(protocol: RaoBallard, thickness: int) -> Images:
    """A filtered view of a dark horizontal bar of each length, across the middle."""

    def from_middle(pixels: int) -> np.ndarray:
        """The distance of each row or column from the middle of the view and its margins."""
        padded = pixels + 2 * _MARGIN_PIXELS
        return abs(np.arange(padded) - (padded - 1) / 2)

    height, width = VIEW_SHAPE
    is_in_bar_rows = from_middle(height)[:, None] < thickness / 2
    is_in_bar_columns = from_middle(width) < _BAR_LENGTHS_PIXELS[:, None, None] / 2
    images = np.where(is_in_bar_rows & is_in_bar_columns, _BAR_INTENSITY, _BACKGROUND_INTENSITY)

    view = slice(_MARGIN_PIXELS, -_MARGIN_PIXELS)
    return protocol.filtered(images)[:, view, view]


def end_stopping_index(
    responses: Float[np.ndarray, "lengths *units"],
) -> Float[np.ndarray, " *units"]:
    """100 (peak − plateau) / peak, where the plateau is the mean response beyond 18 pixels."""
    plateau = responses[_BAR_LENGTHS_PIXELS > _PLATEAU_PIXELS].mean(axis=0)
    peak = responses.max(axis=0)
    return 100 * (1 - plateau / peak)


def end_stopping(seed: int, *, thickness: int, **settings: Any) -> Run:
    """Train the model, and show it bars with feedback, without, and with it shuffled.

    `thickness` is the bars', in pixels. The other settings are `RaoBallard`'s.
    """
    view_height = VIEW_SHAPE[0]
    if thickness not in range(2, view_height + 1, 2):
        raise pc.InputError(
            f"thickness must be 2, 4, … or {view_height} pixels, not {thickness!r}."
        )

    protocol = RaoBallard(**settings)
    trained = protocol.train(seed).model
    inputs = protocol.inputs(bars(protocol, thickness))

    # A row holds the feedback to one unit, so shuffling the rows sends it to the wrong units.
    learned = np.vstack([pc.parameters(trained)[path] for path in _FEEDBACK_PATHS])
    shuffled = np.random.default_rng([seed, _SHUFFLE_STREAM]).permutation(learned)
    feedback_by_suffix = {"": learned, "_without": 0 * learned, "_shuffled": shuffled}

    values = {}
    details = {"fields": protocol.fields(trained)}
    for suffix, feedback in feedback_by_suffix.items():
        errors = _central_errors(_with_feedback(trained, feedback), inputs)
        is_end_stopped = end_stopping_index(errors) > _END_STOPPED_PERCENT
        module_errors = np.linalg.norm(errors, axis=1)

        values[f"end_stopped{suffix}"] = int(np.count_nonzero(is_end_stopped))
        values[f"module_index{suffix}"] = float(end_stopping_index(module_errors))
        details[f"errors{suffix}"] = errors
    return values | {"details": details}


def _with_feedback(model: pc.Hierarchy, feedback: np.ndarray) -> pc.Hierarchy:
    """A copy of the model with other feedback weights, given for all modules in one matrix."""
    by_module = np.split(feedback, len(_FEEDBACK_PATHS))
    return pc.replace(model, dict(zip(_FEEDBACK_PATHS, by_module, strict=True)))


def _central_errors(
    model: pc.Hierarchy, inputs: dict[str, np.ndarray]
) -> Float[np.ndarray, "lengths units"]:
    """How far each unit of the central module rests from the top module's prediction of it."""
    at_rest = pc.relax(model, inputs, tolerance=_RELAXATION_TOLERANCE)
    precision_weighted = at_rest.errors["cause"]["centre"]
    variance = model.parts["cause"].sigma ** 2
    return np.asarray(abs(precision_weighted) * variance)


def _is_as_published(run: Run) -> bool:
    most_are_end_stopped = run["end_stopped"] > MODULE_UNITS / 2
    return most_are_end_stopped and run["end_stopped_without"] <= run["end_stopped"] / 2


_UNIT_COUNTS = {"Units with feedback": "end_stopped", "Without": "end_stopped_without"}
_AS_PUBLISHED = Criterion(
    "E1",
    "Most of the 32 units are end-stopped with feedback, and at most half as many without.",
    _is_as_published,
    published="holds",
    numbers=_UNIT_COUNTS,
)
_MORE_UNITS = Criterion(
    "E2",
    "More units are end-stopped with feedback than without.",
    lambda run: run["end_stopped"] > run["end_stopped_without"],
    published="holds",
    numbers=_UNIT_COUNTS,
)
_HIGHER_MODULE_INDEX = Criterion(
    "E3",
    "Feedback raises the end-stopping index of the 32 errors' size by at least "
    f"{_MIN_RISE_POINTS} points.",
    lambda run: run["module_index"] >= run["module_index_without"] + _MIN_RISE_POINTS,
    numbers={
        "Index with feedback (%)": "module_index",
        "Without (%)": "module_index_without",
        "Rise": lambda run: run["module_index"] - run["module_index_without"],
    },
)


def _answer(runs: Sequence[Run]) -> str:
    with_feedback = format_mean(runs, "end_stopped", ".1f")
    without_feedback = format_mean(runs, "end_stopped_without", ".1f")
    return (
        f"{yes_or_no(runs, _MORE_UNITS)}. Of {MODULE_UNITS} units, {with_feedback} prefer short "
        f"bars with feedback and {without_feedback} without, where {_PUBLISHED_WITH_FEEDBACK} and "
        f"{_PUBLISHED_WITHOUT_FEEDBACK} were published. An effect near that size appears "
        f"{how_often(runs, _AS_PUBLISHED)}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = make_panels("ab;cd", height=6.4)

    plot_conditions(axes["a"], runs, "end_stopped", _PLOTTED_CONDITIONS)
    mark_level(axes["a"], _PUBLISHED_WITH_FEEDBACK, "published, with feedback")
    mark_level(axes["a"], _PUBLISHED_WITHOUT_FEEDBACK, "published, without")
    axes["a"].set(ylabel=f"End-stopped units, of {MODULE_UNITS}", ylim=(0, MODULE_UNITS))

    _plot_length_tuning(axes["b"], runs)
    _plot_index_histograms(axes["c"], runs)

    fields = runs[0]["details"]["fields"]
    pc.plot.kernels(fields, axes["d"], columns=8, label="Predicted brightness")

    set_titles(
        axes, a="End-stopped units", b="The whole module", c="Each unit", d="Receptive fields"
    )
    return figure


def _errors_by_seed(
    runs: Sequence[Run], condition: Condition
) -> Float[np.ndarray, "seeds lengths units"]:
    return np.array([run["details"][f"errors{condition.suffix}"] for run in runs])


def _plot_length_tuning(ax: Axes, runs: Sequence[Run]) -> None:
    """The size of the whole module's errors against the bar's length, with a line for each seed."""
    for condition in _PLOTTED_CONDITIONS:
        sizes = np.linalg.norm(_errors_by_seed(runs, condition), axis=2).T  # [length, seed]
        relative = sizes / sizes.max(axis=0)
        lines = ax.plot(_BAR_LENGTHS_PIXELS, relative, color=condition.colour, linewidth=0.8)
        lines[0].set_label(condition.label)

    shade_span(ax, _PLATEAU_PIXELS, _BAR_LENGTHS_PIXELS[-1], label="Plateau")
    ax.set(xlabel="Bar length (pixels)", ylabel="Size of the 32 errors / peak", ylim=0)
    ax.legend(loc="lower left")


def _plot_index_histograms(ax: Axes, runs: Sequence[Run]) -> None:
    """How the end-stopping index is distributed over the units of all seeds."""
    bin_edges = range(0, 101, 10)
    for condition in _PLOTTED_CONDITIONS:
        by_seed = [end_stopping_index(errors) for errors in _errors_by_seed(runs, condition)]
        indices = np.concatenate(by_seed)
        ax.hist(indices, bin_edges, histtype="step", color=condition.colour, label=condition.label)

    ax.axvline(_END_STOPPED_PERCENT, color=GREY, linewidth=0.8, linestyle="--")
    ax.set(xlabel="End-stopping index (%)", ylabel="Units, over all seeds")
    ax.legend()


END_STOPPING = Study(
    name="end-stopping",
    title="End-stopping from feedback",
    question="In Rao and Ballard's model, trained on photographs, does feedback make error units "
    "respond less to long bars than to short ones?",
    run=end_stopping,
    settings=dataclasses.asdict(RaoBallard()) | {"thickness": 2},
    measures=(
        Measure("end_stopped", "End-stopped units of 32", str(_PUBLISHED_WITH_FEEDBACK)),
        Measure(
            "end_stopped_without", "The same, without feedback", str(_PUBLISHED_WITHOUT_FEEDBACK)
        ),
        Measure("end_stopped_shuffled", "The same, with feedback sent to the wrong units"),
        Measure("module_index", "End-stopping index of the 32 errors' size (%)"),
        Measure("module_index_without", "The same, without feedback (%)"),
        Measure("module_index_shuffled", "The same, with feedback sent to the wrong units (%)"),
    ),
    answer=_answer,
    criteria=(_AS_PUBLISHED, _MORE_UNITS, _HIGHER_MODULE_INDEX),
    figure=_figure,
    caption="The central module's errors, for dark horizontal bars. The index is 100 (peak − "
    "plateau) / peak, and a unit is end-stopped above 50. (a) Each dot is a seed, and each bar a "
    "mean. The published counts are Rao and Ballard's (1999). (b) Each line is a seed. (c) The "
    "dashed line is that threshold. (d) The patch that each of the first seed's units predicts, "
    "from dark (blue) to bright (red).",
    limits=(
        "Every seed learns from scikit-learn's two photographs, by danielbuechele and vultilion "
        "(CC BY 2.0). A linear model sees only their correlations, so photographs with more long "
        "horizontal contours may give more.",
        "The paper gives no filter widths, window or image scale. Its single patches are replaced "
        "by batches. The settings were chosen on seed 0.",
        "With Gaussian priors, any rotation of a module's units has the same energy. A rotation "
        "changes the counts, but not the size of the 32 errors together.",
        "A response is the magnitude of an error. Without feedback, the top module predicts 0.",
    ),
)
