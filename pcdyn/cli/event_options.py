"""The options of `read_events`, for the commands that read event recordings."""

from pathlib import Path
from typing import Annotated, Any

import typer

Events = Annotated[list[Path], typer.Argument(help="Event files, or folders of them.")]
Sensor = Annotated[
    str | None, typer.Option(metavar="WxH", help="The sensor's size, if the file has none.")
]
Crop = Annotated[
    str | None, typer.Option(metavar="WxH+LEFT+TOP", help="Keep only the events in this window.")
]
Downsample = Annotated[
    int | None, typer.Option(metavar="N", help="After cropping, merge N x N pixels into one.")
]
TimeUnit = Annotated[
    str | None, typer.Option(metavar="UNIT", help="s, ms, us or ns, for text and array files.")
]
Camera = Annotated[
    int | None, typer.Option(metavar="N", help="The camera to read, in a file with several.")
]


def given(
    sensor: Sensor, crop: Crop, downsample: Downsample, time_unit: TimeUnit, camera: Camera
) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in locals().items() if value is not None}
