"""What a fit's Jacobian and its noise say about the values, to first order."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.free import Places
from pcdyn.fitting.objective import Channel, Direction, Matrix

# A quantity is undetermined if more than this share of its gradient lies in the null space.
_MAX_NULL_SHARE = 1e-3
# Singular values below the precision to this power are 0, but for a solver's errors.
_RANK_EXPONENT = 0.4


class Uncertainty:
    """Which values are determined, and how well.

    Args:
        channels: The residuals at the estimate, with their derivatives and their noise.
        values: The estimate.
        precision: The machine epsilon of the runs.

    Attributes:
        unused: Which values have no effect.
    """

    def __init__(self, channels: list[Channel], values: Values, precision: float) -> None:
        self._noises = [channel.noise for channel in channels]
        self._boundaries = np.cumsum([len(channel.residuals) for channel in channels])[:-1]
        jacobian = np.hstack([channel.jacobian for channel in channels])
        residual_norm = np.linalg.norm([np.linalg.norm(one.residuals) for one in channels])

        # A value is unused if a change by its own size, or by 1, does no more than rounding.
        lengths = np.linalg.norm(jacobian, axis=1)
        effects = lengths * np.maximum(abs(values), 1)
        yardstick = min(effects.max(), float(residual_norm))
        self.unused: Bool[np.ndarray, " values"] = effects <= 10 * precision * yardstick

        self._lengths = np.where(self.unused, 1, lengths)
        unit_rows = jacobian * (~self.unused / self._lengths)[:, None]
        axes, sizes, directions = np.linalg.svd(unit_rows, full_matrices=False)
        kept = sizes > precision**_RANK_EXPONENT
        self._pseudoinverse = (axes[:, kept] / sizes[kept]) @ directions[kept]
        self._onto_null_space = np.eye(len(values)) - axes[:, kept] @ axes[:, kept].T

    def inseparable(self) -> list[Places]:
        """Groups of values that can move together without changing any prediction."""
        count, labels = connected_components(abs(self._onto_null_space) > _MAX_NULL_SHARE)
        groups = (np.flatnonzero(labels == label) for label in range(count))
        return [group for group in groups if len(group) > 1]

    def half_width(self, gradient: Values) -> float:
        """Half the 95 % interval of a quantity with this gradient. It may be infinite."""
        if not self._is_determined(gradient):
            return np.inf
        return self.half_width_along(self.influence(gradient))

    def influence(self, gradient: Values) -> Direction:
        """How much the estimate of a quantity with this gradient moves with each residual."""
        return (gradient / self._lengths) @ self._pseudoinverse

    def half_width_along(self, direction: Direction) -> float:
        """What direction·noise stays within, 95 times in 100."""
        parts = zip(self._noises, np.split(direction, self._boundaries), strict=True)
        halves = [np.inf if noise is None else noise.half_width(part) for noise, part in parts]
        return float(np.linalg.norm(halves))

    def covariance(self) -> Matrix:
        """That of the values. One that is undetermined has an infinite variance, and NaN beside."""
        influences = self._pseudoinverse / self._lengths[:, None]
        covariance = np.zeros((len(influences), len(influences)))
        parts = np.split(influences, self._boundaries, axis=1)
        for noise, part in zip(self._noises, parts, strict=True):
            covariance += np.nan if noise is None else noise.covariance(part)

        is_open = np.array([not self._is_determined(axis) for axis in np.eye(len(covariance))])
        is_open |= np.isnan(np.diag(covariance))
        covariance[is_open] = np.nan
        covariance[:, is_open] = np.nan
        covariance[is_open, is_open] = np.inf
        return covariance

    def _is_determined(self, gradient: Values) -> bool:
        scaled = gradient / self._lengths
        in_null_space = np.linalg.norm(self._onto_null_space @ scaled)
        return bool(in_null_space <= _MAX_NULL_SHARE * np.linalg.norm(scaled))


def interval(
    values: Values, half_widths: Values, low: Values, high: Values
) -> Float[np.ndarray, "2 values"]:
    """The ends of intervals with these half-widths, inside their domains.

    Well above a lone lower bound, one is symmetric in the log of the distance from that bound. Near
    the bound that would never reach it, and would open without limit on the other side.
    """
    with np.errstate(all="ignore"):
        distance = values - low
        share = np.where(np.isfinite(low) & np.isinf(high), half_widths / distance, np.inf)
        lowest = np.where(share < 0.5, low + distance * np.exp(-share), values - half_widths)
        highest = np.where(share < 1, low + distance * np.exp(share), values + half_widths)
    return np.array([np.maximum(lowest, low), np.minimum(highest, high)])
