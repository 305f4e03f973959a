"""`pcdyn info`: describe a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.flags import with_flags
from pcdyn.cli.options import (
    CameraOption,
    CropOption,
    DownsampleOption,
    EventTimeUnitOption,
    JsonOption,
    SensorOption,
    given,
)
from pcdyn.cli.terminal import printable, progress_bar
from pcdyn.core.jsonable import to_json

_KEY_WIDTH = 15
_NEXT_LINE = "\n" + " " * _KEY_WIDTH  # A value goes on under its start.
_SWEEPS_PER_LINE = 8

# A longer list is shown by its length. Channels get more room, since a user must pick one by name.
_MAX_LISTED = 20
_MAX_LISTED_CHANNELS = 400


def command(
    file: Annotated[Path, typer.Argument(help="A recording, a folder of events, or a model.")],
    as_json: JsonOption = False,
    sensor: SensorOption = None,
    crop: CropOption = None,
    downsample: DownsampleOption = None,
    time_unit: EventTimeUnitOption = None,
    camera: CameraOption = None,
) -> None:
    """Describe an event recording, a recorded response or a saved model.

    Example: pcdyn info recording.aedat4
    """
    reading = given(
        sensor=sensor, crop=crop, downsample=downsample, time_unit=time_unit, camera=camera
    )
    with progress_bar("Reading"):
        description = pc.io.describe(file, **reading)
    description = {key: with_flags(value) for key, value in description.items()}

    if as_json:
        print(to_json(description))
        return
    for key, value in description.items():
        # A sensor's size is shown even if the file lacks it, since --sensor can then supply it.
        if value is not None or key in ("width", "height"):
            print(f"{key:<{_KEY_WIDTH}}{_format(value, key)}")


def _format(value: Any, key: str = "") -> str:
    """A value of the description as text. Some keys have a form of their own."""
    if value is None:
        return "not stated"
    if key == "sweep_numbers":
        return _format_sweep_numbers(value)
    if isinstance(value, dict):
        return _format_dict(value, key)
    if isinstance(value, list):
        return _format_list(value, key)

    is_timestamp = key.endswith("_us")
    if isinstance(value, int) and not is_timestamp:
        return f"{value:,}"
    return printable(str(value))


def _format_sweep_numbers(numbers: list[int | None]) -> str:
    """Each sweep's position in an NWB file, with the number that the file gives it."""
    pairs = [f"{position}={number}" for position, number in enumerate(numbers)]
    lines = ["position=number, for --sweep and --sweep-number"]
    for start in range(0, len(pairs), _SWEEPS_PER_LINE):
        lines.append(", ".join(pairs[start : start + _SWEEPS_PER_LINE]))
    return _NEXT_LINE.join(lines)


def _format_dict(values: dict[Any, Any], key: str) -> str:
    """The entries that have a value. A saved model's parts and notes get a line each."""
    entries = []
    for name, value in values.items():
        if value is not None:
            entries.append(f"{_format(name)}: {_format(value, name)}")
    separator = _NEXT_LINE if key in ("parts", "notes") else ", "
    return separator.join(entries)


def _format_list(items: list[Any], key: str) -> str:
    """The items, or only their number if they are many or are a folder's recordings."""
    max_listed = _MAX_LISTED_CHANNELS if key == "channels" else _MAX_LISTED
    if key == "recordings" or len(items) > max_listed:
        return f"{len(items):,}"
    return "[" + ", ".join(_format(item, key) for item in items) + "]"
