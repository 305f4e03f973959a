"""`pcdyn encode`: run a saved column on event recordings."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

import pcdyn as pc
from pcdyn.cli.flags import with_flags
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
from pcdyn.core.files import output_folder
from pcdyn.core.jsonable import to_json


def command(
    file: Annotated[Path, typer.Argument(help="A column from `pcdyn train`.")],
    events: EventFiles,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the spikes, counts and a report here.")
    ] = None,
    controls: Annotated[
        str,
        typer.Option(
            metavar="WHICH",
            help="without: also run without the learned inhibition. all: and with spikes deleted "
            "at random, in two ways. none: neither.",
        ),
    ] = "without",
    as_json: JsonOption = False,
    sensor: SensorOption = None,
    crop: CropOption = None,
    downsample: DownsampleOption = None,
    time_unit: EventTimeUnitOption = None,
    camera: CameraOption = None,
) -> None:
    """Run a saved column on event recordings.

    They are cropped and downsampled as in training. This reports the spikes that the learned
    inhibition deleted and, where folders name classes, how well each layer decodes them.

    Example: pcdyn encode column.pcdyn digits/ --out encoded
    """
    from pcdyn.core.printing import aligned

    reading = given(
        sensor=sensor, crop=crop, downsample=downsample, time_unit=time_unit, camera=camera
    )
    with output_folder(out, report_by="encode"), progress_bar("Encoding") as update:
        encoding = pc.encode(
            file,
            events,
            out,
            controls=cast(Any, controls),  # The library checks it.
            progress=update,
            **reading,
        )
    sentences = [with_flags(sentence) for sentence in encoding.sentences()]

    if out is None:
        closing = "To keep the spikes and counts, add --out DIR."
    else:
        from pcdyn.report.encoding import write_encoding

        page = write_encoding(out, encoding, file.name, sentences)
        closing = f"Wrote the spikes, the counts and {page}"

    if as_json:
        print(to_json(encoding.summary()))
    else:
        table = aligned(encoding.table(), gap=2, left=2)
        print("\n".join([*sentences, "", table, "", closing]))
