"""Held-out R² for rival models, beside that of reusing the average of the other data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.comparable import Rival
from pcdyn.fitting.held_out import Squares, errors_on_conditions, errors_on_subjects, is_scaled
from pcdyn.fitting.signals import Signal

Trials = Float[np.ndarray, "trials times channels"]

_SAME_TIME = 0.01  # Times within this share of a sampling interval differ only by rounding.


class Score(NamedTuple):
    """Held-out R². Signals and subjects count equally, as each may have units of its own.

    Attributes:
        overall: With each signal's sums of squares added over the conditions.
        folds: For each subject in turn, that of each of its conditions.
    """

    overall: float
    folds: Float[np.ndarray, " folds"]


class Validation(NamedTuple):
    """The outcome of leaving out each condition or each subject in turn.

    Attributes:
        held_out: Which of the two.
        models: By name.
        baseline: That of the other data's average. It is NaN where they have none to give.
        folds: The subject and the condition of each fold.
        unconverged: For each model, how many refits did not converge.
    """

    held_out: str
    models: dict[str, Score]
    baseline: Score
    folds: list[tuple[int, int]]
    unconverged: dict[str, int]


class _Recording(NamedTuple):
    """One signal in one condition."""

    ts: Float[np.ndarray, " times"]
    trials: Trials


def validate(rivals: Mapping[str, Sequence[Rival]], held_out: str) -> Validation:
    """Score each model, from its fit to each subject."""
    models = {}
    unconverged = {}
    for name, subjects in rivals.items():
        if held_out == "subjects":
            errors = errors_on_subjects(subjects)
        else:
            errors = [errors_on_conditions(subject) for subject in subjects]
        models[name] = _score([each.squares for each in errors], subjects)
        unconverged[name] = sum(each.unconverged for each in errors)

    subjects = next(iter(rivals.values()))
    if held_out == "subjects":
        baseline = [_by_other_subjects(subjects, number) for number in range(len(subjects))]
    else:
        baseline = [_by_other_conditions(subject) for subject in subjects]
    counts = [len(subject.experiment.conditions) for subject in subjects]
    folds = [(subject, number) for subject, count in enumerate(counts) for number in range(count)]
    return Validation(held_out, models, _score(baseline, subjects), folds, unconverged)


def _score(errors: Sequence[Squares], subjects: Sequence[Rival]) -> Score:
    overall = []
    folds = []
    for squares, subject in zip(errors, subjects, strict=True):
        totals = _total_squares(subject)
        overall.append(_r2(squares.sum(axis=0), totals.sum(axis=0)))
        folds += [_r2(*pair) for pair in zip(squares, totals, strict=True)]
    return Score(float(np.mean(overall)), np.array(folds))


def _r2(squares: Float[np.ndarray, " signals"], totals: Float[np.ndarray, " signals"]) -> float:
    """The mean over the signals that vary."""
    varies = totals > 0
    return float(1 - np.mean(squares[varies] / totals[varies])) if varies.any() else np.nan


def _total_squares(subject: Rival) -> Squares:
    """About each condition's mean. As in `Fit.r2`, each channel of a readout has its own."""
    totals = _no_squares(subject)
    for column, signal, recordings in _signals(subject):
        for condition, (_, trials) in recordings.items():
            means = np.nanmean(trials, axis=(0, 1) if signal.has_readout else None)
            totals[condition, column] = _squared_errors(trials, means)
    return totals


def _by_other_conditions(subject: Rival) -> Squares:
    """The errors of predicting each condition by the average of the others."""
    squares = _no_squares(subject)
    for column, _, recordings in _signals(subject):
        for condition, recording in recordings.items():
            others = [other for number, other in recordings.items() if number != condition]
            average = _average(others, like=recording)
            squares[condition, column] = _squared_errors(recording.trials, average)
    return squares


def _by_other_subjects(subjects: Sequence[Rival], number: int) -> Squares:
    """The errors of predicting a subject by the others' average in the same condition."""
    subject = subjects[number]
    others = [
        {signal.name: recordings for _, signal, recordings in _signals(other)}
        for other in [*subjects[:number], *subjects[number + 1 :]]
    ]
    squares = _no_squares(subject)
    for column, signal, recordings in _signals(subject):
        averages = []
        for condition, recording in recordings.items():
            alike = [other.get(signal.name, {}).get(condition) for other in others]
            averages.append(_average([x for x in alike if x is not None], like=recording))
        data = [recording.trials for recording in recordings.values()]
        if is_scaled(signal):  # The models get this freedom too.
            averages = _rescaled(averages, data)
        for condition, trials, average in zip(recordings, data, averages, strict=True):
            squares[condition, column] = _squared_errors(trials, average)
    return squares


def _average(recordings: Sequence[_Recording], like: _Recording) -> Trials:
    """Their mean, repeated for each trial of `like`. It is NaN unless all are sampled alike."""
    if not recordings or not all(_is_sampled_alike(x, like) for x in recordings):
        return np.full_like(like.trials, np.nan)
    means = [np.ma.masked_invalid(recording.trials).mean(axis=0) for recording in recordings]
    return np.broadcast_to(np.ma.stack(means).mean(axis=0).filled(np.nan), like.trials.shape)


def _is_sampled_alike(first: _Recording, second: _Recording) -> bool:
    if first.trials.shape[1:] != second.trials.shape[1:]:
        return False
    interval = np.ptp(first.ts) / len(first.ts)
    return bool(abs(first.ts - second.ts).max() <= _SAME_TIME * interval)


def _rescaled(averages: list[Trials], data: list[Trials]) -> list[Trials]:
    """With the least-squares gain and offset in each channel, which the conditions share."""
    channels = data[0].shape[-1]
    sources = np.concatenate([each.reshape(-1, channels) for each in averages])
    targets = np.concatenate([each.reshape(-1, channels) for each in data])
    lines = []
    for source, target in zip(sources.T, targets.T, strict=True):
        is_seen = ~np.isnan(source + target)
        terms = np.c_[source[is_seen], np.ones(is_seen.sum())]
        lines.append(np.linalg.lstsq(terms, target[is_seen])[0])
    gains, offsets = np.transpose(lines)
    return [gains * average + offsets for average in averages]


def _squared_errors(trials: Trials, predicted: np.ndarray) -> float:
    """Over the samples that exist. It is NaN if one of those has no prediction."""
    return float(np.sum((trials - predicted)[~np.isnan(trials)] ** 2))


def _no_squares(subject: Rival) -> Squares:
    return np.zeros((len(subject.experiment.conditions), len(subject.estimate.problem.signals)))


def _signals(subject: Rival) -> Iterator[tuple[int, Signal, dict[int, _Recording]]]:
    """Each signal with its number, and its recording in each condition that has one."""
    for column, signal in enumerate(subject.estimate.problem.signals):
        recordings = {}
        for piece in signal.pieces:
            _, ts, observed = subject.experiment.conditions[piece.condition]
            trials = observed[signal.name].reshape(-1, len(ts), np.prod(piece.shape, dtype=int))
            if signal.has_readout:  # A fit leaves out a time at which any channel is missing.
                trials = np.where(np.isnan(trials).any(axis=-1, keepdims=True), np.nan, trials)
            recordings[piece.condition] = _Recording(ts, trials)
        yield column, signal, recordings
