"""The arguments and options that several commands share, as annotations for Typer."""

from pathlib import Path
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write report.html and results.json here.")
]

# Event recordings, and the options of `read_events`.
EventFiles = Annotated[list[Path], typer.Argument(help="Event files, or folders of them.")]
SensorOption = Annotated[
    str | None, typer.Option(metavar="WxH", help="The sensor's size, if the file has none.")
]
CropOption = Annotated[
    str | None, typer.Option(metavar="WxH+LEFT+TOP", help="Keep only the events in this window.")
]
DownsampleOption = Annotated[
    int | None, typer.Option(metavar="N", help="After cropping, merge N x N pixels into one.")
]
EventTimeUnitOption = Annotated[
    str | None, typer.Option(metavar="UNIT", help="s, ms, us or ns, for text and array files.")
]
CameraOption = Annotated[
    int | None, typer.Option(metavar="N", help="The camera to read, in a file with several.")
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set. The others are None, and are left to the library."""
    return {name: value for name, value in options.items() if value is not None}
