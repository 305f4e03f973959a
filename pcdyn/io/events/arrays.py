"""Events kept as arrays: in memory, or in .npy, .npz and HDF5 files."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.events.source import CHUNK, Columns, Source, find_fields, require_fields
from pcdyn.io.npy import npy_header

_PCL_ORDER = dict(zip("txypc", ("arr_0", "arr_1", "arr_2", "arr_3", "arr_4"), strict=True))
_MAX_COMPRESSION = 10_000
_OFFSET = "t_offset"  # The time from which t counts, as in the DSEC data set.


def _slices(arrays: Mapping[str, Any]) -> Iterator[Columns]:
    """Chunks of named arrays, or of one structured array, that may lie on disk."""
    for start in range(0, _common_length([array.shape for array in arrays.values()]), CHUNK):
        yield _columns({key: array[start : start + CHUNK] for key, array in arrays.items()})


def _common_length(shapes: list[tuple[int, ...]]) -> int:
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise InputError(
            f"Events need 1-D arrays of one length, but the shapes are {shapes}. "
            "Store arrays named t, x, y and p, or one structured array with those fields."
        )
    return shapes[0][0]


def _columns(arrays: dict[str, np.ndarray]) -> Columns:
    if len(arrays) > 1:
        return arrays
    (events,) = arrays.values()
    return {key: events[name] for key, name in require_fields(events.dtype.names or ()).items()}


def _require_single(shape: tuple[int, ...]) -> None:
    if math.prod(shape) != 1:
        raise InputError(f"{_OFFSET} must be one number, but has the shape {shape}. Correct it.")


def _shifted(chunks: Iterator[Columns], offset: Any) -> Iterator[Columns]:
    """The chunks, with an offset added to their times."""
    offset = np.asarray(offset).item()
    for columns in chunks:
        if offset:
            t = columns["t"]
            whole = t.dtype.kind != "f"
            if offset % 1 if whole else isinstance(offset, int) and (t % 1).any():
                raise InputError(
                    f"Only one of t and {_OFFSET} is in whole numbers, so their units may differ. "
                    "Store both in one unit and type."
                )
            columns["t"] = t.astype(np.int64) + int(offset) if whole else t.astype(float) + offset
        yield columns


def open_array(events: np.ndarray) -> Source:
    """A structured array, as tonic and faery give."""
    require_fields(events.dtype.names or ())
    return Source("array", lambda: _slices({"events": events}))


def _read_npy(files: Mapping[str, IO[bytes]]) -> Iterator[Columns]:
    """Chunks of .npy streams. Unlike `numpy.load`, this never holds a whole array."""
    headers = {key: npy_header(file) for key, file in files.items()}
    length = _common_length([shape for shape, _ in headers.values()])
    for start in range(0, length, CHUNK):
        count = min(CHUNK, length - start)
        yield _columns(
            {
                key: np.frombuffer(files[key].read(count * dtype.itemsize), dtype, count)
                for key, (_, dtype) in headers.items()
            }
        )


def open_npy(path: Path) -> Source:
    """One structured array."""

    def chunks() -> Iterator[Columns]:
        with path.open("rb") as file:
            yield from _read_npy({"events": file})

    return Source("NumPy", chunks)


def open_npz(path: Path) -> Source:
    """Named arrays, one structured array, or the PCL authors' unnamed t, x, y, p and camera."""
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        offset = 0
        if _OFFSET in names:
            names.remove(_OFFSET)
            with archive.open(f"{_OFFSET}.npy") as file:
                shape, dtype = npy_header(file)
                _require_single(shape)
                offset = np.frombuffer(file.read(dtype.itemsize), dtype)
    if len(names) == 1 or "events" in names:
        fields = {"events": "events" if "events" in names else names[0]}
    elif set(names) == set(_PCL_ORDER.values()):
        fields = _PCL_ORDER
    else:
        fields = require_fields(names)

    def chunks() -> Iterator[Columns]:
        with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as stack:
            members = {key: archive.open(f"{name}.npy") for key, name in fields.items()}
            yield from _read_npy({key: stack.enter_context(x) for key, x in members.items()})

    return Source("NumPy", lambda: _shifted(chunks(), offset))


def open_hdf5(path: Path) -> Source:
    """A group of datasets t, x, y and p, or a compound dataset with those fields, anywhere."""
    h5py = import_extra("h5py", "events")
    found: dict[str, dict[str, str]] = {}

    def visit(_: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and find_fields(node.dtype.names or ()):
            found[node.name] = {"events": node.name}
        elif isinstance(node, h5py.Group) and (fields := find_fields(node)):
            found[node.name] = {key: f"{node.name}/{name}" for key, name in fields.items()}

    with h5py.File(path, "r") as file:
        visit("", file)
        file.visititems(visit)
        if not found:
            raise InputError("It has no group with datasets t, x, y and p. Store the events so.")
        if len(found) > 1:
            raise InputError(f"It holds several recordings: {list(found)[:4]}. Store each alone.")
        ((place, fields),) = found.items()
        for key, name in fields.items():
            _require_stored(h5py, file, name, timed=key in ("t", "events"))
        attributes = (file[place].attrs, file.attrs)
        stated = [(a["height"], a["width"]) for a in attributes if {"height", "width"} <= set(a)]
        offset = _nearest_offset(file, place)

    def chunks() -> Iterator[Columns]:
        with h5py.File(path, "r") as file:
            yield from _slices({key: file[name] for key, name in fields.items()})

    sensor = (int(stated[0][0]), int(stated[0][1])) if stated else None
    return Source("HDF5", lambda: _shifted(chunks(), offset), sensor)


def _nearest_offset(file: Any, place: str) -> Any:
    """The offset, as a dataset or an attribute, beside the events or in a group above them."""
    for name in map(str, [place, *PurePosixPath(place).parents]):
        offset = file.get(f"{name}/{_OFFSET}", file[name].attrs.get(_OFFSET))
        if offset is not None:
            _require_single(np.shape(offset))
            return np.asarray(offset)
    return 0


def _require_stored(h5py: Any, file: Any, name: str, timed: bool) -> None:
    """Refuse data that are in other files, need a plugin, or were never written."""
    if isinstance(file.get(name, getlink=True), h5py.ExternalLink) or (
        file[name].external or file[name].is_virtual
    ):
        raise InputError(f"{name} points to another file. Merge the two with h5repack.")
    dataset = file[name]
    storage = dataset.id.get_create_plist()
    filters = [storage.get_filter(n)[0] for n in range(storage.get_nfilters())]
    if not all(map(h5py.h5z.filter_avail, filters)):
        import_extra("hdf5plugin", "events")  # This registers Blosc, LZ4, Zstandard and others.
    if not all(map(h5py.h5z.filter_avail, filters)):
        raise InputError(f"{name} is compressed with an unknown plugin. Store it with gzip.")
    if timed and dataset.nbytes > _MAX_COMPRESSION * min(
        dataset.id.get_storage_size(), file.id.get_filesize()
    ):
        raise ValueError(f"{name} is longer than the data that were stored")
