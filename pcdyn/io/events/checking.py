"""From a decoder's raw columns to checked events, in one form for all formats."""

from collections.abc import Iterable, Iterator

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.events.source import Columns, Sensor
from pcdyn.io.reading import seconds_per

EVENT = np.dtype([("t", np.int64), ("x", np.uint16), ("y", np.uint16), ("on", np.bool_)])
"""A checked event: its time in µs, its pixel, and whether the brightness rose."""

MAX_SIDE = 16_384
"""The most pixels that a sensor may have each way."""

MAX_TIME_US = 1e17
"""About 3,000 years. Nanoseconds since 1970 exceed it, and so are not mistaken for µs."""

# Times with only three decimals could be seconds or ms. If all are below this, they are seconds.
_MIN_AMBIGUOUS_TIME = 10
_THREE_DECIMALS_TOLERANCE = 4e-7  # Below half a µs, so that times in seconds to the µs differ.


def checked(
    chunks: Iterable[Columns],
    sensor: Sensor | None,
    time_unit: str | None,
    camera: int | None,
) -> Iterator[np.ndarray]:
    """Arrays of `EVENT`, from one camera, with times in µs and pixels on the sensor.

    Args:
        chunks: A decoder's columns.
        sensor: The (height, width), if it is known.
        time_unit: The unit of the columns' times. If None, it is inferred from the first chunk.
        camera: The camera to keep. If None, there must be only one.
    """
    cameras_seen: set[float] = set()
    for columns in chunks:
        _require_finite_numbers(columns)
        if camera is not None:
            columns = _from_camera(columns, camera)
        if len(columns["t"]) == 0:
            continue

        cameras_seen |= _lowest_and_highest_camera(columns)
        if len(cameras_seen) > 1:
            raise option_error(
                "It holds cameras {}. Choose one with camera=.", sorted(cameras_seen)
            )
        if not time_unit:
            time_unit = _infer_time_unit(columns["t"])

        events = np.empty(len(columns["t"]), EVENT)
        events["t"] = _in_microseconds(columns["t"], time_unit)
        _require_on_sensor(columns["x"], columns["y"], sensor)
        events["x"] = columns["x"]
        events["y"] = columns["y"]
        events["on"] = _is_on(columns["p"])
        yield events

    if camera is not None and not cameras_seen:
        raise InputError(f"It has no events from camera {camera}. Choose another.")


def _require_finite_numbers(columns: Columns) -> None:
    for key, values in columns.items():
        is_numeric = values.dtype.kind in "biuf"
        if values.ndim != 1 or not is_numeric or not np.isfinite(values).all():
            raise InputError(f"{key} must be one finite number per event. Correct the data.")


def _from_camera(columns: Columns, camera: int) -> Columns:
    """The events of one camera. In a file that names no cameras, all are from camera 0."""
    cameras = columns.get("c", np.zeros(len(columns["t"])))
    is_kept = cameras == camera
    return {key: values[is_kept] for key, values in columns.items()}


def _lowest_and_highest_camera(columns: Columns) -> set[float]:
    """Enough to tell whether there are several cameras, without sorting the column."""
    if "c" not in columns:
        return {0}
    return {columns["c"].min().item(), columns["c"].max().item()}


def _infer_time_unit(t: np.ndarray) -> str:
    """Whole numbers are µs and fractions are seconds, as in every common data set."""
    has_fractions = t.dtype.kind == "f" and (t % 1).any()
    if not has_fractions:
        return "us"

    has_three_decimals = np.allclose(t, t.round(3), rtol=0, atol=_THREE_DECIMALS_TOLERANCE)
    if has_three_decimals and abs(t).max() >= _MIN_AMBIGUOUS_TIME:
        raise option_error(
            "Times such as {:.3f}, with three decimals, could be seconds or milliseconds. "
            'Give time_unit="s" or time_unit="ms".',
            t[-1],
        )
    return "s"


def _in_microseconds(t: np.ndarray, unit: str) -> np.ndarray:
    """Times in `unit` as whole numbers of µs, which may still have a floating-point type."""
    # Going through whole nanoseconds makes the factor exact.
    nanoseconds_per_unit = round(seconds_per(unit) * 1e9)
    microseconds_per_unit = nanoseconds_per_unit / 1000

    largest = max(-float(t.min()), float(t.max()))
    if largest * microseconds_per_unit > MAX_TIME_US:
        raise option_error(
            "A time of {} is not plausible. "
            "Give the right time_unit=, or copy the file again if it is corrupt.",
            f"{largest:g} {unit}",
        )

    if microseconds_per_unit == 1 and t.dtype.kind != "f":
        return t
    return np.rint(t.astype(float) * microseconds_per_unit)


def _require_on_sensor(x: np.ndarray, y: np.ndarray, sensor: Sensor | None) -> None:
    """Refuse coordinates that are outside the sensor, or between its pixels."""
    height, width = sensor or (MAX_SIDE, MAX_SIDE)
    is_wrong = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    if x.dtype.kind == "f" or y.dtype.kind == "f":
        is_wrong |= (x != np.floor(x)) | (y != np.floor(y))

    if is_wrong.any():
        first = is_wrong.argmax()
        where = f"the {width}x{height} sensor" if sensor else "any sensor"
        raise option_error(
            '{} Give the right sensor="WIDTHxHEIGHT", or copy the file again if it is corrupt.',
            f"An event at x={x[first]:g}, y={y[first]:g} is outside the pixels of {where}.",
        )


def _is_on(polarity: np.ndarray) -> np.ndarray:
    """Whether each event is ON. Files write ON as 1, and OFF as 0 or −1."""
    is_on = polarity == 1
    is_wrong = ~is_on & (polarity != 0) & (polarity != -1)
    if is_wrong.any():
        raise InputError(
            f"Polarity must be 1 for ON, and 0 or -1 for OFF, but got {polarity[is_wrong][0]:g}. "
            "Check the order of the columns, or copy the file again if it is corrupt."
        )
    return is_on
