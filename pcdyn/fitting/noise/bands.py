"""Bands of frequencies. The noise has one power in each."""

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.noise.cosines import Rows, Series

PerBand = Float[np.ndarray, " bands"]
BandMatrix = Float[np.ndarray, "bands bands"]

_RATIO = 1.2  # Between neighbouring bands' frequencies. A smooth spectrum changes little over it.


class Bands:
    """Cosines grouped by frequency, evenly on a logarithmic scale. No band is empty.

    Attributes:
        frequencies: That of each cosine.
        index: The band of each cosine, from 0 for the slowest.
        counts: The number of cosines in each band.
        centres: The mean log frequency of each band.
    """

    def __init__(self, frequencies: Series) -> None:
        self.frequencies = frequencies
        log_frequencies = np.log(frequencies)
        rungs = (log_frequencies / np.log(_RATIO)).astype(int)
        self.index = np.unique(rungs, return_inverse=True)[1]
        self.counts = np.bincount(self.index)
        self.centres = self.sums(log_frequencies) / self.counts

    def __len__(self) -> int:
        return len(self.counts)

    def sums(self, values: Series) -> PerBand:
        """The sum over each band of a value for each cosine."""
        return np.bincount(self.index, values)

    def grams(self, cosines: Rows) -> Float[np.ndarray, "bands rows rows"]:
        """The inner products of the rows, within each band."""
        return np.stack([band @ band.T for band in self._split(cosines)])

    def gram_roots(self, cosines: Rows) -> Float[np.ndarray, "bands rows rows"]:
        """Triangular matrices R whose RᵀR are the `grams`, found without squaring the rows."""
        roots = np.zeros((len(self), len(cosines), len(cosines)))
        for root, band in zip(roots, self._split(cosines), strict=True):
            triangle = np.linalg.qr(band.T, mode="r")
            root[: len(triangle)] = triangle
        return roots

    def _split(self, cosines: Rows) -> list[Rows]:
        in_order = cosines[:, np.argsort(self.index, kind="stable")]
        return np.split(in_order, np.cumsum(self.counts[:-1]), axis=1)
