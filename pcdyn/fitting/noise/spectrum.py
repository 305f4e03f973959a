"""The posterior of the noise's spectrum, by Laplace's method under a mixture of smooth priors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import special

from pcdyn.fitting.noise.bands import BandMatrix, Bands, PerBand
from pcdyn.fitting.noise.confidence import LEVEL
from pcdyn.fitting.noise.cosines import Series
from pcdyn.fitting.noise.likelihoods import Likelihood


class _Roughness(NamedTuple):
    """How far log power may stray from a prior's shape, as a curve against log frequency."""

    bend: float
    """The standard deviation of the change in its slope over an e-fold."""
    slope: float
    """The standard deviation of its slope at the lowest frequency."""


# Five priors are flat on average, and go from white to rough.
_WHITE_TO_ROUGH = (
    _Roughness(bend=0.01, slope=0.01),
    _Roughness(bend=0.3, slope=1.5),
    _Roughness(bend=1.0, slope=2.0),
    _Roughness(bend=3.0, slope=2.0),
    _Roughness(bend=10.0, slope=2.0),
)
# The others stay near an AR(1) process, or near a random walk under white noise.
_NEAR_SHAPE = _Roughness(bend=0.15, slope=0.3)
_WALK_KNEES = (1, 2, 4)  # Where a walk rises above the white noise, in drift frequencies.
# The prior odds of each, where those of a flat prior are 1.
_AUTOREGRESSIVE_ODDS = 0.5
_WALK_ODDS = 0.2
# The mean log power is uniform over so wide a range. Where that lies depends on the data's unit.
_LEVEL_RANGE = 20.0

_DRIFT_HALF_CYCLES = 8  # A fit can hide drift that has fewer half cycles than this in a run.

_MAX_ITERATIONS = 40
_MAX_STEP = 2  # In log power. The likelihood is far from quadratic over more.
_TOLERANCE = 3e-3  # Scoring stops when its next step would lower the deviance by less.

_MIN_STUDENT_FREEDOM = 1.5  # With less, an interval grows without bound.
_NEGLIGIBLE_WEIGHT = 1e-100  # Gives a direction of zero length a logarithm.


def drift_frequency(lengths: Int[np.ndarray, " runs"]) -> float:
    """The share of Nyquist's frequency below which a fit can hide drift."""
    return _DRIFT_HALF_CYCLES / lengths.max()


def autoregressive_shape(bands: Bands, residuals: Series, floor: float) -> PerBand:
    """The log spectrum of an AR(1) process with the residuals' correlation between neighbours.

    Args:
        bands: Those of the cosines.
        residuals: Their cosines.
        floor: A power that keeps residuals of zero from dividing by zero.
    """
    covariance = residuals**2 @ np.cos(np.pi * bands.frequencies)
    correlation = covariance / (residuals @ residuals + floor)
    angles = np.pi * np.exp(bands.centres)
    return -np.log(1 + correlation**2 - 2 * correlation * np.cos(angles))


class Spectrum:
    """The posterior of the noise's log power in each band: a Gaussian for each prior.

    Args:
        bands: Those of the cosines.
        likelihood: That of the log powers.
        autoregressive: What `autoregressive_shape` gives.
        drift: What `drift_frequency` gives.

    Attributes:
        log_powers: The posterior mean.
        log_evidence: The log of the likelihood's mean under the priors, if no band is cut off.
    """

    def __init__(
        self, bands: Bands, likelihood: Likelihood, autoregressive: PerBand, drift: float
    ) -> None:
        smoother = _Smoother(bands.centres, likelihood)
        flat = np.zeros(len(bands))
        start = flat + np.log(likelihood.powers.sum() / likelihood.freedom.sum())
        modes = []
        odds = []
        for roughness in _WHITE_TO_ROUGH:
            modes.append(smoother.mode(start, flat, roughness))
            odds.append(1.0)
            start = modes[-1].log_powers

        modes.append(smoother.mode(start, autoregressive, _NEAR_SHAPE))
        odds.append(_AUTOREGRESSIVE_ODDS)
        for knee in _WALK_KNEES:
            walk = np.log1p((knee * drift / np.exp(bands.centres)) ** 2)
            modes.append(smoother.mode(start, walk, _NEAR_SHAPE))
            odds.append(_WALK_ODDS)

        log_evidences = np.array([mode.log_evidence for mode in modes])
        self._probabilities = special.softmax(np.log(odds) + log_evidences)
        log_mean = np.logaddexp.reduce(np.log(odds) + log_evidences) - np.log(sum(odds))
        self.log_evidence = float(log_mean + smoother.log_normaliser())
        self._modes = np.array([mode.log_powers for mode in modes])
        self._covariances = np.array([mode.covariance for mode in modes])
        self.log_powers = self._probabilities @ self._modes

    def half_width(self, weights: PerBand, tempering: float = 1.0) -> float:
        """Half the 95 % interval of a sum of cosines, whose squared weights in each band are given.

        It is Student's, with the degrees of freedom of a χ² that is as uncertain as the sum's
        variance (Satterthwaite's approximation). The priors' probabilities are raised to the power
        `tempering`, so that below 1 an unlikely spectrum counts for more.
        """
        probabilities = self._probabilities**tempering / np.sum(self._probabilities**tempering)
        contributions = (weights + _NEGLIGIBLE_WEIGHT) * np.exp(self._modes)
        variances = contributions.sum(axis=1)
        shares = contributions / variances[:, None]
        log_variance = probabilities @ np.log(variances)

        # The log variance is uncertain under each prior, and the priors disagree about it.
        within = np.einsum("pi,pij,pj->p", shares, self._covariances, shares)
        between = (np.log(variances) - log_variance) ** 2
        freedom = max(2 / (probabilities @ (within + between)), _MIN_STUDENT_FREEDOM)
        return float(np.exp(log_variance / 2) * special.stdtrit(freedom, (1 + LEVEL) / 2))


class _Mode(NamedTuple):
    """Laplace's approximation under one prior."""

    log_powers: PerBand
    covariance: BandMatrix
    log_evidence: float


class _Smoother:
    """Finds the most probable log powers, under priors on their slope and its changes."""

    def __init__(self, centres: PerBand, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        self._unsmoothed = np.log(likelihood.powers / likelihood.freedom)

        # These matrices take log powers to their slopes, and to the changes in those.
        slopes = np.diff(np.eye(len(centres)), axis=0) / np.diff(centres)[:, None]
        spacings = (centres[2:] - centres[:-2]) / 2
        bends = np.diff(slopes, axis=0) / np.sqrt(spacings)[:, None]
        self._first_slope = slopes[:1]
        # Bands that a filter has cut off are each on their own, and say nothing about the others.
        self._bends = bends[~likelihood.is_cut_off[2:]]

    def log_normaliser(self) -> float:
        """The term of the log evidence that is the same under every prior, which `mode` omits."""
        count = self._bends.shape[1]
        level = np.full((1, count), 1 / count)
        coordinates = np.vstack([level, self._first_slope, self._bends])
        log_jacobian = np.linalg.slogdet(coordinates @ coordinates.T).logabsdet / 2
        return float(log_jacobian + np.log(np.sqrt(2 * np.pi) / _LEVEL_RANGE))

    def mode(self, start: PerBand, shape: PerBand, roughness: _Roughness) -> _Mode:
        """By Fisher's scoring from `start`, under the prior that strays so far from `shape`."""
        is_cut_off = self._likelihood.is_cut_off
        precision = self._bends.T @ self._bends / roughness.bend**2
        precision += self._first_slope.T @ self._first_slope / roughness.slope**2
        precision += np.diag(is_cut_off)
        shape = np.where(is_cut_off, self._unsmoothed, shape)
        log_powers = np.where(is_cut_off, self._unsmoothed, start)

        iterations = 0
        while True:
            scoring = self._likelihood(log_powers)
            pull = precision @ (log_powers - shape)
            curvature = scoring.information + precision
            step = np.linalg.solve(curvature, scoring.score - pull)
            iterations += 1
            if step @ curvature @ step < _TOLERANCE or iterations == _MAX_ITERATIONS:
                break
            log_powers = log_powers + step.clip(-_MAX_STEP, _MAX_STEP)

        log_prior = -(log_powers - shape) @ pull / 2
        log_prior -= len(self._bends) * np.log(roughness.bend) + np.log(roughness.slope)
        log_volume = -np.linalg.slogdet(curvature).logabsdet / 2
        log_evidence = -scoring.deviance / 2 + log_prior + log_volume
        return _Mode(log_powers, np.linalg.inv(curvature), log_evidence)
