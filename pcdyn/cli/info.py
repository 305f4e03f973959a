"""`pcdyn info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pcdyn.cli.common import JsonOption, printable, progress
from pcdyn.cli.event_options import Camera, Crop, Downsample, Sensor, TimeUnit, given


def command(
    file: Annotated[Path, typer.Argument(help="A recording, a folder of events, or a model.")],
    sensor: Sensor = None,
    crop: Crop = None,
    downsample: Downsample = None,
    time_unit: TimeUnit = None,
    camera: Camera = None,
    json: JsonOption = False,
) -> None:
    """Describe an event recording, a recorded response or a saved model.

    Example: pcdyn info recording.aedat4
    """
    from pcdyn.core.plain import to_json
    from pcdyn.io import describe

    options = given(sensor, crop, downsample, time_unit, camera)
    with progress("Reading"):
        found = describe(file, **options)
    if json:
        print(to_json(found))
        return
    for key, value in found.items():
        if value is not None or key in ("width", "height"):
            print(f"{key:<15}{_show(key, value)}")


def _show(key: str, value: Any) -> str:
    if value is None:
        return "not stated"
    if key == "sweep_numbers":
        pairs = [f"{position}={number}" for position, number in enumerate(value)]
        lines = [", ".join(pairs[start : start + 8]) for start in range(0, len(pairs), 8)]
        return ("\n" + " " * 15).join(["position=number, for --sweep and --sweep-number", *lines])
    if isinstance(value, int) and not key.endswith("_us"):
        return f"{value:,}"
    if isinstance(value, dict):
        items = [f"{_show('', k)}: {_show(k, v)}" for k, v in value.items() if v is not None]
        return ("\n" + " " * 15 if key in ("parts", "notes") else ", ").join(items)
    if isinstance(value, list):
        listed = key != "recordings" and len(value) <= 20
        return f"[{', '.join(_show(key, item) for item in value)}]" if listed else f"{len(value):,}"
    return printable(str(value))
