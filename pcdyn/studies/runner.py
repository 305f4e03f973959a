"""Running studies over seeds: in parallel, on a cluster, and in resumable pieces."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from numbers import Integral

import joblib
import numpy as np

from pcdyn import InputError, SimulationError
from pcdyn.studies.catalogue import DEFAULT, get
from pcdyn.studies.fingerprint import versions
from pcdyn.studies.results import Results
from pcdyn.studies.store import Store
from pcdyn.studies.study import Run, Study
from pcdyn.support import import_extra, in_parallel, output_folder, to_json

MAX_SEEDS = 10_000
_CONNECT_SECONDS = 10


def run(
    studies: Study | str | Iterable[Study | str] = DEFAULT,
    seeds: Iterable[int] = (10, 11, 12),
    *,
    jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Results:
    """Run each study on each seed. The results do not depend on where or in what order they run.

    Args:
        studies: Your own studies, or the names of built-in ones.
        seeds: Up to 10,000 distinct whole numbers, from 0 to 2³¹ − 1.
        jobs: The number of worker processes. With 1, everything runs in this process.
        folder: Each finished run is saved here. A later call reuses it if the settings, the code
            and the library versions are the same.
        scheduler: The address of a Dask scheduler, whose workers then do the runs.
        progress: Called with the number of finished runs and their total.
    """
    if not isinstance(jobs, Integral) or jobs < 1:
        raise InputError(f"jobs must be a whole number of at least 1, but got {jobs!r}.")
    seeds, chosen = _checked_seeds(seeds), _checked_studies(studies)
    store = None if folder is None else Store(folder, chosen)

    finished: dict[tuple[str, int], Run] = {}
    tasks: dict[tuple[int, str], list[Study]] = defaultdict(list)
    alone = jobs == 1 and scheduler is None
    for seed in seeds:
        for study in sorted(chosen, key=lambda study: study.group or study.name):
            if store and (saved := store.load(study.name, seed)):
                finished[study.name, seed] = saved
            else:
                tasks[seed, study.name if alone else study.group or study.name].append(study)
    reused, total = len(finished), len(chosen) * len(seeds)

    progress = progress or (lambda done, total: None)
    progress(reused, total)
    if tasks:
        calls = ((tuple(group), seed, versions()) for (seed, _), group in tasks.items())
        with output_folder(folder, "runs"), _workers(min(jobs, len(tasks)), scheduler) as workers:
            for runs in in_parallel(_run_group, calls, workers):
                for one in runs:
                    if store:
                        store.save(one)
                    finished[one["study"], one["seed"]] = one
                progress(len(finished), total)
    runs = {study.name: [finished[study.name, seed] for seed in seeds] for study in chosen}
    return Results(chosen, seeds, runs, reused)


def _checked_studies(studies: Study | str | Iterable[Study | str]) -> tuple[Study, ...]:
    chosen: dict[str, Study] = {}
    for item in [studies] if isinstance(studies, Study | str) else studies:
        study = item if isinstance(item, Study) else get(item)
        if chosen.setdefault(study.name, study) is not study:
            raise InputError(
                f"Two studies are named {study.name!r}. "
                'Rename one, as in study.with_settings("new-name", ...).'
            )
    if not chosen:
        raise InputError("Name at least one study.")
    return tuple(chosen.values())


def _checked_seeds(seeds: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds must list them, such as [10] or range(10, 30), not {seeds!r}.")
    seen: dict[int, None] = {}
    for seed in islice(seeds, MAX_SEEDS + 1):
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**31:
            raise InputError(f"A seed must be a whole number from 0 to {2**31 - 1}, not {seed!r}.")
        if seed in seen:
            raise InputError(f"Seed {seed} is listed twice, and would count twice. List it once.")
        seen[int(seed)] = None
    if not 1 <= len(seen) <= MAX_SEEDS:
        raise InputError(f"Give from 1 to {MAX_SEEDS:,} seeds.")
    return tuple(seen)


@contextmanager
def _workers(jobs: int, scheduler: str | None) -> Iterator[int]:
    """Connect to any scheduler, and give the number of jobs, which is -1 for all its workers."""
    with ExitStack() as stack:
        if scheduler is not None:
            distributed = import_extra("distributed", "cluster")
            try:
                client = stack.enter_context(
                    distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
                )
                client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"Found no Dask scheduler with workers at {scheduler!r}. "
                    "Start them, and give an address such as tcp://127.0.0.1:8786."
                ) from error
            stack.enter_context(client.as_current())
            stack.enter_context(joblib.parallel_config("dask"))
        elif jobs > 1:
            # Between runs, loky replaces a worker whose compiled code has grown. Nothing is lost.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "A worker stopped while", UserWarning)
        yield -1 if scheduler else jobs


def _run_group(studies: Sequence[Study], seed: int, expected: Mapping[str, str]) -> list[Run]:
    if differing := [name for name, version in versions().items() if version != expected[name]]:
        raise InputError(
            f"A worker's installation differs from this one in: {', '.join(differing)}. "
            "Install the same pcdyn and libraries everywhere, and restart the workers."
        )
    return [_run_one(study, seed) for study in studies]


def _run_one(study: Study, seed: int) -> Run:
    import jax  # Not at the top: a process that only hands out work needs no JAX.

    try:
        with jax.enable_x64(study.x64):
            outcome = study.run(seed, **study.settings)
    except (InputError, SimulationError) as error:
        raise type(error)(f"Study {study.name!r}, seed {seed}: {error}") from error
    try:
        values = dict(outcome)
        details = {name: np.asarray(x) for name, x in values.pop("details", {}).items()}
        if {"study", "seed"} & values.keys() or any(x.dtype == object for x in details.values()):
            raise TypeError
        record = json.loads(to_json(values))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"Study {study.name!r} must return a dictionary of numbers, lists or text, without the "
            'keys "study" and "seed". Put arrays for its figure in a dictionary under "details".'
        ) from None
    return {"study": study.name, "seed": seed, **record, "details": details}
