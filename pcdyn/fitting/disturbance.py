"""The noise in a recording, fitted together with the response that it disturbs.

The noise is any hum, plus a stationary process with a smooth spectrum. Its size may follow the
response, as that of counts does, and may differ between runs. The cosine transform makes such a
process nearly independent, which gives its likelihood.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import fft, ndimage, special

LEVEL = 0.95
"""The confidence of every interval."""
CRITICAL = float(special.ndtri((1 + LEVEL) / 2))
"""The z-score at the ends of an interval."""

Series = Float[np.ndarray, " n"]
Rows = Float[np.ndarray, "*rows n"]

_FLOOR = 1e-3  # No frequency counts as quieter than this share of the mean.
_LINE = 30.0  # Hum stands this far above the median power around it.
_BAND = 1.2  # The ratio of neighbouring bands' frequencies.
_DRIFT = 8  # A fit can hide drift that is slower than this many half cycles in a run.
_CLIFF = 3.0  # A fall in log power over two bands that only a low-pass filter makes.
_STOPBAND = 3.0  # Such a filter leaves at most this many times the floor.
_MIN_PLATEAU = 6  # The degrees of freedom that it takes to measure the power before such a fall.
# Priors on log power against log frequency, from white to rough: the standard deviations of its
# slope's change over an e-fold, and of its slope at the lowest frequency.
_PRIORS = (0.01, 0.01), (0.3, 1.5), (1.0, 2.0), (3.0, 2.0), (10.0, 2.0)
_ODDS = 1, 1, 1, 1, 1, 0.5, 0.2, 0.2, 0.2  # Of those, of AR(1), and of random walks.


class Disturbance:
    """The noise around a fit, by restricted maximum likelihood.

    A fit absorbs some noise, most of all the slow part, so its residuals are too quiet. Here the
    fit moves along its tangents as the spectrum changes, and only what it cannot absorb counts.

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
        lengths = np.array(list(map(len, runs)))
        self._cuts, self._norm = np.cumsum(lengths)[:-1], np.linalg.norm(residuals)
        parts = (np.split(x, self._cuts, axis=-1) for x in (residuals, fitted, tangents))
        self.hum = np.concatenate(list(map(_hum, runs, *parts)))
        self.size = _relative_size(residuals - self.hum, fitted, lengths)

        self._frequencies = np.concatenate([np.arange(n).clip(0.5) / n for n in lengths])
        logs, self._knee = np.log(self._frequencies), _DRIFT / lengths.max()
        self._band = np.unique((logs / np.log(_BAND)).astype(int), return_inverse=True)[1]
        counts = np.bincount(self._band)
        self._centres = np.bincount(self._band, logs) / counts
        basis = self._cosines(_orthonormal(tangents / self.size))
        left = self._cosines((residuals - self.hum) / self.size)
        left -= basis @ left @ basis
        bands = np.split(basis[:, np.argsort(self._band, kind="stable")], np.cumsum(counts[:-1]), 1)
        grams = np.stack([(band @ band.T).ravel() for band in bands])
        absorbed = grams[:, :: len(basis) + 1].sum(1)
        # The residuals' expected power in each band, for a unit of noise in each.
        self._leaks = np.diag(counts - 2 * absorbed + 1e-9) + grams @ grams.T
        self._freedom = (counts - absorbed).clip(1e-9)
        floor = _FLOOR * np.mean(left**2) + 1e-24 * fitted.var() + 1e-100
        powers = np.bincount(self._band, left**2) + floor * self._freedom

        self._is_cut_off = _stopband(powers, self._freedom, floor)
        # What leaks into a stopband has the fit's few degrees of freedom, and not the band's many.
        self._leaks[self._is_cut_off] = np.diag(self._freedom)[self._is_cut_off]
        guesses, start = [], np.full(len(bands), np.log(powers.sum() / self._freedom.sum()))
        for prior in _PRIORS:
            guesses.append(self._most_probable(powers, start, 0 * start, *prior))
            start = guesses[-1][1]
        # The others stay near an AR(1) process like the residuals, or a walk under white noise.
        memory = left**2 @ np.cos(np.pi * self._frequencies) / (left @ left + floor)
        centres = np.exp(self._centres)
        lagged = -np.log(1 + memory**2 - 2 * memory * np.cos(np.pi * centres))
        walks = [np.log1p((factor * self._knee / centres) ** 2) for factor in (1, 2, 4)]
        for shape in lagged, *walks:
            guesses.append(self._most_probable(powers, start, shape, 0.15, 0.3))
        deviances, self._logs, self._covariances = map(np.array, zip(*guesses, strict=True))
        self._odds = special.softmax(np.log(_ODDS) - deviances / 2)

    def power(self, frequencies: np.ndarray) -> np.ndarray:
        """The spectrum at shares of Nyquist's frequency. White noise has its variance at all."""
        logs = np.log(np.maximum(frequencies, 1e-12))
        return np.exp(np.interp(logs, self._centres, self._odds @ self._logs))

    def half_width(self, direction: Series) -> float:
        """What directionᵀ·noise stays within, 95 times in 100."""
        half = self._half_width(self._cosines(direction * self.size), self._band)
        # Noise cannot be much larger along one direction than the residuals are along all.
        half = min(half, 4 * self._norm * np.linalg.norm(direction)) + 1e-300
        # The hum is known, so it shifts the sum where the rest scatters it.
        shift = min(abs(direction @ self.hum) * CRITICAL / half, 1e4)
        return float(half * np.sqrt(special.chndtrix(LEVEL, 1, shift**2)) / CRITICAL)

    def z(self, gain: float, change: Series) -> float:
        """A `gain` in the sum of squares from a `change` in the fit, in standard deviations."""
        return _z(gain, change, self.half_width(change))

    def contest(self, first: tuple[Series, Rows], second: tuple[Series, Rows]) -> float:
        """The same for two models, each with its residuals and tangents: how much better the first.

        A search over time scales can hide drift in a fit, and then the residuals look white. So the
        slowest noise counts as a random walk, and both fits move as they would under that.
        """
        weights, left = 1 / np.hypot(1, self._knee / self._frequencies), []
        for residuals, tangents in first, second:
            rows = weights * self._cosines(np.vstack([residuals - self.hum, tangents]) / self.size)
            basis = _orthonormal(rows[1:])
            left.append(rows[0] - basis @ rows[0] @ basis)
        change, knee = left[0] - left[1], abs(np.log(self._knee) - self._centres).argmin()
        cosines = weights * change * (self._knee / self._frequencies).clip(1)
        half = self._half_width(cosines, self._band.clip(knee))
        return _z(left[1] @ left[1] - left[0] @ left[0], change, half)

    def _half_width(self, cosines: Series, bands: np.ndarray) -> float:
        """Student's, with the degrees of freedom of the spectrum's own uncertainty."""
        parts = (np.bincount(bands, cosines**2) + 1e-100) * np.exp(self._logs)
        logs, parts = np.log(parts.sum(1)), parts / parts.sum(1, keepdims=True)
        mean, within = self._odds @ logs, np.einsum("ki,kij,kj->k", parts, self._covariances, parts)
        freedom = 2 / (self._odds @ (within + (logs - mean) ** 2))
        return np.exp(mean / 2) * special.stdtrit(max(freedom, 1.5), (1 + LEVEL) / 2)

    def _cosines(self, series: Rows) -> Rows:
        if len(lengths := np.unique(np.diff(np.r_[0, self._cuts, series.shape[-1]]))) == 1:
            return _dct(series.reshape(-1, lengths[0])).reshape(series.shape)
        runs = np.split(series, self._cuts, axis=-1)
        return np.concatenate([_dct(run) for run in runs], axis=-1)

    def _most_probable(
        self, powers: np.ndarray, logs: np.ndarray, shape: np.ndarray, bend: float, slope: float
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Under one prior: −2 log evidence, each band's log power, and their covariance."""
        x, freedom = self._centres, self._freedom
        slopes = np.diff(np.eye(len(x)), axis=0) / np.diff(x)[:, None]
        bends = np.diff(slopes, axis=0) / np.sqrt((x[2:] - x[:-2]) / 2)[:, None]
        # Bands that a filter has cut off are each on their own, and say nothing about the others.
        bends = bends[~self._is_cut_off[2:]]
        prior = bends.T @ bends / bend**2 + slopes[:1].T @ slopes[:1] / slope**2
        prior += np.diag(self._is_cut_off)
        shape = np.where(self._is_cut_off, np.log(powers / freedom), shape)
        logs = np.where(self._is_cut_off, shape, logs)
        step, steps = np.zeros_like(logs), 0
        while True:  # Fisher's scoring, damped where the power is higher than expected.
            parts = self._leaks * np.exp(logs := logs + step.clip(-2, 2))
            expected = parts.sum(1)
            shares, ratios = parts / expected[:, None], powers / expected
            curvature = shares.T * freedom * (1 + ratios) / 4 @ shares + prior
            step = np.linalg.solve(
                curvature, freedom * (ratios - 1) / 2 @ shares - prior @ (logs - shape)
            )
            if step @ curvature @ step < 3e-3 or (steps := steps + 1) == 40:
                break
        deviance = freedom @ (np.log(expected) + ratios) + (logs - shape) @ prior @ (logs - shape)
        deviance += np.linalg.slogdet(curvature)[1]
        deviance += 2 * len(bends) * np.log(bend) + 2 * np.log(slope)
        return deviance, logs, np.linalg.inv(curvature)


def _stopband(powers: np.ndarray, freedom: np.ndarray, floor: float) -> np.ndarray:
    """Which bands a sharp low-pass filter has cut off.

    No smooth spectrum can follow such a fall. One that had to would explain all the noise below the
    cutoff as leaked from a huge drift, and make intervals ten times too wide.
    """
    logs = np.log(powers / freedom)
    bands = np.arange(len(logs))
    reaches_floor = logs[-1] < np.log(_STOPBAND * floor)  # A misfit's resonance falls less far.
    for last in bands[2:-2] if reaches_floor else []:
        plateau = slice(last - 2, last + 1)
        level = np.log(powers[plateau].sum() / freedom[plateau].sum())
        if freedom[plateau].sum() >= _MIN_PLATEAU and logs[last + 2 :].max() < level - _CLIFF:
            return bands > last
    return np.zeros(len(logs), bool)


def _dct(series: Rows) -> Rows:
    return np.asarray(fft.dct(series, norm="ortho"))


def _z(gain: float, change: Series, half_width: float) -> float:
    return float(np.sign(gain) * CRITICAL * np.sqrt(abs(gain) * (change @ change)) / half_width)


def _hum(time: np.ndarray, residuals: Series, fitted: Series, tangents: Rows) -> Series:
    """The sum of a run's sinusoids, such as the mains and its harmonics."""
    places, hum = np.round(time - time[0]).astype(int), np.zeros_like(residuals)
    if not 100 <= len(time) > (span := places[-1] + 1) / 4:
        return hum
    window = np.sin(np.pi * (places + 0.5) / span) ** 2
    size = 2 * (fft.next_fast_len(span) or span)

    def contrast(series: Series) -> np.ndarray:
        power = abs(np.fft.rfft(np.bincount(places, (series - series.mean()) * window), size)) ** 2
        return power / (ndimage.median_filter(power, 81, mode="mirror") + 1e-300)

    waves, age = np.zeros((0, len(time))), (time - time.mean()) / span
    for _ in range(6):
        peaks = contrast(residuals - hum)
        peaks[:24] = 0  # Under twelve cycles, a wave cannot be told from drift.
        if peaks.max() > _LINE:  # A line that the stimulus drives is the model's to explain.
            peaks *= ndimage.maximum_filter1d(contrast(fitted), 5) < _LINE / 3
        if peaks.max() < _LINE:
            break
        rate = 2 * np.pi * span * peaks.argmax() / size
        for _ in range(2):  # The phase drifts along the run as fast as the frequency is wrong.
            turned = (residuals - hum) * window * np.exp(-1j * rate * age)
            lag = (turned @ age / turned.sum()).imag / np.average(age**2, weights=window)
            rate += np.clip(lag, -2, 2)
        waves = np.vstack([waves, np.cos(rate * age), np.sin(rate * age)])
        basis = np.vstack([waves, _orthonormal(tangents)])
        hum = np.linalg.lstsq(basis @ basis.T, basis @ residuals)[0][: len(waves)] @ waves
    return hum


def _relative_size(residuals: Series, fitted: Series, lengths: np.ndarray) -> Series:
    """How the noise's size differs between runs and follows the response, where it clearly does."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    variance, inside = np.ones(len(run)), np.flatnonzero(np.diff(run) == 0)
    inside = inside[:: 1 + len(inside) // 50_000]
    steps = residuals[inside + 1] - residuals[inside]
    if len(steps) < 30 or not steps.any():
        return variance
    # Neighbouring steps say the same thing as often as this.
    echo = sum((steps[k:] @ steps[:-k] / (steps @ steps)) ** 2 for k in range(1, 25)) * 2 + 1

    def deviance(variance: Series) -> float:
        own = (variance[inside] + variance[inside + 1]) / 2
        return (len(own) * np.log(np.mean(steps**2 / own)) + np.log(own).sum()) / echo

    sums, counts = (np.bincount(run[inside], x, len(lengths)) for x in (steps**2, None))
    by_run = ((sums / np.mean(steps**2) + 0.1) / (counts + 0.1))[run]
    if counts.min() >= 20 and deviance(by_run) < deviance(variance) - 2 * len(lengths) - 10:
        variance = by_run
    level = (fitted - fitted.min()) / (np.ptp(fitted) + 1e-300)
    ratio = min(
        np.geomspace(0.01, 100, 41), key=lambda r: deviance(variance * (1 + (r - 1) * level))
    )
    if deviance(by_level := variance * (1 + (ratio - 1) * level)) < deviance(variance) - 12:
        variance = by_level
    return np.sqrt(variance / variance.mean())


def _orthonormal(vectors: Rows) -> Rows:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors = vectors / np.where(lengths > 0, lengths, 1)
    sizes, axes = np.linalg.eigh(vectors @ vectors.T)
    kept = sizes > 1e-10
    return (axes[:, kept] / np.sqrt(sizes[kept])).T @ vectors
