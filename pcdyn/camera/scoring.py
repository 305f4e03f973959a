"""What the learned inhibition saves and costs, beside controls."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

import pcdyn as pc

ALL = "all cells"
FOLDS = 5
Counts = dict[str, Int[np.ndarray, "recordings *cells"]]
Scores = dict[str, dict[str, dict[str, Any]]]

_TITLES = {
    "with": "As saved",
    "without": "Without inhibition",
    "random_during": "Random, in the run",
    "random_after": "Random, afterwards",
}
_KEYS = "deleted deleted_share decoding decoding_sd decoding_folds cost_points cost_margin"


def random_controls(
    inhibited: Counts, without: Counts, target: str, thinned: Callable[[float], Counts]
) -> dict[str, Counts]:
    """Delete at random as many spikes as the inhibition does, during the run and after it.

    Args:
        inhibited: The counts with the inhibition.
        without: The counts without it.
        target: The population that it inhibits.
        thinned: Runs without it, keeping each of that population's spikes with this probability.
    """
    run = functools.lru_cache(1)(lambda keep: without if keep == 1 else thinned(keep))
    goal = int(min(inhibited[target].sum(), without[target].sum()))
    # A random count cannot be matched more closely than its own spread.
    tolerance = max(0.02, max(goal, 1) ** -0.5)
    keep = pc.analysis.matching_keep(lambda p: run(p)[target].sum(), goal, tolerance=tolerance)
    after = {name: x.copy() for name, x in without.items() if name != "input"}
    for name, counts in after.items():
        for number, (x, like) in enumerate(zip(counts, inhibited[name], strict=True)):
            x[...] = pc.analysis.thin(x, min(x.sum(), like.sum()), by="cell", seed=number)
    return {"random_during": run(keep), "random_after": after}


def scores(
    conditions: dict[str, Counts], labels: Sequence[Any] | None
) -> tuple[Scores, Bool[np.ndarray, " recordings"] | None]:
    """Each layer's scores in each condition, and the recordings that all cells decode rightly."""
    sizes = Counter(labels or ()).values()
    found: Scores = {condition: {} for condition in conditions}
    hits = {}
    for condition, counts in conditions.items():
        layers = {name: [x] for name, x in counts.items()}
        layers[ALL] = [x for name, x in counts.items() if name != "input"]
        for layer, parts in layers.items():
            row: dict[str, Any] = {"spikes": sum(int(x.sum()) for x in parts)}
            found[condition][layer] = row = row | dict.fromkeys(_KEYS.split())
            if len(sizes) > 1 and min(sizes) >= FOLDS:
                from pcdyn.analysis.decoding import cross_validate  # It is slow to import.

                features = np.hstack([x.reshape(len(x), -1) for x in parts])
                right, folds = cross_validate(features, np.asarray(labels), FOLDS)
                hits[condition, layer] = right
                row["decoding_folds"] = folds
                row["decoding"] = float(np.mean(folds))
                row["decoding_sd"] = float(np.std(folds, ddof=1))

    for layer, base in found.get("without", {}).items():
        for condition in conditions.keys() - {"without"}:
            row = found[condition][layer]
            row["deleted"] = base["spikes"] - row["spikes"]
            row["deleted_share"] = row["deleted"] / base["spikes"] if base["spikes"] else None
            if hits:
                lost = 100.0 * hits["without", layer] - 100.0 * hits[condition, layer]
                row["cost_points"] = 100 * (base["decoding"] - row["decoding"])
                row["cost_margin"] = float(1.96 * lost.std(ddof=1) / len(lost) ** 0.5)
    return found, hits.get(("with", ALL))


def table(found: Scores) -> list[list[str]]:
    """Scores as rounded text under headings, without the columns that are empty."""
    rows = [["Condition", "Layer", "Spikes", "Deleted", "Decoding (range of folds)", "Points lost"]]
    for condition, layers in found.items():
        inhibited = condition == "with" and "without" in found
        title = "With inhibition" if inhibited else _TITLES[condition]
        for layer, x in layers.items():
            deleted = "" if x["deleted_share"] is None else f"{x['deleted_share']:.1%}"
            decoding = cost = ""
            if folds := x["decoding_folds"]:
                decoding = f"{x['decoding']:.1%} ({min(folds):.1%} to {max(folds):.1%})"
            if x["cost_points"] is not None:
                cost = f"{x['cost_points']:z.1f} ± {x['cost_margin']:.1f}"
            rows.append([title, layer, f"{x['spikes']:,}", deleted, decoding, cost])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]
