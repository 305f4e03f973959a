"""The deviance of the data, −2 log likelihood up to a constant, under Gaussian noise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.noise.passband import apparent_cutoff
from pcdyn.fitting.noise.whitening import Whitening, fitted_whitening, known_whitening
from pcdyn.fitting.objective import Channel, Direction, Iterate, UnitNoise
from pcdyn.fitting.problem import Evaluation, Problem
from pcdyn.fitting.projection import Explained, Readouts
from pcdyn.fitting.signals import Signal, Terms
from pcdyn.fitting.spikes.firing import with_scores

# No noise counts as smaller than this share of the data, which is about a solver's accuracy.
_MIN_RELATIVE_NOISE = 1e-7
_TINY = 1e-300


@dataclass(frozen=True)
class WhiteLikelihood:
    """Under white noise, whose size in each channel is the most likely one unless it is `known`.

    This serves a global search, where the residuals are still misfit and say nothing of the noise.

    Attributes:
        known: The noise's standard deviation, by signal.
    """

    problem: Problem
    known: Mapping[str, float]

    def __call__(self, values: Values) -> Iterate:
        evaluation = self.problem.evaluate(values)
        if evaluation.has_failed:
            return Iterate.failure(values)

        total = _without_signals(values, evaluation)
        for signal, terms in zip(self.problem.signals, evaluation.terms, strict=True):
            explained = signal.least_squares(terms)
            squares = np.sum(explained.residuals**2, axis=1)
            if signal.name in self.known:
                variances = np.full(len(squares), self.known[signal.name] ** 2)
                cost = np.sum(squares / variances)
            else:
                count = signal.data.shape[1]
                floor = _MIN_RELATIVE_NOISE**2 * np.sum(signal.data**2) + _TINY
                variances = (squares + floor) / count
                cost = count * np.sum(np.log(squares + floor) - np.log(floor))

            deviations = np.sqrt(variances)[:, None]
            residuals = (explained.residuals / deviations).ravel()
            jacobian = (explained.jacobian / deviations).reshape(len(values), -1)
            total = total.plus(cost, -jacobian @ residuals, jacobian @ jacobian.T)
        return total


class WhitenedChannel(NamedTuple):
    """One channel of a signal, in the coordinates in which its noise is white.

    Attributes:
        data: Less any hum.
        constant: What a baseline of 1 becomes.
        rank: The number of independent terms in its readout.
        log_baseline_factor: What integrating over its baseline adds to the log evidence.
    """

    whitening: Whitening
    data: Direction
    constant: Direction
    rank: int
    log_baseline_factor: float

    def explain(self, signal: Signal, terms: Terms) -> Explained:
        """By generalised least squares."""
        return signal.explain(self.data[None], self.whitening.whiten(terms), self.constant)


@dataclass(frozen=True)
class CorrelatedLikelihood:
    """Under noise that is held fixed, with each readout's weights and baseline integrated out.

    Attributes:
        whitened: For each signal, its channels.
        kind: What the model explains. Only likelihoods of one kind can be compared.
    """

    kind: ClassVar[str] = "response"

    problem: Problem
    whitened: list[list[WhitenedChannel]]

    @classmethod
    def around(
        cls,
        problem: Problem,
        values: Values,
        known: Mapping[str, float],
        readouts: list[Readouts],
    ) -> "CorrelatedLikelihood":
        """With the noise that suits the residuals of a fit, for the signals not in `known`."""
        whitened = []
        evaluation = problem.evaluate(values)
        for signal, terms, readout in zip(problem.signals, evaluation.terms, readouts, strict=True):
            cutoff = problem.cutoff(signal)
            whitened.append(_whitened(signal, terms, readout, known.get(signal.name), cutoff))
        return cls(problem, whitened)

    def __call__(self, values: Values) -> Iterate:
        evaluation = self.problem.evaluate(values)
        if evaluation.has_failed:
            return Iterate.failure(values)
        total = _without_signals(values, evaluation)
        for cost, (residuals, jacobian, _) in self._by_channel(evaluation):
            total = total.plus(cost, -jacobian @ residuals, jacobian @ jacobian.T)
        return total

    def channels(self, values: Values) -> list[Channel]:
        """The whitened residuals at a minimum."""
        evaluation = self.problem.evaluate(values)
        channels = [channel for _, channel in self._by_channel(evaluation)]
        return channels + [score.channel for score in evaluation.scores]

    @property
    def log_normaliser(self) -> float:
        """The log of the data's density, less −cost / 2, with the noise integrated out too."""
        return sum(
            one.whitening.log_constant + one.whitening.log_occam + one.log_baseline_factor
            for channels in self.whitened
            for one in channels
        )

    def log_likelihood(self, values: Values) -> float:
        """With the readouts and the noise at their best values."""
        evaluation = self.problem.evaluate(values)
        pairs = zip(self.problem.firing, evaluation.scores, strict=True)
        total = -sum(score.deviance for firing, score in pairs if firing.is_likelihood) / 2
        for _, channel, explained in self._explained(evaluation):
            total += channel.whitening.log_constant - np.sum(explained.residuals**2) / 2
        return float(total)

    def readouts(self, values: Values) -> list[Readouts]:
        """Each signal's, by generalised least squares."""
        found = []
        evaluation = self.problem.evaluate(values)
        each = zip(self.problem.signals, evaluation.terms, self.whitened, strict=True)
        for signal, terms, channels in each:
            explained = [channel.explain(signal, terms[:1]) for channel in channels]
            weights = np.vstack([one.weights for one in explained])
            found.append(Readouts(weights, np.concatenate([one.baselines for one in explained])))
        return found

    def _explained(
        self, evaluation: Evaluation
    ) -> Iterator[tuple[Signal, WhitenedChannel, Explained]]:
        each = zip(self.problem.signals, evaluation.terms, self.whitened, strict=True)
        for signal, terms, channels in each:
            for channel in channels:
                yield signal, channel, channel.explain(signal, terms)

    def _by_channel(self, evaluation: Evaluation) -> Iterator[tuple[float, Channel]]:
        """Each channel's cost, and residuals whose squares change as that does."""
        for signal, channel, explained in self._explained(evaluation):
            residuals = explained.residuals[0]
            jacobian = explained.jacobian[:, 0]
            cost = float(residuals @ residuals)
            if signal.has_readout:
                gain = np.sum((explained.basis[1:] @ channel.data) ** 2)
                weights = _integrated_weights(gain, channel.rank)
                cost += weights.cost
                residuals = np.sqrt(weights.kept) * residuals
                jacobian = np.sqrt(weights.kept) * jacobian
            yield cost, Channel(residuals, jacobian, _WhitenedNoise(channel.whitening))


def least_squares_readouts(problem: Problem, values: Values) -> list[Readouts]:
    """Each signal's, by ordinary least squares."""
    pairs = zip(problem.signals, problem.evaluate(values).terms, strict=True)
    explained = [signal.least_squares(terms[:1]) for signal, terms in pairs]
    return [Readouts(each.weights, each.baselines) for each in explained]


def _without_signals(values: Values, evaluation: Evaluation) -> Iterate:
    """The deviance of any spike times, to which that of the signals is still to be added."""
    count = len(values)
    zero = Iterate(values, 0.0, np.zeros(count), np.zeros((count, count)), effort=evaluation.effort)
    return with_scores(zero, evaluation.scores)


def _whitened(
    signal: Signal, terms: Terms, readouts: Readouts, known: float | None, cutoff: float | None
) -> list[WhitenedChannel]:
    count = signal.data.shape[1]
    ones = np.ones(count)
    basis = signal.explain(signal.data[:1], terms[:1], ones).basis
    rank = max(len(basis) - 1, 0)

    if cutoff is None and len(signal.data) > 1:
        # All channels went through one filter, which may show only in the strongest mixture.
        ends = np.cumsum([len(run) for run in signal.runs])
        cutoff = apparent_cutoff(np.split(signal.data[0], ends[:-1]))

    channels = []
    for data, weights, baseline in zip(signal.data, *readouts, strict=True):
        if known is None:
            rows = weights @ terms
            residuals = data - baseline - rows[0]
            tangents = np.vstack([rows[1:], basis])
            whitening = fitted_whitening(data, residuals, tangents, signal.runs, cutoff)
        else:
            whitening = known_whitening(known, count)
        constant = whitening.whiten(ones)

        # The baseline's prior is a Gaussian about its estimate, as wide as the data vary.
        narrowing = data.var() * (constant @ constant) if signal.has_readout else 0.0
        log_factor = -np.log1p(narrowing) / 2
        whitened_data = whitening.whiten(data - whitening.hum)
        channels.append(WhitenedChannel(whitening, whitened_data, constant, rank, log_factor))
    return channels


class _Integrated(NamedTuple):
    """What a prior on a readout's weights does to a channel.

    Attributes:
        cost: What it adds to the residual sum of squares.
        kept: The share of the least-squares weights that their posterior mean keeps. It is near 0
            in a channel that holds only noise, which then hardly steers the fit.
    """

    cost: float
    kept: float


def _integrated_weights(gain: float, rank: int) -> _Integrated:
    """Under the hyper-g prior with a = 3 (Liang et al. 2008), which needs no units.

    The weights have Zellner's prior of g times their sampling covariance. With u = 1 / (1 + g), the
    likelihood gains the factor ½ ∫ u^((rank − 1) / 2) exp(−u gain / 2) du, from 0 to 1.

    Args:
        gain: The whitened sum of squares that the terms explain.
        rank: Their number.
    """
    shape = (rank + 1) / 2
    log_integral = _log_incomplete_gamma(shape, gain / 2)
    mean_u = np.exp(_log_incomplete_gamma(shape + 1, gain / 2) - log_integral)
    return _Integrated(cost=-2 * (log_integral - np.log(2)), kept=1 - mean_u)


def _log_incomplete_gamma(shape: float, rate: float) -> float:
    """The log of ∫ u^(shape − 1) exp(−rate u) du, from 0 to 1."""
    if rate < shape:  # Here the regularised function could underflow, and Kummer's does not.
        return np.log(special.hyp1f1(1, shape + 1, rate) / shape) - rate
    return np.log(special.gammainc(shape, rate)) + special.gammaln(shape) - shape * np.log(rate)


@dataclass(frozen=True)
class _WhitenedNoise(UnitNoise):
    """Its intervals are wider than unit noise's, as its spectrum was only estimated."""

    whitening: Whitening

    def half_width(self, direction: Direction) -> float:
        return self.whitening.half_width(direction)
