"""`pcdyn fit`: does a recorded response have inertia?"""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import progress
from pcdyn.cli.options import JsonOption, OutOption, passing_on
from pcdyn.core.files import output_folder
from pcdyn.core.plain import to_json


@passing_on(
    time=(str, "COLUMN", "A name, or a number from 1."),
    stimulus=(str, "COLUMN", "A column, channel or output."),
    response=(str, "COLUMNS", "A column or a channel. For trials: a,b or 'trial*'."),
    time_unit=(str, "s|ms|us|ns|min", "The unit of the time column."),
    sweep=(str, "N", "A sweep from 0, several as 0,2, or all."),
    sweep_number=(str, "N", "In place of --sweep, an NWB file's own numbers: 7 or 7,9."),
    sheet=(str, "NAME", "The sheet of a workbook."),
    on=(float, "SECONDS", "When a step starts, if the file has no stimulus."),
    off=(float, "SECONDS", "When that step ends."),
)
def command(
    file: Annotated[Path, typer.Argument(help="A CSV, TSV, text, xlsx, ABF or NWB file.")],
    readout: Annotated[
        str,
        typer.Option(
            metavar="mixed|state|rectified",
            help="What was recorded: the state and its velocity, the state alone, or the state "
            "with the velocity's rise and fall apart.",
        ),
    ] = "mixed",
    layers: Annotated[
        int, typer.Option(metavar="N", help="Layers, which share one mass and one friction.")
    ] = 1,
    out: OutOption = None,
    as_json: JsonOption = False,
    **reading: Any,
) -> None:
    """Fit a recorded response with and without mass, and say which the data support.

    Times are reported in seconds, with 95 % intervals that allow for correlated noise.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit
    """
    with output_folder(out, report_by="fit"), progress(f"Fitting {file.name}"):
        data = pc.read_response(file, **reading)
        result = pc.compare(data.time, data.stimulus, data.response, readout=readout, layers=layers)  # pyright: ignore[reportArgumentType]
        results = result.to_dict() | {
            "file": file.name,
            "samples": len(data.time),
            "trials": len(data.response),
            "sweep_numbers": data.sweep_numbers,
            "stimulus_unit": data.stimulus_unit,
            "response_unit": data.response_unit,
        }
        summary = result.summary(time_unit="s")
        if out is not None:
            from pcdyn.report.fit import write_fit

            summary += f"\n\nReport: {write_fit(out, result, data, results)}"
    print(to_json(results) if as_json else summary)
