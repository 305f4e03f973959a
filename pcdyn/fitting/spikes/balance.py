"""Setting the spikes beside the other signals, once those have been fitted alone."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy.signal import correlate

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.priors import Mask
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.signals import Signal, Terms
from pcdyn.fitting.spikes.firing import Onsets

# As a share of a signal's spread. Data without noise would otherwise get an infinite weight.
_MIN_RELATIVE_NOISE = 1e-4
_MIN_CORRELATION = 0.1


def balanced(
    problem: Problem, values: Values, is_left_to_spikes: Mask, have_weights: Collection[str]
) -> Problem:
    """The problem in which each signal's sum of squares counts as a deviance, as the spikes' does.

    Args:
        values: The best fit to the signals alone.
        is_left_to_spikes: Which of them the signals do not depend on.
        have_weights: The signals whose weights stay as they are.
    """
    evaluation = problem.with_firing([]).evaluate(values)
    signals = [
        signal if signal.name in have_weights else replace(signal, weight=_weight(signal, terms))
        for signal, terms in zip(problem.signals, evaluation.terms, strict=True)
    ]
    return _with_useful_onsets(replace(problem, signals=signals), values, is_left_to_spikes)


def _weight(signal: Signal, terms: Terms) -> float:
    """One over the noise's power at low frequencies, where a model's parameters act.

    The errors of a potential last for tens of samples. Counted as independent, they would leave the
    spikes no say in the parameters that both depend on.
    """
    residuals = signal.least_squares(terms[:1]).residuals[0]
    ends = np.cumsum([len(run) for run in signal.runs])
    residuals = np.concatenate([run - run.mean() for run in np.split(residuals, ends[:-1])])
    floor = _MIN_RELATIVE_NOISE**2 * (signal.data.var() or 1.0)
    covariances = correlate(residuals, residuals)[len(residuals) - 1 :] / len(residuals)
    # That power is their sum over all lags. A long, low tail is drift, which is left out.
    is_early = np.logical_and.accumulate(covariances[1:] > _MIN_CORRELATION * covariances[0])
    return float(1 / (covariances[0] + 2 * covariances[1:][is_early].sum() + floor))


def _with_useful_onsets(problem: Problem, values: Values, is_left_to_spikes: Mask) -> Problem:
    """Without the onsets of any cell that has no free threshold.

    They would add little to its potential. In a cell with an upswing they would also make the cost
    rough, since the least change there moves v by tens of mV.
    """
    if not any(isinstance(firing, Onsets) for firing in problem.firing):
        return problem
    evaluation = problem.evaluate(values)
    if evaluation.has_failed:
        return problem

    kept = []
    for firing, score in zip(problem.firing, evaluation.scores, strict=True):
        count = int(score.channel.jacobian[is_left_to_spikes].any(axis=1).sum())
        if not isinstance(firing, Onsets):
            kept.append(firing)
        elif count:
            kept.append(replace(firing, fitted_values=count))
    return problem.with_firing(kept)
