"""What the commands that read recorded responses share: their options for files and filters."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.options import given
from pcdyn.core.errors import InputError

_FILTER_KINDS = "butterworth|causal|bessel|fir|unknown"

ResponseFiles = Annotated[
    list[Path],
    typer.Argument(
        help="A table (CSV, text, xlsx), or a file of MATLAB, ABF, NWB, MNE, EEGLAB, FieldTrip "
        "or ERPLAB. Several files are one subject each."
    ),
]
JobsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Worker processes for the subjects.")
]

# The filters.
LowpassOption = Annotated[
    float | None,
    typer.Option(metavar="HZ", help="The low-pass that the data went through, or 0 for none."),
]
FilterKindOption = Annotated[
    str | None,
    typer.Option(
        "--filter",
        metavar=_FILTER_KINDS,
        help="Its kind. butterworth, which is the default, and fir have zero phase.",
    ),
]
FilterOrderOption = Annotated[
    int | None, typer.Option(metavar="N", help="The order of one pass. By default 4.")
]
HighpassOption = Annotated[
    float | None, typer.Option(metavar="HZ", help="The high-pass or AC coupling, or 0 for none.")
]
HighpassKindOption = Annotated[
    str | None,
    typer.Option(
        metavar=_FILTER_KINDS,
        help="Its kind. By default both a causal and a zero-phase one are tried.",
    ),
]
HighpassOrderOption = Annotated[
    int | None, typer.Option(metavar="N", help="By default 4. AC coupling is causal, with 1.")
]

# The options of `read_response`.
ByOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN", help="Fit each subject in this column of a long table, and pool them."
    ),
]
ConditionOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A long table's column of conditions, or COLUMN=VALUE for one. "
        "In EEG or MEG, the conditions to read.",
    ),
]
TimeOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A name, or a number from 1.")
]
StimulusOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A column, channel or output.")
]
TimeUnitOption = Annotated[
    str | None, typer.Option(metavar="s|ms|us|ns|min", help="The unit of the time column.")
]
SweepOption = Annotated[
    str | None, typer.Option(metavar="N", help="A sweep from 0, several as 0,2, or all.")
]
SweepNumberOption = Annotated[
    str | None,
    typer.Option(metavar="N", help="In place of --sweep, an NWB file's own numbers: 7 or 7,9."),
]
SheetOption = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")]
OnOption = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="When a step starts, if the file has no stimulus."),
]
OffOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="When that step ends.")]


def stated_filters(
    lowpass: float | None,
    lowpass_kind: str | None,
    lowpass_order: int | None,
    highpass: float | None,
    highpass_kind: str | None,
    highpass_order: int | None,
) -> dict[str, Any]:
    """The arguments `lowpass` and `highpass` of a reader."""
    if not lowpass and (lowpass_kind is not None or lowpass_order is not None):
        raise InputError("--filter and --filter-order need the cutoff. Give it with --lowpass.")
    if not highpass and (highpass_kind is not None or highpass_order is not None):
        raise InputError(
            "--highpass-filter and --highpass-order need the cutoff. Give it with --highpass."
        )

    # Without a cutoff, None leaves the file's own filter in place, and 0 means no filter.
    filters: dict[str, Any] = {"lowpass": lowpass, "highpass": highpass}
    if lowpass:
        filters["lowpass"] = pc.LowPass(lowpass, **given(kind=lowpass_kind, order=lowpass_order))
    if highpass:
        design = given(kind=highpass_kind, order=highpass_order)
        filters["highpass"] = pc.HighPass(highpass, **design)
    return filters


def title_of(files: list[Path]) -> str:
    """What the progress bar and the report call the files."""
    if len(files) == 1:
        return files[0].name
    return f"{files[0].name} and {len(files) - 1} more"
