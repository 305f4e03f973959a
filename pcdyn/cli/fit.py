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
from pcdyn.core.plain import to_json

_NEXT = "next_stimulus.csv"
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
            help="A table (CSV, text, xlsx), or a MATLAB, ABF, NWB, MNE .fif or ERPLAB .erp file. "
            "Several files are one subject each."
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
            metavar="butterworth|causal|bessel|fir",
            help="Its kind. The first, which is the default, and the last have zero phase.",
        ),
    ] = None,
    filter_order: Annotated[
        int | None, typer.Option(metavar="N", help="The order of one pass. By default 4.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Worker processes for the subjects.")
    ] = None,
    out: OutOption = None,
    as_json: JsonOption = False,
    **reading: Any,
) -> None:
    """Fit a recorded response with mass, with a delayed loop and with neither, and give a verdict.

    Times are reported in seconds, with 95 % intervals that allow for the recording's noise. If the
    data cannot choose between mass and delay, --out also receives a stimulus that can.

    Example: pcdyn fit cell.abf --sweep 0 --out cell-fit

    Example: pcdyn fit study.csv --by subject --condition duration
    """
    design = {
        k: x for k, x in {"kind": filter_kind, "order": filter_order}.items() if x is not None
    }
    if design and not lowpass:
        raise InputError("--filter and --filter-order need the cutoff. Give it with --lowpass.")
    options: dict[str, Any] = {"readout": readout, "layers": layers}
    options["lowpass"] = lowpass and pc.LowPass(lowpass, **design)  # pyright: ignore[reportArgumentType]
    name = files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)
    with output_folder(out, report_by="fit"), progress(f"Fitting {name}") as update:
        groups = pc.read_groups(files, **reading)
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
        if result.verdict == "massive-or-delayed" and out is None:
            said.append("With --out DIR, pcdyn designs a stimulus that tells the two apart.")
        elif result.verdict == "massive-or-delayed" and out is not None:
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


def _what_was_read(data: Any, file: str) -> dict[str, Any]:
    read = {
        name: getattr(data, name) for name in ("sweep_numbers", "stimulus_unit", "response_unit")
    }
    return {"file": file, "samples": len(data.time), "trials": len(data.response)} | read
