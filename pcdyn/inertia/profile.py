"""Profile intervals: the values of a quantity at which some fit is nearly as good as the best.

They follow the curved valleys along which mass, delay and readout trade off, where a standard
error describes only the valley's floor, and they stay open where the data set no limit.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pcdyn.fitting.disturbance import CRITICAL
from pcdyn.inertia.landscape import Candidate, Point, Spring


class Profile:
    """The fits of one rival that the noise cannot tell from the best.

    Args:
        best: The best fit. It may be the massless one, as a limit of this rival.
        minima: This rival's own minima, best first. An interval spans all that are nearly as good.
    """

    def __init__(self, best: Candidate, minima: Sequence[Candidate]) -> None:
        self.best, self._landscape = best, minima[0].landscape
        self._minima, self._known = minima, {}
        self.quantities = [*self._landscape.rival.quantities, "delay"]

    @cached_property
    def _accepted(self) -> list[Candidate]:
        return [self._minima[0], *(x for x in self._minima[1:] if self._z(x) < CRITICAL)]

    def interval(self, quantity: str, open_at: int = 0) -> tuple[float, float]:
        """The ends in the unit of the data. `open_at` is a side that is known to be open."""
        if quantity not in self._known:  # Each walk adds to the accepted fits.
            self._known[quantity] = self._ends(quantity, open_at)
        return self._known[quantity]

    def _ends(self, quantity: str, open_at: int) -> tuple[float, float]:
        landscape, sides = self._landscape, (-1, 1)
        if quantity == "delay":
            axis = np.eye(len(landscape.limits[0]))[-1]
            ends = np.clip([side * self._reach(side * axis) for side in sides], 0, None)
            ends *= landscape.recording.protocol.interval
        else:
            factor, powers = landscape.rival.quantities[quantity]
            axis = np.append(powers, 0)
            logs = [s * (np.inf if s == open_at else self._reach(s * axis)) for s in sides]
            ends = np.sort(factor * np.exp(logs))
        if quantity == "damping_ratio" and ends[0] < 1e-4:  # The search goes no lower.
            ends[0] = 0
        return float(ends[0]), float(min(ends[1], 1) if quantity == "loop_share" else ends[1])

    def _z(self, other: Candidate) -> float:
        """How much worse than the best another fit is."""
        if (excess := other.cost - self.best.cost) == np.inf:
            return excess
        return self.best.noise.z(max(excess, 0), other.residuals - self.best.residuals)

    def _reach(self, axis: Point) -> Any:
        """The greatest axis · point: walk from the furthest accepted fit until z is critical."""
        inner = max(self._accepted, key=lambda x: axis @ x.point)
        landscape = inner.landscape  # The minima may differ in their filters.
        inner_z, outer, outer_z = self._z(inner), np.inf, np.inf
        scale, origin = abs(axis) @ inner.scales, axis @ self._accepted[0].point
        if inner_z > CRITICAL:
            return axis @ inner.point
        # Where a time scale spans this many samples, it hardly matters which one a jump falls on.
        is_fine = min(inner.scales[-1], len(inner.residuals) / 5) > 300
        features, tangents = inner.directions()
        change = self._valley(inner, axis) @ tangents
        along = change if change.any() else features[-1]
        slack = self.best.noise.half_width(along / (np.linalg.norm(along) + 1e-150))
        # The first step is the half-width that a linear model would have.
        step = np.clip(slack / (np.linalg.norm(change) + 1e-150), 1e-9, 0.5 * scale)
        if is_fine and axis[-1]:  # With so many samples, the second order stops a delay far sooner.
            step = min(step, max(slack / np.sqrt(inner.bend + 1e-300), 1))
        for _ in range(30):
            here, start = axis @ inner.point, inner.point + step * self._valley(inner, axis)
            spring = Spring(20 * slack * axis / step, start)
            tolerance = float(0.02 * slack**2 / np.mean(inner.residuals**2 + 1e-100))
            there = landscape.descend(start, tolerance, spring=spring)
            if (z := self._z(there)) > 1.1 * CRITICAL and not (axis[-1] or is_fine):
                z = self._z(there := landscape.hop(there, spring))
            moved = axis @ there.point - here
            if abs(z - CRITICAL) < 0.15 * (CRITICAL - inner_z) + 0.02:
                return here + max(moved, 0) * min((CRITICAL - inner_z) / abs(z - inner_z + 1e-9), 2)
            if z > CRITICAL:
                outer, outer_z = here + step, z
            elif moved < step / 2:
                return np.inf  # The landscape's limits stopped the walk before the data did.
            else:
                rise = (z - inner_z) / moved
                inner, inner_z = there, z
                self._accepted.append(there)
                step = min((CRITICAL - z) / rise if rise > 0 else np.inf, 3 * step, 1.5 * scale)
            if outer < np.inf:
                gap = outer - axis @ inner.point
                step = gap * np.clip((CRITICAL - inner_z) / (outer_z - inner_z), 0.2, 0.8)
                if gap < 0.1 * (outer - origin) + 0.1 * abs(axis[-1]) * (outer_z > 3 * CRITICAL):
                    return axis @ inner.point + step
        return outer

    def _valley(self, here: Candidate, axis: Point) -> Point:
        """The move that takes axis · point up by 1 and, to first order, costs least."""
        gram = here.products[:-1, :-1]
        # The ridge stops a coordinate that hardly matters from being sent far away to compensate.
        ridge = (1e-4 * axis @ gram @ axis + here.cost / len(here.residuals)) / here.scales**2
        ridge[-1] += here.bend
        move = np.linalg.solve(gram + np.diag(ridge + here.held * gram.trace() * 1e6 + 1e-30), axis)
        return move / (axis @ move)
