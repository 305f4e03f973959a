"""Many subjects: run a comparison for each, in parallel, and pool the results."""

from collections.abc import Mapping
from typing import Any

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.core.workers import in_parallel
from pcdyn.inertia.compare import compare
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.pooled import Pooled
from pcdyn.inertia.pooling import pool
from pcdyn.io import Response


def compare_groups(
    groups: Mapping[str, Response | tuple[Any, Any, Any]],
    *,
    jobs: int | None = None,
    progress: ProgressOption = None,
    **options: Any,
) -> Pooled:
    """Run `compare` on each subject or cell, and pool the results.

    Args:
        groups: By name, what `read_groups` gives, or (time, stimulus, response).
        jobs: The number of worker processes. By default it is joblib's setting, so
            ``joblib.parallel_config("dask")`` sends the groups to a cluster.
        progress: True for a bar, or a function to call with the groups done and their total.
        **options: Those of `compare`.
    """
    if not isinstance(groups, Mapping) or len(groups) < 2:
        raise option_error("Pooling needs two groups or more, by name. For one, leave out by=.")
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise option_error("jobs= must be a whole number of at least 1, not {!r}.", jobs)

    calls = ((name, data, options) for name, data in groups.items())
    done: dict[str, Comparison] = {}
    with reporting(progress) as report:
        for name, result in in_parallel(_compare_one, calls, jobs):
            done[name] = result
            report(len(done), len(groups))

    # Workers finish in any order, and the result keeps the one that was given.
    return pool({name: done[name] for name in groups})


def _compare_one(name: str, data: Any, options: dict[str, Any]) -> tuple[str, Comparison]:
    """A worker's task: one group's comparison, with its name."""
    arguments = data if isinstance(data, tuple | list) else [data]
    try:
        result = compare(*arguments, **options)
    except InputError as error:
        raise option_error("In {}: {}", name, error.args[0]) from None

    # Intervals are slow, and are kept once asked for. Asking here has the worker work them out.
    result.to_dict()
    return name, result
