"""`fit_evoked`: every model for every subject, in parallel, and the group's answer."""

from collections.abc import Callable, Mapping
from typing import Any

from threadpoolctl import threadpool_limits

import pcdyn as pc
from pcdyn.evoked import held_out as validation
from pcdyn.evoked.analysis import EvokedAnalysis
from pcdyn.evoked.averages import grand_mean, onset_of, prepared, with_conditions
from pcdyn.evoked.candidates import OwnModels, Priors, candidates
from pcdyn.evoked.screening import reasons_to_leave_out, without_empty_channels
from pcdyn.evoked.subject import Subject, fit_subject
from pcdyn.support import ProgressOption, in_parallel, option_error, reporting

MAX_CONDITIONS = 12
MAX_CHANGES = 200
"""In the stimulus of one condition."""
_LONE_SUBJECT = "subject"

Task = tuple[Callable[..., Any], Any]
"""A function of some data, the candidates and the number of starts; and those data."""


def fit_evoked(
    data: Any,
    *,
    layers: int = 3,
    priors: Priors | None = None,
    models: OwnModels | None = None,
    starts: int = 12,
    held_out: bool = True,
    jobs: int | None = None,
    progress: ProgressOption = None,
    **options: Any,
) -> EvokedAnalysis:
    """Fit hierarchies to evoked responses, and say which is best and what differs by condition.

    A massless, a massive and a delayed hierarchy are driven by a transient at each change of the
    stimulus. Each channel is a weighted sum of their errors. They are weighed by their evidence,
    against each other and against Gaussian bumps that have no dynamics. In the best hierarchy,
    the conditions may then differ in nothing, the input's size, a precision or a friction.

    A subject that is flat, too short or full of artefacts is named and left out.

    Example:
        ```python
        result = pc.fit_evoked("study.csv", by="subject", condition="sound")
        print(result)
        ```

    Args:
        data: What `read_evoked` takes, such as a file, a list of files or MNE's `Epochs`. Or an
            `EvokedResponse`, or a dictionary of those by subject. Times are in seconds.
        layers: The depth of the built-in hierarchies. There is one bump more than that.
        priors: NumPyro distributions by pattern, such as "*.mass" or "inputs.latency". They
            replace the defaults in every model, and set free any parameter that had none.
        models: More hierarchies by name, each alone or in a pair with priors of its own. Their
            masses, frictions, sigmas, delays and error times are fitted.
        starts: How many descents to try for each model.
        held_out: Whether to fit each half of the data too, and to predict the other half.
        jobs: The number of worker processes. By default it is joblib's setting, so
            ``joblib.parallel_config("dask")`` sends the subjects to a cluster.
        progress: True for a bar, or a function to call with the tasks done and their total.
        **options: Those of `read_evoked`, such as `by`, `condition`, `response` and `lowpass`.

    Raises:
        InputError: If an argument cannot be used, or every subject has to be left out.
        SimulationError: If a fit to the grand mean does not converge.
    """
    for name, count in ("starts", starts), ("jobs", 1 if jobs is None else jobs):
        if not (type(count) is int and count >= 1):
            raise option_error("{} must be a whole number of at least 1, not {!r}.", name, count)
    subjects, left_out = _screened(_as_subjects(data, options))
    averages = {name: prepared(subject) for name, subject in subjects.items()}
    mean = grand_mean(list(averages.values()))
    _require_within_limits(mean)
    rivals = candidates(layers, mean.time[-1] - onset_of(mean), priors, models)

    # The longest tasks come first, so that the workers end together.
    tasks: dict[Any, Task] = {"mean": (fit_subject, mean)}
    if len(averages) > 1:
        tasks |= {("subject", name): (_fit_or_say_why, own) for name, own in averages.items()}
    kind, folds = (held_out and validation.folds_of(list(subjects.values()))) or (None, [])
    tasks |= {("fold", number): (validation.score, fold) for number, fold in enumerate(folds)}
    done = _run(tasks, rivals, starts, jobs, progress)

    fits: dict[str, Subject] = {}
    for name in averages:
        found = done.get(("subject", name), done["mean"])  # A lone subject is its own mean.
        if isinstance(found, str):
            left_out[name] = found
        else:
            fits[name] = found
    scores = [done["fold", number] for number in range(len(folds))]
    validated = validation.summarised(kind, folds, scores) if kind else None
    return EvokedAnalysis(fits, done["mean"], left_out, validated)


def _as_subjects(data: Any, options: dict[str, Any]) -> dict[str, "pc.EvokedResponse"]:
    if isinstance(data, pc.EvokedResponse):
        data = {_LONE_SUBJECT: data}
    if not isinstance(data, Mapping):
        return pc.read_evoked(data, **options)
    if options:
        raise pc.InputError(
            f"{next(iter(options))}= is no option here. Those for reading a file do not apply to "
            "an EvokedResponse, which holds its own stimulus and filters."
        )
    if not data or not all(isinstance(given, pc.EvokedResponse) for given in data.values()):
        raise pc.InputError(
            "A dictionary must hold an EvokedResponse for each subject, as in "
            '{"S01": pcdyn.EvokedResponse(time, {"standard": first, "deviant": second})}.'
        )
    return {str(name): subject for name, subject in data.items()}


def _screened(
    subjects: dict[str, "pc.EvokedResponse"],
) -> tuple[dict[str, "pc.EvokedResponse"], dict[str, str]]:
    """The subjects to fit, with their conditions in one order, and why any others are left out."""
    subjects = {name: without_empty_channels(subject) for name, subject in subjects.items()}
    left_out = reasons_to_leave_out(subjects)
    kept = {name: subject for name, subject in subjects.items() if name not in left_out}
    if not kept:
        name, reason = next(iter(left_out.items()))
        others = " Nor can any other subject." if len(left_out) > 1 else ""
        raise pc.InputError(f"{name} cannot be fitted, since {reason}.{others}")

    order = list(next(iter(kept.values())).conditions)
    for name, subject in kept.items():
        kept[name] = with_conditions(subject, {key: subject.conditions[key] for key in order})
    return kept, left_out


def _require_within_limits(data: "pc.EvokedResponse") -> None:
    if len(data.conditions) > MAX_CONDITIONS:
        raise option_error(
            "There are {} conditions, and the limit is {}. Choose some with condition=.",
            len(data.conditions),
            MAX_CONDITIONS,
        )
    count = max(len(changes.times) for changes in data.changes.values())
    if count > MAX_CHANGES:
        raise option_error(
            "The stimulus changes {:,} times, and the limit is {}. Give its onset and its end with "
            "on= and off=.",
            count,
            MAX_CHANGES,
        )


def _run(
    tasks: dict[Any, Task], rivals: Any, starts: int, jobs: int | None, progress: ProgressOption
) -> dict[Any, Any]:
    """Each task's result, by its key."""
    calls = ((key, function, data, rivals, starts) for key, (function, data) in tasks.items())
    done = {}
    with reporting(progress) as report:
        report(0, len(tasks))
        for key, result in in_parallel(_work, calls, jobs):
            done[key] = result
            report(len(done), len(tasks))
    return done


def _work(key: Any, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """A worker's task."""
    with threadpool_limits(1):  # The matrices are too small to share out.
        result = function(*arguments)
        if isinstance(result, Subject):
            result.to_dict()  # Intervals are slow, and are kept once asked for.
    return key, result


def _fit_or_say_why(*arguments: Any) -> Subject | str:
    """One subject must not end the run. A fault in the arguments shows in the grand mean's fit."""
    try:
        return fit_subject(*arguments)
    except (pc.InputError, pc.SimulationError) as error:
        return f"its fit failed: {str(error).removesuffix('.')}"
