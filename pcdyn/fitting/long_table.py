"""A long table, with a row for each sample of a whole experiment, cut into its recordings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.core.paths import listed
from pcdyn.fitting.design import By, as_table, label_columns, with_clean_labels
from pcdyn.fitting.held import held_by_changes

if TYPE_CHECKING:
    import pandas as pd

_Rows = Int[np.ndarray, " _samples"]  # The positions in the table of one recording's samples.


class Recordings(NamedTuple):
    """The recordings of a long table, in the order in which they first appear there.

    Attributes:
        inputs: For each recording, its input, or its inputs by name.
        ts: For each recording, its sample times.
        observed: For each recording, its data by signal: [time], or [time, channels].
        design: A row for each recording, with its labels.
    """

    inputs: list[Any]
    ts: list[Float[np.ndarray, " _samples"]]
    observed: list[dict[str, Float[np.ndarray, "_samples ..."]]]
    design: "pd.DataFrame"


def read_long_table(data: Any, inputs: Any, ts: Any, observed: Any, by: By) -> Recordings:
    """Cut a table into recordings. A new one starts where the labels change or the times repeat.

    Args:
        data: A DataFrame, or columns by name.
        inputs: The name of the stimulus's column, or an input that all recordings share. For
            several inputs, a dictionary of those.
        ts: The name of the column of times.
        observed: For each signal, the name of its column, or a list with one for each channel.
        by: For each pattern of parameters, the columns of labels by which they vary.
    """
    _require_column_names(ts, observed)
    labels = label_columns(by)
    given_inputs = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    stimuli = [given for given in given_inputs if isinstance(given, str)]
    responses = [column for columns in observed.values() for column in listed(columns)]

    table = as_table(data, "data", complete=[ts, *labels, *stimuli], with_gaps=responses)
    table = with_clean_labels(table, labels)

    time = _numbers(table, ts)
    recordings = _rows_of_recordings(table, labels, time, ts)
    times = [time[rows] for rows in recordings]

    signals = {name: _signal(table, columns) for name, columns in observed.items()}
    observations = [{name: x[rows] for name, x in signals.items()} for rows in recordings]

    first_rows = [rows[0] for rows in recordings]
    design = table.iloc[first_rows][labels].reset_index(drop=True)
    return Recordings(_inputs(table, inputs, recordings, times), times, observations, design)


def _require_column_names(ts: Any, observed: Any) -> None:
    is_by_name = isinstance(ts, str) and isinstance(observed, Mapping)
    if not is_by_name or not all(_names_columns(columns) for columns in observed.values()):
        raise InputError(
            'With data, name its columns: fit(model, "stimulus", "time", {"u1.state": "response"}).'
        )


def _names_columns(value: Any) -> bool:
    """Whether a value is a column's name, or a list of one or more."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(isinstance(item, str) for item in value)
    return isinstance(value, str)


def _rows_of_recordings(
    table: "pd.DataFrame", labels: list[str], time: Float[np.ndarray, " rows"], time_column: str
) -> list[_Rows]:
    """The rows of each recording, in order of time."""
    # Without labels, one constant key puts every row in the same group.
    keys = labels or np.zeros(len(table))
    groups = table.groupby(keys, sort=False, observed=True).indices

    recordings = []
    for rows in groups.values():
        recordings += _split_repeats(np.asarray(rows), time, time_column)
    return sorted(recordings, key=np.min)


def _split_repeats(rows: _Rows, time: Float[np.ndarray, " rows"], time_column: str) -> list[_Rows]:
    """Rows with the same labels, as one recording for each pass through the times."""
    _, counts = np.unique(time[rows], return_counts=True)
    repeats = counts.max()
    if repeats == 1:
        return [rows[np.argsort(time[rows])]]

    # Only the order of the rows tells repeats apart: each starts where time fails to advance.
    starts = 1 + np.flatnonzero(np.diff(time[rows]) <= 0)
    recordings = np.split(rows, starts)
    if len(recordings) != repeats:
        raise InputError(
            f"Times repeat in {time_column!r}, and the order of the rows does not show where each "
            "recording starts. Sort the table by recording, and then by time."
        )
    return recordings


def _inputs(
    table: "pd.DataFrame",
    inputs: Any,
    recordings: list[_Rows],
    times: list[Float[np.ndarray, " _samples"]],
) -> list[Any]:
    """For each recording, `inputs` with its own stimulus in place of each column's name."""

    def for_each_recording(given: Any) -> list[Any]:
        if not isinstance(given, str):
            return [given] * len(recordings)
        stimulus = _numbers(table, given)
        return held_by_changes(times, [stimulus[rows] for rows in recordings])

    if not isinstance(inputs, Mapping):
        return for_each_recording(inputs)
    by_name = {name: for_each_recording(given) for name, given in inputs.items()}
    return [{name: each[n] for name, each in by_name.items()} for n in range(len(recordings))]


def _signal(table: "pd.DataFrame", columns: str | Sequence[str]) -> Float[np.ndarray, "rows ..."]:
    """One column as [rows], or a list of them as [rows, channels]. A gap becomes NaN."""
    if isinstance(columns, str):
        return _numbers(table, columns, gaps=True)
    channels = [_numbers(table, column, gaps=True) for column in columns]
    return np.stack(channels, axis=1)


def _numbers(table: "pd.DataFrame", column: str, gaps: bool = False) -> Float[np.ndarray, " rows"]:
    return as_doubles(table[column], f"The column {column!r}", gaps=gaps)
