"""From a decoder's columns to checked events in time order."""

from collections.abc import Iterable, Iterator

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.events.source import CHUNK, Columns
from pcdyn.io.reading import seconds_per

EVENT = np.dtype([("t", np.int64), ("x", np.uint16), ("y", np.uint16), ("on", np.bool_)])
LARGEST_SIDE = 16_384
MAX_DISORDER_US = 100_000
_MAX_HELD = 8 * CHUNK
_LATEST_US = 1e17  # About 3,000 years. Nanoseconds since 1970 exceed it.


def checked(
    chunks: Iterable[Columns],
    sensor: tuple[int, int] | None,
    time_unit: str | None,
    camera: int | None,
) -> Iterator[np.ndarray]:
    """Arrays of `EVENT`, from one camera, with times in µs and pixels on the sensor."""
    seen: set[float] = set()
    for columns in chunks:
        for key, values in columns.items():
            if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                raise InputError(f"{key} must be one finite number per event. Correct the data.")
        if camera is not None:
            own = columns.get("c", np.zeros(len(columns["t"]))) == camera
            columns = {key: values[own] for key, values in columns.items()}
        if not len(columns["t"]):
            continue
        cameras = columns.get("c", np.zeros(1, int))
        seen |= {cameras.min().item(), cameras.max().item()}
        if len(seen) > 1:
            raise option_error("It holds cameras {}. Choose one with camera=.", sorted(seen))
        time_unit = time_unit or _usual_unit(columns["t"])
        events = np.empty(len(columns["t"]), EVENT)
        events["t"] = _microseconds(columns["t"], time_unit)
        events["x"], events["y"] = _pixels(columns["x"], columns["y"], sensor)
        events["on"] = _polarity(columns["p"])
        yield events
    if camera is not None and not seen:
        raise InputError(f"It has no events from camera {camera}. Choose another.")


def _usual_unit(t: np.ndarray) -> str:
    """Whole numbers are µs and fractions are seconds, as in every common data set."""
    if t.dtype.kind != "f" or not (t % 1).any():
        return "us"
    if abs(t).max() >= 10 and np.allclose(t, t.round(3), rtol=0, atol=4e-7):
        raise option_error(
            "Times such as {:.3f}, with three decimals, could be seconds or milliseconds. "
            'Give time_unit="s" or time_unit="ms".',
            t[-1],
        )
    return "s"


def _microseconds(t: np.ndarray, unit: str) -> np.ndarray:
    scale = round(seconds_per(unit) * 1e9) / 1000
    if (latest := max(-float(t.min()), float(t.max()))) * scale > _LATEST_US:
        raise option_error(
            "A time of {} is not plausible. "
            "Give the right time_unit=, or copy the file again if it is corrupt.",
            f"{latest:g} {unit}",
        )
    return t if scale == 1 and t.dtype.kind != "f" else np.rint(t.astype(float) * scale)


def _pixels(
    x: np.ndarray, y: np.ndarray, sensor: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray]:
    height, width = sensor or (LARGEST_SIDE, LARGEST_SIDE)
    wrong = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    if "f" in (x.dtype.kind, y.dtype.kind):
        wrong |= (x != np.floor(x)) | (y != np.floor(y))
    if wrong.any():
        where = f"the {width}x{height} sensor" if sensor else "any sensor"
        raise option_error(
            '{} Give the right sensor="WIDTHxHEIGHT", or copy the file again if it is corrupt.',
            f"An event at x={x[wrong][0]:g}, y={y[wrong][0]:g} is outside the pixels of {where}.",
        )
    return x, y


def _polarity(p: np.ndarray) -> np.ndarray:
    on = p == 1
    if (wrong := ~on & (p != 0) & (p != -1)).any():
        raise InputError(
            f"Polarity must be 1 for ON, and 0 or -1 for OFF, but got {p[wrong][0]:g}. "
            "Check the order of the columns, or copy the file again if it is corrupt."
        )
    return on


def in_order(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Sort events that are slightly out of order, by holding the latest ones back."""
    waiting, fresh = [], 0
    latest = released = -int(_LATEST_US)
    for events in chunks:
        front = np.maximum(np.maximum.accumulate(events["t"]), latest)
        if (late := front - events["t"] > MAX_DISORDER_US).any():
            raise InputError(
                f"Time goes back from {front[late][0]} to {events['t'][late][0]} µs, which is "
                f"over {MAX_DISORDER_US // 1000} ms. Sort the events, or split the recording."
            )
        latest, fresh = front[-1], fresh + len(events)
        waiting.append(events)
        if fresh >= CHUNK:
            events = _merged(waiting, released)
            ready = np.searchsorted(events["t"], latest - MAX_DISORDER_US)
            ready = max(ready, len(events) - _MAX_HELD)
            waiting, fresh = [events[ready:]], 0
            if ready:
                released = events["t"][ready - 1]
                yield events[:ready]
    if waiting:
        yield _merged(waiting, released)


def joined(chunks: list[np.ndarray]) -> np.ndarray:
    """Concatenate events as raw records, which NumPy copies far faster than field by field."""
    records = [events.view(f"V{EVENT.itemsize}") for events in [np.empty(0, EVENT), *chunks]]
    return np.concatenate(records).view(EVENT)


def _merged(chunks: list[np.ndarray], earliest: int) -> np.ndarray:
    events = joined(chunks)
    if (np.diff(events["t"]) < 0).any():
        events = events.take(np.argsort(events["t"], kind="stable"))
    # Only a burst that overflows the buffer can leave an event behind those already released.
    np.maximum(events["t"], earliest, out=events["t"])
    return events
