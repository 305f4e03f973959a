"""What the learned inhibition saves and costs, beside controls.

A *condition* is the column as it is ("with"), or one of the controls. A *layer* is a population, or
all the neurons together.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

import pcdyn as pc
from pcdyn.camera.counting import Counts, without_input

ALL_CELLS = "all cells"
FOLDS = 5

LayerScores = dict[str, Any]
"""One layer's scores in one condition. `Encoding` lists them."""

Scores = dict[str, dict[str, LayerScores]]
"""By condition, and then by layer."""

IsCorrect = Bool[np.ndarray, " recordings"]

_MIN_TOLERANCE = 0.02  # How closely a random control matches a large count of spikes.
_Z_95 = 1.96  # A normal variable is within so many standard deviations 95 % of the time.

_HEADINGS = ["Condition", "Layer", "Spikes", "Deleted", "Decoding (range of folds)", "Points lost"]
_TITLES = {
    "with": "As saved",
    "without": "Without inhibition",
    "random_during": "Random, in the run",
    "random_after": "Random, afterwards",
}


class Scored(NamedTuple):
    """The scores, and whether all cells of the column as it is decode each recording rightly."""

    conditions: Scores
    correct: IsCorrect | None


def random_during(
    inhibited: Counts, uninhibited: Counts, target: str, run_thinned: Callable[[float], Counts]
) -> Counts:
    """The counts of a run that deletes, at random, as many spikes as the inhibition does.

    Args:
        inhibited: The counts with the inhibition.
        uninhibited: The counts without it.
        target: The population that it inhibits.
        run_thinned: Runs without it, and keeps each spike of `target` with this probability.
    """

    # The search tends to end on its latest run, which is then not repeated.
    @functools.lru_cache(maxsize=1)
    def counts_at(keep: float) -> Counts:
        return uninhibited if keep == 1 else run_thinned(keep)

    # If the inhibition adds spikes, there are none to delete.
    goal = int(min(inhibited[target].sum(), uninhibited[target].sum()))
    # A random count cannot be matched more closely than its own spread, which is about its root.
    relative_spread = max(goal, 1) ** -0.5
    keep = pc.analysis.matching_keep(
        lambda keep: counts_at(keep)[target].sum(),
        goal,
        tolerance=max(_MIN_TOLERANCE, relative_spread),
    )
    return counts_at(keep)


def random_after(inhibited: Counts, uninhibited: Counts) -> Counts:
    """The uninhibited counts, thinned by cell to the inhibited total of each recording."""
    thinned = {}
    for name, counts in without_input(uninhibited).items():
        thinned[name] = np.empty_like(counts)
        for number, recording_counts in enumerate(counts):
            total = min(recording_counts.sum(), inhibited[name][number].sum())
            kept = pc.analysis.thin(recording_counts, total, by="cell", seed=number)
            thinned[name][number] = kept
    return thinned


def score(conditions: dict[str, Counts], labels: Sequence[Any] | None) -> Scored:
    """Score each layer in each condition, and compare it with the condition "without", if any."""
    class_sizes = Counter(labels or ()).values()
    can_decode = len(class_sizes) > 1 and min(class_sizes) >= FOLDS

    scores: Scores = {}
    is_correct: dict[tuple[str, str], IsCorrect] = {}
    for condition, counts in conditions.items():
        scores[condition] = {}
        for layer, populations in _layers(counts).items():
            row = _unscored(spikes=sum(int(values.sum()) for values in populations))
            if can_decode:
                is_correct[condition, layer] = _add_decoding(row, populations, np.asarray(labels))
            scores[condition][layer] = row

    for layer, baseline in scores.get("without", {}).items():
        for condition in conditions.keys() - {"without"}:
            row = scores[condition][layer]
            _add_deletions(row, baseline)
            if can_decode:
                _add_cost(row, baseline, is_correct[condition, layer], is_correct["without", layer])
    return Scored(scores, is_correct.get(("with", ALL_CELLS)))


def _layers(counts: Counts) -> dict[str, list[np.ndarray]]:
    """For each layer, the counts of the populations in it."""
    layers = {name: [values] for name, values in counts.items()}
    layers[ALL_CELLS] = list(without_input(counts).values())
    return layers


def _unscored(spikes: int) -> LayerScores:
    """A layer's scores, with None for all that may not apply."""
    return {
        "spikes": spikes,
        "deleted": None,
        "deleted_share": None,
        "decoding": None,
        "decoding_sd": None,
        "decoding_folds": None,
        "cost_points": None,
        "cost_margin": None,
    }


def _add_decoding(row: LayerScores, populations: list[np.ndarray], labels: np.ndarray) -> IsCorrect:
    """Fill in how well the populations decode together, and return each recording's outcome."""
    from pcdyn.analysis.decoding import cross_validate  # scikit-learn is slow to import.

    features = np.hstack([counts.reshape(len(counts), -1) for counts in populations])
    validation = cross_validate(features, labels, FOLDS)
    row["decoding"] = validation.accuracy
    row["decoding_sd"] = float(np.std(validation.fold_accuracies, ddof=1))
    row["decoding_folds"] = validation.fold_accuracies
    return validation.is_correct


def _add_deletions(row: LayerScores, baseline: LayerScores) -> None:
    """Fill in how many fewer spikes a layer has than in the baseline."""
    row["deleted"] = baseline["spikes"] - row["spikes"]
    if baseline["spikes"] > 0:
        row["deleted_share"] = row["deleted"] / baseline["spikes"]


def _add_cost(
    row: LayerScores, baseline: LayerScores, is_correct: IsCorrect, baseline_is_correct: IsCorrect
) -> None:
    """Fill in the percentage points of decoding that a layer loses against the baseline."""
    row["cost_points"] = 100 * (baseline["decoding"] - row["decoding"])
    # Both decode the same recordings, so the margin is that of a mean of paired differences.
    points_lost = 100 * (baseline_is_correct.astype(float) - is_correct.astype(float))
    row["cost_margin"] = float(_Z_95 * points_lost.std(ddof=1) / len(points_lost) ** 0.5)


def table(scores: Scores) -> list[list[str]]:
    """Scores as rounded text under headings, without the columns that are empty."""
    titles = _TITLES | {"with": "With inhibition"} if "without" in scores else _TITLES
    body = []
    for condition, layers in scores.items():
        for layer, row in layers.items():
            body.append([titles[condition], layer, *_as_text(row)])

    filled = [index for index in range(len(_HEADINGS)) if any(cells[index] for cells in body)]
    return [[cells[index] for index in filled] for cells in [_HEADINGS, *body]]


def _as_text(row: LayerScores) -> list[str]:
    """The spikes, the share deleted, the decoding and its cost. Those that are None are empty."""
    deleted = decoding = cost = ""
    if row["deleted_share"] is not None:
        deleted = f"{row['deleted_share']:.1%}"
    if row["decoding"] is not None:
        folds = row["decoding_folds"]
        decoding = f"{row['decoding']:.1%} ({min(folds):.1%} to {max(folds):.1%})"
    if row["cost_points"] is not None:
        cost = f"{row['cost_points']:z.1f} ± {row['cost_margin']:.1f}"
    return [f"{row['spikes']:,}", deleted, decoding, cost]
