"""`fit_evoked`: from the user's data and options to the analysis."""

from collections.abc import Mapping
from typing import Any

import pcdyn as pc
from pcdyn.evoked import held_out as validation
from pcdyn.evoked.analysis import EvokedAnalysis
from pcdyn.evoked.averages import grand_mean, onset_of
from pcdyn.evoked.candidates import OwnModels, Priors, candidates
from pcdyn.evoked.held_out import Folds
from pcdyn.evoked.screening import screen
from pcdyn.evoked.workers import Workers
from pcdyn.support import ProgressOption, option_error

MAX_CONDITIONS = 12
MAX_CHANGES = 200
"""In the stimulus of one condition."""
_LONE_SUBJECT = "subject"

Averages = dict[str, "pc.EvokedResponse"]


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
    subjects = _as_subjects(data, options)
    averages, left_out = screen(subjects)
    mean = _grand_mean_of(averages, left_out)
    _require_within_limits(mean)
    rivals = candidates(layers, mean.time[-1] - onset_of(mean), priors, models)
    workers = Workers(rivals, starts, jobs, progress)

    def folds_of(averages: Averages) -> Folds | None:
        first = subjects[next(iter(averages))]
        return validation.folds_of(list(averages.values()), first) if held_out else None

    is_group = len(averages) > 1
    done = workers.fit(mean, averages if is_group else {}, folds_of(averages))
    fits = done.subjects
    if done.failures:
        # The mean and the folds held those subjects, so they are made and fitted again.
        left_out |= {name: f"its fit failed: {why}" for name, why in done.failures.items()}
        averages = {name: averages[name] for name in fits}
        done = workers.fit(_grand_mean_of(averages, left_out), {}, folds_of(averages))

    if isinstance(done.mean, Exception):
        raise done.mean
    if len(averages) == 1:
        fits = dict.fromkeys(averages, done.mean)  # A lone subject is its own mean.
    return EvokedAnalysis(fits, done.mean, left_out, done.held_out)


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


def _grand_mean_of(averages: Averages, left_out: dict[str, str]) -> "pc.EvokedResponse":
    if not averages:
        name, reason = next(iter(left_out.items()))
        others = " Nor can any other subject." if len(left_out) > 1 else ""
        raise pc.InputError(f"{name} cannot be fitted, since {reason}.{others}")
    return grand_mean(list(averages.values()))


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
