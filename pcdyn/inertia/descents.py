"""Descents of a cost that is jagged in the delay.

With a velocity in the readout, a response can jump. Each time that the jump crosses a sample the
cost jumps too, and each time that it leaves a bin the cost has a kink. So there may be a minimum
between every two such crossings.
"""

from dataclasses import dataclass

import numpy as np

from pcdyn.fitting.descent import Descent, Status, descend
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.inertia.objective import Objective
from pcdyn.inertia.protocol import ROUNDING, Protocol

_MAX_STEPS = 60
_MAX_STEPS_OVER_BINS = 12
_HOP_TOLERANCE = 1e-2  # In units of one point's cost.
# A velocity jumps if one sample after a step it has this share of what it has a time scale later.
_JUMP_SHARE = 0.7
_INSIDE_CROSSING = 1e-3  # A delay keeps this share of a gap clear of the crossing before it.


@dataclass(frozen=True)
class Descents:
    """Those of `cost`, which is the objective itself or that with a penalty."""

    objective: Objective
    cost: Cost

    def nearest(self, start: Iterate, tolerance: float, goal: float) -> Iterate:
        """The nearest minimum. It gives up if the cost `goal` is out of reach."""
        if start.has_failed:
            return start
        if self._protocol.bin > 1:
            return self._over_bins(start, tolerance, goal)
        end, status, _ = self._descend(start, tolerance, goal)
        crossing = self._next_crossing(end)
        if status is Status.STALLED and self._jumps(end) and crossing < len(self._crossings):
            # A jump has stopped it, and the other coordinates may still have a way to go.
            return min(end, self._before(crossing, end, tolerance, goal), key=lambda x: x.cost)
        return end

    def hop(self, here: Iterate) -> Iterate:
        """From a minimum, descend again between other crossings, for as long as that pays."""
        if here.has_failed or not self._jumps(here):
            return here
        if self._protocol.bin > 1:
            here = self._over_bins(here, _HOP_TOLERANCE, np.inf)

        best = self._next_crossing(here)
        pending = [best, best - 1, best + 1]
        tried = set()
        while pending:
            crossing = pending.pop(0)
            if crossing in tried or not 0 <= crossing < len(self._crossings):
                continue
            tried.add(crossing)
            there = self._before(crossing, here, _HOP_TOLERANCE, goal=here.cost)
            if there.cost < here.cost - _HOP_TOLERANCE * here.unit:
                # Try twice as far in the same direction, and then both neighbours.
                pending = [crossing + 2 * (crossing - best), crossing - 1, crossing + 1]
                here = there
                best = crossing
        return here

    @property
    def _protocol(self) -> Protocol:
        return self.objective.recording.protocol

    @property
    def _crossings(self) -> np.ndarray:
        return self.objective.recording.crossings

    def _descend(
        self,
        start: Iterate,
        tolerance: float,
        goal: float,
        delays: tuple[float, float] = (0, np.inf),
    ) -> Descent:
        coordinates = self.objective.coordinates(start.details.time_scale, delays)
        return descend(self.cost, coordinates, start, _MAX_STEPS, tolerance, goal)

    def _over_bins(self, start: Iterate, tolerance: float, goal: float) -> Iterate:
        """A bin that holds a jump changes steeply with the delay, but only until the jump leaves.

        Its curvature would hold each step to the width of a bin, so the first steps do without it.
        Those often miss the delay at first, and so are not given up for being far from the goal.
        """

        def smoothed(fit: Iterate, sign: int = 1) -> Iterate:
            if fit.has_failed:
                return fit
            return fit._replace(curvature=fit.curvature - sign * fit.details.curvature_of_jumps)

        def long_range(point: np.ndarray) -> Iterate:
            return smoothed(self.cost(point))

        coordinates = self.objective.coordinates(start.details.time_scale)
        steps = _MAX_STEPS_OVER_BINS
        near = descend(long_range, coordinates, smoothed(start), steps, tolerance).end
        return descend(self.cost, coordinates, smoothed(near, -1), steps, tolerance, goal).end

    def _before(self, crossing: int, here: Iterate, tolerance: float, goal: float) -> Iterate:
        """The minimum with a delay between one crossing and the one before it."""
        latest = self._crossings[crossing]
        gap = latest - self._crossings[crossing - 1] if crossing else 0.0
        # Where a gain absorbs any shift between two crossings, the later one stands for all.
        is_absorbed = here.details.is_idle[-1]
        earliest = latest - gap * (_INSIDE_CROSSING if is_absorbed else 1 - _INSIDE_CROSSING)
        # The bounds must differ, even at the first crossing, which is at a delay of 0.
        highest = max(latest, earliest + ROUNDING * self._protocol.interval / 10)
        if earliest >= self.objective.recording.longest_delay:
            return here

        point = here.values.copy()
        point[-1] = latest if is_absorbed else np.clip(point[-1], earliest, latest)
        if self._protocol.bin > 1 and point[-1] != here.values[-1]:
            # Between bins the cost has a kink, at which the slope may be that of the other side.
            point[-1] = (earliest + latest) / 2
        with np.errstate(all="ignore"):
            start = here if point[-1] == here.values[-1] else self.cost(point)
        if start.has_failed:
            return start
        return self._descend(start, tolerance, goal, (earliest, highest)).end

    def _next_crossing(self, here: Iterate) -> int:
        earlier = here.values[-1] - ROUNDING * self._protocol.interval
        return int(np.searchsorted(self._crossings, earlier))

    def _jumps(self, here: Iterate) -> bool:
        """Whether the response jumps within a point."""
        if self._protocol.is_oversampled or not self.objective.readout.has_velocity:
            return False
        poles = here.details.poles
        if poles is None:
            return True
        ages = np.array([self._protocol.spacing, here.details.time_scale])
        soon, later = abs(poles.step_response(ages)[1])
        return bool(soon > _JUMP_SHARE * later)
