"""`pcdyn info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import printable, progress
from pcdyn.cli.options import JsonOption, reads_events, with_flags
from pcdyn.core.jsonable import to_json


@reads_events
def command(
    file: Annotated[Path, typer.Argument(help="A recording, a folder of events, or a model.")],
    json: JsonOption = False,
    **reading: Any,
) -> None:
    """Describe an event recording, a recorded response or a saved model.

    Example: pcdyn info recording.aedat4
    """
    with progress("Reading"):
        found = {key: with_flags(value) for key, value in pc.io.describe(file, **reading).items()}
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
        listed = key != "recordings" and len(value) <= (400 if key == "channels" else 20)
        return f"[{', '.join(_show(key, item) for item in value)}]" if listed else f"{len(value):,}"
    return printable(str(value))
