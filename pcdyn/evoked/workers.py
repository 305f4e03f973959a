"""Sharing out the fits of the subjects, the grand mean and the folds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from pcdyn import EvokedResponse, InputError, SimulationError
from pcdyn.evoked.candidates import Candidate
from pcdyn.evoked.held_out import Folds, HeldOut, score, summarised
from pcdyn.evoked.subject import Subject, fit_subject
from pcdyn.support import ProgressOption, in_parallel, reporting


class Done(NamedTuple):
    """What the workers found.

    Attributes:
        mean: The grand mean's fits, or why they failed.
        subjects: By name, the fits of those that could be fitted.
        failures: By name, why the others could not.
        held_out: None if there were no folds, or a fit to one failed.
    """

    mean: Subject | Exception
    subjects: dict[str, Subject]
    failures: dict[str, str]
    held_out: HeldOut | None


@dataclass(frozen=True)
class Workers:
    """Each takes one subject or fold at a time, and keeps its compiled code for the next."""

    candidates: Mapping[str, Candidate]
    starts: int
    jobs: int | None
    progress: ProgressOption

    def fit(
        self, mean: EvokedResponse, subjects: Mapping[str, EvokedResponse], folds: Folds | None
    ) -> Done:
        """Fit all of these prepared averages."""
        # The longest tasks come first, so that the workers end together.
        tasks: list[Any] = [(fit_subject, data) for data in (mean, *subjects.values())]
        tasks += [(score, fold) for fold in folds.both] if folds else []
        of_mean, *results = self._run(tasks)
        of_subjects = dict(zip(subjects, results, strict=False))
        scores = results[len(subjects) :]

        fits = {name: x for name, x in of_subjects.items() if isinstance(x, Subject)}
        failures = {name: str(x).rstrip(".") for name, x in of_subjects.items() if name not in fits}
        has_scores = not any(isinstance(x, Exception) for x in scores)
        return Done(
            of_mean, fits, failures, summarised(folds, scores) if folds and has_scores else None
        )

    def _run(self, tasks: list[tuple[Callable[..., Any], Any]]) -> list[Any]:
        """Each function's result for its data, in their order."""
        calls = ((n, *task, self.candidates, self.starts) for n, task in enumerate(tasks))
        results = {}
        with reporting(self.progress) as report:
            report(0, len(tasks))
            for number, result in in_parallel(_work, calls, self.jobs):
                results[number] = result
                report(len(results), len(tasks))
        return [results[number] for number in range(len(tasks))]


def _work(number: int, function: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    """A worker's task. It returns an error as its result, since one fit must not end the run."""
    try:
        with threadpool_limits(1):  # The matrices are too small to share out.
            result = function(*arguments)
            if isinstance(result, Subject):
                result.to_dict()  # Intervals are slow, and are kept once asked for.
    except (InputError, SimulationError) as error:
        return number, error
    return number, result
