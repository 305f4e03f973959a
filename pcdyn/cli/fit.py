"""`pcdyn fit`: does a recorded response have inertia?"""

from pathlib import Path
from typing import Annotated

import typer

from pcdyn.cli.common import JsonOption, OutOption, progress


def _option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text)


def command(
    file: Annotated[Path, typer.Argument(help="A CSV, TSV, text, xlsx, ABF or NWB file.")],
    readout: Annotated[
        str,
        _option(
            "mixed|state|rectified",
            "What was recorded: the state and its velocity, the state alone, or the state with "
            "the velocity's rise and fall apart.",
        ),
    ] = "mixed",
    layers: Annotated[int, _option("N", "Layers, which share one mass and one friction.")] = 1,
    time: Annotated[str | None, _option("COLUMN", "A name, or a number from 1.")] = None,
    stimulus: Annotated[str | None, _option("COLUMN", "A column, channel or output.")] = None,
    response: Annotated[
        str | None, _option("COLUMNS", "A column or a channel. For trials: a,b or 'trial*'.")
    ] = None,
    time_unit: Annotated[
        str | None, _option("s|ms|us|ns|min", "The unit of the time column.")
    ] = None,
    sweep: Annotated[str | None, _option("N", "A sweep from 0, several as 0,2, or all.")] = None,
    sweep_number: Annotated[
        str | None, _option("N", "In place of --sweep, an NWB file's own numbers: 7 or 7,9.")
    ] = None,
    sheet: Annotated[str | None, _option("NAME", "The sheet of a workbook.")] = None,
    on: Annotated[
        float | None, _option("SECONDS", "When a step starts, if the file has no stimulus.")
    ] = None,
    off: Annotated[float | None, _option("SECONDS", "When that step ends.")] = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a recorded response with and without mass, and say which the data support.

    Times are reported in seconds, with 95 % intervals that allow for correlated noise.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit
    """
    from pcdyn.core.files import claim_folder
    from pcdyn.core.plain import to_json
    from pcdyn.inertia.comparison import compare
    from pcdyn.io import read_response

    if out is not None:
        claim_folder(out, report_by="fit")
    with progress(f"Fitting {file.name}"):
        data = read_response(
            file,
            time=time,
            stimulus=stimulus,
            response=response,
            time_unit=time_unit,
            sweep=sweep,
            sweep_number=sweep_number,
            sheet=sheet,
            on=on,
            off=off,
        )
        result = compare(data.time, data.stimulus, data.response, readout=readout, layers=layers)  # pyright: ignore[reportArgumentType]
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
            from pcdyn.report.fit import fit_page
            from pcdyn.report.page import write_report

            page = write_report(out, fit_page(result, data, file.name), results, "fit")
            summary += f"\n\nReport: {page}"
    print(to_json(results) if as_json else summary)
