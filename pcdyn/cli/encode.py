"""`pcdyn encode`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import progress
from pcdyn.cli.options import EventFiles, JsonOption, reads_events, with_flags
from pcdyn.core.files import output_folder
from pcdyn.core.plain import to_json


@reads_events
def command(
    file: Annotated[Path, typer.Argument(help="A column from `pcdyn train`.")],
    events: EventFiles,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the spikes, counts and a report here.")
    ] = None,
    json: JsonOption = False,
    **reading: Any,
) -> None:
    """Run a saved column on event recordings.

    They are cropped and downsampled as in training. Where folders name classes, this also
    reports how well the spike counts decode them.

    Example: pcdyn encode column.pcdyn digits/ --out encoded
    """
    with output_folder(out, report_by="encode"), progress("Encoding") as update:
        encoding = pc.encode(file, events, out, progress=update, **reading)
    summary, sentences = encoding.summary(), list(map(with_flags, encoding.sentences()))
    closing = "To keep the spikes and counts, add --out DIR."
    if out is not None:
        from pcdyn.report.encoding import write_encoding

        page = write_encoding(out, encoding, file.name, sentences)
        closing = f"Wrote the spikes, the counts and {page}"
    print(to_json(summary) if json else "\n".join([*sentences, closing]))
