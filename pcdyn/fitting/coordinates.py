"""The coordinates in which a search moves. In each, a step of 1 is a large change."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Iterate, Matrix

Point = Float[np.ndarray, "*points values"]

# A bounded value moves by factors until its distance from the bound is this share of what it was.
# Nearer than that it moves by differences, and so can reach the bound.
_KNEE = 1e-3
# A value's reach is the change that could account for all the residuals. One that is very near 0 or
# its bound has no useful scale of its own. It moves in steps of this share of its reach, or of 1.
_WIDTH_IN_REACHES = 0.25
_MIN_DISTANCE_IN_WIDTHS = 1e-3  # That is where it lies within this share of such a step,
_NEARLY_ZERO = 1e-10  # or within this distance, if the objective does not say what its reach is.


class Shape(enum.IntEnum):
    """The function f in value = origin + width × f(z)."""

    SINH = 0
    LINEAR = 1
    EXP = 2
    NORMAL_CDF = 3


class Slopes(NamedTuple):
    """The derivatives of values by their coordinates, each by its own.

    Attributes:
        scale: dvalue / dz.
        bend: The derivative of log |scale|.
        twist: The derivative of that.
    """

    scale: Values
    bend: Values
    twist: Values


@dataclass(frozen=True)
class Coordinates:
    """A map from coordinates z to values between `low` and `high`."""

    shapes: Int[np.ndarray, " values"]
    origin: Values
    width: Values
    low: Values
    high: Values

    @classmethod
    def around(
        cls, values: Values, low: Values, high: Values, at: Iterate | None = None
    ) -> "Coordinates":
        """For values that have no prior, on their own scales. `at` is the objective there."""
        is_bounded = np.isfinite(low) | np.isfinite(high)
        bound = np.where(np.isfinite(low), low, high)
        origin = np.where(is_bounded, bound, values)
        distance = abs(np.where(is_bounded, values - bound, values))
        width = np.where(is_bounded, _KNEE * distance, distance)

        if at is None or not at.curvature.size:
            width = np.where(distance < _NEARLY_ZERO, 1, width)
        else:
            wider = np.minimum(_WIDTH_IN_REACHES * _reach(at), 1)
            width = np.where(distance < _MIN_DISTANCE_IN_WIDTHS * wider, wider, width)
            width = np.where(width > 0, width, 1)
        return cls(np.full(len(values), Shape.SINH), origin, width, low, high)

    def values(self, z: Point) -> Point:
        """The values at these coordinates."""
        with np.errstate(over="ignore"):
            shaped = np.choose(self.shapes, [np.sinh(z), z, np.exp(z), special.ndtr(z)])
        return np.clip(self.origin + self.width * shaped, self.low, self.high)

    def of(self, values: Point) -> Point:
        """The coordinates of these values."""
        shaped = (values - self.origin) / self.width
        with np.errstate(divide="ignore", invalid="ignore"):
            choices = [np.arcsinh(shaped), shaped, np.log(shaped), special.ndtri(shaped)]
        return np.choose(self.shapes, choices)

    def slopes(self, z: Values) -> Slopes:
        """Those at these coordinates."""
        one = np.ones(len(z))
        zero = np.zeros(len(z))
        with np.errstate(over="ignore"):
            cosh = np.cosh(z)
            density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
            scale = self.width * np.choose(self.shapes, [cosh, one, np.exp(z), density])
            twist = np.choose(self.shapes, [cosh**-2, zero, zero, -one])
        return Slopes(scale, np.choose(self.shapes, [np.tanh(z), zero, one, -z]), twist)

    def curvature(self, at: Iterate) -> Matrix:
        """An objective's Gauss-Newton curvature in these coordinates."""
        scale = self.slopes(self.of(at.values)).scale
        return scale[:, None] * at.curvature * scale

    @cached_property
    def box(self) -> tuple[Values, Values]:
        """The least and the greatest coordinates. Some shapes never reach a bound."""
        can_reach = np.isin(self.shapes, [Shape.SINH, Shape.LINEAR])
        lowest = np.where(can_reach, self.of(self.low), -np.inf)
        return lowest, np.where(can_reach, self.of(self.high), np.inf)


def _reach(at: Iterate) -> Values:
    curvature = np.diag(at.curvature)
    squared = np.divide(
        at.cost, curvature, out=np.full(len(curvature), np.inf), where=curvature > 0
    )
    return np.sqrt(squared)
