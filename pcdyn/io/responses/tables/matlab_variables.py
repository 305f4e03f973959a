"""Plain MATLAB variables as the columns of a table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import NUMERIC_KINDS, require_table_size, shorten
from pcdyn.io.responses.choosing import MAX_LISTED, find
from pcdyn.io.responses.tables.column_names import role_of
from pcdyn.io.responses.tables.table import Table

# Time rises at nearly every sample, even in a long table where it restarts with each trial.
_MIN_RISING_SHARE = 0.8

_Arrays = dict[str, np.ndarray]


def variables_as_table(variables: dict[str, Any], time: str | int | None) -> Table:
    """A column for each vector as long as the time, and for each row or column of a matrix."""
    arrays = dict(_find_arrays(variables))
    numeric = {name: array for name, array in arrays.items() if array.dtype == float}
    text_lists = [array for array in arrays.values() if array.dtype != float]
    if not numeric:
        raise InputError(
            "It holds no vectors or matrices of numbers. Save the time and the response as such: "
            "MATLAB's tables and arrays of three axes are not read."
        )

    samples = _count_samples(numeric, time)
    columns = {name: array for name, array in arrays.items() if array.shape == (samples,)}
    columns |= _columns_of_matrices(numeric, text_lists, samples)
    require_table_size(rows=samples, columns=len(columns))

    cells = pd.DataFrame(dict(enumerate(columns.values())), index=range(1, samples + 1))
    return Table(list(columns), cells, decimal=".", row_word="element")


def _columns_of_matrices(numeric: _Arrays, text_lists: list[np.ndarray], samples: int) -> _Arrays:
    """The series in each matrix that has an axis of `samples`, by name.

    They are named by the only list of text with a distinct entry for each, or else by number.
    """
    matrices = {}  # Each has a row per series.
    for name, array in numeric.items():
        if array.shape == (samples, samples):
            raise InputError(f"{shorten(name)!r} is square, so which axis is time? Save it apart.")
        if array.ndim == 2 and samples in array.shape:
            matrices[name] = array.T if len(array) == samples else array
    matrices_by_height = Counter(len(matrix) for matrix in matrices.values())

    columns = {}
    for name, matrix in matrices.items():
        height = len(matrix)
        fitting_lists = [text for text in text_lists if len(set(text)) == len(text) == height]
        has_labels = len(fitting_lists) == 1
        labels = fitting_lists[0] if has_labels else range(1, height + 1)
        # Labels stand alone only if they cannot be those of another matrix too.
        prefix = "" if has_labels and matrices_by_height[height] == 1 else f"{name} "
        for label, series in zip(labels, matrix, strict=True):
            columns[f"{prefix}{label}"] = series
    return columns


def _find_arrays(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The vectors and matrices of numbers, and the lists of text, with those inside structures."""
    # SciPy adds entries of its own, such as "__header__".
    fields = {name: value for name, value in struct.items() if not name.startswith("__")}
    for name, value in fields.items():
        if isinstance(value, dict):
            # A lone structure's name is left off, since it tells nothing apart.
            inner_prefix = f"{prefix}{name}." if len(fields) > 1 else prefix
            yield from _find_arrays(value, inner_prefix)
        elif isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS:
            if value.ndim in (1, 2) and value.size > 1:
                yield prefix + name, value.astype(float)
        elif _is_list_of_text(value):
            # MATLAB pads the rows of a character matrix with spaces.
            yield prefix + name, np.char.strip(np.array(value, str))


def _is_list_of_text(value: Any) -> bool:
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 1 and all(isinstance(item, str) for item in value)


def _count_samples(numeric: _Arrays, time: str | int | None) -> int:
    """The length of the time: the vector that the user names, that is so named, or that rises."""
    vectors = {name: array for name, array in numeric.items() if array.ndim == 1}
    names = list(vectors)
    arrays_by_length = Counter(length for array in numeric.values() for length in set(array.shape))

    candidates = []
    # A number counts the table's columns, which are not known yet.
    if isinstance(time, str) and not time.strip().isdecimal():
        candidates = [names[position] for position in find(time, names)]
    if not candidates:
        named_as_time = [name for name in names if role_of(name) == "time"]
        candidates = named_as_time or [name for name in names if _mostly_rises(vectors[name])]
        # Spike times and onsets rise too, but usually no other variable has a value for each.
        candidates = [name for name in candidates if arrays_by_length[len(vectors[name])] > 1]
    if not candidates:
        return max(arrays_by_length.keys())

    lengths = {len(vectors[name]) for name in candidates}
    if len(lengths) > 1:
        raise option_error(
            "Cannot tell which variable is the time. Name it with time=: {}.",
            ", ".join(repr(shorten(name)) for name in candidates[:MAX_LISTED]),
        )
    return lengths.pop()


def _mostly_rises(vector: np.ndarray) -> bool:
    return bool(np.mean(np.diff(vector) > 0) > _MIN_RISING_SHARE)
