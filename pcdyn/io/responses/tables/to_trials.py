"""From a table to trials."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.labels import canonical
from pcdyn.io.reading import shorten
from pcdyn.io.responses.channel_names import split_name, without_unit
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.tables.column_names import seconds_per_unit, unit_of
from pcdyn.io.responses.tables.columns import Columns, find_columns, split_condition
from pcdyn.io.responses.tables.long_format import (
    Rows,
    keep_conditions,
    refuse_stray_label,
    split_by_labels,
    without_groups_of_one_sample,
)
from pcdyn.io.responses.tables.table import Table
from pcdyn.io.responses.trials import NO_GROUP, UNNAMED_CHANNEL, Trial

# A table is taken to be transposed if it is wider than it is high, has more columns than this, and
# has no column that looks like the time.
_MAX_NARROW_WIDTH = 20
# Time rises, except where a trial begins. With fewer rises than these, that could be chance.
_MAX_CHANCE_RISES = 8
_MAX_CHANCE_RISES_PER_FALL = 4

_SUMMARY_LABEL = re.compile(r"\s*(grand )?(total|sum|mean|average)s?:?\s*", re.IGNORECASE)
_MAX_SUMMARY_ROWS = 10

# The share of rows that may lack a stimulus. With more, an empty cell may have stood for 0.
_MAX_EMPTY_STIMULUS = 0.1


def table_trials(table: Table, options: Options, by: str | None) -> list[Trial]:
    """A table's trials: one for each response column, group, condition and "trial" label."""
    _refuse_transposed(table)
    table = _without_summary_rows(table)
    columns = find_columns(table, options, by)

    times = table.numbers(columns.time)
    seconds = times * seconds_per_unit(table.names[columns.time], options.time_unit)
    timed_rows = np.flatnonzero(~np.isnan(seconds))

    # The group's label comes first, if there is one. The labels after it go into a trial's name.
    after_group = 0 if by is None else 1
    recordings = split_by_labels(table, columns.labels, timed_rows)
    if options.condition is not None and not columns.are_conditions:
        _, wanted = split_condition(options.condition, table.names)
        if wanted:
            recordings = keep_conditions(recordings, wanted, position=after_group)
    may_have_lone_rows = options.is_evoked and by is not None
    checked = without_groups_of_one_sample(recordings) if may_have_lone_rows else recordings
    refuse_stray_label(table, checked, len(timed_rows))

    label_names = [table.names[column] for column in columns.labels]
    # A column is parsed once, however many recordings it holds.
    numbers = functools.cache(functools.partial(_numbers, table, columns, options))
    trials = []
    for response, stimulus in zip(columns.responses, columns.stimuli, strict=True):
        for labels, rows in recordings.items():
            _require_increasing(table, rows, seconds)
            trial = _read_trial(table, rows, seconds, numbers, response, stimulus, options)
            if options.is_evoked:
                trial = _placed(trial, labels[after_group:], columns, options)

            phrases = [f"{name} {label}" for name, label in zip(label_names, labels, strict=True)]
            full_name = ", ".join([trial.name, *phrases[after_group:]])
            group = NO_GROUP if by is None else labels[0]
            trials.append(replace(trial, name=full_name, group=group))
    return trials


def _placed(trial: Trial, labels: tuple[str, ...], columns: Columns, options: Options) -> Trial:
    """A trial with the condition, channel and presentation that its column and its labels give."""
    if columns.are_conditions:
        return replace(trial, condition=canonical(without_unit(trial.name)), presentation=labels)
    parts = split_name(trial.name)
    return replace(
        trial,
        condition="" if options.condition is None else labels[0],
        channels=(parts.channel or UNNAMED_CHANNEL,),
        presentation=(*labels, parts.trial),
    )


def _refuse_transposed(table: Table) -> None:
    height, width = table.cells.shape
    if width <= max(_MAX_NARROW_WIDTH, height):
        return
    filled = [column for column in range(len(table.names)) if table.has_values(column)]
    if not any(_looks_like_time(table.numbers_or_nan(column)) for column in filled):
        raise InputError(
            f"It has {height} rows of {width:,} values, so time seems to run along the rows. "
            "Transpose it, or start each row with a name, and the row of times with time."
        )


def _looks_like_time(values: Float[np.ndarray, " rows"]) -> bool:
    changes = np.diff(values)
    rises = np.count_nonzero(changes > 0)
    falls = np.count_nonzero(changes <= 0)
    return bool(rises > max(_MAX_CHANCE_RISES, _MAX_CHANCE_RISES_PER_FALL * falls))


def _without_summary_rows(table: Table) -> Table:
    """The table without the totals and means that a spreadsheet may have at its end."""
    # A label that repeats is that of a series of samples, such as a subject called "average".
    last_labels = table.cells.iloc[-_MAX_SUMMARY_ROWS:, :1].drop_duplicates(keep=False)
    summary_lines = [
        line for line, label in last_labels.itertuples() if _SUMMARY_LABEL.fullmatch(str(label))
    ]
    return replace(table, cells=table.cells.drop(summary_lines))


def _require_increasing(table: Table, rows: Rows, seconds: Float[np.ndarray, " all_rows"]) -> None:
    """Refuse times that do not increase, and name any column that explains why they restart."""
    falls = np.flatnonzero(np.diff(seconds[rows]) <= 0)
    if len(falls) == 0:
        return

    rows_so_far = rows[: falls[0] + 2]
    before, after = rows_so_far[-2:]
    cause = (
        f"Time repeats or runs backwards at {table.row_word} {table.cells.index[after]}: "
        f"{seconds[after]:g} s follows {seconds[before]:g} s."
    )
    label_column = _column_that_first_changes(table, rows_so_far)
    if label_column is not None:
        raise option_error(
            "{} {!r} changes there, so the table holds several recordings. "
            "Name that column with by= for subjects, or with condition=, or call it trial.",
            cause,
            shorten(table.names[label_column]),
        )
    raise InputError(
        f"{cause} Sort it, keep more digits, or give each trial a column and each sample a row."
    )


def _column_that_first_changes(table: Table, rows: Rows) -> int | None:
    """A column that has one value in all but the last of these rows, and another there."""
    if len(rows) <= 2:  # Any column is constant over a single row.
        return None
    cells = table.cells.iloc[rows]
    for column in cells.columns:
        values = cells[column]
        if values.iloc[:-1].nunique() == 1 and values.nunique() > 1:
            return column
    return None


def _numbers(
    table: Table, columns: Columns, options: Options, column: int
) -> Float[np.ndarray, " all_rows"]:
    """A column's values. An evoked response may be empty or infinite, for the fit to report."""
    may_be_bad = options.is_evoked and column in columns.responses
    if may_be_bad and not table.has_values(column):
        return np.full(len(table.cells), np.nan)
    return table.numbers(column, may_be_infinite=may_be_bad)


def _read_trial(
    table: Table,
    rows: Rows,
    seconds: Float[np.ndarray, " all_rows"],
    numbers: Callable[[int], Float[np.ndarray, " all_rows"]],
    response_column: int,
    stimulus_column: int | None,
    options: Options,
) -> Trial:
    """Some rows of a response column as a trial. A row without a stimulus is left out."""
    name = table.names[response_column]
    response = numbers(response_column)
    without_stimulus = Trial(name, seconds[rows], response[rows], unit_of(name))
    if stimulus_column is None:
        return without_stimulus

    stimulus = numbers(stimulus_column)
    lacks_stimulus = np.isnan(stimulus[rows])
    lost_rows = rows[lacks_stimulus & ~np.isnan(response[rows])]
    if len(lost_rows) > max(1, _MAX_EMPTY_STIMULUS * len(rows)):
        first_line = table.cells.index[lost_rows[0]]
        raise option_error(
            "The stimulus is empty {}. Fill it in, with 0 where it was off, or use on= and off=.",
            f"at {len(lost_rows):,} times, from {table.row_word} {first_line}",
        )

    if options.is_evoked and lacks_stimulus.all():  # A subject with empty cells keeps its times.
        return without_stimulus

    rows = rows[~lacks_stimulus]
    return Trial(
        name=name,
        time=seconds[rows],
        response=response[rows],
        response_unit=unit_of(name),
        stimulus=stimulus[rows],
        stimulus_unit=unit_of(table.names[stimulus_column]),
    )
