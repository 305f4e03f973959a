"""What a least-squares fit's Jacobian says about its parameters."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components

from pcdyn.fitting.noise import CRITICAL, Noise


class Uncertainty:
    """Which coordinates the data determine, and how well.

    Args:
        jacobian: The derivative of each residual.
        residuals: At the best fit.
        series: For each observed signal, the places of its samples in order of time.
    """

    def __init__(
        self,
        jacobian: Float[np.ndarray, "coordinates n"],
        residuals: Float[np.ndarray, " n"],
        series: list[Int[np.ndarray, " samples"]],
    ) -> None:
        eps = float(np.finfo(jacobian.dtype).eps)
        jacobian, residuals = jacobian.astype(float), residuals.astype(float)
        lengths = np.linalg.norm(jacobian, axis=1)
        self.unused: Bool[np.ndarray, " coordinates"] = lengths <= 10 * eps * lengths.max()
        self._scale = np.where(self.unused, 1, lengths)
        unit = jacobian * (~self.unused / self._scale)[:, None]
        axes, sizes, rows = np.linalg.svd(unit, full_matrices=False)
        kept = sizes > eps**0.4
        self._inverse = (axes[:, kept] / sizes[kept]) @ rows[kept]
        self._blind = np.eye(len(unit)) - axes[:, kept] @ axes[:, kept].T

        if min(map(len, series)) < 20 + 2 * kept.sum():  # Too short for a noise model each.
            series = [np.concatenate(series)]
        self._noises = [
            (places, Noise(residuals[places], rows[kept][:, places]))
            for places in series
            if len(places) > kept.sum() + 2
        ]

    def inseparable(self) -> list[Int[np.ndarray, " members"]]:
        """Groups of coordinates that can move together without changing any prediction."""
        count, labels = connected_components(abs(self._blind) > 1e-3)
        groups = (np.flatnonzero(labels == label) for label in range(count))
        return [group for group in groups if len(group) > 1]

    def half_width(self, gradient: Float[np.ndarray, " coordinates"]) -> float:
        """Half the 95 % interval of a quantity with this gradient. It may be infinite."""
        gradient = gradient / self._scale
        blind = np.linalg.norm(self._blind @ gradient) > 1e-3 * np.linalg.norm(gradient)
        if blind or not self._noises:
            return np.inf
        influence = gradient @ self._inverse
        deviations = [noise.deviation(influence[places]) for places, noise in self._noises]
        return CRITICAL * float(np.linalg.norm(deviations))
