"""`pcdyn reproduce`: run the studies, and judge their claims."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import pcdyn as pc
from pcdyn.cli.options import JsonOption, OutOption
from pcdyn.cli.terminal import progress_bar
from pcdyn.core.errors import InputError
from pcdyn.core.files import output_folder
from pcdyn.core.jsonable import to_json

_MAX_DEFAULT_JOBS = 4  # A worker takes about 1.5 GB.
_MIN_FIGURES_FOR_WORKERS = 3  # Fewer are drawn in this process.
_SEED_OR_RANGE = re.compile(r"(?P<first>[0-9]{1,10})(?:-(?P<last>[0-9]{1,10}))?")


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
    as_json: JsonOption = False,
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

    if jobs is None:
        jobs = min(joblib.cpu_count(), _MAX_DEFAULT_JOBS)
    studies = names or pc.studies.DEFAULT
    seed_numbers = _parse_seeds(seeds)

    with output_folder(out, report_by="reproduce"), progress_bar("Running studies") as update:
        results = pc.studies.run(
            studies, seed_numbers, jobs=jobs, folder=out, scheduler=scheduler, progress=update
        )
    summary = results.to_dict()

    if out is None:
        closing = "Add --out DIR for a report with figures."
    else:
        closing = f"Report: {_write_report(out, results, summary, jobs)}"

    if as_json:
        print(to_json(summary))
        return
    criteria = summary["criteria"]
    passed = [criterion for criterion in criteria if criterion["passed"]]
    new_runs = len(summary["runs"]) - results.reused
    print(f"{results}\n")
    print(
        f"{len(passed)} of {len(criteria)} criteria pass. "
        f"Runs: {new_runs} new, {results.reused} reused. {closing}"
    )


def _write_report(
    folder: Path, results: "pc.studies.Results", summary: dict[str, Any], jobs: int
) -> Path:
    """Write the report, whose figures are rendered on the workers. Return the page's path."""
    import joblib

    from pcdyn.report.studies import write_studies

    figures = results.figures()
    if len(figures) < _MIN_FIGURES_FOR_WORKERS:
        jobs = 1
    with joblib.parallel_config(n_jobs=jobs):
        return write_studies(folder, summary, figures)


def _parse_seeds(text: str) -> Iterator[int]:
    """The seeds in text such as "3,10-39". A range includes both its ends.

    They are not made into a list, so that `studies.run` can refuse a huge range before it fills
    the memory.
    """
    ranges = []
    for item in text.split(","):
        seeds = _parse_range(item.strip())
        if not seeds:
            raise InputError(
                f"Cannot read the seeds {text!r}. "
                "Give whole numbers or rising ranges, such as 10,11,12 or 10-39."
            )
        ranges.append(seeds)
    return chain(*ranges)


def _parse_range(text: str) -> range:
    """The seeds in "10" or "10-39". There are none in a falling range, or in any other text."""
    match = _SEED_OR_RANGE.fullmatch(text)
    if match is None:
        return range(0)
    first = int(match["first"])
    last = int(match["last"] or first)
    return range(first, last + 1)
