"""`read_events`, and the recording that it returns."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.events import aedat, arrays, event_stream, geometry, hdf5, nmnist, prophesee, sorting
from pcdyn.io.events.checking import MAX_SIDE, checked
from pcdyn.io.events.source import Columns, Sensor, Source
from pcdyn.io.reading import FilePath, existing_file, reading, seconds_per

if TYPE_CHECKING:
    import pandas as pd

    from pcdyn.core.events import Events

MAX_IN_MEMORY = 200_000_000
"""The most events that `to_array` will hold. They take 2.6 GB."""

_OPENERS = {
    ".aedat4": aedat.open_aedat,
    ".aedat": aedat.open_aedat,
    ".raw": prophesee.open_raw,
    ".dat": prophesee.open_dat,
    ".es": event_stream.open_es,
    ".h5": hdf5.open_hdf5,
    ".hdf5": hdf5.open_hdf5,
    ".npz": arrays.open_npz,
    ".npy": arrays.open_npy,
}
_NMNIST_SUFFIX = ".bin"
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
SUFFIXES = (*_OPENERS, _NMNIST_SUFFIX, *TEXT_SUFFIXES)

# The notes that come with a data set often have the suffix of a text recording.
_NAME_OF_NOTES = re.compile("readme|licen[cs]e", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class EventRecording:
    """An event-camera recording, read in chunks each time that it is used. See `read_events`.

    Attributes:
        name: The file's path, or "events" for an array.
        full_sensor: The (height, width) before cropping and downsampling. None if unknown.
        crop: The (top, left, height, width) that is kept, or None for all.
        downsample: The side of the square of pixels that are merged into one.
        format: The name of the file's format.
        time_unit: The unit of the file's own times, if the file or the caller states it.
        camera: The camera that is read, if one was chosen.
        raw_chunks: Starts a pass over the events as the file has them: in dictionaries of columns,
            and not yet checked, cropped or sorted. `chunks` does all of that.
    """

    name: str
    full_sensor: tuple[int, int] | None
    crop: tuple[int, int, int, int] | None
    downsample: int
    format: str
    time_unit: str | None
    camera: int | None
    raw_chunks: Callable[[], Iterator[Columns]]

    @property
    def sensor(self) -> tuple[int, int] | None:
        """The (height, width) of the events as they are delivered. None if it is unknown."""
        if self.crop is not None:
            _, _, height, width = self.crop
        elif self.full_sensor is not None:
            height, width = self.full_sensor
        else:
            return None
        # A partial square at the edge counts as a pixel.
        return math.ceil(height / self.downsample), math.ceil(width / self.downsample)

    def known_sensor(self) -> tuple[int, int]:
        """`sensor`, or an error that says how to give it."""
        if self.sensor is None:
            raise option_error(
                "{} does not state its sensor's size. `pcdyn info` shows how far the events "
                'extend. Give sensor="WIDTHxHEIGHT", or crop=.',
                self.name,
            )
        return self.sensor

    def chunks(self) -> Iterator[np.ndarray]:
        """The events in time order, as structured arrays with fields t (µs), x, y and on."""
        with reading(self.name, self.format):
            chunks = checked(self.raw_chunks(), self.full_sensor, self.time_unit, self.camera)
            chunks = (self._crop_and_downsample(events) for events in chunks)
            yield from sorting.in_time_order(events for events in chunks if len(events) > 0)

    def _crop_and_downsample(self, events: np.ndarray) -> np.ndarray:
        """The events within `crop`, in the pixels of `sensor`. This may change `events`."""
        if self.crop is not None:
            top, left, height, width = self.crop
            in_rows = (events["y"] >= top) & (events["y"] < top + height)
            in_columns = (events["x"] >= left) & (events["x"] < left + width)
            events = events.compress(in_rows & in_columns)
            events["x"] -= left
            events["y"] -= top
        if self.downsample > 1:
            events["x"] //= self.downsample
            events["y"] //= self.downsample
        return events

    def to_array(self) -> np.ndarray:
        """All the events in one structured array, at 13 bytes each."""
        chunks = []
        count = 0
        for events in self.chunks():
            chunks.append(events)
            count += len(events)
            if count > MAX_IN_MEMORY:
                raise InputError(
                    f"{self.name} has over {MAX_IN_MEMORY:,} events, too many to hold at once. "
                    "Loop over chunks(), or crop it."
                )
        return sorting.concatenate(chunks)

    def to_pandas(self) -> "pd.DataFrame":
        """All the events, as a table with the columns t (µs), x, y and on."""
        import pandas as pd

        return pd.DataFrame(self.to_array())

    def channels(self, events: np.ndarray) -> np.ndarray:
        """Each event's index in a row-major (y, x, ON/OFF) array, as a column's input is."""
        _, width = self.known_sensor()
        pixel = events["y"].astype(np.int32) * width + events["x"]
        on_or_off = (~events["on"]).astype(np.int32)  # ON is 0, and OFF is 1.
        return 2 * pixel + on_or_off

    def to_input(self) -> "Events":
        """The whole recording as an input for `simulate`, in ms from its first event."""
        from pcdyn.core.events import Events  # Reading alone needs no JAX.

        height, width = self.known_sensor()
        events = self.to_array()
        first_us = events["t"][0] if len(events) > 0 else 0
        times_ms = (events["t"] - first_us) / 1000
        return Events(times_ms, self.channels(events), size=height * width * 2)

    def summary(self) -> dict[str, Any]:
        """Counts, first and last times, the sensor, and the extent that the events cover."""
        count = on_count = 0
        extent_width = extent_height = 0
        first_us = last_us = None
        for events in self.chunks():
            count += len(events)
            on_count += int(events["on"].sum())
            if first_us is None:
                first_us = int(events["t"][0])
            last_us = int(events["t"][-1])
            extent_width = max(extent_width, int(events["x"].max()) + 1)
            extent_height = max(extent_height, int(events["y"].max()) + 1)

        height, width = self.sensor or (None, None)
        return {
            "events": count,
            "on_events": on_count,
            "first_us": first_us,
            "last_us": last_us,
            "width": width,
            "height": height,
            "extent_width": extent_width,
            "extent_height": extent_height,
        }

    def __repr__(self) -> str:
        return f"EventRecording({self.name!r}, format={self.format!r}, sensor={self.sensor})"


def read_events(
    source: FilePath | np.ndarray,
    *,
    sensor: tuple[int, int] | str | None = None,
    crop: tuple[int, int, int, int] | str | None = None,
    downsample: int = 1,
    time_unit: str | None = None,
    camera: int | None = None,
) -> EventRecording:
    """Open an event-camera recording. Its events are streamed, so any length will do.

    The formats are AEDAT 4, Prophesee RAW (EVT 2 and 3) and DAT, Event Stream and HDF5, which
    need the `events` extra; N-MNIST's .bin; text and CSV; .npz and .npy; and structured arrays.

    Args:
        source: A file, or a structured array with fields t, x, y and p.
        sensor: (height, width) or "WIDTHxHEIGHT", for a file that does not state it.
        crop: Keep only (top, left, height, width), or "WIDTHxHEIGHT+LEFT+TOP".
        downsample: After cropping, merge squares of this many pixels a side. No event is dropped.
        time_unit: "s", "ms", "us" or "ns", for text and arrays. Unless a header names the unit,
            whole numbers are taken as µs and fractions as seconds.
        camera: Which camera to read, in a file with several.

    Raises:
        InputError: If the file or an option is unusable. Damage inside the file is found when
            the events are read.
    """
    if sensor is not None:
        sensor = geometry.as_sensor(sensor)
    if crop is not None:
        crop = geometry.as_crop(crop)
    if not (isinstance(downsample, int | np.integer) and 1 <= downsample <= MAX_SIDE):
        raise option_error("downsample= must be a whole number from 1, but got {!r}.", downsample)

    if isinstance(source, np.ndarray):
        name = "events"
    else:
        source = existing_file(source)
        name = str(source)

    with reading(name, "events"):
        opened = _open(source, sensor)
        time_unit = _agreed_time_unit(stated=opened.time_unit, given=time_unit)
        sensor = _agreed_sensor(stated=opened.sensor, given=sensor)
        if crop is not None and sensor is not None:
            geometry.require_within(crop, sensor)

    return EventRecording(
        name=name,
        full_sensor=sensor,
        crop=crop,
        downsample=int(downsample),
        format=opened.format,
        time_unit=time_unit,
        camera=camera,
        raw_chunks=opened.chunks,
    )


def _agreed_time_unit(stated: str | None, given: str | None) -> str | None:
    """The unit that the file states or the caller gives. If both do, they must mean the same."""
    if given is None:
        return stated
    seconds = seconds_per(given)
    if stated is not None and seconds != seconds_per(stated):
        raise option_error("Its times are in {}. Leave out time_unit=.", stated)
    return given


def _agreed_sensor(stated: Sensor | None, given: Sensor | None) -> Sensor | None:
    """The size that the file states or the caller gives. If both do, they must be the same."""
    if stated is None:
        return given
    height, width = stated
    if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise ValueError(f"it states a sensor of {width}x{height}")
    if given is not None and given != stated:
        raise option_error("Its sensor is {}x{}. Leave out sensor=.", width, height)
    return stated


def _open(source: Path | np.ndarray, sensor: Sensor | None) -> Source:
    """Open an array, or a file with the decoder for its suffix."""
    if isinstance(source, np.ndarray):
        return arrays.open_array(source)
    suffix = source.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        from pcdyn.io.events.text import open_text  # pandas is slow to import.

        return open_text(source)
    if suffix == _NMNIST_SUFFIX:
        return nmnist.open_nmnist(source, sensor)
    if suffix not in _OPENERS:
        raise InputError(
            f"pcdyn reads events from {' '.join(SUFFIXES)} files, not {suffix or 'this'}. Load it "
            "with its own library, and convert it with numpy.savez(path, t=t, x=x, y=y, p=p)."
        )
    return _OPENERS[suffix](source)


def event_files(paths: Iterable[FilePath]) -> list[Path]:
    """The given files, and in sorted order the event files at any depth of the given folders."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(existing_file(path))
            continue
        found = [file for file in sorted(path.rglob("*")) if _is_event_file(file, folder=path)]
        if not found:
            raise InputError(f"{path} holds no event files ({' '.join(SUFFIXES)}). Check the path.")
        files += found
    return files


def _is_event_file(file: Path, folder: Path) -> bool:
    """Whether something found under `folder` is to be read as a recording."""
    is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    if is_hidden or _NAME_OF_NOTES.match(file.name):
        return False
    return file.suffix.lower() in SUFFIXES and file.is_file()
