"""Hum: the sinusoids in a run's residuals, such as the mains and its harmonics."""

import numpy as np
from jaxtyping import Float
from scipy import fft, ndimage

from pcdyn.fitting.noise.cosines import TINY, Rows, Series
from pcdyn.fitting.noise.tangents import orthonormal

CLEAR_CONTRAST = 30.0
"""A line that stands this far above the median power around it is hum beyond doubt."""

_MAX_LINES = 6
_MIN_SAMPLES = 100  # A shorter run has too few frequencies to give a line a background.
_MIN_COVERAGE = 0.25  # With less of its span sampled, a run's gaps make lines of their own.
_MIN_CYCLES = 12  # A slower wave cannot be told from drift.
_PADDING = 2  # The periodogram has this many bins for each cycle in the run.
_BACKGROUND_BINS = 81  # The median of so many bins is a line's background.
_LINE_BINS = 5  # The width of a line's peak.
_DRIVEN_CONTRAST = 10.0  # A line that stands so high in the fit is driven by the stimulus.
_REFINEMENTS = 2  # The steps that take a line's frequency from its bin's to its own.
_MAX_REFINEMENT = 2  # The longest such step in radians a run, which is less than a bin.


def hum_lines(
    times: np.ndarray,
    residuals: Series,
    fitted: Series,
    tangents: Rows,
    min_contrast: float = CLEAR_CONTRAST,
    top: float = 1,
) -> Float[np.ndarray, "lines n"]:
    """The sinusoids in one run, found one at a time from the clearest.

    Args:
        times: The run's sample times, in sampling intervals.
        residuals: Data minus the fit.
        fitted: The fit.
        tangents: The directions in which the fit was free to move.
        min_contrast: How far a line must stand above the median power around it.
        top: The highest frequency to search, as a share of Nyquist's.
    """
    lines = np.zeros((0, len(times)))
    if len(times) < _MIN_SAMPLES:
        return lines
    places = np.round(times - times[0]).astype(int)
    if len(times) <= _MIN_COVERAGE * (places[-1] + 1):
        return lines

    periodogram = _Periodogram(times, places, top)
    waves = np.zeros((0, len(times)))
    for _ in range(_MAX_LINES):
        remainder = residuals - lines.sum(axis=0)
        phase = periodogram.clearest_line(remainder, fitted, min_contrast)
        if phase is None:
            break
        waves = np.vstack([waves, np.cos(phase), np.sin(phase)])
        lines = _fit_lines(waves, residuals, tangents)
    return lines


def _fit_lines(waves: Rows, residuals: Series, tangents: Rows) -> Float[np.ndarray, "lines n"]:
    """Least squares on pairs of a cosine and a sine. The fit moves too, as it absorbed some hum."""
    basis = np.vstack([waves, orthonormal(tangents)])
    amplitudes = np.linalg.lstsq(basis @ basis.T, basis @ residuals)[0]
    terms = amplitudes[: len(waves), None] * waves
    return terms[0::2] + terms[1::2]


class _Periodogram:
    """Finds lines under a Hann window, in a run whose samples are at the `places` of a grid."""

    def __init__(self, times: np.ndarray, places: np.ndarray, top: float) -> None:
        self._places = places
        self._span = places[-1] + 1
        self._window = np.sin(np.pi * (places + 0.5) / self._span) ** 2
        self._padded_length = _PADDING * (fft.next_fast_len(self._span) or self._span)
        self._top_bin = int(top * self._padded_length / 2)
        self._age = (times - times.mean()) / self._span

    def clearest_line(self, series: Series, fitted: Series, min_contrast: float) -> Series | None:
        """The phase of the clearest line at each sample, if any is clear enough."""
        contrast = self._contrast(series)
        contrast[: _PADDING * _MIN_CYCLES] = 0
        contrast[self._top_bin + 1 :] = 0
        if contrast.max() < min_contrast:
            return None

        # A line that the stimulus drives is the model's to explain.
        fit_contrast = ndimage.maximum_filter1d(self._contrast(fitted), _LINE_BINS)
        contrast *= fit_contrast < _DRIVEN_CONTRAST
        if contrast.max() < min_contrast:
            return None

        radians_per_run = 2 * np.pi * self._span * contrast.argmax() / self._padded_length
        for _ in range(_REFINEMENTS):
            radians_per_run += self._frequency_error(series, radians_per_run)
        return radians_per_run * self._age

    def _contrast(self, series: Series) -> np.ndarray:
        """The power in each bin, over the median power around it."""
        on_grid = np.bincount(self._places, (series - series.mean()) * self._window)
        power = abs(np.fft.rfft(on_grid, self._padded_length)) ** 2
        background = ndimage.median_filter(power, _BACKGROUND_BINS, mode="mirror")
        return power / (background + TINY)

    def _frequency_error(self, series: Series, radians_per_run: float) -> float:
        """A demodulated line's phase drifts along the run as fast as the frequency is wrong."""
        demodulated = series * self._window * np.exp(-1j * radians_per_run * self._age)
        moment = (demodulated @ self._age / demodulated.sum()).imag
        drift = moment / np.average(self._age**2, weights=self._window)
        return np.clip(drift, -_MAX_REFINEMENT, _MAX_REFINEMENT)
