"""`pcdyn fit`: does a recorded response have inertia?"""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.common import printable, progress
from pcdyn.cli.options import JsonOption, OutOption, passing_on
from pcdyn.core.errors import InputError
from pcdyn.core.files import claim_folder, output_folder
from pcdyn.core.jsonable import to_json

_NEXT = "next_stimulus.csv"
_KINDS = "butterworth|causal|bessel|fir|unknown"
_GROUPS_PER_JOB = 12  # Starting a worker takes about as long as fitting half as many.


@passing_on(
    by=(str, "COLUMN", "Fit each subject in this column of a long table, and pool them."),
    condition=(
        str,
        "NAME",
        "A long table's column of conditions, or COLUMN=VALUE for one. "
        "In EEG or MEG, the conditions to read.",
    ),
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
            metavar=_KINDS,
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
            metavar=_KINDS,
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
    **reading: Any,
) -> None:
    """Fit a recorded response with mass, with a delayed loop and with neither, and give a verdict.

    Times are reported in seconds, with 95 % intervals that allow for the recording's noise. If
    mass does not beat the delayed loop, --out also receives a stimulus that tells them apart.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit

    Example: pcdyn fit study.csv --by subject --condition duration
    """
    if not lowpass and (filter_kind, filter_order) != (None, None):
        raise InputError("--filter and --filter-order need the cutoff. Give it with --lowpass.")
    if not highpass and (highpass_filter, highpass_order) != (None, None):
        raise InputError(
            "--highpass-filter and --highpass-order need the cutoff. Give it with --highpass."
        )
    filters = {
        "lowpass": _filter(pc.LowPass, lowpass, kind=filter_kind, order=filter_order),
        "highpass": _filter(pc.HighPass, highpass, kind=highpass_filter, order=highpass_order),
    }
    options: dict[str, Any] = {"readout": readout, "layers": layers} | filters
    name = files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)
    with output_folder(out, report_by="fit"), progress(f"Fitting {name}") as update:
        groups = pc.read_groups(files, **filters, **reading)
        data = next(iter(groups.values()))
        if len(files) > 1 or "by" in reading:
            from joblib import cpu_count

            jobs = (
                max(min(cpu_count(), len(groups) // _GROUPS_PER_JOB), 1) if jobs is None else jobs
            )
            result = pc.compare_groups(groups, jobs=jobs, progress=update, **options)
            results = result.to_dict()
            for group, own in results["groups"].items():
                own |= _what_was_read(groups[group], group if len(files) == len(groups) else name)
            results["file"] = name
        else:
            result = pc.compare(data, **options)
            results = result.to_dict() | _what_was_read(data, name)
        said = [result.summary(time_unit="s")]
        proposal, results["next_stimulus"] = None, None
        if result.loop_remains and out is None:
            said.append("With --out DIR, pcdyn designs a stimulus that tells mass from the loop.")
        elif result.loop_remains and out is not None:
            proposal, unit = pc.separating_stimulus(result), data.stimulus_unit
            header = "time (s)", "stimulus" + f" ({unit})" * bool(unit)
            proposal.save(path := claim_folder(out, _NEXT) / _NEXT, header)
            results["next_stimulus"] = {
                "file": _NEXT,
                "deviance": proposal.deviance,
                "present": proposal.present,
            }
            said.append(f"Next stimulus: {path}\n{textwrap.fill(str(proposal), 90)}")
        if out is not None:
            from pcdyn.report.fit import write_fit

            said.append(f"Report: {write_fit(out, result, data, results, proposal)}")
    print(to_json(results) if as_json else "\n".join(map(printable, "\n\n".join(said).split("\n"))))


def _filter(band: Any, cutoff: float | None, **design: Any) -> Any:
    """The filter with that cutoff. None leaves the file's in place, and 0 means none."""
    given = {name: value for name, value in design.items() if value is not None}
    return band(cutoff, **given) if cutoff else cutoff


def _what_was_read(data: Any, file: str) -> dict[str, Any]:
    read = {
        name: getattr(data, name) for name in ("sweep_numbers", "stimulus_unit", "response_unit")
    }
    return {"file": file, "samples": len(data.time), "trials": len(data.response)} | read
