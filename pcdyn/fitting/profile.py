"""Profile intervals: the values of a quantity at which some fit is nearly as good as the best.

They follow the curved valleys along which parameters trade off, where a standard error describes
only the valley's floor, and they stay open where the data set no limit. Each end is a root that is
found from the minima alone, so it depends neither on how a search reached those, nor on which
intervals were asked for before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.descent import descend
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.fitting.objective import Cost, Iterate

Quantity = Callable[[Values], tuple[float, Values]]
"""From the values, a number in which 1 is a large change, and its gradient."""

_MAX_STEP = 1.5  # In the quantity. A longer one could cross a ridge into another valley.
_MAX_GROWTH = 3.0  # No step is more than this many times the last.
_MAX_DISTANCE = 12.0  # An end that is not found within so far, a factor of 160,000, is open.
_MAX_FITS = 40
# An end is interpolated once a step's z misses the critical one by less than this share of the way,
_Z_TOLERANCE = 0.1
_BRACKET_TOLERANCE = 0.05  # or once it is known to this share of its distance from the minimum.
# The penalty that holds a quantity at its target rises by so many critical rises over one step.
_STIFFNESS = 100.0
_STEPS_IN_A_FIT = 30
_FIT_TOLERANCE = 5e-3  # As a share of the critical rise.
_RIDGE = 1e-4  # Of the curvature along the quantity.
_AT_BOUND = 1e-2  # A coordinate that is so near to a bound cannot move towards it,
_BLOCKING = 1e6  # which so many times the whole curvature sees to.


class _Station(NamedTuple):
    """The best fit that has the quantity at `position`, and how much worse than the best it is."""

    fit: Iterate
    position: float
    z: float


@dataclass(frozen=True)
class Profile:
    """The fits that the noise cannot tell from the best.

    Attributes:
        minima: The objective's own, best first. An interval spans all that are nearly as good.
        z: How much worse than the best another fit is, in standard deviations.
        critical_rise: About the rise in cost at an end, or more.
        polish: Improves a held fit by other means than descent, given the cost that holds it.
    """

    objective: Cost
    coordinates: Coordinates
    minima: Sequence[Iterate]
    z: Callable[[Iterate], float]
    critical_rise: float
    polish: Callable[[Cost, Iterate], Iterate] | None = None

    def end(self, quantity: Quantity, side: int, half_width: float) -> float:
        """The quantity's least (`side` = −1) or greatest (1), which is infinite if it is open.

        Args:
            quantity: What to profile.
            side: Which end.
            half_width: That of the linearised interval, as a first step.
        """

        def outwards(values: Values) -> tuple[float, Values]:
            position, gradient = quantity(values)
            return side * position, side * gradient

        stations = [_Station(one, outwards(one.values)[0], self.z(one)) for one in self.minima]
        accepted = [stations[0], *(other for other in stations[1:] if other.z < CRITICAL)]
        furthest = max(accepted, key=lambda station: station.position)
        if furthest.z >= CRITICAL:
            return side * furthest.position
        return side * self._walk(outwards, furthest, min(half_width, _MAX_STEP / 2))

    @staticmethod
    def valley(coordinates: Coordinates, fit: Iterate, gradient: Values) -> Values:
        """The cheapest move in the coordinates, to first order, that raises a quantity by 1."""
        z = coordinates.of(fit.values)
        axis = coordinates.slopes(z).scale * gradient
        curvature = coordinates.curvature(fit)
        # The ridge stops a coordinate that hardly matters from being sent far away to compensate.
        direct = axis @ curvature @ axis / (axis @ axis)
        ridge = np.full(len(z), _RIDGE * direct + fit.unit + fit.rounding)
        move = np.linalg.solve(curvature + np.diag(ridge), axis)

        is_blocked = _is_blocked(coordinates, z, move)
        if is_blocked.any():
            ridge[is_blocked] += _BLOCKING * (curvature.trace() + ridge[0])
            move = np.linalg.solve(curvature + np.diag(ridge), axis)
        return move / (axis @ move)

    def _walk(self, quantity: Quantity, first: _Station, step: float) -> float:
        """Step outwards until z is above the critical one, and then close in on that crossing."""
        inner = first
        outer = None
        for _ in range(_MAX_FITS):
            there = self._held_at(quantity, inner, step)
            moved = there.position - inner.position
            if abs(there.z - CRITICAL) < _Z_TOLERANCE * (CRITICAL - inner.z):
                return inner.position + max(moved, 0) * (CRITICAL - inner.z) / (there.z - inner.z)

            if there.z > CRITICAL:
                outer = there
            elif there.position - first.position > _MAX_DISTANCE:
                return np.inf
            elif moved < step / 2:
                if self._is_at_bound(quantity, there.fit):
                    return np.inf  # A bound stopped the walk before the data did.
                # The fit fled back, from a jump in the cost or from models that cannot be run.
                outer = _Station(there.fit, inner.position + step, np.inf)
            else:
                rise = (there.z - inner.z) / moved
                to_crossing = (CRITICAL - there.z) / rise if rise > 0 else np.inf
                step = min(to_crossing, _MAX_GROWTH * step, _MAX_STEP)
                inner = there

            if outer is not None:
                gap = outer.position - inner.position
                share = (CRITICAL - inner.z) / (outer.z - inner.z) if outer.z < np.inf else 0.5
                if gap <= _BRACKET_TOLERANCE * (outer.position - first.position):
                    return inner.position + share * gap
                # Regula falsi, kept from creeping along one end of the bracket.
                step = gap * float(np.clip(share, 0.25, 0.8))
        return np.inf if outer is None else outer.position

    def _held_at(self, quantity: Quantity, inner: _Station, step: float) -> _Station:
        """The best fit one step further out, or as near to that as bounds allow."""
        stiffness = _STIFFNESS * self.critical_rise / step**2
        held = _Held(self.objective, quantity, inner.position + step, stiffness)

        # A descent from the inner fit could not cross a jump in the cost, so it starts beyond.
        coordinates = self.coordinates
        move = self.valley(coordinates, inner.fit, quantity(inner.fit.values)[1])
        with np.errstate(all="ignore"):
            start = held(coordinates.values(coordinates.of(inner.fit.values) + step * move))
        if start.has_failed:
            start = held.with_penalty(inner.fit)

        tolerance = _FIT_TOLERANCE * self.critical_rise / (inner.fit.unit or 1)
        end = descend(held, coordinates, start, _STEPS_IN_A_FIT, tolerance).end
        station = self._station(quantity, end.values)
        if self.polish is not None and station.z > (1 + _Z_TOLERANCE) * CRITICAL:
            station = self._station(quantity, self.polish(held, end).values)
        return station

    def _is_at_bound(self, quantity: Quantity, fit: Iterate) -> bool:
        """Whether a value that would raise the quantity can go no further."""
        z = self.coordinates.of(fit.values)
        axis = self.coordinates.slopes(z).scale * quantity(fit.values)[1]
        return bool(_is_blocked(self.coordinates, z, axis)[axis != 0].any())

    def _station(self, quantity: Quantity, values: Values) -> _Station:
        fit = self.objective(values)
        return _Station(fit, quantity(values)[0], self.z(fit))


def _is_blocked(coordinates: Coordinates, z: Values, move: Values) -> np.ndarray:
    """Which coordinates are at the bound towards which they are to move."""
    lowest, highest = coordinates.box
    return np.where(move < 0, z - lowest, highest - z) < _AT_BOUND


@dataclass(frozen=True)
class _Held:
    """An objective plus stiffness × (quantity − target)²."""

    objective: Cost
    quantity: Quantity
    target: float
    stiffness: float

    def __call__(self, values: Values) -> Iterate:
        return self.with_penalty(self.objective(values))

    def with_penalty(self, fit: Iterate) -> Iterate:
        position, gradient = self.quantity(fit.values)
        miss = position - self.target
        curvature = self.stiffness * np.outer(gradient, gradient)
        return fit.plus(self.stiffness * miss**2, self.stiffness * miss * gradient, curvature)
