"""Plain MATLAB variables as the columns of a table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import require_table_size, shorten
from pcdyn.io.responses.tables.columns import role_of
from pcdyn.io.responses.tables.table import Table
from pcdyn.io.responses.trials import find

# Time rises at nearly every sample, even in a long table where it restarts with each trial.
_MIN_RISING_SHARE = 0.8


def as_table(variables: dict[str, Any], time: Any) -> Table:
    """A column for each vector as long as the time, and for each row or column of a matrix."""
    arrays = dict(_arrays(variables))
    numbers = {name: x for name, x in arrays.items() if x.dtype == float}
    if not numbers:
        raise InputError(
            "It holds no vectors or matrices of numbers. Save the time and the response as such: "
            "MATLAB's tables and arrays of three axes are not read."
        )
    samples = _samples(numbers, time)
    columns = {name: x for name, x in arrays.items() if x.shape == (samples,)}

    matrices = {name: x for name, x in numbers.items() if x.ndim == 2 and samples in x.shape}
    widths = Counter(x.size // samples for x in matrices.values())
    for name, matrix in matrices.items():
        width = matrix.size // samples
        if width == samples:
            raise InputError(f"{shorten(name)!r} is square, so which axis is time? Save it apart.")
        lists = [x for x in arrays.values() if x.dtype != float and len(set(x)) == len(x) == width]
        labels = lists[0] if len(lists) == 1 else range(1, width + 1)
        stem = "" if len(lists) == widths[width] == 1 else f"{name} "
        rows = matrix.T if len(matrix) == samples else matrix
        columns |= {f"{stem}{label}": row for label, row in zip(labels, rows, strict=True)}
    require_table_size(rows=samples, columns=len(columns))
    cells = pd.DataFrame(dict(enumerate(columns.values())), range(1, samples + 1))
    return Table(list(columns), cells, ".", "element")


def _arrays(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The vectors and matrices of numbers, and the lists of text, with those inside structures."""
    struct = {name: x for name, x in struct.items() if not name.startswith("__")}
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _arrays(value, prefix + f"{name}." * (len(struct) > 1))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            if value.ndim in (1, 2) and value.size > 1:
                yield prefix + name, value.astype(float)
        elif _is_list_of_text(value):
            yield prefix + name, np.char.strip(np.array(value, str))


def _is_list_of_text(value: Any) -> bool:
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 1 and all(isinstance(item, str) for item in value)


def _samples(numbers: dict[str, np.ndarray], time: Any) -> int:
    """The length of the time: the vector that the user names, that is so named, or that rises."""
    vectors = {name: x for name, x in numbers.items() if x.ndim == 1}
    names = list(vectors)
    is_name = isinstance(time, str) and not time.strip().isdecimal()
    given = [names[n] for n in find(time, names)] if is_name else []
    rising = [name for name in names if np.mean(np.diff(vectors[name]) > 0) > _MIN_RISING_SHARE]
    candidates = given or [name for name in names if role_of(name) == "time"] or rising

    # Spike times and onsets rise too, but usually no other variable has a value for each.
    lengths = Counter(length for x in numbers.values() for length in set(x.shape))
    candidates = [name for name in candidates if given or lengths[len(vectors[name])] > 1]
    if not candidates:
        return max(lengths)
    if len({len(vectors[name]) for name in candidates}) > 1:
        raise option_error(
            "Cannot tell which variable is the time. Name it with time=: {}.",
            ", ".join(repr(shorten(name)) for name in candidates[:12]),
        )
    return len(vectors[candidates[0]])
