"""pcdyn reproduce"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Annotated

import typer

import pcdyn as pc
from pcdyn.cli.common import progress
from pcdyn.cli.options import JsonOption, OutOption
from pcdyn.core.errors import InputError
from pcdyn.core.files import output_folder
from pcdyn.core.jsonable import to_json

_MAX_DEFAULT_JOBS = 4  # A worker takes about 1.5 GB.


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[STUDY]...")] = None,
    seeds: Annotated[
        str, typer.Option(metavar="LIST", help="Seeds and ranges, such as 10,11,12 or 10-39.")
    ] = "10,11,12",
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Worker processes. By default one a core, up to 4."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    out: OutOption = None,
    json: JsonOption = False,
) -> None:
    """Run the published experiments on many seeds, and judge their claims.

    With no STUDY it runs step-response, circuit-lif, circuit-izhikevich, column-lif,
    column-segments, column-izhikevich, oriented-control, field, surprise and rounding.
    natural-tuning, end-stopping, mismatch, suppression and field-conductance run only when named.

    With --out, each finished run is saved at once, and the same command resumes from there.
    A criterion that fails is a result, so the exit status is still 0.

    Example: pcdyn reproduce column-izhikevich field --seeds 10-19 --out results
    """
    import joblib

    jobs = min(joblib.cpu_count(), _MAX_DEFAULT_JOBS) if jobs is None else jobs
    studies, numbers = names or pc.studies.DEFAULT, _parse_seeds(seeds)
    with output_folder(out, report_by="reproduce"), progress("Running studies") as update:
        results = pc.studies.run(
            studies, numbers, jobs=jobs, folder=out, scheduler=scheduler, progress=update
        )
    summary = results.to_dict()
    if out is None:
        ending = "Add --out DIR for a report with figures."
    else:
        from pcdyn.report.studies import write_studies

        figures = results.figures()
        with joblib.parallel_config(n_jobs=jobs if len(figures) > 2 else 1):
            ending = f"Report: {write_studies(out, summary, figures)}"
    if json:
        print(to_json(summary))
        return
    passed = sum(criterion["passed"] for criterion in summary["criteria"])
    print(f"{results}\n")
    print(
        f"{passed} of {len(summary['criteria'])} criteria pass. "
        f"Runs: {len(summary['runs']) - results.reused} new, {results.reused} reused. {ending}"
    )


def _parse_seeds(text: str) -> Iterator[int]:
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", item.strip())
        span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not span:
            raise InputError(
                f"Cannot read the seeds {text!r}. "
                "Give whole numbers or rising ranges, such as 10,11,12 or 10-39."
            )
        ranges.append(span)
    return chain(*ranges)
