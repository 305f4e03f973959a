"""Whether feedback makes error units prefer short bars, in Rao and Ballard's model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREY, ORANGE
from pcdyn.studies import Criterion, Measure, RaoBallard, Run, Study
from pcdyn.studies.protocols.answers import how_often, mean, whether
from pcdyn.studies.protocols.figures import dots, entitle, mark_level, panels
from pcdyn.studies.protocols.rao_ballard import VIEW, Images

LENGTHS = np.arange(2, 27, 2)
_PLATEAU = 18
_FEEDBACK = [f"cause.predict.{module}.weight" for module in range(3)]
_MARGIN = 40  # Pixels of background, so that the filter sees no border.

Curves = Float[np.ndarray, "lengths *units"]


def bars(protocol: RaoBallard, thickness: int) -> Images:
    """A filtered view of a dark horizontal bar of each length, across the middle."""
    y, x = (abs(np.arange(n + 2 * _MARGIN) - (n - 1) / 2 - _MARGIN) for n in VIEW)
    is_bar = (y[:, None] < thickness / 2) & (x < LENGTHS[:, None, None] / 2)
    return protocol.filtered(0.5 - 0.5 * is_bar)[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


def end_stopping_index(curves: Curves) -> Float[np.ndarray, " *units"]:
    """100 (peak − plateau) / peak, where the plateau is the mean beyond 18 pixels."""
    return 100 * (1 - curves[LENGTHS > _PLATEAU].mean(axis=0) / curves.max(axis=0))


def end_stopping(seed: int, *, thickness: int, **settings: Any) -> Run:
    """Train the model, and show it bars with feedback, without, and with it shuffled."""
    if thickness not in range(2, VIEW[0] + 1, 2):
        raise pc.InputError(f"thickness must be 2, 4, … or {VIEW[0]} pixels, not {thickness!r}.")
    protocol = RaoBallard(**settings)
    trained, inputs = protocol.train(seed).model, protocol.inputs(bars(protocol, thickness))
    learned = np.vstack([pc.parameters(trained)[path] for path in _FEEDBACK])
    shuffled = np.random.default_rng([seed, 1]).permutation(learned)
    found, details = {}, {"fields": protocol.fields(trained)}
    for suffix, weight in {"": learned, "_without": 0 * learned, "_shuffled": shuffled}.items():
        model = pc.replace(trained, dict(zip(_FEEDBACK, np.split(weight, 3), strict=True)))
        weighted = pc.relax(model, inputs, tolerance=1e-6).errors["cause"]["centre"]
        errors = np.asarray(abs(weighted) * model.parts["cause"].sigma ** 2)
        found[f"end_stopped{suffix}"] = int(np.sum(end_stopping_index(errors) > 50))
        found[f"module_index{suffix}"] = float(end_stopping_index(np.linalg.norm(errors, axis=1)))
        details[f"errors{suffix}"] = errors
    return found | {"details": details}


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = panels("ab;cd", 6.4)
    conditions = {"Without feedback": "_without", "With feedback": ""}
    counts = {label: f"end_stopped{suffix}" for label, suffix in conditions.items()}
    dots(axes["a"], runs, counts, BLUE, ORANGE)
    mark_level(axes["a"], 28, "published, with feedback")
    mark_level(axes["a"], 5, "published, without")
    axes["a"].set(ylabel="End-stopped units, of 32", ylim=(0, 32))
    for (label, suffix), colour in zip(conditions.items(), (BLUE, ORANGE), strict=True):
        errors = np.array([run["details"][f"errors{suffix}"] for run in runs])
        sizes = np.linalg.norm(errors, axis=2).T
        axes["b"].plot(LENGTHS, sizes / sizes.max(axis=0), color=colour, lw=0.8)[0].set_label(label)
        indices = np.concatenate([end_stopping_index(curves) for curves in errors])
        axes["c"].hist(indices, range(0, 101, 10), histtype="step", color=colour, label=label)
    axes["b"].axvspan(_PLATEAU, LENGTHS[-1], color=GREY, alpha=0.12, linewidth=0, label="Plateau")
    axes["b"].set(xlabel="Bar length (pixels)", ylabel="Size of the 32 errors / peak", ylim=0)
    axes["c"].axvline(50, color=GREY, linewidth=0.8, linestyle="--")
    axes["c"].set(xlabel="End-stopping index (%)", ylabel="Units, over all seeds")
    axes["b"].legend(loc="lower left")
    axes["c"].legend()
    pc.plot.kernels(
        runs[0]["details"]["fields"], axes["d"], columns=8, label="Predicted brightness"
    )
    entitle(axes, "End-stopped units", "The whole module", "Each unit", "Receptive fields")
    return figure


_COUNTS = {"Units with feedback": "end_stopped", "Without": "end_stopped_without"}
_CRITERIA = (
    Criterion(
        "E1",
        "Most of the 32 units are end-stopped with feedback, and at most half as many without.",
        lambda run: (
            run["end_stopped"] > 16 and 2 * run["end_stopped_without"] <= run["end_stopped"]
        ),
        "holds",
        numbers=_COUNTS,
    ),
    Criterion(
        "E2",
        "More units are end-stopped with feedback than without.",
        lambda run: run["end_stopped"] > run["end_stopped_without"],
        "holds",
        numbers=_COUNTS,
    ),
    Criterion(
        "E3",
        "Feedback raises the end-stopping index of the 32 errors' size by at least 10 points.",
        lambda run: run["module_index"] >= run["module_index_without"] + 10,
        numbers={
            "Index with feedback (%)": "module_index",
            "Without (%)": "module_index_without",
            "Rise": lambda run: run["module_index"] - run["module_index_without"],
        },
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    as_published, more, _ = _CRITERIA
    return (
        f"{whether(runs, more)}. Of 32 units, {mean(runs, 'end_stopped', '.1f')} prefer short bars "
        f"with feedback and {mean(runs, 'end_stopped_without', '.1f')} without, where 28 and 5 "
        f"were published. An effect near that size appears {how_often(runs, as_published)}."
    )


END_STOPPING = Study(
    name="end-stopping",
    title="End-stopping from feedback",
    question="In Rao and Ballard's model, trained on photographs, does feedback make error units "
    "respond less to long bars than to short ones?",
    run=end_stopping,
    settings=dataclasses.asdict(RaoBallard()) | {"thickness": 2},
    measures=(
        Measure("end_stopped", "End-stopped units of 32", "28"),
        Measure("end_stopped_without", "The same, without feedback", "5"),
        Measure("end_stopped_shuffled", "The same, with feedback sent to the wrong units"),
        Measure("module_index", "End-stopping index of the 32 errors' size (%)"),
        Measure("module_index_without", "The same, without feedback (%)"),
        Measure("module_index_shuffled", "The same, with feedback sent to the wrong units (%)"),
    ),
    answer=_answer,
    criteria=_CRITERIA,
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
