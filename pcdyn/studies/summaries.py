"""What results.json says of a study: its answer, its measures over seeds, and its verdicts."""

import json
import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from pcdyn import InputError
from pcdyn.studies.study import Criterion, Measure, Run, Study
from pcdyn.studies.wording import named_seeds, telling_digits, written
from pcdyn.support import plain, unknown

_FEW_SEEDS = 5  # Up to so many are shown one by one.


def description(study: Study, runs: Sequence[Run]) -> dict[str, Any]:
    """An item of "studies"."""
    measures = study.measures or [
        Measure(key, key)
        for key in runs[0]
        if key != "seed" and all(isinstance(run.get(key, ""), int | float | None) for run in runs)
    ]
    if not isinstance(answer := study.answer(runs) if study.answer else "", str):
        raise InputError(f"The answer of study {study.name!r} must be text, not {answer!r}.")
    return {
        "name": study.name,
        "title": study.title or study.name,
        "question": study.question,
        "answer": answer,
        "settings": json.loads(json.dumps(plain(study.settings), default=repr)),
        "precision": "float64" if study.x64 else "float32",
        "measures": [_estimate(measure, runs) for measure in measures],
        "caption": study.caption,
        "limits": list(study.limits),
    }


def _estimate(measure: Measure, runs: Sequence[Run]) -> dict[str, Any]:
    """The mean over the seeds that have a value, and how they spread."""
    values = [value + 0 for value in measure.values(runs) if value is not None]
    count, mean, sd, span, interval, text = len(values), None, None, None, None, "none"
    if count:
        span = low, high = [min(values), max(values)]
        mean = float(np.clip(np.mean(values), low, high))
        text = re.sub(r"\.0+$|(\.\d*?)0+$", r"\1", written(mean, 5))
        if count > 1:
            sd = float(np.std(values, ddof=1)) if low < high else 0.0
            half = float(stdtrit(count - 1, 0.975) * sd / np.sqrt(count))
            interval = [mean - half, mean + half]
        if interval and low < high:
            # Beyond the values that were seen, an interval may claim some that cannot occur.
            shown = interval if low <= interval[0] and interval[1] <= high else []
            digits = telling_digits(shown or span)
            ends = [" to ".join(written(x, digits) for x in pair) for pair in (span, shown)]
            spread = written(values, digits) if count <= _FEW_SEEDS else ends[0]
            text = f"{written(mean, digits)} ({spread})"
            text += f", 95 % interval {ends[1]}" * bool(shown)
    if 0 < count < len(runs):
        text += f", in {count} of {len(runs)} seeds"
    estimate = {"mean": mean, "sd": sd, "range": span, "interval": interval}
    return vars(measure) | estimate | {"seeds": count, "text": text}


def verdict(study: Study, criterion: Criterion, runs: Sequence[Run]) -> dict[str, Any]:
    """An item of "criteria"."""
    watched = [_Watched(run) for run in runs]
    if criterion.pooled:
        failing, passed, where = None, bool(criterion.test(watched)), "(seeds pooled)"
    else:
        failing = [run.data["seed"] for run in watched if not criterion.test(run)]
        passed, where = not failing, f"(holds in {len(runs) - len(failing)} of {len(runs)})"
    labels = {x.key: x.label for x in study.measures if x.index is None}
    read = {key: None for run in watched for key in run.read if key not in ("seed", "details")}
    if len({labels.get(key, key) for key in read}) < len(read):
        labels = {}
    sources = criterion.numbers or {labels.get(key, key): key for key in read}
    numbers = {label: _values(source, runs) for label, source in sources.items()}
    outcome = f"fails in {named_seeds(failing)}" if failing else "passes" if passed else "fails"
    return {
        "study": study.name,
        "name": criterion.name,
        "statement": criterion.statement,
        "passed": passed,
        "failing_seeds": failing,
        "published": criterion.published,
        "text": f"{outcome} {where}",
        "numbers": numbers,
        "table": _table(criterion, numbers, [run["seed"] for run in runs], failing),
    }


class _Watched(UserDict):
    """A run that notes which of its keys a test reads."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.read: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        value, self.read[key] = super().__getitem__(key), None
        return value


def _values(source: str | Callable[[Run], Any], runs: Sequence[Run]) -> list[Any]:
    if callable(source):
        return [plain(source(run)) for run in runs]
    if not any(source in run for run in runs):
        raise unknown("key of a run", source, runs[0])
    return [plain(run.get(source)) for run in runs]


def _table(
    criterion: Criterion, numbers: Mapping[str, list], seeds: list[int], failing: list[int] | None
) -> list[list[str]]:
    """A heading and a row for each seed or, of many, their extremes and the first that fail."""
    if not numbers:
        return []
    # A value must not be rounded onto another, or onto a level that the claim names.
    levels = [float(x) for x in re.findall(r"\b\d+(?:\.\d+)?\b", criterion.statement)]

    def row(name: Any, values: Sequence[Any], holds: bool | None = None) -> list[str]:
        digits = telling_digits([*values, *levels])
        judged = [] if failing is None else ["" if holds is None else written(holds)]
        return [str(name), *(written(value, digits) for value in values), *judged]

    own, failed = dict(zip(seeds, zip(*numbers.values(), strict=True), strict=True)), failing or []
    extremes = [
        row(name, [_extreme(pick, column) for column in numbers.values()])
        for name, pick in {"lowest": min, "highest": max}.items()
    ]
    is_uniform = len(failed) in (0, len(seeds)) and all(x == own[seeds[0]] for x in own.values())
    if len(seeds) > 1 and is_uniform:
        rows = [row("all", own[seeds[0]], not failed)]
    elif len(seeds) > 2 * _FEW_SEEDS:
        rows = [row(seed, own[seed], False) for seed in failed[:_FEW_SEEDS]] + extremes
    else:
        rows = [row(seed, values, seed not in failed) for seed, values in own.items()]
        rows += extremes * (criterion.pooled and len(seeds) > 1)
    return [["Seed", *numbers, *["Holds"] * (failing is not None)], *rows]


def _extreme(pick: Callable[..., Any], values: Sequence[Any]) -> Any:
    """The least or the greatest number, item by item among lists."""
    if lists := [x for x in values if isinstance(x, list)]:
        return [_extreme(pick, items) for items in zip(*lists, strict=False)]
    return pick((x for x in values if isinstance(x, int | float)), default=None)
