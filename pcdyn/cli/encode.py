"""`pcdyn encode`."""

from pathlib import Path
from typing import Annotated

import typer

from pcdyn.cli.common import JsonOption, progress
from pcdyn.cli.event_options import Camera, Crop, Downsample, Events, Sensor, TimeUnit, given


def command(
    file: Annotated[Path, typer.Argument(help="A column from `pcdyn train`.")],
    events: Events,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the spikes, counts and a report here.")
    ] = None,
    sensor: Sensor = None,
    crop: Crop = None,
    downsample: Downsample = None,
    time_unit: TimeUnit = None,
    camera: Camera = None,
    json: JsonOption = False,
) -> None:
    """Run a saved column on event recordings.

    They are cropped and downsampled as in training. Where folders name classes, this also
    reports how well the spike counts decode them.

    Example: pcdyn encode column.pcdyn digits/ --out encoded
    """
    from pcdyn.camera.encoding import encode
    from pcdyn.core.files import claim_folder
    from pcdyn.core.plain import to_json

    if out is not None:
        claim_folder(out, report_by="encode")
    reading = given(sensor, crop, downsample, time_unit, camera)
    with progress("Encoding") as update:
        encoding = encode(file, events, out, progress=update, **reading)
    summary, sentences = encoding.summary(), encoding.sentences()
    closing = "To keep the spikes and counts, add --out DIR."
    if out is not None:
        from pcdyn.report.encoding import encoding_page
        from pcdyn.report.page import write_report

        page = encoding_page(file.name, sentences, encoding.names, encoding.labels, encoding.counts)
        closing = f"Wrote the spikes, the counts and {write_report(out, page, summary, 'encode')}"
    print(to_json(summary) if json else "\n".join([*sentences, closing]))
