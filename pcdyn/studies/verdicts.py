"""What results.json says of a criterion: whether it holds, and the numbers that decide it."""

import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pcdyn.studies.formatting import (
    MAX_SEEDS_LISTED,
    distinguishing_digits,
    format_seeds,
    format_value,
)
from pcdyn.studies.study import Criterion, Run, Study
from pcdyn.support import plain, unknown

_MAX_SEED_ROWS = 10  # With more seeds, a table gives only the first that fail, and the extremes.
_DECIMAL_NUMBER = re.compile(r"\b\d+(?:\.\d+)?\b")


class _KeyRecorder(UserDict):
    """A run that notes which of its keys a criterion's test reads."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.keys_read: list[str] = []

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self.keys_read.append(key)
        return value


class _Row(NamedTuple):
    """A row of a criterion's table.

    Attributes:
        name: A seed, or "all", "lowest" or "highest".
        values: One for each of the criterion's numbers.
        holds: Whether the criterion holds there. It is None in a row of extremes.
    """

    name: str
    values: Sequence[Any]
    holds: bool | None = None


def judge_criterion(study: Study, criterion: Criterion, runs: Sequence[Run]) -> dict[str, Any]:
    """Test a criterion on a study's runs. This gives its item of "criteria" in results.json."""
    seeds = [run["seed"] for run in runs]

    # A criterion that declares no numbers is shown with the keys that its test reads.
    recorders = [_KeyRecorder(run) for run in runs]

    if criterion.pooled:
        failing = []
        passed = bool(criterion.test(recorders))
        outcome = "passes" if passed else "fails"
        text = f"{outcome} (seeds pooled)"
    else:
        failing = [
            seed for seed, run in zip(seeds, recorders, strict=True) if not criterion.test(run)
        ]
        passed = not failing
        outcome = "passes" if passed else f"fails in {format_seeds(failing)}"
        text = f"{outcome} (holds in {len(seeds) - len(failing)} of {len(seeds)})"

    sources = criterion.numbers or _labelled_keys_read(study, recorders)
    numbers = {label: _value_in_each_run(source, runs) for label, source in sources.items()}
    return {
        "study": study.name,
        "name": criterion.name,
        "statement": criterion.statement,
        "passed": passed,
        "failing_seeds": None if criterion.pooled else failing,
        "published": criterion.published,
        "text": text,
        "numbers": numbers,
        "table": _table(criterion, numbers, seeds, failing),
    }


def _labelled_keys_read(study: Study, recorders: Sequence[_KeyRecorder]) -> dict[str, str]:
    """The keys that a test has read, each under the label of the study's measure of it, if any."""
    keys: list[str] = []
    for recorder in recorders:
        for key in recorder.keys_read:
            if key not in keys and key not in ("seed", "details"):
                keys.append(key)

    labels = {measure.key: measure.label for measure in study.measures if measure.index is None}
    labelled = {labels.get(key, key): key for key in keys}
    if len(labelled) < len(keys):
        # Two keys have the same label, and one would hide the other.
        return {key: key for key in keys}
    return labelled


def _value_in_each_run(source: str | Callable[[Run], Any], runs: Sequence[Run]) -> list[Any]:
    """One of `Criterion.numbers`, which is a key or a function of the run, in each seed."""
    if callable(source):
        return [plain(source(run)) for run in runs]
    if not any(source in run for run in runs):
        raise unknown("key of a run", source, runs[0])
    return [plain(run.get(source)) for run in runs]


def _table(
    criterion: Criterion, numbers: Mapping[str, list[Any]], seeds: list[int], failing: list[int]
) -> list[list[str]]:
    """The numbers that decide a criterion, as a heading and rows of text."""
    if not numbers:
        return []

    heading = ["Seed", *numbers]
    if not criterion.pooled:
        heading.append("Holds")

    # A value must not be rounded onto another, or onto a threshold that the claim names.
    thresholds = [float(number) for number in _DECIMAL_NUMBER.findall(criterion.statement)]

    table = [heading]
    for row in _choose_rows(list(numbers.values()), seeds, failing, criterion.pooled):
        digits = distinguishing_digits([*row.values, *thresholds])
        cells = [row.name, *(format_value(value, digits) for value in row.values)]
        if not criterion.pooled:
            cells.append("" if row.holds is None else format_value(row.holds))
        table.append(cells)
    return table


def _choose_rows(
    columns: list[list[Any]], seeds: list[int], failing: list[int], is_pooled: bool
) -> list[_Row]:
    """A row for each seed, unless the seeds are all alike or too many.

    Each of the `columns` holds one of the criterion's numbers, for all the seeds.
    """
    failed = set(failing)
    rows = [
        _Row(str(seed), [column[index] for column in columns], holds=seed not in failed)
        for index, seed in enumerate(seeds)
    ]
    if len(rows) == 1:
        return rows

    first = rows[0]
    if all(row.values == first.values and row.holds == first.holds for row in rows):
        return [first._replace(name="all")]

    extremes = [
        _Row("lowest", [_extreme(min, column) for column in columns]),
        _Row("highest", [_extreme(max, column) for column in columns]),
    ]
    if len(rows) > _MAX_SEED_ROWS:
        failing_rows = [row for row in rows if not row.holds]
        return failing_rows[:MAX_SEEDS_LISTED] + extremes
    if is_pooled:
        # No single seed decides a pooled criterion, and its test may compare the extremes.
        return rows + extremes
    return rows


def _extreme(min_or_max: Callable[..., Any], values: Sequence[Any]) -> Any:
    """The least or the greatest number, or None if there is none. Lists go item by item."""
    lists = [value for value in values if isinstance(value, list)]
    if lists:
        return [_extreme(min_or_max, items) for items in zip(*lists, strict=False)]

    numbers = [value for value in values if isinstance(value, int | float)]
    return min_or_max(numbers, default=None)
