"""`pcdyn evoked`: which hierarchy describes an evoked response, and what differs by condition?"""

from typing import Annotated

import typer

import pcdyn as pc
from pcdyn.cli import responses
from pcdyn.cli.options import JsonOption, OutOption, given
from pcdyn.cli.terminal import print_lines, progress_bar
from pcdyn.core.files import output_folder
from pcdyn.core.jsonable import to_json

_HELD_OUT_HALVES = 2  # Each is a task, as a subject is.


def command(
    files: responses.ResponseFiles,
    by: responses.ByOption = None,
    condition: responses.ConditionOption = None,
    response: Annotated[
        str | None,
        typer.Option(
            metavar="CHANNELS",
            help="Columns or channels, as Fz,Cz or 'P*' or eeg. Each has its own readout.",
        ),
    ] = None,
    layers: Annotated[int, typer.Option(metavar="N", help="The depth of the hierarchies.")] = 3,
    starts: Annotated[
        int | None, typer.Option(metavar="N", help="Descents for each model. By default 12.")
    ] = None,
    jobs: responses.JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
    lowpass: responses.LowpassOption = None,
    filter_kind: responses.FilterKindOption = None,
    filter_order: responses.FilterOrderOption = None,
    highpass: responses.HighpassOption = None,
    highpass_filter: responses.HighpassKindOption = None,
    highpass_order: responses.HighpassOrderOption = None,
    time: responses.TimeOption = None,
    stimulus: responses.StimulusOption = None,
    time_unit: responses.TimeUnitOption = None,
    sweep: responses.SweepOption = None,
    sweep_number: responses.SweepNumberOption = None,
    sheet: responses.SheetOption = None,
    on: responses.OnOption = None,
    off: responses.OffOption = None,
) -> None:
    """Fit hierarchies to evoked responses, and say what differs between their conditions.

    Massless, massive and delayed hierarchies compete with bumps that have no dynamics. The
    conditions may then differ in nothing, the input's size, a precision or a friction. With no
    stimulus in the file, there is an onset at time 0.

    Example: pcdyn evoked study.csv --by subject --condition sound --out study-fit

    Example: pcdyn evoked sub-*-ave.fif --response Fz,Cz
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
    title = responses.title_of(files)

    with output_folder(out, report_by="evoked"), progress_bar(f"Fitting {title}") as update:
        subjects = pc.read_evoked(files, **filters, **reading)
        if jobs is None:
            jobs = _default_jobs(len(subjects))
        result = pc.fit_evoked(
            subjects, layers=layers, jobs=jobs, progress=update, **given(starts=starts)
        )
        summary = result.to_dict() | {"file": title}
        paragraphs = [str(result)]
        if out is not None:
            from pcdyn.report.evoked import write_evoked

            paragraphs.append(f"Report: {write_evoked(out, result, summary)}")

    if as_json:
        print(to_json(summary))
    else:
        print_lines("\n\n".join(paragraphs))


def _default_jobs(subject_count: int) -> int:
    """One for each core that has work. A subject takes longer than starting a worker does."""
    import joblib

    return min(joblib.cpu_count(), subject_count + _HELD_OUT_HALVES)
