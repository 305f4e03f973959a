"""The weighted sum of squared errors, which is the objective where there are no priors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.noise.model import NoiseModel
from pcdyn.fitting.noise.tangents import orthonormal
from pcdyn.fitting.objective import Channel, Iterate
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Explained
from pcdyn.fitting.spikes.firing import with_scores

# No solver is more exact than this share of the data's size.
_MIN_RELATIVE_ERROR = 1e-9
# A channel has a noise model of its own if it has so many samples, and two for each tangent.
_MIN_SAMPLES = 20
_MIN_FREEDOM = 3  # Fewer residual degrees of freedom say nothing about the noise.


@dataclass(frozen=True)
class SumOfSquares:
    """A `Cost` whose estimate assumes nothing about the noise. Only its intervals do.

    The deviance of any spike times is added, so the signals must then be weighed by their noise.
    """

    problem: Problem

    def __call__(self, values: Values) -> Iterate:
        evaluation = self.problem.evaluate(values)
        if evaluation.has_failed:
            return Iterate.failure(values)
        pairs = zip(self.problem.signals, evaluation.terms, strict=True)
        each = [signal.least_squares(terms) for signal, terms in pairs]
        return with_scores(self.of(values, each, evaluation.effort), evaluation.scores)

    def of(self, values: Values, each: list[Explained], effort: float) -> Iterate:
        """From what the model explains of each signal."""
        slope = np.zeros(len(values))
        curvature = np.zeros((len(values), len(values)))
        parts = [np.zeros(0)]
        for explained in each:
            parts.append(explained.residuals.ravel())
            jacobian = explained.jacobian.reshape(len(values), -1)
            slope -= jacobian @ parts[-1]
            curvature += jacobian @ jacobian.T

        residuals = np.concatenate(parts)
        cost = float(residuals @ residuals)
        unit = cost / max(len(residuals), 1)
        return Iterate(values, cost, slope, curvature, unit, self._rounding, effort, residuals)

    def channels(self, values: Values) -> list[Channel]:
        """The residuals at a minimum, in the order of an `Iterate`'s, with their noise."""
        series = []
        evaluation = self.problem.evaluate(values)
        for signal, terms in zip(self.problem.signals, evaluation.terms, strict=True):
            explained = signal.least_squares(terms)
            for channel, residuals in enumerate(explained.residuals):
                fitted = signal.data[channel] - residuals / signal.root_weight
                jacobian = explained.jacobian[:, channel]
                series.append(_Series(residuals, jacobian, explained.basis, fitted, signal.runs))

        if not all(each.is_long_enough for each in series):
            series = [_joined(series)]
        channels = [Channel(each.residuals, each.jacobian, each.noise()) for each in series]
        return channels + [score.channel for score in evaluation.scores]

    @cached_property
    def _rounding(self) -> float:
        precision = np.finfo(np.float64 if self.problem.x64 else np.float32).eps
        size = sum(np.sum(signal.weight * signal.data**2) for signal in self.problem.signals)
        return float(max(precision, _MIN_RELATIVE_ERROR) ** 2 * size)


@dataclass(frozen=True)
class _Series:
    """One channel of a fit. `basis` holds the directions in which its readout can move."""

    residuals: np.ndarray
    jacobian: np.ndarray
    basis: np.ndarray
    fitted: np.ndarray
    runs: list[np.ndarray]

    @cached_property
    def tangents(self) -> np.ndarray:
        return orthonormal(np.vstack([self.jacobian, self.basis]))

    @property
    def is_long_enough(self) -> bool:
        return len(self.residuals) >= _MIN_SAMPLES + 2 * len(self.tangents)

    def noise(self) -> NoiseModel | None:
        if len(self.residuals) < len(self.tangents) + _MIN_FREEDOM:
            return None
        return NoiseModel(self.residuals, self.tangents, self.fitted, self.runs)


def _joined(series: list[_Series]) -> _Series:
    """Channels as the runs of one, so that they share a noise model."""
    return _Series(
        np.concatenate([each.residuals for each in series]),
        np.hstack([each.jacobian for each in series]),
        np.asarray(block_diag(*(each.basis for each in series))),
        np.concatenate([each.fitted for each in series]),
        [run for each in series for run in each.runs],
    )
