"""What a least-squares fit's Jacobian says about its parameters."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components

from pcdyn.fitting.disturbance import Disturbance
from pcdyn.fitting.problem import Linearised


def is_used(here: Linearised, values: np.ndarray) -> Bool[np.ndarray, " values"]:
    """Whether a change of each value by its own size, or by 1, does more than rounding."""
    effects = np.linalg.norm(here.jacobian, axis=1) * np.maximum(abs(values), 1)
    yardstick = min(effects.max(), np.linalg.norm(here.residuals))
    return effects > 10 * np.finfo(here.jacobian.dtype).eps * yardstick


def interval(value: Any, half: Any, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ends of an interval with this half-width, inside a domain.

    Well above a lone lower bound, it is symmetric in the log of the distance from that bound. Near
    the bound that would never reach it, and would open without limit on the other side.
    """
    with np.errstate(all="ignore"):
        distance = value - low
        share = np.where(np.isfinite(low) & np.isinf(high), half / distance, np.inf)
        lowest = np.where(share < 0.5, low + distance * np.exp(-share), value - half)
        highest = np.where(share < 1, low + distance * np.exp(share), value + half)
    return np.maximum(lowest, low), np.minimum(highest, high)


class Uncertainty:
    """Which coordinates the data determine, and how well.

    Args:
        here: The residuals at the best fit, and their derivatives.
        values: The best fit.
        fitted: The prediction for each residual.
        series: For each observed signal, each run's places among the residuals, with −1 at a gap.
    """

    def __init__(
        self,
        here: Linearised,
        values: Float[np.ndarray, " values"],
        fitted: Float[np.ndarray, " n"],
        series: list[list[Int[np.ndarray, " times"]]],
    ) -> None:
        eps = float(np.finfo(here.jacobian.dtype).eps)
        jacobian, residuals = np.asarray(here.jacobian, float), np.asarray(here.residuals, float)
        lengths = np.linalg.norm(jacobian, axis=1)
        self.unused = ~is_used(here, values)
        self._scale = np.where(self.unused, 1, lengths)
        unit = jacobian * (~self.unused / self._scale)[:, None]
        axes, sizes, rows = np.linalg.svd(unit, full_matrices=False)
        kept = sizes > eps**0.4
        self._inverse = (axes[:, kept] / sizes[kept]) @ rows[kept]
        self._blind = np.eye(len(unit)) - axes[:, kept] @ axes[:, kept].T

        if min(sum(np.sum(x >= 0) for x in runs) for runs in series) < 20 + 2 * kept.sum():
            series = [[run for runs in series for run in runs]]  # Too short for a noise model each.
        self._noises = []
        for runs in series:
            places = np.concatenate([run[run >= 0] for run in runs])
            times = [np.flatnonzero(run >= 0) for run in runs if (run >= 0).any()]
            if len(places) > kept.sum() + 2:
                own = residuals[places], rows[kept][:, places], fitted[places]
                self._noises.append((places, Disturbance(*own, times)))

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
        halves = [noise.half_width(influence[places]) for places, noise in self._noises]
        return float(np.linalg.norm(halves))
