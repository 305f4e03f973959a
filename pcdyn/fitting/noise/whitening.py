"""The noise's likelihood, as a linear map that makes the noise white.

With a `Whitening`, the log likelihood of a prediction is

    log_constant - |whiten(data - hum - prediction)|² / 2

so least squares on whitened series is generalised least squares. Alternate that with
`fitted_whitening` a few times. A model's log evidence is then its log likelihood, log prior and
Laplace volume, plus `log_occam`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.noise.bands import Bands
from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.fitting.noise.cosines import Rows, Series
from pcdyn.fitting.noise.hum import hum_lines
from pcdyn.fitting.noise.likelihoods import RestrictedLikelihood
from pcdyn.fitting.noise.passband import Passband
from pcdyn.fitting.noise.size import Size, relative_size
from pcdyn.fitting.noise.spectrum import Spectrum, autoregressive_shape, drift_frequency
from pcdyn.fitting.noise.tangents import orthonormal, project_out

Whitened = Float[np.ndarray, "*rows m"]
"""Series whose noise is white with a variance of 1. A filter's stopband makes them shorter."""

# The floor under the power depends on the data alone, so that it is the same for rival models.
_FLOOR = 1e-14  # Its share of the data's variance. What is quieter is a solver's error.
_ROUNDING = 1e-26  # Its share of the data's mean square, for data that hardly vary.
_MIN_POWER = 1e-100  # For data that are all zero.

# Hum and an uneven size are proposed on weak signs, and kept if they raise the evidence. So the
# evidence does not jump between rival models on either side of a threshold.
_SIZE_STRICTNESS = 0.5
_CHANCE_LINES = 0.05  # About how many lines are proposed in a run without hum.
_LINE_PARAMETERS = 3  # Amplitude, phase and frequency.

# A fit can absorb drift so well that its residuals look white, and it is then that its estimate is
# furthest off. So intervals give the spectra that the residuals disfavour more than their due.
_TEMPERING = 0.65


class Whitening(Protocol):
    """A Gaussian likelihood for the noise in one recording."""

    hum: Series
    """The sinusoids to subtract from the data before whitening."""
    log_constant: float
    """The log likelihood of a prediction that leaves no residuals."""
    log_occam: float
    """What integrating over the spectrum, the hum and the size adds to the log evidence."""

    def whiten(self, rows: Rows) -> Whitened:
        """The linear map that makes the noise white."""
        ...

    def half_width(self, direction: Whitened) -> float:
        """What directionᵀ·(whitened noise) stays within, 95 times in 100."""
        ...


def known_whitening(sd: float, count: int) -> Whitening:
    """That of `count` samples of white noise with a known standard deviation."""
    return _KnownWhitening(sd, count)


def fitted_whitening(
    data: Series,
    residuals: Series,
    tangents: Rows,
    runs: Sequence[np.ndarray],
    cutoff: float | None = None,
) -> Whitening:
    """That of hum plus noise with a smooth spectrum, by restricted maximum likelihood.

    Which frequencies count depends on `data` and `cutoff` alone, so the evidence of rival models
    for the same data can be compared.

    Args:
        data: The recording, run after run.
        residuals: Data minus a fit, by ordinary or generalised least squares.
        tangents: The directions in which the fit is free to move.
        runs: The sample times of each run, in sampling intervals.
        cutoff: That of a low-pass filter that the data went through, as a share of Nyquist's
            frequency. A steep filter is found without it, unless its cutoff is very low.
    """
    passband = Passband(data, runs, cutoff)
    floor = float(_FLOOR * data.var() + _ROUNDING * np.mean(data**2) + _MIN_POWER)
    fitted = data - residuals
    fit = _Fit(passband, passband(fitted), orthonormal(passband(tangents)), floor)
    if len(fit.basis) >= len(fit.values):
        # The fit absorbs everything, so all of the data's variation may be noise.
        return _unmeasured_whitening(data, fit)

    lines = _proposed_lines(runs, residuals, fitted, tangents, passband.top)
    hum = _sum_of(lines, len(data))
    whitening = _with_best_size(fit, residuals, hum)
    if not lines:
        return whitening

    gains = [_gain(whitening, line) for line in lines]
    costs = [_line_cost(line, gain) for line, gain in zip(lines, gains, strict=True)]
    kept = [index for index, gain in enumerate(gains) if gain > costs[index]]
    if len(kept) < len(lines):
        hum = _sum_of([lines[index] for index in kept], len(data))
        whitening = _with_best_size(fit, residuals, hum)
    whitening.log_occam -= sum(costs[index] for index in kept)
    return whitening


class _KnownWhitening:
    def __init__(self, sd: float, count: int) -> None:
        self._sd = sd
        self.hum = np.zeros(count)
        self.log_constant = float(-count * np.log(np.sqrt(2 * np.pi) * sd))
        self.log_occam = 0.0

    def whiten(self, rows: Rows) -> Whitened:
        return rows / self._sd

    def half_width(self, direction: Whitened) -> float:
        return CRITICAL * float(np.linalg.norm(direction))


class _Fit(NamedTuple):
    """A fit, within the passband."""

    passband: Passband
    values: Float[np.ndarray, " m"]
    basis: Float[np.ndarray, "k m"]
    """An orthonormal basis of its tangents."""
    floor: float
    """The least power that the noise around it can have."""


class _FittedWhitening:
    """Keeps the passband, evens out the size, and divides each cosine by its standard deviation.

    Attributes:
        log_evidence: That of the residuals under a flat prior on the fit, up to a constant that
            depends on neither the hum nor the size.
    """

    def __init__(self, fit: _Fit, residuals: Series, hum: Series, size: Size) -> None:
        self.hum = hum
        self._passband = fit.passband
        self._size = size.values
        transform = fit.passband.transform
        self._bands = Bands(transform.frequencies)

        scaled_basis = fit.basis / size.values
        basis = transform(orthonormal(scaled_basis))
        cosines = project_out(self._cosines(residuals - hum), basis)
        likelihood = RestrictedLikelihood(self._bands, cosines, basis, fit.floor)
        autoregressive = autoregressive_shape(self._bands, cosines, fit.floor)
        drift = drift_frequency(transform.lengths)
        self._spectrum = Spectrum(self._bands, likelihood, autoregressive, drift)

        log_powers = self._spectrum.log_powers
        self._deviations = np.exp(log_powers / 2)[self._bands.index]
        log_size = np.log(size.values).sum()
        self.log_constant = float(-np.log(np.sqrt(2 * np.pi) * self._deviations).sum() - log_size)

        # The caller's likelihood and Laplace volume are the restricted likelihood at this spectrum.
        at_spectrum = -likelihood(log_powers).deviance / 2
        self.log_occam = float(self._spectrum.log_evidence - at_spectrum + size.log_occam)

        log_volume = -np.linalg.slogdet(scaled_basis @ scaled_basis.T).logabsdet / 2
        self.log_evidence = self._spectrum.log_evidence + size.log_occam + log_volume - log_size

    def whiten(self, rows: Rows) -> Whitened:
        return self._cosines(rows) / self._deviations

    def half_width(self, direction: Whitened) -> float:
        length = np.linalg.norm(direction)
        if length == 0:
            return 0.0
        weights = self._bands.sums((direction / length / self._deviations) ** 2)
        return float(length * self._spectrum.half_width(weights, _TEMPERING))

    def _cosines(self, rows: Rows) -> Whitened:
        return self._passband.transform(self._passband(rows) / self._size)


def _unmeasured_whitening(data: Series, fit: _Fit) -> Whitening:
    """For a fit that leaves no residuals: as if it had explained nothing but the mean."""
    count = len(fit.values)
    # A single value has no spread, so its distance from zero serves.
    mean = fit.passband(np.ones((int(count > 1), len(data))))
    constant = fit._replace(basis=orthonormal(mean))
    return _FittedWhitening(constant, data, np.zeros(len(data)), Size(np.ones(count), 0.0))


def _with_best_size(fit: _Fit, residuals: Series, hum: Series) -> _FittedWhitening:
    """The whitening with an even size, unless an uneven one has more evidence."""
    even = _FittedWhitening(fit, residuals, hum, Size(np.ones(len(fit.values)), 0.0))
    lengths = fit.passband.transform.lengths
    size = relative_size(fit.passband(residuals - hum), fit.values, lengths, _SIZE_STRICTNESS)
    if size.log_occam == 0:
        return even
    uneven = _FittedWhitening(fit, residuals, hum, size)
    return uneven if uneven.log_evidence > even.log_evidence else even


class _Line(NamedTuple):
    """A sinusoid in one run."""

    samples: slice
    values: Series


def _proposed_lines(
    runs: Sequence[np.ndarray], residuals: Series, fitted: Series, tangents: Rows, top: float
) -> list[_Line]:
    lines = []
    start = 0
    for times in runs:
        run = slice(start, start + len(times))
        # By chance, a frequency's power is over c times the median once in 2^c.
        contrast = np.log2(len(times) / _CHANCE_LINES)
        found = hum_lines(times, residuals[run], fitted[run], tangents[:, run], contrast, top)
        lines += [_Line(run, values) for values in found]
        start = run.stop
    return lines


def _sum_of(lines: Sequence[_Line], count: int) -> Series:
    hum = np.zeros(count)
    for line in lines:
        hum[line.samples] += line.values
    return hum


def _gain(whitening: Whitening, line: _Line) -> float:
    """What subtracting the line adds to the log likelihood."""
    whitened = whitening.whiten(_sum_of([line], len(whitening.hum)))
    return float(whitened @ whitened) / 2


def _line_cost(line: _Line, gain: float) -> float:
    """Minus its log Occam factor: it could have had any frequency, and any size up to its own."""
    frequencies = len(line.values) / 2
    signal_to_noise = np.sqrt(1 + 2 * gain)
    return float(np.log(frequencies) + _LINE_PARAMETERS * np.log(signal_to_noise))
