"""How well each model predicts data that it did not see, beside simply reusing those that it saw.

The data are cut in two halves. Each model is fitted to the average of one, and predicts that of the
other with nothing adjusted. Then the halves swap.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pcdyn import EvokedResponse
from pcdyn.evoked.averages import (
    by_condition,
    changed,
    grand_mean,
    prepared,
    r2,
    resampled,
    with_conditions,
)
from pcdyn.evoked.candidates import Candidate
from pcdyn.evoked.describe import describe
from pcdyn.evoked.screening import without_empty_channels

Kind = Literal["subjects", "trials", "conditions"]


class Fold(NamedTuple):
    """Prepared averages to fit, and others on the same times and channels to predict."""

    training: EvokedResponse
    test: EvokedResponse

    @property
    def has_new_conditions(self) -> bool:
        return self.test.conditions.keys() != self.training.conditions.keys()


class Folds(NamedTuple):
    """What is held out, and a fold for each half."""

    kind: Kind
    both: list[Fold]


class HeldOut(NamedTuple):
    """R² on held-out data, as the mean over both halves.

    Attributes:
        kind: What was held out.
        models: By name.
        baseline: That of the training data's own average, taken as the prediction.
    """

    kind: Kind
    models: dict[str, float]
    baseline: float


def folds_of(averages: Sequence[EvokedResponse], first: EvokedResponse) -> Folds | None:
    """Every other subject, or else trial, or else condition. A lone average has no folds.

    Args:
        averages: Each subject's, prepared.
        first: The first subject as it was given, with its trials.
    """
    if len(averages) > 1:
        kind = "subjects"
        halves = _halves_of_subjects(averages)
    elif min(map(len, first.conditions.values())) > 1:
        kind = "trials"
        first = without_empty_channels(first)
        trials = [{name: x[n::2] for name, x in first.conditions.items()} for n in (0, 1)]
        halves = [prepared(with_conditions(first, own)) for own in trials]
    elif len(first.conditions) > 1:
        kind = "conditions"
        whole = averages[0]
        conditions = [dict(list(whole.conditions.items())[n::2]) for n in (0, 1)]
        if not all(any(whole.changes[name].times.size for name in own) for own in conditions):
            return None  # A blank says nothing of the response.
        halves = [with_conditions(whole, own) for own in conditions]
    else:
        return None
    return Folds(kind, [Fold(*halves), Fold(*reversed(halves))])


def score(fold: Fold, candidates: Mapping[str, Candidate], starts: int) -> dict[str, float]:
    """Each model's R². Nothing may differ between conditions if new ones are to be predicted."""
    scores = {}
    for name, candidate in candidates.items():
        if fold.has_new_conditions:
            predicted = describe(fold.training, candidate, (), starts).predict(fold.test)
        else:
            predicted = describe(
                fold.training, candidate, candidate.differences, starts
            ).predictions
        scores[name] = r2(by_condition(fold.test).values(), predicted.values())
    return scores


def summarised(folds: Folds, scores: list[dict[str, float]]) -> HeldOut:
    """From each fold's `score`."""
    models = {name: float(np.mean([own[name] for own in scores])) for name in scores[0]}
    return HeldOut(folds.kind, models, float(np.mean([_baseline(fold) for fold in folds.both])))


def _baseline(fold: Fold) -> float:
    averages = list(by_condition(fold.training).values())
    if fold.has_new_conditions:
        averages = [np.mean(averages, axis=0)] * len(fold.test.conditions)
    return r2(by_condition(fold.test).values(), averages)


def _halves_of_subjects(subjects: Sequence[EvokedResponse]) -> list[EvokedResponse]:
    """Their means, at the times of the grand mean and in the channels that both have."""
    whole = grand_mean(subjects)
    first, second = (grand_mean(subjects[n::2]) for n in (0, 1))
    channels = [name for name in first.channels if name in second.channels] or whole.channels
    return [
        changed(whole, whole.time, resampled(half, whole.time, channels), channels=channels)
        for half in (first, second)
    ]
