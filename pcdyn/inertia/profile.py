"""Profile intervals: the values of a quantity at which some fit is nearly as good as the best.

They follow the curved valleys along which mass, delay and readout trade off, where a standard
error describes only the valley's floor, and they stay open where the data set no limit.
"""

from collections.abc import Iterable

import numpy as np

from pcdyn.fitting.noise import CRITICAL, Noise
from pcdyn.inertia.landscape import DELAY, FRICTION, MASS, Candidate, Landscape, Point

# Each quantity's log as a function of a point, up to a constant, and a direction that keeps it.
_QUANTITIES = {
    "mass": (MASS, FRICTION),
    "friction": (FRICTION, MASS),
    "damping_ratio": (FRICTION - MASS / 2, MASS + FRICTION / 2),
}


class Profile:
    """The neighbourhood of a best fit, measured against the noise in its residuals.

    Args:
        landscape: What was fitted.
        best: Its least-squares fit.
        noise: The noise in its residuals.
        others: Other minima, which an interval must span if they are nearly as good.
    """

    def __init__(
        self, landscape: Landscape, best: Candidate, noise: Noise, others: Iterable[Point] = ()
    ) -> None:
        self._noise = noise
        self._landscape, self._counts = landscape.around(best.point)
        pooled_weight = np.repeat(self._landscape.recording.root_weight, self._counts)
        self._spread = landscape.recording.root_weight / pooled_weight
        self._best = self._landscape.at(best.point)
        rivals = (self._landscape.at(point) for point in others)
        self._accepted = [self._best, *(c for c in rivals if self._z(c) < CRITICAL)]

    def interval(self, quantity: str, open_at: int = 0) -> tuple[float, float]:
        """How far the log of a quantity may fall and rise. `open_at` is a side known to be open."""
        low, high = (
            side * (np.inf if side == open_at else self._reach(quantity, side)) for side in (-1, 1)
        )
        return low, high

    def _z(self, other: Candidate) -> float:
        """How much worse than the best another fit is, in standard deviations of the noise."""
        excess = other.cost - self._best.cost
        if not 0 < excess < np.inf:
            return max(excess, 0)
        change = np.repeat(other.residuals - self._best.residuals, self._counts) * self._spread
        return (excess * float(change @ change)) ** 0.5 / max(self._noise.deviation(change), 1e-300)

    def _reach(self, quantity: str, side: int) -> float:
        """Walk outwards from the furthest accepted fit until z is critical."""
        landscape, (gradient, level) = self._landscape, _QUANTITIES[quantity]
        outwards, free = side * gradient, np.array([level, DELAY])

        def offset(candidate: Candidate) -> float:
            used = outwards != 0
            return float(outwards[used] @ (candidate.point[used] - self._best.point[used]))

        inner = max(self._accepted, key=offset)
        inner_z, outer, outer_z = self._z(inner), np.inf, np.inf
        step = min(self._standard_step(inner, outwards, free), 0.5)
        for _ in range(40):
            target = offset(inner) + step
            start = inner.point + step * self._valley(inner, outwards, free)
            there = landscape.descend(start, free, tolerance=0.02)
            if (z := self._z(there)) > CRITICAL and self._rough(there):
                there = landscape.hop(there, free)
                z = self._z(there)
            if abs(z - CRITICAL) < 0.02:
                return max(offset(there), offset(inner))
            if z > CRITICAL:
                outer, outer_z = target, z
            elif offset(there) < target - step / 2:
                return np.inf  # The landscape's limits stopped the walk before the data did.
            else:
                rise = (z - inner_z) / step
                inner, inner_z = there, z
                self._accepted.append(there)
                step = min((CRITICAL - z) / rise if rise > 0 else np.inf, 3 * step, 1.5)
            if outer < np.inf:
                gap = outer - offset(inner)
                step = gap * np.clip((CRITICAL - inner_z) / (outer_z - inner_z), 0.1, 0.9)
                if gap < 0.03 * outer:
                    return offset(inner) + step
        return outer

    def _rough(self, candidate: Candidate) -> bool:
        """Whether the response can jump within a sample, so that each delay has its own minimum."""
        return bool(candidate.point[0] < candidate.point[1])

    def _valley(self, here: Candidate, outwards: Point, free: np.ndarray) -> Point:
        """The move that takes the quantity outwards by 1 and, to first order, costs least."""
        move = outwards / (outwards @ outwards)
        moving = [not here.massless, here.point[2] > 0 and not self._landscape.terraced(here)]
        free = free[moving]
        tangents, pull = free @ here.tangents, move @ here.tangents
        # The ridge stops a parameter that hardly matters from being sent far away to compensate.
        ridge = np.diag(np.where(free[:, 2], here.bend, 1e-4 * (pull @ pull)) + 1e-18)
        return move - np.linalg.solve(tangents @ tangents.T + ridge, tangents @ pull) @ free

    def _standard_step(self, here: Candidate, outwards: Point, free: np.ndarray) -> float:
        """The half-width that the interval would have if the model were linear."""
        change = self._valley(here, outwards, free) @ here.tangents
        change = np.repeat(change, self._counts) * self._spread
        curvature = float(change @ change) + 1e-300
        return max(CRITICAL * self._noise.deviation(change) / curvature, 1e-9)
