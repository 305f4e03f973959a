"""`pcdyn train`: train a column on event recordings."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

import pcdyn as pc
from pcdyn.cli.options import (
    CameraOption,
    CropOption,
    DownsampleOption,
    EventFiles,
    EventTimeUnitOption,
    JsonOption,
    SensorOption,
    given,
)
from pcdyn.cli.terminal import progress_bar
from pcdyn.core.jsonable import to_json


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
    as_json: JsonOption = False,
    sensor: SensorOption = None,
    crop: CropOption = None,
    downsample: DownsampleOption = None,
    time_unit: EventTimeUnitOption = None,
    camera: CameraOption = None,
) -> None:
    """Train a PCL column on event recordings.

    Without --crop or --downsample, a large sensor is downsampled to at most 5,000 pixels.

    Example: pcdyn train recordings/ --save column.pcdyn
    """
    reading = given(
        sensor=sensor, crop=crop, downsample=downsample, time_unit=time_unit, camera=camera
    )
    with progress_bar("Training") as update:
        training = pc.train(
            events,
            save,
            column=cast(Any, column),  # The library checks it.
            epochs=epochs,
            seed=seed,
            resume=resume,
            overwrite=overwrite,
            save_every=save_every,
            progress=update,
            **reading,
        )

    if as_json:
        print(to_json({"saved": str(save), **training.summary()}))
    else:
        print(f"{training}\nSaved {save}")
