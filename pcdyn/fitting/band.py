"""The 95 % band about a fit's predictions, to first order in its values and its readouts."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.likelihood import CorrelatedLikelihood
from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.fitting.objective import Channel, Matrix
from pcdyn.fitting.prediction import Signals
from pcdyn.fitting.signals import Signal, Terms
from pcdyn.fitting.uncertainty import Uncertainty

# Unit terms with a smaller singular value are dependent, as they are for the readout itself.
_MIN_SINGULAR_VALUE = 1e-11**0.5


class _Readout(NamedTuple):
    """How one channel's coefficients, which are its weights and then its baseline, are uncertain.

    Attributes:
        absorbed: How far they move against each of the fit's values.
        covariance: Theirs, if those values were known.
        with_values: The covariance of that error with the values' error.
    """

    absorbed: Float[np.ndarray, "values coefficients"]
    covariance: Float[np.ndarray, "coefficients coefficients"]
    with_values: Float[np.ndarray, "values coefficients"]


def half_widths(estimate: Estimate, uncertainty: Uncertainty) -> list[Signals]:
    """In each condition, half the band of each observed signal, in its prediction's shape."""
    problem, values = estimate.problem, estimate.values
    channels = estimate.channels

    # Influences are finite even for values that the data leave open, which move no prediction.
    influences = np.array([uncertainty.influence(axis) for axis in np.eye(len(values))])
    boundaries = np.cumsum([len(channel.residuals) for channel in channels])[:-1]
    pairs = list(zip(channels, np.split(influences, boundaries, axis=1), strict=True))
    covariance = np.sum([_covariance(*pair) for pair in pairs], axis=0)

    found: list[Signals] = [{} for _ in problem.recorders]
    remaining = iter(pairs)
    responses = problem.responses(values)
    for number, terms in enumerate(problem.evaluate(values).terms):
        signal = problem.signals[number]
        weights = estimate.readouts[number].weights
        readouts = _readouts(estimate, number, terms, remaining)
        for piece in signal.pieces:
            # The band is also drawn where samples are missing.
            whole = dataclasses.replace(signal, pieces=[piece._replace(samples=slice(None))])
            rows = responses[piece.condition].signals[signal.name]
            own = whole.terms([rows], [problem.places[piece.condition]], values)
            if signal.has_readout:
                variances = _through_readout(signal, own, weights, readouts, covariance)
            else:
                variances = _quadratic(own[1:, 0], covariance)
            by_time = variances.reshape(-1, rows.shape[-1]).T.reshape(-1, *piece.shape)
            found[piece.condition][signal.name] = CRITICAL * np.sqrt(np.maximum(by_time, 0))
    return found


def _readouts(
    estimate: Estimate, number: int, terms: Terms, channels: Iterator[tuple[Channel, np.ndarray]]
) -> list[_Readout]:
    """Those of one signal. It takes its own channels, each with the values' influences."""
    signal = estimate.problem.signals[number]
    found = []
    for place, weights in enumerate(estimate.readouts[number].weights):
        channel, influences = next(channels)
        if not signal.has_readout:
            continue
        rows = np.vstack([weights @ terms[1:], _design(terms)])
        if isinstance(estimate.fitted_under, CorrelatedLikelihood):
            rows = estimate.fitted_under.whitened[number][place].whitening.whiten(rows)
        else:
            rows = rows * signal.root_weight
        count = len(influences)
        changes, design = rows[:count], rows[count:]

        lengths = np.linalg.norm(design, axis=1, keepdims=True)
        lengths = np.where(lengths > 0, lengths, 1)
        solving = np.linalg.pinv(design / lengths, _MIN_SINGULAR_VALUE).T / lengths
        joint = _covariance(channel, np.vstack([influences, solving]))
        found.append(_Readout(changes @ solving.T, joint[count:, count:], joint[:count, count:]))
    return found


def _through_readout(
    signal: Signal,
    terms: Terms,
    weights: Float[np.ndarray, "channels terms"],
    readouts: list[_Readout],
    covariance: Matrix,
) -> Float[np.ndarray, "given times"]:
    """The variance in each of the user's channels, which are mixtures of independent ones."""
    assert signal.axes is not None
    design = _design(terms)
    absorbed, of_coefficients, with_values = map(np.array, zip(*readouts, strict=True))
    variances = []
    for shares in signal.axes.T:
        slopes = (shares @ weights) @ terms[1:] - np.tensordot(shares, absorbed, 1) @ design
        own = np.tensordot(shares**2, of_coefficients, 1)
        crossed = np.tensordot(shares, with_values, 1)
        joint = np.block([[covariance, crossed], [crossed.T, own]])
        variances.append(_quadratic(np.vstack([slopes, design]), joint))
    return np.array(variances)


def _design(terms: Terms) -> Float[np.ndarray, "coefficients n"]:
    return np.vstack([terms[0], np.ones(terms.shape[-1])])


def _covariance(channel: Channel, rows: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k k"]:
    if channel.noise is None:
        return np.full((len(rows), len(rows)), np.nan)
    return channel.noise.covariance(rows)


def _quadratic(slopes: Float[np.ndarray, "k n"], covariance: np.ndarray) -> Float[np.ndarray, " n"]:
    return np.sum(slopes * (covariance @ slopes), axis=0)
