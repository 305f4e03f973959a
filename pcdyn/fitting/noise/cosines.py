"""The discrete cosine transform of each run, whose terms are nearly independent in steady noise."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import fft

Series = Float[np.ndarray, " n"]
"""One value for each sample, run after run."""
Rows = Float[np.ndarray, "*rows n"]
"""Any number of series."""

TINY = 1e-300
"""Keeps a denominator from being zero."""


class CosineTransform:
    """An orthonormal map from series to their cosines, which also come run after run.

    The samples of a run count as evenly spaced, so a gap in it is closed up.

    Args:
        runs: The sample times of each run.

    Attributes:
        lengths: The number of samples in each run.
        frequencies: That of each cosine, as a share of Nyquist's frequency.
    """

    def __init__(self, runs: Sequence[np.ndarray]) -> None:
        self.lengths = np.array([len(run) for run in runs])
        # A run's mean counts as a quarter of a cycle, so that its frequency has a logarithm.
        self.frequencies = np.concatenate([np.arange(n).clip(0.5) / n for n in self.lengths])
        self._boundaries = np.cumsum(self.lengths)[:-1]
        self._has_equal_runs = len(set(self.lengths)) == 1

    def __call__(self, rows: Rows) -> Rows:
        if self._has_equal_runs:  # One call for all runs is quicker.
            return _dct(rows.reshape(-1, self.lengths[0])).reshape(rows.shape)
        return np.concatenate([_dct(run) for run in self.split(rows)], axis=-1)

    def inverse(self, cosines: Rows) -> Rows:
        """The series that have these cosines."""
        runs = [np.asarray(fft.idct(run, norm="ortho")) for run in self.split(cosines)]
        return np.concatenate(runs, axis=-1)

    def split(self, rows: Rows) -> list[Rows]:
        """The part of `rows` that belongs to each run."""
        return np.split(rows, self._boundaries, axis=-1)


def _dct(rows: Rows) -> Rows:
    return np.asarray(fft.dct(rows, norm="ortho"))
