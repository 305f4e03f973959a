"""The comparison's sum of squares over mass, friction and delay, and the way down it.

The readout's gains and the baseline are linear, so they are solved for at every point (variable
projection). A point is (log mass, log friction, delay), and a log mass of −∞ is the massless model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from pcdyn.fitting.noise import Noise
from pcdyn.inertia.propagator import poles, propagate
from pcdyn.inertia.recording import Recording

Point = Float[np.ndarray, "3"]
Directions = Float[np.ndarray, "free 3"]
MASS, FRICTION, DELAY = AXES = np.eye(3)

READOUTS: dict[str, Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]] = {
    "mixed": lambda u, v: {"state": u, "velocity": v},
    "state": lambda u, v: {"state": u},
    "rectified": lambda u, v: {"state": u, "rising": v.clip(min=0), "falling": v.clip(max=0)},
}
"""What each readout gives a gain to, from the first layer's state and velocity."""

_NUDGE = 1e-6


@dataclass(frozen=True)
class Candidate:
    """A point with its best readout. Residuals and tangents carry the roots of the weights.

    Where the velocity's gain is near 0, that gain absorbs a small delay, and the delay's tangent
    vanishes. `bend` is the size of the second-order term that then holds the delay in place.
    """

    point: Point
    cost: float
    gains: Float[np.ndarray, " 1+features"]
    residuals: Float[np.ndarray, " n"]
    features: Float[np.ndarray, "1+features n"]
    tangents: Float[np.ndarray, "3 n"]
    bend: float

    @property
    def massless(self) -> bool:
        return self.point[0] == -np.inf


@dataclass(frozen=True)
class Landscape:
    """One recording, to be explained by one kind of model."""

    recording: Recording
    readout: str
    layers: int

    @cached_property
    def limits(self) -> tuple[Point, Point]:
        """Far beyond anything that the sampling rate and the duration can resolve."""
        slowest = np.log(100 * self.recording.duration)
        low = np.array([np.log(1e-5), np.log(1e-3), 0])
        return low, np.array([2 * slowest, slowest, self.recording.longest_delay])

    def features(self, points: Float[np.ndarray, "batch 2"], time: np.ndarray) -> np.ndarray:
        """The readout's features [batch, feature, time], for rows of log mass and log friction."""
        mass, friction = np.exp(points.T)
        motion = propagate(*poles(mass, friction, self.layers), self.recording.steps, time)
        return np.stack(list(READOUTS[self.readout](motion[:, 0], motion[:, 1]).values()), axis=1)

    def at(self, point: Point) -> Candidate:
        """Solve the readout at the nearest point within the limits."""
        data = self.recording
        point = np.where(point == -np.inf, point, point.clip(*self.limits))
        mass, friction = np.exp(point[:2] + _NUDGE * np.eye(4, 2, k=-1)).T
        rates, amplitudes = poles(mass, friction, self.layers)
        # The last row is advanced in time through its amplitudes, so that no edge crosses a sample.
        advance = _NUDGE / abs(rates[0]).max()
        amplitudes[3] *= np.exp(rates[3] * advance)
        motion = propagate(rates, amplitudes, data.steps, data.time - point[2])
        columns = READOUTS[self.readout](motion[:, 0], motion[:, 1]).values()
        nudged = np.stack([np.ones_like(motion[:, 0]), *columns], axis=1) * data.root_weight

        features, target = nudged[0].copy(), data.response * data.root_weight
        gram = features @ features.T
        inverse = np.linalg.inv(gram + np.diag(1e-14 * gram.diagonal() + 1e-18))
        gains = inverse @ (features @ target)
        curves = gains @ nudged
        tangents = (curves[1:] - curves[0]) / np.array([[_NUDGE], [_NUDGE], [-advance]])
        speed = tangents[2] @ tangents[2] * min(abs(rates[0]).max(), 1) ** 2
        tangents -= tangents @ features.T @ inverse @ features
        residuals = target - curves[0]
        cost = float(residuals @ residuals)
        bend = np.sqrt(speed * cost / len(residuals))
        # Ringing above the Nyquist frequency would pass through the same samples as its alias.
        cost = np.inf if abs(rates[0].imag).max() > np.pi else cost
        return Candidate(point, cost, gains, residuals, features, tangents, bend)

    def around(self, point: Point) -> tuple["Landscape", Int[np.ndarray, " pools"]]:
        """A cheaper landscape that is nearly the same near a point, and its pools' sizes."""
        time_scale, friction = np.exp(point[:2] * [0.5, 1])
        rings_long = friction < 0.2 * time_scale
        pooled, counts = self.recording.pooled(point[2], time_scale / 16 if rings_long else np.inf)
        return replace(self, recording=pooled), counts

    def terraced(self, candidate: Candidate) -> bool:
        """Whether the cost changes with the delay only when an edge crosses a sample.

        One massless layer's velocity jumps and then decays, so a gain absorbs any smaller shift.
        """
        return candidate.massless and self.readout != "state" and self.layers == 1

    def noise(self, fit: Candidate) -> Noise:
        """The noise that a fit leaves unexplained."""
        moving = [not fit.massless, True, not self.terraced(fit)]
        return Noise(fit.residuals, np.vstack([fit.features, fit.tangents[moving]]))

    def descend(
        self, start: Point, directions: Directions = AXES, tolerance: float = 1e-3
    ) -> Candidate:
        """Levenberg-Marquardt along `directions`, to within `tolerance` of one sample's cost."""
        here, damping = self.at(start), 1e-4
        frozen = MASS * here.massless + DELAY * self.terraced(here)
        low, high = self.limits
        for _ in range(60):
            slope = here.tangents @ here.residuals
            blocked = ((here.point <= low) & (slope < 0)) | ((here.point >= high) & (slope > 0))
            free = directions[abs(directions) @ (frozen + blocked) == 0]
            tangents = free @ here.tangents
            curvature = tangents @ tangents.T + np.diag(here.bend * free[:, 2])
            step = (
                np.linalg.solve(
                    curvature + np.diag(damping * curvature.diagonal() + 1e-18), free @ slope
                )
                @ free
            )
            enough = tolerance * here.cost / len(here.residuals) + 1e-18
            if not step @ slope > enough and here.cost < np.inf:
                break
            there = self.at(here.point + step / max(1, abs(step[:2]).max() / 1.5))
            if there.cost < here.cost:
                gain, here = here.cost - there.cost, there
                if gain < enough:
                    break
                damping *= 0.2 if gain > 0.3 * (step @ slope) else 3
            elif (damping := max(10 * damping, 1e-3)) > 1e4:
                break
        return here

    def hop(self, here: Candidate, directions: Directions = AXES, stride: float = 1) -> Candidate:
        """Descend again from nearby delays, since each sample can hold a minimum of its own."""
        sign, failures = 1, 0
        finest = 1 / 16 if self.terraced(here) and not self.recording.even else 1
        while stride >= finest:
            start = here.point + sign * stride * DELAY
            there = self.descend(start, directions, 1e-2) if start[2] > -stride else here
            if there.cost < here.cost * (1 - 1e-2 / len(here.residuals)) - 1e-12:
                here, failures = there, 1 if stride == 1 else 0
            else:
                sign, failures = -sign, failures + 1
            if failures == 2:
                stride, failures = stride // 2 or stride / 2, 0
        return here
