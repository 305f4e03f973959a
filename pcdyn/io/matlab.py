"""MATLAB files: an ERPLAB average, or plain variables as the columns of a table."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcdyn.core.errors import InputError
from pcdyn.io.evoked import Evoked, from_erplab
from pcdyn.io.reading import require_table_size, shorten
from pcdyn.io.table import Table


def read_matlab(path: Path) -> Evoked | Table:
    """What a `.mat` or `.erp` file holds."""
    from scipy.io import loadmat, matlab, whosmat

    require_table_size(size=path.stat().st_size)
    with path.open("rb") as file:
        if matlab.matfile_version(file)[0] == 2:
            raise InputError("This is MATLAB's format 7.3. Save it again with save(..., '-v7').")
        require_table_size(
            rows=sum(int(np.prod(x[1], dtype=float)) for x in whosmat(file)), columns=1
        )
        variables = loadmat(file, simplify_cells=True)
    for value in variables.values():
        if isinstance(value, dict) and {"bindata", "bindescr", "times"} <= value.keys():
            return from_erplab(value)
    return _as_table(dict(_arrays(variables)))


def _arrays(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The vectors and matrices of numbers, and the lists of text, with those inside structures."""
    struct = {name: x for name, x in struct.items() if not name.startswith("__")}
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _arrays(value, prefix + f"{name}." * (len(struct) > 1))
        elif isinstance(value, np.ndarray) and value.ndim in (1, 2) and value.size > 1:
            if value.dtype.kind in "biuf":
                yield prefix + name, value.astype(float)
            elif value.ndim == 1 and all(isinstance(x, str) for x in value):
                yield prefix + name, np.char.strip(value.astype(str))


def _as_table(arrays: dict[str, np.ndarray]) -> Table:
    """A column for each vector as long as the time, and for each row or column of a matrix."""
    numbers = {name: x for name, x in arrays.items() if x.dtype == float}
    rising = [len(x) for x in numbers.values() if x.ndim == 1 and np.mean(np.diff(x) > 0) > 0.8]
    if not numbers:
        raise InputError(
            "It holds no vectors or matrices of numbers. Save the time and the response as such: "
            "MATLAB's tables and arrays of three axes are not read."
        )
    samples = max(rising or [max(x.shape) for x in numbers.values()])
    matrices = {name: x for name, x in numbers.items() if x.ndim == 2 and samples in x.shape}
    widths = Counter(x.size // samples for x in matrices.values())
    columns = {name: x for name, x in arrays.items() if x.shape == (samples,)}
    for name, matrix in matrices.items():
        if (width := matrix.size // samples) == samples:
            raise InputError(f"{shorten(name)!r} is square, so which axis is time? Save it apart.")
        lists = [x for x in arrays.values() if x.dtype != float and len(set(x)) == len(x) == width]
        labels = lists[0] if len(lists) == 1 else range(1, width + 1)
        stem = "" if len(lists) == widths[width] == 1 else f"{name} "
        rows = matrix.T if len(matrix) == samples else matrix
        columns |= {f"{stem}{label}": row for label, row in zip(labels, rows, strict=True)}
    require_table_size(rows=samples, columns=len(columns))
    cells = pd.DataFrame(dict(enumerate(columns.values())), range(1, samples + 1))
    return Table(list(columns), cells, ".", "element")
