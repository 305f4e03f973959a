"""`pcdyn fit`: does a recorded response have inertia?"""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli import responses
from pcdyn.cli.options import JsonOption, OutOption, given
from pcdyn.cli.terminal import print_lines, progress_bar
from pcdyn.core.files import claim_folder, output_folder
from pcdyn.core.jsonable import to_json

_NEXT_STIMULUS_FILE = "next_stimulus.csv"
_GROUPS_PER_JOB = 12  # Starting a worker takes about as long as fitting half as many.
_TEXT_WIDTH = 90

_HOW_TO_STATE_HIGHPASS = "To state a high-pass filter or AC coupling, give --highpass HZ."


def command(
    files: responses.ResponseFiles,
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
    lowpass: responses.LowpassOption = None,
    filter_kind: responses.FilterKindOption = None,
    filter_order: responses.FilterOrderOption = None,
    highpass: responses.HighpassOption = None,
    highpass_filter: responses.HighpassKindOption = None,
    highpass_order: responses.HighpassOrderOption = None,
    jobs: responses.JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
    by: responses.ByOption = None,
    condition: responses.ConditionOption = None,
    time: responses.TimeOption = None,
    stimulus: responses.StimulusOption = None,
    response: Annotated[
        str | None,
        typer.Option(metavar="COLUMNS", help="A column or a channel. For trials: a,b or 'trial*'."),
    ] = None,
    time_unit: responses.TimeUnitOption = None,
    sweep: responses.SweepOption = None,
    sweep_number: responses.SweepNumberOption = None,
    sheet: responses.SheetOption = None,
    on: responses.OnOption = None,
    off: responses.OffOption = None,
) -> None:
    """Fit a recorded response with mass, with a delayed loop and with neither, and give a verdict.

    Times are reported in seconds, with 95 % intervals that allow for the recording's noise. If
    mass does not beat the delayed loop, --out also receives a stimulus that tells them apart.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit

    Example: pcdyn fit study.csv --by subject --condition duration
    """
    filters = responses.stated_filters(
        lowpass, filter_kind, filter_order, highpass, highpass_filter, highpass_order
    )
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
    title = responses.title_of(files)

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
    else:
        print_lines("\n\n".join(paragraphs))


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
    title = responses.title_of(files)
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
