"""How large the noise in a fit's residuals is, along any direction, when it is correlated.

Least squares moves a fitted curve along a unit vector q by qᵀ·noise, whose variance is qᵀΣq. Only
for white noise is that the variance of one sample. Σ is taken to be stationary from one sample to
the next, so qᵀΣq is the noise spectrum weighted by the spectrum of q.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np
from jaxtyping import Float
from scipy import fft, special

LEVEL = 0.95
"""The confidence of every interval."""
CRITICAL = float(special.ndtri((1 + LEVEL) / 2))
"""The z-score at the ends of an interval."""


class Noise:
    """A noise spectrum estimated from residuals, with the bias and scatter of that estimate.

    Each residual is regressed on running means of those before it, with memories of 1, 2, 5, 14, …
    samples, as many as earn their place. One term is an AR(1) process, and a few more cover slow
    drift under fast noise. A fit absorbs some of the noise, most of all the slow part, so the
    estimate is too low. It is also uncertain. Repeating it on simulated noise measures both.

    Args:
        residuals: Data minus fit, in order of time.
        tangents: The directions in which the fit was free to move.
    """

    def __init__(
        self, residuals: Float[np.ndarray, " n"], tangents: Float[np.ndarray, "parameters n"]
    ) -> None:
        n = self._samples = len(residuals)
        self._padded = 2 * fast_length(n)
        top = self._padded // 2 + 1
        edges = np.r_[0, np.geomspace(2, top, 64), np.linspace(0, top, 32)]
        edges = np.unique(edges.round().astype(int))
        self._bands = edges[:-1]
        centres = np.maximum(edges[:-1] + edges[1:] - 1, 1) / 2
        lag = np.exp(-2j * np.pi * centres / self._padded)
        self._total = float(residuals @ residuals)
        # A trace of white noise keeps the regression solvable where residuals are smooth or zero.
        power = self._power(residuals)[None] + (1e-9 * self._total + 1e-60) * np.diff(edges) / top
        filters = self._choose(power, list(_predictors(lag, n)))
        self._spectrum = self._regress(power, filters)[1][0]

        basis = _orthonormal(tangents)
        amplitude = np.repeat(np.sqrt(self._spectrum), np.diff(edges))
        random, powers = np.random.default_rng(0), []
        rows = int(np.clip(500_000 // n, 1, 64))
        for _ in range(-(-8 // rows)):
            white = random.standard_normal((rows, top, 2)).view(complex)[..., 0]
            noise = np.fft.irfft(white * amplitude)[:, :n] * np.sqrt(self._padded / 2)
            powers.append(self._power(noise - (noise @ basis.T) @ basis))
        self._replicas = self._regress(np.concatenate(powers), filters)[1]

    def deviation(self, direction: Float[np.ndarray, " n"], z: float = CRITICAL) -> float:
        """The standard deviation of directionᵀ·noise, widened so that `z` of them keep their odds.

        The widening is Student's, with the degrees of freedom that the replicas show.
        """
        power = self._power(direction)
        variance, replicas = self._spectrum @ power, self._replicas @ power
        if not variance > 0:
            return 0.0
        logs = np.log(replicas / variance)
        # The log of χ²(ν)/ν has a variance near 2/(ν − 1), and a mean near −1/ν.
        freedom = 1 + 2 / max(logs.var(ddof=1), 1e-6)
        unbiased = variance / np.exp(logs.mean() + 1 / freedom)
        # Noise cannot be much larger along one direction than the residuals are along all.
        unbiased = min(unbiased, 4 * self._total * power.sum())
        return float(np.sqrt(unbiased) * special.stdtrit(freedom, special.ndtr(z)) / z)

    def _choose(self, power: np.ndarray, choices: list[np.ndarray]) -> np.ndarray:
        """The regressors that predict best for their number.

        Terms that add slow noise pay AIC's price. Those that remove it pay BIC's, since the fit
        itself leaves a dip there.
        """
        n, scores = self._samples, []
        fits = [self._regress(power, filters) for filters in choices]
        for filters, (variance, spectrum) in zip(choices, fits, strict=True):
            price = 2 if spectrum[0, 0] >= fits[0][1][0, 0] else np.log(n)
            scores.append(n * np.log(variance[0]) + price * (len(filters) - 1))
        return choices[np.argmin(scores)]

    def _power(self, series: Float[np.ndarray, "*rows n"]) -> Float[np.ndarray, "*rows bands"]:
        """The sum of squares, split into frequency bands."""
        transform = np.fft.rfft(series, self._padded)
        power = transform.real**2 + transform.imag**2
        power[..., 1:-1] *= 2
        return np.add.reduceat(power, self._bands, axis=-1) / self._padded

    def _regress(self, power: np.ndarray, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of `power`, the variance that the past cannot predict, and the spectrum."""
        gram = np.tensordot(power, np.real(filters[:, None] * filters.conj()), (1, 2))
        weights = np.linalg.solve(gram, (power @ np.real(filters).T)[..., None])[..., 0]
        whitening = abs(1 - weights @ filters) ** 2
        variance = (power * whitening).sum(1) / self._samples
        return variance, variance[:, None] / whitening


def fast_length(least: int) -> int:
    """The next length at which a real FFT is fast."""
    return cast(int, fft.next_fast_len(least, real=True))


def _predictors(lag: np.ndarray, samples: int) -> Iterator[np.ndarray]:
    """The frequency responses of each set of regressors that is tried."""
    memories = (1 + 3.0 ** np.arange(1 + int(np.log(max(samples / 8, 1)) / np.log(3)))) / 2
    means = lag / (memories[:, None] * (1 - lag) + lag)
    for count in range(1, len(means) + 1):
        yield means[:count]
        if samples >= 100:  # More lags describe the smoothness that an amplifier's filter adds.
            yield np.vstack([means[:count], lag**2, lag**3, lag**4])


def _orthonormal(vectors: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "rank n"]:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors = vectors / np.where(lengths > 0, lengths, 1)
    sizes, axes = np.linalg.eigh(vectors @ vectors.T)
    kept = sizes > 1e-10
    return (axes[:, kept] / np.sqrt(sizes[kept])).T @ vectors
