"""How probable a fit's residuals are, given the noise's log power in each band.

A fit absorbs some noise, most of all the slow part, so its residuals are too quiet. The likelihoods
here allow for that.
"""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from pcdyn.fitting.noise.bands import BandMatrix, Bands, PerBand
from pcdyn.fitting.noise.cosines import Rows, Series

_MIN_FREEDOM = 1e-9  # What a band keeps when the fit absorbs all of it.

_CLIFF = 3.0  # A fall in log power over two bands that only a low-pass filter makes.
_MAX_STOPBAND = 3.0  # Such a filter leaves at most this many times the floor.
_PLATEAU_BANDS = 3  # The power before such a fall is measured over so many bands,
_MIN_PLATEAU_FREEDOM = 6  # which need so many degrees of freedom.


class Scoring(NamedTuple):
    """What a step of Fisher's scoring needs, at one spectrum."""

    deviance: float
    """−2 log likelihood, up to a constant."""
    score: PerBand
    """The gradient of the log likelihood."""
    information: BandMatrix
    """Its curvature: the mean of the expected and the observed, which damps steps from below."""


class Likelihood(Protocol):
    """A likelihood of the log power in each band."""

    powers: PerBand
    """The residuals' sum of squares in each band."""
    freedom: PerBand
    """The degrees of freedom that the fit leaves in each band."""
    is_cut_off: Bool[np.ndarray, " bands"]
    """The bands that a filter has cut off, which no smooth spectrum need follow."""

    def __call__(self, log_powers: PerBand) -> Scoring: ...


class BandPowerLikelihood:
    """That of the power that ordinary least squares leaves in each band, as if each were χ².

    Args:
        bands: Those of the cosines.
        residuals: Their cosines, orthogonal to the basis.
        basis: The cosines of an orthonormal basis of the fit's tangents.
        floor: A power that is added at every frequency.
    """

    def __init__(self, bands: Bands, residuals: Series, basis: Rows, floor: float) -> None:
        self.freedom, self._leakage = _absorption(bands.counts, bands.grams(basis))
        self.powers = bands.sums(residuals**2) + floor * self.freedom
        self.is_cut_off = _stopband(self.powers, self.freedom, floor)
        # What leaks into a stopband has the fit's few degrees of freedom, and not the band's many.
        self._leakage[self.is_cut_off] = np.diag(self.freedom)[self.is_cut_off]

    def __call__(self, log_powers: PerBand) -> Scoring:
        contributions = self._leakage * np.exp(log_powers)
        expected = contributions.sum(axis=1)
        shares = contributions / expected[:, None]
        ratios = self.powers / expected
        return Scoring(
            deviance=self.freedom @ (np.log(expected) + ratios),
            score=(self.freedom * (ratios - 1) / 2) @ shares,
            information=(shares.T * (self.freedom * (1 + ratios) / 4)) @ shares,
        )


class RestrictedLikelihood:
    """That of the residuals when the fit moves along its tangents to suit each spectrum.

    This is the likelihood integrated over the fit (Patterson and Thompson's restricted likelihood),
    so it is the same for the residuals of any fit along those tangents.

    Args:
        bands: Those of the cosines.
        residuals: Their cosines, orthogonal to the basis.
        basis: The cosines of an orthonormal basis of the fit's tangents.
        floor: A power that is added at every frequency.
    """

    def __init__(self, bands: Bands, residuals: Series, basis: Rows, floor: float) -> None:
        self._counts = bands.counts
        # These stand for all the cosines of each band, so a call takes the same time at any length.
        self._roots = bands.gram_roots(np.vstack([basis, residuals]))
        self.freedom = _absorption(bands.counts, _grams(self._roots[..., :-1])).freedom
        self._floors = floor * self.freedom
        self.powers = bands.sums(residuals**2) + self._floors
        self.is_cut_off = np.zeros(len(bands), bool)

    def __call__(self, log_powers: PerBand) -> Scoring:
        # Generalised least squares by QR. The last column is the residuals'.
        whitened = self._roots * np.exp(-log_powers / 2)[:, None, None]
        axes, triangle = np.linalg.qr(whitened.reshape(-1, whitened.shape[-1]))
        axes = axes.reshape(whitened.shape)
        basis = axes[..., :-1]
        residuals = axes[..., -1] * triangle[-1, -1]

        powers = (residuals**2).sum(axis=1) + self._floors * np.exp(-log_powers)
        log_determinant = 2 * np.log(abs(triangle.diagonal()[:-1])).sum()
        freedom, leakage = _absorption(self._counts, _grams(basis))
        overlaps = np.einsum("bi,bik->bk", residuals, basis)
        observed = np.diag(powers) - overlaps @ overlaps.T
        return Scoring(
            deviance=self._counts @ log_powers + log_determinant + powers.sum(),
            score=(powers - freedom) / 2,
            information=(leakage + observed) / 4,
        )


def _grams(roots: Float[np.ndarray, "bands rows k"]) -> Float[np.ndarray, "bands k k"]:
    return roots.transpose(0, 2, 1) @ roots


class _Absorption(NamedTuple):
    """What a least-squares fit does to white noise."""

    freedom: PerBand
    """The degrees of freedom that it leaves in each band."""
    leakage: BandMatrix
    """The residuals' expected sum of squares in each band, for a unit of noise power in each."""


def _absorption(counts: PerBand, grams: Float[np.ndarray, "bands k k"]) -> _Absorption:
    """From the number of cosines in each band, and the Gram matrices of an orthonormal basis."""
    absorbed = np.trace(grams, axis1=1, axis2=2)
    flat = grams.reshape(len(grams), -1)
    leakage = np.diag(counts - 2 * absorbed + _MIN_FREEDOM) + flat @ flat.T
    return _Absorption(np.maximum(counts - absorbed, _MIN_FREEDOM), leakage)


def _stopband(powers: PerBand, freedom: PerBand, floor: float) -> Bool[np.ndarray, " bands"]:
    """Which bands a sharp low-pass filter has cut off.

    No smooth spectrum can follow such a fall. One that had to would explain all the noise below the
    cutoff as leaked from a huge drift, and make intervals ten times too wide.
    """
    log_powers = np.log(powers / freedom)
    count = len(powers)
    # A misfit's resonance falls too, but not as far as the floor.
    if log_powers[-1] >= np.log(_MAX_STOPBAND * floor):
        return np.zeros(count, bool)

    for first_cut in range(_PLATEAU_BANDS, count - 1):
        plateau = slice(first_cut - _PLATEAU_BANDS, first_cut)
        plateau_freedom = freedom[plateau].sum()
        level = np.log(powers[plateau].sum() / plateau_freedom)
        # The first band that is cut holds the filter's transition, so it may have any power.
        has_fallen = log_powers[first_cut + 1 :].max() < level - _CLIFF
        if has_fallen and plateau_freedom >= _MIN_PLATEAU_FREEDOM:
            return np.arange(count) >= first_cut
    return np.zeros(count, bool)
