"""Events kept as NumPy arrays: in memory, or in .npy and .npz files.

The events are either one array for each key of `Columns`, or a single structured array. Both are
passed around as a dictionary, which has the structured array under the key `STRUCTURED`.
"""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.source import CHUNK, Columns, Source, require_fields
from pcdyn.io.npy import npy_header

STRUCTURED = "events"
TIME_OFFSET = "t_offset"
"""The name in a file of the time from which t counts, as in the DSEC data set."""

# The authors of PCL save five arrays with no names, so NumPy numbers them.
_PCL_NAMES = {"t": "arr_0", "x": "arr_1", "y": "arr_2", "p": "arr_3", "c": "arr_4"}


def open_array(events: np.ndarray) -> Source:
    """A structured array, as tonic and faery give."""
    require_fields(events.dtype.names or ())
    return Source("array", lambda: in_chunks({STRUCTURED: events}))


def open_npy(path: Path) -> Source:
    """A .npy file of one structured array."""

    def chunks() -> Iterator[Columns]:
        with path.open("rb") as file:
            yield from _read_npy_chunks({STRUCTURED: file})

    return Source("NumPy", chunks)


def open_npz(path: Path) -> Source:
    """Named arrays, one structured array, or the PCL authors' unnamed t, x, y, p and camera."""
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        offset = 0
        if TIME_OFFSET in names:
            names.remove(TIME_OFFSET)
            offset = _read_time_offset(archive)
    fields = _find_npz_fields(names)

    def chunks() -> Iterator[Columns]:
        with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
            files = {}
            for key, name in fields.items():
                files[key] = stack.enter_context(archive.open(f"{name}.npy"))
            yield from _read_npy_chunks(files)

    return Source("NumPy", lambda: with_time_offset(chunks(), offset))


def in_chunks(arrays: Mapping[str, Any]) -> Iterator[Columns]:
    """The events in `arrays`, which need only a shape and slices, and so may lie on disk."""
    length = _common_length([array.shape for array in arrays.values()])
    for start in range(0, length, CHUNK):
        chunk = {key: array[start : start + CHUNK] for key, array in arrays.items()}
        yield _as_columns(chunk)


def require_single_offset(shape: tuple[int, ...]) -> None:
    """Refuse a time offset of this shape, unless it is one number."""
    if math.prod(shape) != 1:
        raise InputError(
            f"{TIME_OFFSET} must be one number, but has the shape {shape}. Correct it."
        )


def with_time_offset(chunks: Iterator[Columns], offset: np.ndarray | int) -> Iterator[Columns]:
    """The chunks, with an offset added to their times."""
    amount = np.asarray(offset).item()
    for columns in chunks:
        if amount:
            columns["t"] = _add_offset(columns["t"], amount)
        yield columns


def _add_offset(t: np.ndarray, offset: float) -> np.ndarray:
    """t + offset in 64 bits, since times that count from an offset are often stored in fewer.

    Whole numbers usually mean µs, and fractions mean seconds. So a mixture is refused.
    """
    if t.dtype.kind == "f":
        is_mixed = isinstance(offset, int) and (t % 1).any()
        if not is_mixed:
            return t.astype(float) + offset
    elif offset % 1 == 0:
        return t.astype(np.int64) + int(offset)
    raise InputError(
        f"Only one of t and {TIME_OFFSET} is in whole numbers, so their units may differ. "
        "Store both in one unit and type."
    )


def _read_time_offset(archive: zipfile.ZipFile) -> np.ndarray:
    with archive.open(f"{TIME_OFFSET}.npy") as file:
        shape, dtype = npy_header(file)
        require_single_offset(shape)
        return np.frombuffer(file.read(dtype.itemsize), dtype)


def _find_npz_fields(names: list[str]) -> dict[str, str]:
    """Which of an archive's arrays holds each column, or which is the structured array."""
    if "events" in names:
        return {STRUCTURED: "events"}
    if len(names) == 1:
        return {STRUCTURED: names[0]}
    if set(names) == set(_PCL_NAMES.values()):
        return _PCL_NAMES
    return require_fields(names)


def _read_npy_chunks(files: Mapping[str, IO[bytes]]) -> Iterator[Columns]:
    """The events in open .npy files. Unlike `numpy.load`, this never holds a whole array."""
    shapes = []
    dtypes = {}
    for key, file in files.items():
        shape, dtypes[key] = npy_header(file)
        shapes.append(shape)
    length = _common_length(shapes)

    for start in range(0, length, CHUNK):
        count = min(CHUNK, length - start)
        chunk = {}
        for key, dtype in dtypes.items():
            data = files[key].read(count * dtype.itemsize)
            chunk[key] = np.frombuffer(data, dtype, count)
        yield _as_columns(chunk)


def _common_length(shapes: list[tuple[int, ...]]) -> int:
    """The number of events in arrays of these shapes, which must be 1-D and all alike."""
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise InputError(
            f"Events need 1-D arrays of one length, but the shapes are {shapes}. "
            "Store arrays named t, x, y and p, or one structured array with those fields."
        )
    return shapes[0][0]


def _as_columns(arrays: dict[str, np.ndarray]) -> Columns:
    """The arrays as they are or, if they are one structured array, its fields."""
    if STRUCTURED not in arrays:
        return arrays
    events = arrays[STRUCTURED]
    fields = require_fields(events.dtype.names or ())
    return {key: events[name] for key, name in fields.items()}
