"""`pcdyn train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import progress
from pcdyn.cli.options import EventFiles, JsonOption, reads_events
from pcdyn.core.jsonable import to_json


@reads_events
def command(
    events: EventFiles,
    save: Annotated[Path, typer.Option(metavar="FILE", help="Save here, while training too.")],
    column: Annotated[
        str, typer.Option(metavar="SIZE", help="auto (fitted to the recordings), paper or small.")
    ] = "auto",
    epochs: Annotated[int, typer.Option(metavar="N", help="Passes in each of two phases.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="Draws the weights and the order.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Continue FILE if it exists.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    save_every: Annotated[float, typer.Option(metavar="SECONDS", help="Time between saves.")] = 30,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Train a PCL column on event recordings.

    Without --crop or --downsample, a large sensor is downsampled to at most 5,000 pixels.

    Example: pcdyn train recordings/ --save column.pcdyn
    """
    options |= {"column": column, "epochs": epochs, "seed": seed}
    options |= {"resume": resume, "overwrite": overwrite, "save_every": save_every}
    with progress("Training") as update:
        done = pc.train(events, save, progress=update, **options)
    print(to_json({"saved": str(save), **done.summary()}) if json else f"{done}\nSaved {save}")
