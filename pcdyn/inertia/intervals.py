"""The profile intervals of a rival's quantities and of its delay."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.fitting.noise.cosines import TINY
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.fitting.profile import Profile
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.descents import Descents
from pcdyn.inertia.objective import Point

_MIN_DAMPING_RATIO = 1e-4  # The search goes no lower, so an end below this is open.
_MIN_FIRST_STEP = 1e-9
# Where a time scale spans this many samples, it hardly matters which one a jump falls on.
_FINE = 300


class RivalProfile:
    """The fits of one rival that the noise cannot tell from the best.

    Args:
        best: The best fit. It may be the massless one, as a limit of this rival.
        minima: This rival's own minima, best first. An interval spans all that are nearly as good.
    """

    def __init__(self, best: Candidate, minima: Sequence[Candidate]) -> None:
        self.best = best
        self._minima = minima
        self._rival = minima[0].objective.rival
        self._ends: dict[tuple[str, int], float] = {}
        self.quantities = [*self._rival.quantities, "delay"]

    def interval(self, quantity: str, open_at: int = 0) -> tuple[float, float]:
        """The ends in the unit of the data. `open_at` is a side that is known to be open."""
        sides = -1, 1
        ends = [s * np.inf if s == open_at else self._end(quantity, s) for s in sides]
        if quantity == "delay":
            return max(ends[0], 0.0), max(ends[1], 0.0)

        low, high = np.sort(self._rival.quantities[quantity].factor * np.exp(ends)).tolist()
        if quantity == "damping_ratio" and low < _MIN_DAMPING_RATIO:
            low = 0.0
        return low, min(high, 1.0) if quantity == "loop_share" else high

    @cached_property
    def _accepted(self) -> list[Candidate]:
        first, *others = self._minima
        return [first, *(other for other in others if self.best.z(other.iterate) < CRITICAL)]

    def _end(self, quantity: str, side: int) -> float:
        """That of the delay, or of the log of a quantity without its factor."""
        if (quantity, side) not in self._ends:
            axis = np.zeros(len(self._rival.stretch) + 1)
            if quantity == "delay":
                axis[-1] = 1
            else:
                axis[:-1] = self._rival.quantities[quantity].powers
            self._ends[quantity, side] = self._walk(axis, side)
        return self._ends[quantity, side]

    def _walk(self, axis: Point, side: int) -> float:
        """The end of axis · point, from the accepted minimum that is furthest out."""
        # The minima may differ in their filters, and the walk keeps those of its start.
        start = max(self._accepted, key=lambda minimum: side * axis @ minimum.point)
        objective = start.objective
        coordinates = start.coordinates
        unit = start.details.time_scale if axis[-1] else 1.0

        def quantity(point: Point) -> tuple[float, Point]:
            return float(axis @ point / unit), axis / unit

        # How far the noise reaches along the valley, and the half-width that a line would give.
        explained = objective.explained(start.point)
        move = Profile.valley(coordinates, start.iterate, side * axis / unit)
        change = (move * coordinates.width) @ explained.jacobian[:, 0]
        along = change if change.any() else explained.basis[-1]
        reach = self.best.noise.half_width(along / np.linalg.norm(along))
        curvature = move @ coordinates.curvature(start.iterate) @ move
        half_width = max(float(reach / np.sqrt(curvature + TINY)), _MIN_FIRST_STEP)

        protocol = objective.recording.protocol
        is_fine = protocol.bin == 1 and start.details.time_scale > _FINE * protocol.interval

        def hop(held: Cost, fit: Iterate) -> Iterate:
            return Descents(objective, held).hop(fit)

        polish = None if axis[-1] or is_fine else hop
        profile = Profile(objective, coordinates, [start.iterate], self.best.z, reach**2, polish)
        return float(unit * profile.end(quantity, side, half_width))
