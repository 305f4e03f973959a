"""Whittle's likelihood, for series with ends and gaps.

Whittle's likelihood is exact for a series on a circle. A recording is not one: its ends do not
meet, and the jump between them leaks power into every frequency. So it is laid on a longer circle,
and the places between its ends count as missing, as its gaps do. Those are integrated out. The
result is the exact Gaussian likelihood, once the ends are further apart than the series remembers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float, Int
from scipy import fft, linalg

Series = Float[np.ndarray, "*rows length channels"]
Fourier = Complex[np.ndarray, "*rows frequencies channels"]
Matrices = Complex[np.ndarray, "*rows frequencies channels channels"]


@dataclass(frozen=True)
class Circle:
    """The places of a circular series, and which of them have no sample."""

    is_missing: Bool[np.ndarray, "length channels"]

    @property
    def length(self) -> int:
        return len(self.is_missing)

    @cached_property
    def multiplicity(self) -> Float[np.ndarray, " frequencies"]:
        """How many frequencies each of a real transform stands for: itself, and its negative."""
        bins = np.arange(self.length // 2 + 1)
        return np.where((bins == 0) | (2 * bins == self.length), 1.0, 2.0)

    @cached_property
    def pairs(self) -> Int[np.ndarray, "missing missing"]:
        """For each two missing samples, their place in a flat table by lag, channel and channel."""
        times, channels = np.nonzero(self.is_missing)
        count = self.is_missing.shape[1]
        lags = (times[:, None] - times) % self.length
        return (lags * count + channels[:, None]) * count + channels

    def series(self, fourier: Fourier) -> Series:
        """The inverse of `transformed`."""
        return np.asarray(fft.irfft(fourier, self.length, axis=-2))


class Deviance(NamedTuple):
    """−2 log likelihood without its 2π, and half of its gradient and of its curvature."""

    cost: float
    slope: Float[np.ndarray, " values"]
    curvature: Float[np.ndarray, "values values"]


def deviance(
    circle: Circle, residuals: Series, mean_changes: Series, spectrum: Matrices, changes: Matrices
) -> Deviance:
    """That of some trials with the same gaps.

    The curvature is the average information of Gilmour, Thompson and Cullis (1995). Its expectation
    is Fisher's information, and it needs no product of large matrices.

    Args:
        residuals: For each trial, the data less their mean, with anything finite in a gap.
        mean_changes: The mean's derivative by each value.
        spectrum: The Fourier transform of the autocovariance.
        changes: Its derivative by each value.

    Raises:
        LinAlgError: If rounding has left the spectrum indefinite.
    """
    gaussian = _Gaussian(circle, spectrum)
    trials = len(residuals)
    whitened = gaussian.whitened(residuals)
    cost = np.vdot(whitened, whitened).real + trials * gaussian.log_determinant

    # With the covariance C, these are the series dC C⁻¹ residuals, by value and trial.
    spreads = circle.series(_applied(changes[:, None], gaussian.over_covariance(whitened)))
    of_spread = _real_rows(gaussian.whitened(spreads))
    of_mean = _real_rows(gaussian.whitened(mean_changes))
    by_trial = _real_rows(whitened)

    slope = (trials * gaussian.traces(changes) - of_spread @ by_trial.ravel()) / 2
    slope -= of_mean @ by_trial.sum(axis=0)
    curvature = trials * of_mean @ of_mean.T + of_spread @ of_spread.T / 2
    return Deviance(float(cost), slope, curvature)


def transformed(series: Series) -> Fourier:
    """The real Fourier transform in time."""
    return np.asarray(fft.rfft(series, axis=-2))


class _Gaussian:
    """The distribution of a circle's samples.

    Attributes:
        log_determinant: That of their covariance.
    """

    def __init__(self, circle: Circle, spectrum: Matrices) -> None:
        self._circle = circle
        self._root_weights = np.sqrt(circle.multiplicity / circle.length)[:, None]
        if spectrum.shape[-1] == 1:  # LAPACK is slow on thousands of single numbers.
            factor = np.sqrt(np.real(spectrum))
            self._whitening = 1 / factor
        else:
            factor = np.linalg.cholesky(spectrum)
            self._whitening = np.linalg.inv(factor)
        self._precision = _adjoint(self._whitening) @ self._whitening

        # The covariance of the missing samples given the others is the inverse of their precision.
        by_lag = np.asarray(fft.irfft(self._precision, circle.length, axis=0))
        self._missing = linalg.cho_factor(by_lag.ravel()[circle.pairs], check_finite=False)
        diagonals = np.real(np.diagonal(factor, axis1=1, axis2=2))
        of_circle = circle.multiplicity @ np.log(diagonals).sum(axis=1)
        self.log_determinant = 2 * (of_circle + np.log(np.diag(self._missing[0])).sum())

    def whitened(self, series: Series) -> Fourier:
        """Numbers whose inner products are those of the samples under their precision."""
        is_missing = self._circle.is_missing
        pulls = self._circle.series(_applied(self._precision, transformed(series)))[..., is_missing]
        columns = pulls.reshape(-1, pulls.shape[-1]).T
        excess = linalg.cho_solve(self._missing, columns, check_finite=False)

        completed = series.copy()  # Each missing sample takes its most likely value.
        completed[..., is_missing] -= excess.T.reshape(pulls.shape)
        return self._root_weights * _applied(self._whitening, transformed(completed))

    def over_covariance(self, whitened: Fourier) -> Fourier:
        """The transform of C⁻¹ series, from the whitened series."""
        return _applied(_adjoint(self._whitening), whitened / self._root_weights)

    def traces(self, changes: Matrices) -> Float[np.ndarray, " values"]:
        """That of C⁻¹ dC, for each change in the spectrum."""
        circle = self._circle
        count = self._precision.shape[-1]
        covariance = linalg.cho_solve(self._missing, np.eye(len(circle.pairs)), check_finite=False)
        by_lag = np.bincount(circle.pairs.ravel(), covariance.ravel(), circle.length * count**2)
        unseen = np.asarray(fft.rfft(by_lag.reshape(-1, count, count), axis=0)) / circle.length

        # The missing samples tell nothing, so their share of the whole circle's trace is removed.
        seen = self._precision - self._precision @ unseen @ self._precision
        weighted = circle.multiplicity[:, None, None] * seen.conj()
        return np.real(changes.reshape(len(changes), -1) @ weighted.ravel())


def _applied(matrices: Matrices, fourier: Fourier) -> Fourier:
    return np.einsum("...ij,...j->...i", matrices, fourier)


def _adjoint(matrices: Matrices) -> Matrices:
    return matrices.conj().swapaxes(-1, -2)


def _real_rows(fourier: Fourier) -> Float[np.ndarray, "rows numbers"]:
    """A row for each entry along the first axis, with real and imaginary parts in turn."""
    return np.ascontiguousarray(fourier).reshape(len(fourier), -1).view(float)
