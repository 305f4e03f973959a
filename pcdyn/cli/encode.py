"""`pcdyn encode`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import progress
from pcdyn.cli.options import EventFiles, JsonOption, reads_events, with_flags
from pcdyn.core.files import output_folder
from pcdyn.core.jsonable import to_json


@reads_events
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
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Run a saved column on event recordings.

    They are cropped and downsampled as in training. This reports the spikes that the learned
    inhibition deleted and, where folders name classes, how well each layer decodes them.

    Example: pcdyn encode column.pcdyn digits/ --out encoded
    """
    from pcdyn.core.printing import aligned

    options |= {"controls": controls}
    with output_folder(out, report_by="encode"), progress("Encoding") as update:
        encoding = pc.encode(file, events, out, progress=update, **options)
    sentences = list(map(with_flags, encoding.sentences()))
    closing = "To keep the spikes and counts, add --out DIR."
    if out is not None:
        from pcdyn.report.encoding import write_encoding

        page = write_encoding(out, encoding, file.name, sentences)
        closing = f"Wrote the spikes, the counts and {page}"
    text = "\n".join([*sentences, "", aligned(encoding.table(), gap=2, left=2), "", closing])
    print(to_json(encoding.summary()) if json else text)
