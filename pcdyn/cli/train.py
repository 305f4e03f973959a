"""`pcdyn train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pcdyn.cli.common import JsonOption, progress
from pcdyn.cli.event_options import Camera, Crop, Downsample, Events, Sensor, TimeUnit, given


def command(
    events: Events,
    save: Annotated[Path, typer.Option(metavar="FILE", help="Save here, while training too.")],
    column: Annotated[
        str, typer.Option(metavar="SIZE", help="paper (64 simple features) or small (16).")
    ] = "paper",
    epochs: Annotated[int, typer.Option(metavar="N", help="Passes in each of two phases.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="Draws the weights and the order.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Continue FILE if it exists.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    save_every: Annotated[float, typer.Option(metavar="SECONDS", help="Time between saves.")] = 30,
    sensor: Sensor = None,
    crop: Crop = None,
    downsample: Downsample = None,
    time_unit: TimeUnit = None,
    camera: Camera = None,
    json: JsonOption = False,
) -> None:
    """Train a PCL column on event recordings.

    Without --crop or --downsample, a large sensor is downsampled to at most 5,000 pixels.

    Example: pcdyn train recordings/ --save column.pcdyn
    """
    from pcdyn.camera.streaming import input_sensor
    from pcdyn.camera.training import train
    from pcdyn.core.plain import to_json

    options: dict[str, Any] = {"column": column, "epochs": epochs, "seed": seed}
    options |= {"resume": resume, "overwrite": overwrite, "save_every": save_every}
    options |= given(sensor, crop, downsample, time_unit, camera)
    with progress("Training") as update:
        done = train(events, save, progress=update, **options)
    height, width = input_sensor(done.column)
    if json:
        facts = {key: value for key, value in vars(done).items() if key != "column"}
        print(to_json({"saved": str(save), "width": width, "height": height, **facts}))
        return
    shrunk = f", downsampled by {done.downsample}" if done.downsample > 1 else ""
    print(
        f"{'Resumed' if done.resumed else 'Trained'} a column of {width}x{height} pixels{shrunk}."
    )
    print(f"Recordings: {done.recordings:,}. Events shown, over all passes: {done.events:,}.")
    print(f"Saved {save}")
