"""Events in HDF5 files. h5py is an optional dependency, so its objects are typed as `Any`."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.events.arrays import (
    STRUCTURED,
    TIME_OFFSET,
    in_chunks,
    require_single_offset,
    with_time_offset,
)
from pcdyn.io.events.source import Columns, Sensor, Source, find_fields

# Times that take up less than one part in so many of their full size were never written.
_MAX_COMPRESSION_RATIO = 10_000


class _Location(NamedTuple):
    """Where in a file its events are.

    Attributes:
        node: The path of their group, or of their compound dataset.
        datasets: The path of the dataset for each key of `Columns`, or for `STRUCTURED`.
    """

    node: str
    datasets: dict[str, str]


def open_hdf5(path: Path) -> Source:
    """A group of datasets t, x, y and p, or a compound dataset with those fields, anywhere."""
    with _import_h5py().File(path, "r") as file:
        location = _locate_events(file)
        for key, name in location.datasets.items():
            _require_in_this_file(file, name)
            _require_decompressor(file[name], name)
            # Only the times must vary. Another column may be constant, and shrink to nothing.
            if key in ("t", STRUCTURED):
                _require_written(file, name)
        sensor = _stated_sensor(file, location.node)
        offset = _nearest_time_offset(file, location.node)

    def chunks() -> Iterator[Columns]:
        with _import_h5py().File(path, "r") as file:
            yield from in_chunks({key: file[name] for key, name in location.datasets.items()})

    return Source("HDF5", lambda: with_time_offset(chunks(), offset), sensor)


def _import_h5py() -> Any:
    return import_extra("h5py", "events")


def _locate_events(file: Any) -> _Location:
    """The one place in the file that holds events."""
    h5py = _import_h5py()
    found: dict[str, _Location] = {}

    def visit(_name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            if find_fields(node.dtype.names or ()):
                found[node.name] = _Location(node.name, {STRUCTURED: node.name})
        elif isinstance(node, h5py.Group):
            fields = find_fields(node.keys())
            if fields:
                datasets = {key: f"{node.name}/{name}" for key, name in fields.items()}
                found[node.name] = _Location(node.name, datasets)

    visit("", file)  # `visititems` leaves out the root.
    file.visititems(visit)
    if not found:
        raise InputError("It has no group with datasets t, x, y and p. Store the events so.")
    if len(found) > 1:
        raise InputError(f"It holds several recordings: {list(found)[:4]}. Store each alone.")
    (location,) = found.values()
    return location


def _require_in_this_file(file: Any, name: str) -> None:
    """Refuse a dataset that would be read from another file, in any of HDF5's three ways."""
    is_link = isinstance(file.get(name, getlink=True), _import_h5py().ExternalLink)
    if is_link or file[name].external or file[name].is_virtual:
        raise InputError(f"{name} points to another file. Merge the two with h5repack.")


def _require_decompressor(dataset: Any, name: str) -> None:
    """Load the plugins that a dataset's compression needs, and refuse it if none helps."""
    is_available = _import_h5py().h5z.filter_avail
    properties = dataset.id.get_create_plist()
    filter_codes = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
    if all(map(is_available, filter_codes)):
        return

    import_extra("hdf5plugin", "events")  # This registers Blosc, LZ4, Zstandard and others.
    if not all(map(is_available, filter_codes)):
        raise InputError(f"{name} is compressed with an unknown plugin. Store it with gzip.")


def _require_written(file: Any, name: str) -> None:
    """Refuse a dataset that was declared and not filled, which HDF5 reads as a run of zeros."""
    dataset = file[name]
    stored_bytes = min(dataset.id.get_storage_size(), file.id.get_filesize())
    if dataset.nbytes > _MAX_COMPRESSION_RATIO * stored_bytes:
        raise ValueError(f"{name} is longer than the data that were stored")


def _stated_sensor(file: Any, node: str) -> Sensor | None:
    """The attributes "height" and "width" of the events' node or else of the file, if any."""
    for attributes in (file[node].attrs, file.attrs):
        if "height" in attributes and "width" in attributes:
            return int(attributes["height"]), int(attributes["width"])
    return None


def _nearest_time_offset(file: Any, node: str) -> np.ndarray | int:
    """The offset, as a dataset or an attribute, beside the events or in a group above them."""
    parents = [str(parent) for parent in PurePosixPath(node).parents]
    for name in [node, *parents]:
        as_attribute = file[name].attrs.get(TIME_OFFSET)
        offset = file.get(f"{name}/{TIME_OFFSET}", default=as_attribute)
        if offset is not None:
            require_single_offset(np.shape(offset))
            return np.asarray(offset)
    return 0
