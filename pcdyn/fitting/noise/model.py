"""The noise around an ordinary least-squares fit, and the intervals and tests that it gives."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from pcdyn.fitting.noise.bands import Bands
from pcdyn.fitting.noise.confidence import CRITICAL, LEVEL
from pcdyn.fitting.noise.cosines import TINY, CosineTransform, Rows, Series
from pcdyn.fitting.noise.hum import hum_lines
from pcdyn.fitting.noise.likelihoods import BandPowerLikelihood
from pcdyn.fitting.noise.size import relative_size
from pcdyn.fitting.noise.spectrum import Spectrum, autoregressive_shape, drift_frequency
from pcdyn.fitting.noise.tangents import orthonormal, project_out

_FLOOR = 1e-3  # No frequency counts as quieter than this share of the residuals' mean power,
_ROUNDING = 1e-24  # or than this share of the fit's variance,
_MIN_POWER = 1e-100  # or than this, if both are zero.

_MIN_FREQUENCY = 1e-12  # Gives a frequency of zero a logarithm.
# Noise cannot be much larger along one direction than the residuals are along all.
_MAX_HALF_WIDTH_IN_NORMS = 4
_MAX_SHIFT = 1e4  # In standard deviations. SciPy's non-central χ² fails far beyond it.


class NoiseModel:
    """The noise around a fit: any hum, plus a stationary process with a smooth spectrum.

    Its size may follow the response, as that of counts does, and may differ between runs. The
    spectrum allows for the noise that the fit absorbed, as restricted maximum likelihood does.

    Args:
        residuals: Data minus the fit, run after run.
        tangents: The directions in which the fit was free to move.
        fitted: The fit.
        runs: The sample times of each run, in sampling intervals.

    Attributes:
        hum: The sum of its sinusoids.
        size: Its relative standard deviation at each sample.
    """

    def __init__(
        self, residuals: Series, tangents: Rows, fitted: Series, runs: Sequence[np.ndarray]
    ) -> None:
        self._transform = CosineTransform(runs)
        self._bands = Bands(self._transform.frequencies)
        self._drift = drift_frequency(self._transform.lengths)
        self._residual_norm = np.linalg.norm(residuals)

        split = self._transform.split
        lines = map(hum_lines, runs, split(residuals), split(fitted), split(tangents))
        self.hum = np.concatenate([of_run.sum(axis=0) for of_run in lines])
        self.size = relative_size(residuals - self.hum, fitted, self._transform.lengths).values

        basis = self._transform(orthonormal(tangents / self.size))
        cosines = project_out(self._transform((residuals - self.hum) / self.size), basis)
        floor = float(_FLOOR * np.mean(cosines**2) + _ROUNDING * fitted.var() + _MIN_POWER)
        likelihood = BandPowerLikelihood(self._bands, cosines, basis, floor)
        autoregressive = autoregressive_shape(self._bands, cosines, floor)
        self._spectrum = Spectrum(self._bands, likelihood, autoregressive, self._drift)

    def power(self, frequencies: np.ndarray) -> np.ndarray:
        """The spectrum at shares of Nyquist's frequency. White noise has its variance at all."""
        log_frequencies = np.log(np.maximum(frequencies, _MIN_FREQUENCY))
        return np.exp(np.interp(log_frequencies, self._bands.centres, self._spectrum.log_powers))

    def half_width(self, direction: Series) -> float:
        """What directionᵀ·noise stays within, 95 times in 100."""
        cosines = self._transform(direction * self.size)
        half_width = self._spectrum.half_width(self._bands.sums(cosines**2))
        limit = _MAX_HALF_WIDTH_IN_NORMS * self._residual_norm * np.linalg.norm(direction)
        deviation = (min(half_width, limit) + TINY) / CRITICAL

        # The hum is known, so it shifts the sum where the rest scatters it.
        shift = min(abs(direction @ self.hum) / deviation, _MAX_SHIFT)
        return float(deviation * np.sqrt(special.chndtrix(LEVEL, 1, shift**2)))

    def covariance(self, rows: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k k"]:
        """That of `rows @ noise`, with variances widened to agree with `half_width`."""
        amplitudes = np.exp(self._spectrum.log_powers / 2)[self._bands.index]
        loadings = np.column_stack(
            [self._transform(rows * self.size) * amplitudes, rows @ self.hum]
        )

        # Scaling each row keeps the correlations, and so keeps the matrix positive semidefinite.
        deviations = np.array([self.half_width(row) for row in rows]) / CRITICAL
        lengths = np.linalg.norm(loadings, axis=1) + TINY
        loadings *= (deviations / lengths)[:, None]
        return loadings @ loadings.T

    def z(self, gain: float, change: Series) -> float:
        """A `gain` in the sum of squares from a `change` in the fit, in standard deviations."""
        return _z(gain, change, self.half_width(change))

    def likelihood_ratio_z(self, first: tuple[Series, Rows], second: tuple[Series, Rows]) -> float:
        """How much better the first of two models fits, in standard deviations.

        A search over time scales can hide drift in a fit, and then the residuals look white. So the
        slowest noise counts as a random walk, and both fits move as they would under that.

        Args:
            first: One model's residuals and tangents.
            second: The other's.
        """
        slowness = self._drift / self._transform.frequencies
        weights = 1 / np.hypot(1, slowness)
        first_residuals = self._refitted(*first, weights)
        second_residuals = self._refitted(*second, weights)
        gain = second_residuals @ second_residuals - first_residuals @ first_residuals
        change = first_residuals - second_residuals

        # Below the drift frequency, the power is that band's, and grows as a random walk's does.
        drift_band = abs(np.log(self._drift) - self._bands.centres).argmin()
        cosines = weights * change * np.maximum(slowness, 1)
        band_weights = np.bincount(np.maximum(self._bands.index, drift_band), cosines**2)
        return _z(float(gain), change, self._spectrum.half_width(band_weights))

    def _refitted(self, residuals: Series, tangents: Rows, weights: Series) -> Series:
        """The weighted cosines of the residuals, once the fit has moved to suit those weights."""
        rows = np.vstack([residuals - self.hum, tangents])
        cosines = weights * self._transform(rows / self.size)
        return project_out(cosines[0], orthonormal(cosines[1:]))


def _z(gain: float, change: Series, half_width: float) -> float:
    """The signed root of the gain, over the noise's standard deviation along the change."""
    return float(np.sign(gain) * CRITICAL * np.sqrt(abs(gain) * (change @ change)) / half_width)
