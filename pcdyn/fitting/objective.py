"""What a search minimises, in the Gauss-Newton form that all of the fitter's objectives share."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.noise.confidence import CRITICAL

Matrix = Float[np.ndarray, "values values"]
Direction = Float[np.ndarray, " n"]


class Iterate(NamedTuple):
    """An objective near some values: cost + 2 slope·step + step·curvature·step.

    Attributes:
        cost: A sum of squares or a deviance. It is never negative, and infinite if a run failed.
        curvature: It is empty for a loss that has none.
        unit: The rise in cost that a move of about one standard error causes.
        rounding: A gain in cost that rounding could account for.
        effort: That of the evaluators.
        residuals: If the cost is a sum of squares, what was squared.
        details: Anything else that the objective wants to keep.
    """

    values: Values
    cost: float
    slope: Values
    curvature: Matrix
    unit: float = 1.0
    rounding: float = 0.0
    effort: float = 0.0
    residuals: Direction | None = None
    details: Any = None

    @classmethod
    def failure(cls, values: Values) -> "Iterate":
        """Where the model cannot be run."""
        return cls(values, np.inf, np.zeros_like(values), np.zeros((0, 0)), effort=np.inf)

    @property
    def has_failed(self) -> bool:
        return not np.isfinite(self.cost + self.slope.sum() + self.curvature.sum())

    def plus(self, cost: float, slope: Values, curvature: Matrix) -> "Iterate":
        """With one more term in the objective."""
        if not np.isfinite(self.cost):
            return self
        return self._replace(
            cost=self.cost + cost, slope=self.slope + slope, curvature=self.curvature + curvature
        )

    def holding(self, is_held: Bool[np.ndarray, " values"]) -> "Iterate":
        """As if these values had no effect, so that a descent leaves them where they are."""
        if self.has_failed:
            return self
        moves = ~is_held
        curvature = self.curvature * np.outer(moves, moves)
        return self._replace(slope=self.slope * moves, curvature=curvature)


class Noise(Protocol):
    """The noise in one channel's residuals."""

    def half_width(self, direction: Direction, /) -> float:
        """What direction·noise stays within, 95 times in 100."""
        ...

    def covariance(self, rows: Float[np.ndarray, "k n"], /) -> Float[np.ndarray, "k k"]:
        """That of rows·noise."""
        ...


class UnitNoise:
    """White `Noise` that is known to have a variance of 1."""

    def half_width(self, direction: Direction) -> float:
        return CRITICAL * float(np.linalg.norm(direction))

    def covariance(self, rows: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k k"]:
        return rows @ rows.T


class WhiteNoise(NamedTuple):
    """White `Noise` with a known standard deviation."""

    sd: float

    def half_width(self, direction: Direction) -> float:
        return self.sd * UnitNoise().half_width(direction)

    def covariance(self, rows: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k k"]:
        return self.sd**2 * UnitNoise().covariance(rows)


class Channel(NamedTuple):
    """Residuals whose noise is independent of the others', and the prediction's derivatives.

    `noise` is None where there are too few samples to tell its size.
    """

    residuals: Direction
    jacobian: Float[np.ndarray, "values n"]
    noise: Noise | None


class Cost(Protocol):
    """Anything that can be descended."""

    def __call__(self, values: Values, /) -> Iterate: ...
