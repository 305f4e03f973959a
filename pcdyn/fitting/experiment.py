"""A whole experiment: a long table cut into recordings, and the labels that each one has."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.labels import canonical, require_distinct
from pcdyn.core.paths import listed
from pcdyn.core.steps import Sampled

By = Mapping[str, str | Sequence[str]]


class Levels(NamedTuple):
    """The labels for which a parameter takes a value each, and which one each condition has."""

    labels: list[Any]
    which: np.ndarray


def levels_by(by: By, design: Any, conditions: int) -> dict[str, Levels]:
    """For each pattern, the levels of its columns in a table with a row for each condition."""
    if not by:
        return {}
    if design is None:
        raise InputError(
            'by needs labels: a long table as data=..., or design={"subject": [...]} with one '
            "for each condition."
        )
    design = _frame(design, _columns(by), "design")
    design = _with_clean_labels(design, _columns(by))
    if len(design) != conditions:
        raise InputError(f"design has {len(design)} rows, but there are {conditions} conditions.")
    levels = {}
    for pattern, columns in by.items():
        rows = zip(*(design[column].tolist() for column in listed(columns)), strict=True)
        labels = [row[0] if len(row) == 1 else row for row in rows]
        numbers = {label: n for n, label in enumerate(dict.fromkeys(labels))}
        levels[pattern] = Levels(list(numbers), np.array([numbers[x] for x in labels]))
    return levels


def recordings(data: Any, inputs: Any, ts: Any, observed: Any, by: By) -> tuple[Any, ...]:
    """The inputs, times, observations and design of a long table, given its columns' names."""
    if not (
        isinstance(observed, Mapping) and all(isinstance(x, str) for x in (ts, *observed.values()))
    ):
        raise InputError(
            'With data, name its columns: fit(model, "stimulus", "time", {"u1.state": "response"}).'
        )
    named, labels = inputs if isinstance(inputs, Mapping) else {None: inputs}, _columns(by)
    played = {name: x for name, x in named.items() if isinstance(x, str)}
    data = _frame(data, [ts, *labels, *played.values()], "data", [*observed.values()])
    data = _with_clean_labels(data, labels)
    time, pieces = as_doubles(data[ts], f"The column {ts!r}"), []
    for rows in data.groupby(
        labels or np.zeros(len(data)), sort=False, observed=True
    ).indices.values():
        repeats = np.unique(time[rows], return_counts=True)[1].max()
        rows = rows if repeats > 1 else rows[np.argsort(time[rows])]
        parts = np.split(rows, 1 + np.flatnonzero(np.diff(time[rows]) <= 0))
        if len(parts) != repeats:
            raise InputError(
                f"Times repeat in {ts!r}, and the order of the rows does not show where each "
                "recording starts. Sort the table by recording, and then by time."
            )
        pieces += parts
    pieces.sort(key=min)

    def column(name: str, gaps: bool = False) -> list[np.ndarray]:
        values = as_doubles(data[name], f"The column {name!r}", gaps=gaps)
        return [values[rows] for rows in pieces]

    times, seen = column(ts), {path: column(name, gaps=True) for path, name in observed.items()}
    traces = {name: _held(times, column(x)) for name, x in played.items()}
    each = [{**named, **{name: x[n] for name, x in traces.items()}} for n in range(len(pieces))]
    observed = [{path: x[n] for path, x in seen.items()} for n in range(len(pieces))]
    design = data.iloc[[rows[0] for rows in pieces]][labels].reset_index(drop=True)
    return [x.get(None, x) for x in each], times, observed, design


def _held(times: list[np.ndarray], values: list[np.ndarray]) -> list[Sampled]:
    """Each stimulus by its changes, padded to one length so that all share compiled code."""
    changes = [np.flatnonzero(np.diff(x, prepend=np.nan)) for x in values]
    traces, most = [], max(map(len, changes))
    for time, value, kept in zip(times, values, changes, strict=True):
        later = time[-1] + (np.ptp(time) or 1) * np.arange(1, most - len(kept) + 1)
        traces.append(
            Sampled(np.r_[time[kept], later], np.pad(value[kept], (0, len(later)), "edge"))
        )
    return traces


def _columns(by: By) -> list[str]:
    if not isinstance(by, Mapping) or not all(map(listed, by.values())):
        raise InputError('by must give a column for each parameter, as in {"gain": "subject"}.')
    return list(dict.fromkeys(column for columns in by.values() for column in listed(columns)))


def _with_clean_labels(table: Any, columns: list[str]) -> Any:
    """A copy of the table in which each label has one spelling."""
    table = table.copy()
    for column in columns:
        labels = table[column].unique().tolist()
        spellings = {label: canonical(label) for label in labels if isinstance(label, str)}
        require_distinct(spellings.values(), f"the column {column!r}")
        if spellings:
            table[column] = [spellings.get(label, label) for label in table[column].tolist()]
    return table


def _frame(table: Any, whole: list[str], name: str, others: Sequence[str] = ()) -> Any:
    """A table that has these columns, with no gaps in the `whole` ones."""
    import pandas as pd

    try:
        table = pd.DataFrame(table)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a DataFrame, or columns of one length by name.") from None
    for column in [*whole, *others]:
        if column not in table:
            raise unknown(f"column of {name}", column, map(str, table.columns))
        if table.empty or (column in whole and table[column].isna().any()):
            raise InputError(f"The column {column!r} has missing values. Fill or drop those rows.")
    return table
