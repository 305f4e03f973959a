"""`pcdyn fit`: does a recorded response have inertia?"""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.options import JsonOption, OutOption, given
from pcdyn.cli.terminal import printable, progress_bar
from pcdyn.core.errors import InputError
from pcdyn.core.files import claim_folder, output_folder
from pcdyn.core.jsonable import to_json

_NEXT_STIMULUS_FILE = "next_stimulus.csv"
_FILTER_KINDS = "butterworth|causal|bessel|fir|unknown"
_GROUPS_PER_JOB = 12  # Starting a worker takes about as long as fitting half as many.
_TEXT_WIDTH = 90

_HOW_TO_STATE_HIGHPASS = "To state a high-pass filter or AC coupling, give --highpass HZ."


def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="A table (CSV, text, xlsx), or a file of MATLAB, ABF, NWB, MNE, EEGLAB, FieldTrip "
            "or ERPLAB. Several files are one subject each."
        ),
    ],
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
    lowpass: Annotated[
        float | None,
        typer.Option(metavar="HZ", help="The low-pass that the data went through, or 0 for none."),
    ] = None,
    filter_kind: Annotated[
        str | None,
        typer.Option(
            "--filter",
            metavar=_FILTER_KINDS,
            help="Its kind. butterworth, which is the default, and fir have zero phase.",
        ),
    ] = None,
    filter_order: Annotated[
        int | None, typer.Option(metavar="N", help="The order of one pass. By default 4.")
    ] = None,
    highpass: Annotated[
        float | None,
        typer.Option(metavar="HZ", help="The high-pass or AC coupling, or 0 for none."),
    ] = None,
    highpass_filter: Annotated[
        str | None,
        typer.Option(
            metavar=_FILTER_KINDS,
            help="Its kind. By default the verdict must hold for a causal and a zero-phase one.",
        ),
    ] = None,
    highpass_order: Annotated[
        int | None, typer.Option(metavar="N", help="By default 4. AC coupling is causal, with 1.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Worker processes for the subjects.")
    ] = None,
    out: OutOption = None,
    as_json: JsonOption = False,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Fit each subject in this column of a long table, and pool them."
        ),
    ] = None,
    condition: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A long table's column of conditions, or COLUMN=VALUE for one. "
            "In EEG or MEG, the conditions to read.",
        ),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A name, or a number from 1.")
    ] = None,
    stimulus: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column, channel or output.")
    ] = None,
    response: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="A column or a channel. For trials: a,b or 'trial*'."),
    ] = None,
    time_unit: Annotated[
        str | None, typer.Option(metavar="s|ms|us|ns|min", help="The unit of the time column.")
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="N", help="A sweep from 0, several as 0,2, or all.")
    ] = None,
    sweep_number: Annotated[
        str | None,
        typer.Option(metavar="N", help="In place of --sweep, an NWB file's own numbers: 7 or 7,9."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")
    ] = None,
    on: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When a step starts, if the file has no stimulus."),
    ] = None,
    off: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When that step ends.")
    ] = None,
) -> None:
    """Fit a recorded response with mass, with a delayed loop and with neither, and give a verdict.

    Times are reported in seconds, with 95 % intervals that allow for the recording's noise. If
    mass does not beat the delayed loop, --out also receives a stimulus that tells them apart.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit

    Example: pcdyn fit study.csv --by subject --condition duration
    """
    if not lowpass and (filter_kind is not None or filter_order is not None):
        raise InputError("--filter and --filter-order need the cutoff. Give it with --lowpass.")
    if not highpass and (highpass_filter is not None or highpass_order is not None):
        raise InputError(
            "--highpass-filter and --highpass-order need the cutoff. Give it with --highpass."
        )

    # Without a cutoff, None leaves the file's own filter in place, and 0 means no filter.
    filters: dict[str, Any] = {"lowpass": lowpass, "highpass": highpass}
    if lowpass:
        design = given(kind=filter_kind, order=filter_order)
        filters["lowpass"] = pc.LowPass(lowpass, **design)
    if highpass:
        design = given(kind=highpass_filter, order=highpass_order)
        filters["highpass"] = pc.HighPass(highpass, **design)

    reading = given(
        by=by,
        condition=condition,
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
    fitting: dict[str, Any] = {"readout": readout, "layers": layers, **filters}
    title = _title(files)

    with output_folder(out, report_by="fit"), progress_bar(f"Fitting {title}") as update:
        groups = pc.read_groups(files, **filters, **reading)
        data = next(iter(groups.values()))  # Of several groups, the first gives the units.

        if len(files) > 1 or by is not None:
            if jobs is None:
                jobs = _default_jobs(len(groups))
            result = pc.compare_groups(groups, jobs=jobs, progress=update, **fitting)
            summary = _pooled_summary(result, groups, files)
        else:
            result = pc.compare(data, **fitting)
            summary = result.to_dict() | _what_was_read(data, title)
        paragraphs = _describe(result, data)

        proposal = None
        summary["next_stimulus"] = None
        if result.loop_remains and out is None:
            paragraphs.append(
                "With --out DIR, pcdyn designs a stimulus that tells mass from the loop."
            )
        elif result.loop_remains and out is not None:
            proposal = pc.separating_stimulus(result)
            path = _save_next_stimulus(proposal, out, data.stimulus_unit)
            summary["next_stimulus"] = {
                "file": path.name,
                "deviance": proposal.deviance,
                "present": proposal.present,
            }
            paragraphs.append(f"Next stimulus: {path}\n{textwrap.fill(str(proposal), _TEXT_WIDTH)}")

        if out is not None:
            from pcdyn.report.fit import write_fit

            page = write_fit(out, result, data, summary, proposal)
            paragraphs.append(f"Report: {page}")

    if as_json:
        print(to_json(summary))
        return
    lines = "\n\n".join(paragraphs).split("\n")
    print("\n".join(printable(line) for line in lines))


def _title(files: list[Path]) -> str:
    """What the progress bar and the report call the files."""
    if len(files) == 1:
        return files[0].name
    return f"{files[0].name} and {len(files) - 1} more"


def _describe(result: "pc.Comparison | pc.Pooled", data: "pc.io.Response") -> list[str]:
    """The paragraphs to print: the verdict, the estimates and the notes."""
    paragraphs = [result.summary(time_unit="s")]
    if result.verdict == "massive-or-deeper" and data.highpass is None:
        paragraphs.append(_HOW_TO_STATE_HIGHPASS)
    return paragraphs


def _default_jobs(group_count: int) -> int:
    """As many workers as the groups are worth, up to one for each core."""
    import joblib

    worthwhile = group_count // _GROUPS_PER_JOB
    return max(1, min(joblib.cpu_count(), worthwhile))


def _pooled_summary(
    result: "pc.Pooled", groups: dict[str, "pc.io.Response"], files: list[Path]
) -> dict[str, Any]:
    """The JSON of several groups, with what was read for each."""
    title = _title(files)
    has_file_each = len(files) == len(groups)  # Each group is then named after its file.

    summary = result.to_dict()
    for name, group_summary in summary["groups"].items():
        file = name if has_file_each else title
        group_summary.update(_what_was_read(groups[name], file))
    summary["file"] = title
    return summary


def _what_was_read(data: "pc.io.Response", file: str) -> dict[str, Any]:
    """The entries of the JSON that describe a recording."""
    return {
        "file": file,
        "samples": len(data.time),
        "trials": len(data.response),
        "sweep_numbers": data.sweep_numbers,
        "stimulus_unit": data.stimulus_unit,
        "response_unit": data.response_unit,
    }


def _save_next_stimulus(proposal: "pc.Proposal", folder: Path, unit: str) -> Path:
    """Save the proposed stimulus as a table in the report's folder, and return its path."""
    path = claim_folder(folder, _NEXT_STIMULUS_FILE) / _NEXT_STIMULUS_FILE
    stimulus_heading = f"stimulus ({unit})" if unit else "stimulus"
    proposal.save(path, ("time (s)", stimulus_heading))
    return path
