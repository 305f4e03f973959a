"""How the noise's size differs between runs, and follows the response as that of counts does."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pcdyn.fitting.noise.cosines import TINY, Series

_MIN_STEPS = 30  # Fewer say nothing about a change in size.
_MIN_STEPS_IN_RUN = 20  # A run needs so many to have a size of its own.
_MAX_STEPS = 50_000  # More would add time, and hardly any precision.
_MAX_LAG = 24  # Steps further apart count as independent.
_PRIOR_STEPS = 0.1  # Each run gets so many steps of the mean size, so that none has a size of 0.
# The variance at the top of the response, over that at its bottom.
_RATIOS = np.geomspace(0.01, 100, 41)

# The falls in deviance that make a difference clear. Chance gives about 1 for each parameter.
_CLEAR_FOR_RUNS = 10
_CLEAR_FOR_EACH_RUN = 2
_CLEAR_FOR_RESPONSE = 12


class Size(NamedTuple):
    """The noise's relative size."""

    values: Series
    """The relative standard deviation at each sample."""
    log_occam: float
    """Minus the gain in log likelihood that makes its differences clear. 0 if it is even."""


def relative_size(
    residuals: Series, fitted: Series, lengths: Int[np.ndarray, " runs"], strictness: float = 1
) -> Size:
    """The size at each sample. It is 1 unless it clearly varies.

    Args:
        residuals: Data minus the fit, without hum.
        fitted: The fit.
        lengths: The number of samples in each run.
        strictness: The share of a clear fall in deviance that a difference must bring.
    """
    variance = np.ones(len(residuals))
    log_occam = 0.0
    steps = Steps(residuals, lengths)
    if not steps.are_informative:
        return Size(variance, log_occam)

    by_run = steps.variance_by_run()
    margin = _CLEAR_FOR_RUNS + _CLEAR_FOR_EACH_RUN * len(lengths)
    if steps.deviance(by_run) < steps.deviance(variance) - strictness * margin:
        variance = by_run
        log_occam -= margin / 2

    height = _height(fitted)
    by_response = min((variance * _following(height, r) for r in _RATIOS), key=steps.deviance)
    if steps.deviance(by_response) < steps.deviance(variance) - strictness * _CLEAR_FOR_RESPONSE:
        variance = by_response
        log_occam -= _CLEAR_FOR_RESPONSE / 2
    return Size(np.sqrt(variance / variance.mean()), log_occam)


def _height(fitted: Series) -> Series:
    """The fit, from 0 at its bottom to 1 at its top."""
    return (fitted - fitted.min()) / (np.ptp(fitted) + TINY)


def _following(height: Series, ratio: float) -> Series:
    """A variance that is linear in the fit, from 1 at its bottom to `ratio` at its top."""
    return 1 + (ratio - 1) * height


class Steps:
    """The differences between neighbouring residuals, which drift and misfit hardly touch."""

    def __init__(self, residuals: Series, lengths: Int[np.ndarray, " runs"]) -> None:
        self._run_count = len(lengths)
        self._run = np.repeat(np.arange(len(lengths)), lengths)
        starts = np.flatnonzero(np.diff(self._run) == 0)
        self._starts = starts[:: 1 + len(starts) // _MAX_STEPS]

        steps = residuals[self._starts + 1] - residuals[self._starts]
        self._squares = steps**2
        self.are_informative = len(steps) >= _MIN_STEPS and bool(steps.any())
        self._redundancy = _redundancy(steps) if self.are_informative else 1.0

    def deviance(self, variance: Series) -> float:
        """−2 log likelihood of a relative variance at each sample, up to a constant."""
        of_steps = (variance[self._starts] + variance[self._starts + 1]) / 2
        scale = np.mean(self._squares / of_steps)
        return (len(of_steps) * np.log(scale) + np.log(of_steps).sum()) / self._redundancy

    def variance_by_run(self) -> Series:
        """The relative variance of each sample's run, or 1 if any run is too short to tell."""
        run = self._run[self._starts]
        counts = np.bincount(run, minlength=self._run_count)
        if counts.min() < _MIN_STEPS_IN_RUN:
            return np.ones(len(self._run))
        sums = np.bincount(run, self._squares) / self._squares.mean()
        return ((sums + _PRIOR_STEPS) / (counts + _PRIOR_STEPS))[self._run]


def _redundancy(steps: Series) -> float:
    """How many correlated steps say as much about the variance as one independent step would."""
    covariances = np.array([steps[lag:] @ steps[:-lag] for lag in range(1, _MAX_LAG + 1)])
    correlations = covariances / (steps @ steps)
    return 1 + 2 * float(correlations @ correlations)
