"""Which columns of a table are the time, the stimulus and the response."""

import re
from dataclasses import replace
from typing import Any, LiteralString

import numpy as np
import pandas as pd

from pcdyn.core.errors import InputError, option_error, unknown
from pcdyn.core.labels import canonical, folded, require_distinct
from pcdyn.io.reading import SECONDS, seconds_per, shorten
from pcdyn.io.responses.tables.table import Table
from pcdyn.io.responses.trials import Choice, Trial, choose, choose_one, listing

_ROLES = {
    **dict.fromkeys(("time", "times", "timestamp", "timestamps", "seconds"), "time"),
    **dict.fromkeys(("stimulus", "stim", "input", "command", "cmd"), "stimulus"),
    **dict.fromkeys(("response", "resp", "output", "trial", "sweep", "trace"), "response"),
}
_TRIAL_LABEL = re.compile(r"(trial|sweep|repeat)[ _]?(id|index|number|no\.?|#)?", re.IGNORECASE)
_UNIT = re.compile(r"(?:[yzafpnuµμmckMG]?(?:V|A|S|Hz|Ohm)|\w+_per_\w+)")
_SUMMARY = re.compile(r"\s*(grand )?(total|sum|mean|average)s?:?\s*", re.IGNORECASE)
_MAX_EMPTY_STIMULUS = 0.1


def unit_of(name: str) -> str:
    """The unit in a name such as "Vm (mV)", "Vm / mV" or "rate_spikes_per_s", or ""."""
    name = re.sub(r"(?<=[ (\[][pnuµmkPNUMK]) (?=[VAS][)\]]?$)", "", name)  # As in "Vm (m V)".
    if bracketed := re.search(r"[(\[（]([^()\[\]]*)[)\]）]$", name):
        return bracketed[1].strip()
    words = re.split(r"[\s_/]+", name)
    if len(words) > 3 and words[-2].lower() == "per":
        return f"{words[-3]}/{words[-1]}"
    return words[-1] if len(words) > 1 and _UNIT.fullmatch(words[-1]) else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    """Whether a name is that of the "time", the "stimulus" or the "response"."""
    words = _words(name)
    if words[:1] == ["t"] and set(words[1:]) <= {"in", *SECONDS} and not re.search(r"\d", name):
        return "time"
    return next((_ROLES[word] for word in words if word in _ROLES), None)


def _are_repeats(names: list[str]) -> bool:
    """Whether names differ only by a number, as trials do, and a mean and its error do not."""
    stems = {tuple(_words(name)) for name in names}
    return len(stems) == 1 and (len(names) == 1 or stems != {("column",)})


def _seconds_per_unit(name: str, time_unit: str | None) -> float:
    if time_unit is not None:
        return seconds_per(time_unit)
    # A number beside the unit, as in "time (10 ms)", may be a scale.
    stated = {SECONDS[word] for word in _words(name) if word in SECONDS}
    if len(stated) != 1 or re.search(r"\d", name):
        raise option_error(
            "The name of column {!r} does not settle the unit of time. "
            'Give time_unit="s" or time_unit="ms".',
            shorten(name),
        )
    return stated.pop()


def table_trials(
    table: Table,
    time: Choice | None,
    stimulus: Choice | None,
    response: Choice | None,
    time_unit: str | None,
    needs_stimulus: bool,
    by: str | None = None,
    condition: Choice | None = None,
) -> list[Trial]:
    """A table's trials: one for each response column, group, condition and "trial" label."""
    table, names = _samples(table), table.names
    chosen = {
        "time": [] if time is None else [choose_one(time, names, "time=")],
        "stimulus": [] if stimulus is None else choose(stimulus, names, "stimulus="),
        "response": [] if response is None else choose(response, names, "response="),
    }
    named = label_columns(names, by, condition)
    taken = [c for columns in (named, *chosen.values()) for c in columns]
    if len(set(taken)) < len(taken):
        raise option_error(
            "time=, stimulus=, response=, by= and condition= must name different columns."
        )
    free = [c for c in range(len(names)) if c not in taken]
    labels = [c for c in free if _TRIAL_LABEL.fullmatch(names[c]) and c in table.cells]
    free = [c for c in free if c not in labels]
    for role in chosen:
        chosen[role] = chosen[role] or [c for c in free if role_of(names[c]) == role]
    if not chosen["response"] and (chosen["stimulus"] or not needs_stimulus):
        left = [c for c in free if not role_of(names[c]) and c in table.cells]
        chosen["response"] = [c for c in left if not np.isnan(table.floats(c)).all()] or left
    times, stimuli, responses = chosen.values()
    if response is None:  # A trial that was never filled in is no trial.
        responses = [c for c in responses if c in table.cells] or responses

    def unclear(role: LiteralString, other_remedy: LiteralString = "") -> InputError:
        remedy = f"Choose with {role}={other_remedy}. The columns are {{}}."
        return option_error(f"Cannot tell which column is the {role}. {remedy}", listing(names))

    if len(times) != 1:
        raise unclear("time")
    paired = len(stimuli) == len(responses) and (
        stimulus is not None or _are_repeats([names[c] for c in stimuli])
    )
    if needs_stimulus and len(stimuli) != 1 and not (stimuli and paired):
        raise unclear("stimulus", ", or give its times in seconds with on= and off=")
    if response is None and not _are_repeats([names[c] for c in responses]):
        raise unclear("response", " (several for trials)")

    seconds = table.numbers(times[0]) * _seconds_per_unit(names[times[0]], time_unit)
    stimuli = stimuli * (len(responses) // len(stimuli)) if needs_stimulus else []
    labels = named + (labels if len(labels) == 1 else [])
    wanted = str(condition).partition("=")[2] if str(condition) not in names else ""
    trials, first = [], by is not None
    for n, column in enumerate(responses):
        for key, rows in _groups(table, labels, seconds, wanted, first).items():
            label = "".join(
                f", {names[c]} {x}" for c, x in zip(labels[first:], key[first:], strict=True)
            )
            trial = _trial(table, rows, label, seconds, column, stimuli[n] if stimuli else None)
            trials.append(replace(trial, group=key[0] if first else ""))
    return trials


def label_columns(names: list[str], by: str | None, condition: Choice | None) -> list[int]:
    """The columns of the groups and the conditions. "dose=2" names the column dose."""
    columns = [] if by is None else [choose_one(by, names, "by=")]
    if condition is not None:
        name = condition if condition in names else str(condition).partition("=")[0]
        columns.append(choose_one(name, names, "condition="))
    return columns


def _samples(table: Table) -> Table:
    """The table without a spreadsheet's totals, once its rows are known to be samples."""
    height, width = table.cells.shape
    steps = (np.diff(table.floats(c)) for c in range(len(table.names)) if c in table.cells)
    # Time rises, except where a trial begins.
    if width > max(20, height) and not any(sum(x > 0) > max(8, 4 * sum(x <= 0)) for x in steps):
        raise InputError(
            f"It has {height} rows of {width:,} values, so time seems to run along the rows. "
            "Transpose it, or start each row with a name, and the row of times with time."
        )
    ends = table.cells.iloc[-10:, :1].drop_duplicates(keep=False)
    totals = [line for line, label in ends.itertuples() if _SUMMARY.fullmatch(str(label))]
    return replace(table, cells=table.cells.drop(totals))


def _groups(
    table: Table, labels: list[int], seconds: np.ndarray, wanted: str, condition: int
) -> dict[tuple[str, ...], np.ndarray]:
    """The rows that have a time, split by their labels. `wanted` may list conditions to keep."""
    rows = np.flatnonzero(~np.isnan(seconds))
    if not labels:
        return {(): rows}
    if empty := [table.names[c] for c in labels if c not in table.cells]:
        raise InputError(f"Column {shorten(empty[0])!r} has no values. Choose another.")
    cells = table.cells[labels].iloc[rows].ffill().bfill().convert_dtypes().astype(str)
    for column in labels:
        spellings = {label: canonical(label) for label in cells[column].unique()}
        require_distinct(spellings.values(), f"column {shorten(table.names[column])!r}")
        cells[column] = cells[column].map(spellings)
    keys = pd.MultiIndex.from_frame(cells)
    places: Any = pd.Series(rows).groupby(keys, sort=False).indices
    found = {key: rows[at] for key, at in sorted(places.items(), key=lambda item: item[1][0])}
    if wanted:
        found = _of_conditions(found, wanted, condition)
    for key, at in found.items():
        if len(at) == 1 and len(found) < len(rows):
            raise InputError(
                f"{table.line.title()} {table.cells.index[at[0]]} is the only one labelled "
                f"{' and '.join(repr(shorten(label)) for label in key)}. "
                "Correct its label, or remove it."
            )
    return found


def _of_conditions(
    found: dict[tuple[str, ...], np.ndarray], wanted: str, condition: int
) -> dict[tuple[str, ...], np.ndarray]:
    """The groups of rows whose label at the place `condition` is among those that are `wanted`."""
    known = {folded(key[condition]): key[condition] for key in found}
    asked = [wanted] if folded(wanted) in known else wanted.split(",")
    for name in asked:
        if folded(name) not in known:
            raise unknown("condition", name.strip(), known.values())
    kept = {known[folded(name)] for name in asked}
    return {key: at for key, at in found.items() if key[condition] in kept}


def _trial(
    table: Table, rows: np.ndarray, label: str, seconds: np.ndarray, column: int, drive: int | None
) -> Trial:
    lines, name = table.cells.index, table.names[column]
    if len(back := np.flatnonzero(np.diff(seconds[rows]) <= 0)):
        before, after = rows[back[0]], rows[back[0] + 1]
        cause = (
            f"Time repeats or runs backwards at {table.line} {lines[after]}: "
            f"{seconds[after]:g} s follows {seconds[before]:g} s."
        )
        so_far = table.cells.iloc[rows[: back[0] + 2]]
        labels = [c for c, x in so_far.items() if x.iloc[:-1].nunique() == 1 < x.nunique()]
        if labels and back[0]:
            raise option_error(
                "{} {!r} changes there, so the table holds several recordings. "
                "Name that column with by= for subjects, or with condition=, or call it trial.",
                cause,
                shorten(table.names[labels[0]]),  # pyright: ignore
            )
        raise InputError(
            f"{cause} Sort it, keep more digits, or give each trial a column and each sample a row."
        )
    response = table.numbers(column)
    if drive is None:
        return Trial(name + label, seconds[rows], response[rows], unit_of(name))
    stimulus = table.numbers(drive)
    empty = np.isnan(stimulus[rows])
    lost = empty & ~np.isnan(response[rows])
    if lost.sum() > max(1, _MAX_EMPTY_STIMULUS * len(rows)):
        where = f"at {lost.sum():,} times, from {table.line} {lines[rows[lost][0]]}"
        raise option_error(
            "The stimulus is empty {}. Fill it in, with 0 where it was off, or use on= and off=.",
            where,
        )
    rows, unit = rows[~empty], unit_of(table.names[drive])
    return Trial(name + label, seconds[rows], response[rows], unit_of(name), stimulus[rows], unit)
