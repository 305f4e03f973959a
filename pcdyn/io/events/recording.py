"""`read_events`, and the recording that it returns."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, LiteralString

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.events import arrays, binary, stream
from pcdyn.io.events.source import Columns, Source
from pcdyn.io.reading import FilePath, existing_file, reading, seconds_per

if TYPE_CHECKING:
    import pandas as pd

    from pcdyn.core.events import Events

MAX_IN_MEMORY = 200_000_000
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
_OPENERS = {
    **dict.fromkeys((".aedat4", ".aedat"), binary.open_aedat),
    ".raw": binary.open_raw,
    ".dat": binary.open_dat,
    ".es": binary.open_es,
    **dict.fromkeys((".h5", ".hdf5"), arrays.open_hdf5),
    ".npz": arrays.open_npz,
    ".npy": arrays.open_npy,
}
SUFFIXES = (*_OPENERS, ".bin", *TEXT_SUFFIXES)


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
    """

    name: str
    full_sensor: tuple[int, int] | None
    crop: tuple[int, int, int, int] | None
    downsample: int
    format: str
    time_unit: str | None
    _columns: Callable[[], Iterator[Columns]]
    _camera: int | None

    @property
    def sensor(self) -> tuple[int, int] | None:
        """The (height, width) of the events as they are delivered. None if it is unknown."""
        size = self.crop[2:] if self.crop else self.full_sensor
        return size and (-(-size[0] // self.downsample), -(-size[1] // self.downsample))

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
            found = stream.checked(self._columns(), self.full_sensor, self.time_unit, self._camera)
            yield from stream.in_order(filter(len, map(self._reframe, found)))

    def _reframe(self, events: np.ndarray) -> np.ndarray:
        if self.crop:
            top, left, height, width = self.crop
            x, y = events["x"], events["y"]
            events = events.compress(
                (y >= top) & (y < top + height) & (x >= left) & (x < left + width)
            )
            events["x"] -= left
            events["y"] -= top
        if self.downsample > 1:
            events["x"] //= self.downsample
            events["y"] //= self.downsample
        return events

    def to_array(self) -> np.ndarray:
        """All the events in one structured array, at 13 bytes each."""
        chunks, count = [], 0
        for events in self.chunks():
            chunks.append(events)
            if (count := count + len(events)) > MAX_IN_MEMORY:
                raise InputError(
                    f"{self.name} has over {MAX_IN_MEMORY:,} events, too many to hold at once. "
                    "Loop over chunks(), or crop it."
                )
        return stream.joined(chunks)

    def to_pandas(self) -> "pd.DataFrame":
        """All the events, as a table with the columns t (µs), x, y and on."""
        import pandas as pd

        return pd.DataFrame(self.to_array())

    def channels(self, events: np.ndarray) -> np.ndarray:
        """Each event's index in a row-major (y, x, ON/OFF) array, as a column's input is."""
        width = self.known_sensor()[1]
        return (events["y"].astype(np.int32) * width + events["x"]) * 2 + ~events["on"]

    def to_input(self) -> "Events":
        """The whole recording as an input for `simulate`, in ms from its first event."""
        from pcdyn.core.events import Events

        (height, width), events = self.known_sensor(), self.to_array()
        times = (events["t"] - events["t"][:1].sum()) / 1000
        return Events(times, self.channels(events), size=height * width * 2)

    def summary(self) -> dict[str, Any]:
        """Counts, first and last times, the sensor, and the extent that the events cover."""
        count = on = right = bottom = 0
        first = last = None
        for events in self.chunks():
            count, on = count + len(events), on + int(events["on"].sum())
            first, last = int(events["t"][0]) if first is None else first, int(events["t"][-1])
            right = max(right, int(events["x"].max()) + 1)
            bottom = max(bottom, int(events["y"].max()) + 1)
        height, width = self.sensor or (None, None)
        return {
            "events": count,
            "on_events": on,
            "first_us": first,
            "last_us": last,
            "width": width,
            "height": height,
            "extent_width": right,
            "extent_height": bottom,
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
    size = None if sensor is None else _geometry(sensor, "sensor=", "WIDTHxHEIGHT")
    window = None if crop is None else _geometry(crop, "crop=", "WIDTHxHEIGHT+LEFT+TOP")
    if not (isinstance(downsample, int | np.integer) and 1 <= downsample <= stream.LARGEST_SIDE):
        raise option_error("downsample= must be a whole number from 1, but got {!r}.", downsample)
    if not isinstance(source, np.ndarray):
        source = existing_file(source)
    name = "events" if isinstance(source, np.ndarray) else str(source)
    with reading(name, "events"):
        opened = _open(source, size)
        unit = opened.time_unit if time_unit is None else time_unit
        if unit is not None and seconds_per(unit) != seconds_per(opened.time_unit or unit):
            raise option_error("Its times are in {}. Leave out time_unit=.", opened.time_unit)
        if stated := opened.sensor:
            if not all(1 <= side <= stream.LARGEST_SIDE for side in stated):
                raise ValueError(f"it states a sensor of {stated[1]}x{stated[0]}")
            if size not in (None, stated):
                raise option_error("Its sensor is {1}x{0}. Leave out sensor=.", *stated)
        size = stated or size
        if window and size and (np.add(window[:2], window[2:]) > size).any():
            raise option_error("crop= reaches outside the {1}x{0} sensor. Shrink it.", *size)
    factor = int(downsample)
    return EventRecording(name, size, window, factor, opened.format, unit, opened.chunks, camera)


def _open(source: Path | np.ndarray, sensor: tuple[int, int] | None) -> Source:
    if isinstance(source, np.ndarray):
        return arrays.open_array(source)
    suffix = source.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        from pcdyn.io.events.text import open_text  # pandas is slow to import.

        return open_text(source)
    if suffix == ".bin":
        return binary.open_nmnist(source, sensor)
    if suffix not in _OPENERS:
        raise InputError(
            f"pcdyn reads events from {' '.join(SUFFIXES)} files, not {suffix or 'this'}. Load it "
            "with its own library, and convert it with numpy.savez(path, t=t, x=x, y=y, p=p)."
        )
    return _OPENERS[suffix](source)


def _geometry(value: Any, option: LiteralString, form: str) -> Any:
    """(height, width), after (top, left) if `form` has them, from a tuple or from text."""
    count = 4 if "+" in form else 2
    parts = value
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+) ?[xX×] ?(\d+)(?:\+(\d+)\+(\d+))?", value.strip())
        parts = [int(part) for part in reversed(match.groups()) if part] if match else ()
    if not (
        isinstance(parts, tuple | list)
        and len(parts) == count
        and all(isinstance(n, int | np.integer) and 0 <= n <= stream.LARGEST_SIDE for n in parts)
        and min(parts[-2:]) > 0
    ):
        forms = f"{form}, or ({'top, left, ' * (count == 4)}height, width) in Python"
        template = option + " must be {}, with sides from 1 to {}, but got {!r}."
        raise option_error(template, forms, stream.LARGEST_SIDE, value)
    return tuple(map(int, parts))


def event_files(paths: Iterable[FilePath]) -> list[Path]:
    """The given files, and in sorted order the event files at any depth of the given folders."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(existing_file(path))
            continue
        found = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in SUFFIXES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not re.match("readme|licen[cs]e", file.name, re.IGNORECASE)
        ]
        if not found:
            raise InputError(f"{path} holds no event files ({' '.join(SUFFIXES)}). Check the path.")
        files += found
    return files
