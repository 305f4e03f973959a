"""Running studies over seeds: in parallel, on a cluster, and in resumable pieces."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import joblib
import numpy as np

from pcdyn import InputError, SimulationError
from pcdyn.studies.catalogue import DEFAULT, get
from pcdyn.studies.fingerprint import versions
from pcdyn.studies.results import Results
from pcdyn.studies.store import Store
from pcdyn.studies.study import Run, Study
from pcdyn.support import (
    ProgressOption,
    import_extra,
    in_parallel,
    output_folder,
    reporting,
    to_json,
)

MAX_SEEDS = 10_000
_MAX_SEED_VALUE = 2**31 - 1  # The largest int32.
_CONNECT_SECONDS = 10  # How long to wait for a Dask scheduler, and then for its first worker.
_ALL_WORKERS = -1  # As joblib's number of jobs.
_RESERVED_KEYS = {"study", "seed"}  # The runner adds these to each run.


class _RunId(NamedTuple):
    study: str
    seed: int


class _Task(NamedTuple):
    """Studies that one process runs on one seed, one after the other."""

    studies: tuple[Study, ...]
    seed: int


def run(
    studies: Study | str | Iterable[Study | str] = DEFAULT,
    seeds: Iterable[int] = (10, 11, 12),
    *,
    jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    progress: ProgressOption = None,
) -> Results:
    """Run each study on each seed. The results do not depend on where or in what order they run.

    Args:
        studies: Your own studies, or the names of built-in ones.
        seeds: Up to 10,000 distinct whole numbers, from 0 to 2³¹ − 1.
        jobs: The number of worker processes. With 1, everything runs in this process.
        folder: Each finished run is saved here. A later call reuses it if the settings, the code
            and the library versions are the same.
        scheduler: The address of a Dask scheduler, whose workers then do the runs.
        progress: True for a progress bar, or a function to call with the number of finished runs
            and their total. Runs that are reused count as finished.
    """
    if not isinstance(jobs, Integral) or jobs < 1:
        raise InputError(f"jobs must be a whole number of at least 1, but got {jobs!r}.")
    seeds = _checked_seeds(seeds)
    studies = _checked_studies(studies)
    total = len(studies) * len(seeds)

    store = None if folder is None else Store(folder, studies)
    finished = {} if store is None else _saved_runs(store, studies, seeds)
    reused = len(finished)

    is_parallel = jobs > 1 or scheduler is not None
    tasks = _remaining_tasks(studies, seeds, finished, is_parallel)

    with reporting(progress) as report:
        report(reused, total)
        if tasks:
            calls = ((task.studies, task.seed, versions()) for task in tasks)
            useful_jobs = min(jobs, len(tasks))
            with output_folder(folder, "runs"), _workers(useful_jobs, scheduler) as worker_count:
                for new_runs in in_parallel(_run_task, calls, worker_count):
                    for new_run in new_runs:
                        if store is not None:
                            store.save(new_run)
                        finished[_RunId(new_run["study"], new_run["seed"])] = new_run
                    report(len(finished), total)

    runs = {}
    for study in studies:
        runs[study.name] = [finished[_RunId(study.name, seed)] for seed in seeds]
    return Results(studies, seeds, runs, reused)


def _checked_studies(studies: Study | str | Iterable[Study | str]) -> tuple[Study, ...]:
    """The studies that were given or named, each once."""
    if isinstance(studies, Study | str):
        studies = [studies]

    by_name: dict[str, Study] = {}
    for item in studies:
        study = item if isinstance(item, Study) else get(item)
        if study.name in by_name and by_name[study.name] is not study:
            raise InputError(
                f"Two studies are named {study.name!r}. "
                'Rename one, as in study.with_settings("new-name", ...).'
            )
        by_name[study.name] = study

    if not by_name:
        raise InputError("Name at least one study.")
    return tuple(by_name.values())


def _checked_seeds(seeds: Iterable[int]) -> tuple[int, ...]:
    """The seeds as Python integers, in the order given."""
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds must list them, such as [10] or range(10, 30), not {seeds!r}.")

    checked: list[int] = []
    seen: set[int] = set()
    # One seed too many is enough to refuse, so a huge range is never walked to its end.
    for seed in islice(seeds, MAX_SEEDS + 1):
        if not isinstance(seed, Integral) or not 0 <= int(seed) <= _MAX_SEED_VALUE:
            raise InputError(
                f"A seed must be a whole number from 0 to {_MAX_SEED_VALUE}, not {seed!r}."
            )
        if seed in seen:
            raise InputError(f"Seed {seed} is listed twice, and would count twice. List it once.")
        seen.add(int(seed))
        checked.append(int(seed))

    if not 1 <= len(checked) <= MAX_SEEDS:
        raise InputError(f"Give from 1 to {MAX_SEEDS:,} seeds.")
    return tuple(checked)


def _saved_runs(store: Store, studies: Sequence[Study], seeds: Sequence[int]) -> dict[_RunId, Run]:
    """Those of the runs that an earlier call has left in the store."""
    runs = {}
    for study in studies:
        for seed in seeds:
            saved = store.load(study.name, seed)
            if saved is not None:
                runs[_RunId(study.name, seed)] = saved
    return runs


def _remaining_tasks(
    studies: Sequence[Study], seeds: Sequence[int], finished: Container[_RunId], is_parallel: bool
) -> list[_Task]:
    """The runs that are missing, arranged so that a group's studies follow each other on a seed.

    In parallel they form one task, which keeps them in one process. Otherwise their order is
    enough, and each is a task of its own, so that it is saved as soon as it ends.
    """

    def group_of(study: Study) -> str:
        return study.group or study.name

    tasks = []
    for seed in seeds:
        batches: dict[str, list[Study]] = defaultdict(list)
        for study in sorted(studies, key=group_of):
            if _RunId(study.name, seed) not in finished:
                batch_name = group_of(study) if is_parallel else study.name
                batches[batch_name].append(study)
        tasks.extend(_Task(tuple(batch), seed) for batch in batches.values())
    return tasks


@contextmanager
def _workers(jobs: int, scheduler: str | None) -> Iterator[int]:
    """Set up where the tasks run, and give the number of jobs to ask joblib for."""
    if scheduler is not None:
        with _dask_cluster(scheduler):
            yield _ALL_WORKERS
    elif jobs > 1:
        with warnings.catch_warnings():
            # Between runs, loky replaces a worker whose compiled code has grown. Nothing is lost.
            warnings.filterwarnings("ignore", "A worker stopped while", UserWarning)
            yield jobs
    else:
        yield jobs


@contextmanager
def _dask_cluster(scheduler: str) -> Iterator[None]:
    """Connect to a Dask scheduler, and have its workers do the parallel calls in this context."""
    distributed = import_extra("distributed", "cluster")
    with ExitStack() as stack:
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
            stack.enter_context(client)
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Found no Dask scheduler with workers at {scheduler!r}. "
                "Start them, and give an address such as tcp://127.0.0.1:8786."
            ) from error

        with client.as_current(), joblib.parallel_config("dask"):
            yield


def _run_task(studies: Sequence[Study], seed: int, caller_versions: Mapping[str, str]) -> list[Run]:
    """Run some studies on a seed. On a worker, its installation must match the caller's."""
    differing = [name for name, version in versions().items() if version != caller_versions[name]]
    if differing:
        raise InputError(
            f"A worker's installation differs from this one in: {', '.join(differing)}. "
            "Install the same pcdyn and libraries everywhere, and restart the workers."
        )
    return [_run_study(study, seed) for study in studies]


def _run_study(study: Study, seed: int) -> Run:
    """Run one study on one seed, in the study's own precision."""
    import jax  # Not at the top: a process that only hands out work needs no JAX.

    try:
        with jax.enable_x64(study.x64):
            returned = study.run(seed, **study.settings)
    except (InputError, SimulationError) as error:
        raise type(error)(f"Study {study.name!r}, seed {seed}: {error}") from error

    try:
        storable = _as_storable(returned)
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"Study {study.name!r} must return a dictionary of numbers, lists or text, without the "
            'keys "study" and "seed". Put arrays for its figure in a dictionary under "details".'
        ) from None
    return {"study": study.name, "seed": seed, **storable}


def _as_storable(returned: Any) -> Run:
    """What a study returned, as the store would give it back: new and reused runs are alike."""
    values = dict(returned)
    details = {name: np.asarray(array) for name, array in values.pop("details", {}).items()}

    if _RESERVED_KEYS & values.keys():
        raise ValueError("The run has a reserved key.")
    if any(array.dtype == object for array in details.values()):
        raise TypeError("NumPy cannot store an array of objects without pickling it.")
    return json.loads(to_json(values)) | {"details": details}
