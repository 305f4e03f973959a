"""Cross-validation: a model's errors on a condition or a subject that its values did not see."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, SimulationError
from pcdyn.fitting.comparable import Rival
from pcdyn.fitting.descent import Status
from pcdyn.fitting.estimation import Estimate, estimate, with_best_scaling
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.experiment import MAX_VALUES, Experiment
from pcdyn.fitting.free import Free
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Readouts
from pcdyn.fitting.signals import Signal, Table, Terms

Squares = Float[np.ndarray, "conditions signals"]
"""Sums of squares, which are 0 where a signal was not observed."""


class Errors(NamedTuple):
    """One model's on one subject's held-out data.

    Attributes:
        squares: With the signals in the order of their names in this model's fit.
        unconverged: How many of the refits behind them did not converge.
    """

    squares: Squares
    unconverged: int = 0


def errors_on_conditions(rival: Rival) -> Errors:
    """Each condition's, after a refit to the others that starts from the fitted values."""
    _require_predictable_conditions(rival)
    method = replace(rival.estimate.method, starts=1)
    rows = []
    unconverged = 0
    for condition in range(len(rival.experiment.conditions)):
        trained = estimate(_without(rival, condition), method)
        unconverged += trained.search.best.status is not Status.CONVERGED
        rows.append(_predicted_by(trained, rival)[condition])
    return Errors(np.array(rows), unconverged)


def errors_on_subjects(subjects: Sequence[Rival]) -> list[Errors]:
    """Each subject's, at the median of the others' values, with its own readouts and gains."""
    if len(subjects) < 2:
        raise InputError(
            'held_out="subjects" needs a list of fits for each model, with one for each of two or '
            "more subjects. fit(..., batch=True) gives such a list."
        )
    for subject in subjects:
        _require_scorable(subject)
        _require_same_parameters(subjects[0], subject)

    found = []
    for number, subject in enumerate(subjects):
        values = _pooled_values(subject, [*subjects[:number], *subjects[number + 1 :]])
        problem = _that_runs(subject.estimate.problem, values, subject.label)
        scaled = with_best_scaling(subject.experiment, subject.estimate.method, problem, values)
        for free in subject.experiment.free.parameters:
            if free.is_scaling:  # Any other change came from this subject's bounds.
                values[free.places] = scaled[free.places]

        pairs = zip(problem.signals, problem.evaluate(values).terms, strict=True)
        residuals = [x.least_squares(terms[:1]).residuals / x.root_weight for x, terms in pairs]
        found.append(Errors(_squares(problem, residuals)))
    return found


def is_scaled(signal: Signal) -> bool:
    """Whether the fit gives it weights, a gain or an offset."""
    pieces = signal.pieces
    return signal.has_readout or any((x.gain, x.offset) != (None, None) for x in pieces)


def _require_scorable(rival: Rival) -> None:
    if rival.is_spectral:
        raise InputError(
            f"{rival.label} was fitted by its spectrum, and held-out R² scores only a response. "
            "Leave out held_out, and give priors to compare the evidence."
        )
    if not rival.estimate.problem.signals:
        raise InputError(
            f"{rival.label} was fitted to spike times alone, which have no R². Leave out held_out, "
            "and give priors to compare the evidence, or score Fit.predict by coincidence_factor."
        )
    if not rival.experiment.has_room_for_jacobian:
        raise InputError(
            f"{rival.label} is too large for held_out=, which needs a whole Jacobian (at most "
            f"{MAX_VALUES} free numbers). Refit it to part of the data, and use Fit.predict."
        )


def _require_predictable_conditions(rival: Rival) -> None:
    """All that a condition needs must also be fitted in another one."""
    _require_scorable(rival)
    if len(rival.experiment.conditions) < 2:
        raise InputError(
            f'held_out="conditions" needs two or more conditions, and {rival.label} has one. Give '
            "fit a list of inputs and a list of observed data."
        )
    for free in rival.experiment.free.parameters:
        if free.levels is None:
            continue
        is_alone = np.bincount(free.levels.which)[free.levels.which] == 1
        if is_alone.any():
            raise InputError(
                f"In {rival.label}, {free.name} has a value of its own in condition "
                f"{is_alone.argmax()}, which the other conditions cannot predict. Share it (with "
                "tied= for an input's), or give it by= a label that several conditions have."
            )
    for signal in rival.estimate.problem.signals:
        if len(signal.pieces) == 1 and is_scaled(signal):
            raise InputError(
                f"In {rival.label}, {signal.name} is observed only in condition "
                f"{signal.pieces[0].condition}, so the others cannot give its weights or its gain. "
                "Leave that signal out."
            )


def _without(rival: Rival, condition: int) -> Experiment:
    """The experiment without one condition. Every value keeps its place."""

    def remaining(free: Free) -> Free:
        if free.levels is None:
            return free
        levels = free.levels._replace(which=np.delete(free.levels.which, condition))
        return free._replace(levels=levels)

    whole = rival.experiment
    parameters = tuple(map(remaining, whole.free.parameters))
    free = replace(whole.free, parameters=parameters, start=rival.estimate.values)
    conditions = [*whole.conditions[:condition], *whole.conditions[condition + 1 :]]
    spikes = [*whole.spikes[:condition], *whole.spikes[condition + 1 :]]
    return replace(whole, conditions=conditions, free=free, spikes=spikes)


def _predicted_by(trained: Estimate, rival: Rival) -> Squares:
    """The errors in all of a fit's conditions, under a refit's values, filters and readouts."""
    problem = rival.estimate.problem
    readouts = {}
    for signal, own in zip(trained.problem.signals, trained.readouts, strict=True):
        readouts[signal.name] = signal.in_given_channels(own)
        filters = trained.problem.filters(signal)
        kinds = {"lowpass": filters.lowpass, "highpass": filters.highpass}
        problem = problem.with_filters(signal.name, **kinds)

    problem = _that_runs(problem, trained.values, rival.label)
    pairs = zip(problem.signals, problem.evaluate(trained.values).terms, strict=True)
    residuals = [_residuals(signal, terms, readouts.get(signal.name)) for signal, terms in pairs]
    return _squares(problem, residuals)


def _residuals(signal: Signal, terms: Terms, readouts: Readouts | None) -> Table:
    """Under readouts for the channels as the user gave them."""
    if readouts is None or signal.axes is None:
        return signal.data - terms[0]
    predicted = readouts.weights @ terms[0] + readouts.baselines[:, None]
    return signal.data - signal.axes @ predicted


def _squares(problem: Problem, residuals: list[Table]) -> Squares:
    squares = np.zeros((len(problem.recorders), len(problem.signals)))
    for column, (signal, own) in enumerate(zip(problem.signals, residuals, strict=True)):
        ends = np.cumsum([piece.size for piece in signal.pieces])
        for piece, part in zip(signal.pieces, np.split(own, ends[:-1], axis=1), strict=True):
            squares[piece.condition, column] = np.sum(part**2)
    return squares


def _that_runs(problem: Problem, values: Values, label: str) -> Problem:
    """The problem, with the fastest evaluators that succeed at these values."""
    candidate = problem
    while candidate is not None:
        if not candidate.evaluate(values).has_failed:
            return candidate
        candidate = candidate.sturdier()
    raise SimulationError(
        f"{label} cannot be run on held-out data with the values from the other data. Give bounds= "
        "that keep it stable."
    )


def _require_same_parameters(first: Rival, other: Rival) -> None:
    def layout(rival: Rival) -> dict[str, tuple]:
        labels = rival.fit.labels
        return {free.name: (free.places.shape, labels.get(free.name)) for free in _pooled(rival)}

    ours = layout(first)
    theirs = layout(other)
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if differing:
        raise InputError(
            f"{first.label} and {other.label} cannot pool their values, as they do not fit "
            f"{differing[0]} alike. Free the same parameters, with their labels in one order."
        )


def _pooled(rival: Rival) -> Iterator[Free]:
    """The parameters that a subject takes from the others."""
    return (free for free in rival.experiment.free.parameters if not free.is_scaling)


def _pooled_values(subject: Rival, others: Sequence[Rival]) -> Values:
    """The median is unmoved by a subject whose data leave a value open, and let it run away."""
    values = subject.estimate.values.copy()
    for free in _pooled(subject):
        values[free.places] = np.median([x.fit.estimates[free.name] for x in others], axis=0)
    return values
