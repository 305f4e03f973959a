"""One rival's sum of squares on one recording, and the way down it.

The readout's gains and the baseline are linear, so they are solved for at every point (variable
projection). A point is the rival's, followed by the delay in sampling intervals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.disturbance import Disturbance, Rows, Series
from pcdyn.fitting.optimisers import least_squares_on_host
from pcdyn.inertia.propagator import Modal, poles, propagate
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Rival, pace

Point = Float[np.ndarray, " free"]

READOUTS: dict[str, Callable[[Any, Any], dict[str, Any]]] = {
    "mixed": lambda u, v: {"state": u, "velocity": v},
    "state": lambda u, v: {"state": u},
    "rectified": lambda u, v: {"state": u, "rising": v.clip(min=0), "falling": v.clip(max=0)},
}
"""What each readout gives a gain to, from the first layer's state and velocity."""

_NUDGE = -1e-5  # Downwards, since a loop's share can be at its greatest.


@dataclass(frozen=True)
class Candidate:
    """A point with its best readout. Its series carry the roots of the weights.

    Attributes:
        gains: The baseline, and the gain of each term of the readout.
        bend: Where the velocity's gain is near 0, that gain absorbs a small delay, and the delay's
            tangent vanishes. This is the size of the second-order term that then holds the delay.
        scales: A large change in each coordinate.
        rates: The poles per sampling interval, here and with each coordinate nudged.
    """

    landscape: "Landscape"
    point: Point
    cost: float
    gains: Float[np.ndarray, " 1+terms"]
    residuals: Series
    features: Rows
    tangents: Rows
    bend: float
    scales: Point
    rates: Modal
    amplitudes: Modal

    @cached_property
    def curve(self) -> Series:
        """The fitted response, without weights."""
        data = self.landscape.recording
        return data.response - self.residuals / data.root_weight

    @property
    def held(self) -> np.ndarray:
        """Which coordinates are at a limit, or do nothing."""
        low, high = self.landscape.limits
        return (self.point <= low) | (self.point >= high) | ~self.tangents.any(1)

    @property
    def linearised(self) -> tuple[Series, Rows]:
        """The residuals, and all directions in which the fit can move."""
        return self.residuals, np.vstack([self.features, self.tangents[~self.held]])

    @cached_property
    def noise(self) -> Disturbance:
        """The noise around this fit."""
        return Disturbance(*self.linearised, self.curve, self.landscape.recording.runs)

    @property
    def jumps(self) -> bool:
        """Whether the response jumps within a sample, so that each delay has its own minimum."""
        rates = self.rates[0]
        speeds = abs(np.exp(np.outer([1, self.scales[-1]], rates)) @ (self.amplitudes[0] * rates))
        return bool(self.gains[2:].any() and speeds[0] > 0.7 * speeds[1])


@dataclass(frozen=True)
class Landscape:
    """One recording, to be explained by one rival. A `mixture` holds the readout's proportions."""

    recording: Recording
    rival: Rival
    readout: str
    mixture: np.ndarray | None = None

    @cached_property
    def limits(self) -> tuple[Point, Point]:
        """Far beyond anything that the sampling rate and the duration can resolve."""
        rival, protocol = self.rival, self.recording.protocol
        shortest, longest = np.log(protocol.interval * np.array([1, protocol.time[-1]]))
        low, high = rival.low + rival.stretch * shortest, rival.high + rival.stretch * longest
        return np.append(low, 0), np.append(high, self.recording.longest_delay)

    def at(self, point: Point) -> Candidate:
        """Solve the readout at the nearest point within the limits."""
        data, point, free = self.recording, point.clip(*self.limits), len(point)
        shapes = point[:-1] + _NUDGE * np.eye(free, free - 1, k=-1)
        rates, amplitudes = (x[[*range(free), 0]] for x in poles(self.rival.systems(shapes)))
        rates *= data.protocol.interval
        # The delay is nudged through the amplitudes, so that no edge crosses a sample.
        scales = np.append(np.ones(free - 1), 1 / pace(rates, amplitudes)[0])
        amplitudes[-1] *= np.exp(-rates[0] * _NUDGE * scales[-1])
        # An unstable model is none, and ringing above the Nyquist frequency has a slower alias.
        refused = rates[0].real.max() > 0 or pace(np.imag(rates), amplitudes)[0] > np.pi
        rates -= np.real(rates).clip(min=0)
        motion = propagate(rates, amplitudes, data.protocol, point[-1])
        terms = np.stack(list(READOUTS[self.readout](motion[:, 0], motion[:, 1]).values()))
        mixture = np.eye(len(terms)) if self.mixture is None else self.mixture[None]

        target = data.response * data.root_weight
        features = np.vstack([data.root_weight, mixture @ data.sampled(terms[:, 0])])
        gram = features @ features.T
        inverse = np.linalg.inv(gram + np.diag(1e-13 * gram.diagonal() + 1e-100))
        weights = inverse @ (features @ target)
        gains, residuals = np.append(weights[0], weights[1:] @ mixture), target - weights @ features
        curves = np.einsum("i,i...->...", gains[1:], terms)
        tangents = data.sampled(curves[1:] - curves[0]) / (_NUDGE * scales[:, None])
        whole = np.vecdot(tangents, tangents)
        tangents -= tangents @ features.T @ inverse @ features
        tangents[np.vecdot(tangents, tangents) < 1e-10 * whole] = 0

        cost, scales = float(residuals @ residuals), scales.clip(min=1)
        bend = np.sqrt(whole[-1] * cost / len(residuals)) / scales[-1]
        rest = gains, residuals, features, tangents, bend, scales, rates, amplitudes
        return Candidate(self, point, np.inf if refused else cost, *rest)

    def descend(
        self,
        start: Point,
        tolerance: float = 1e-3,
        goal: float = np.inf,
        spring: Point | None = None,
        delays: tuple[float, float] = (0, np.inf),
    ) -> Candidate:
        """The nearest minimum, to within `tolerance` of one sample's cost.

        It gives up if the cost `goal` is out of reach. A `spring` adds (spring · (point − start))²
        to the cost, and the delay stays within `delays`.
        """
        low, high = (x.copy() for x in self.limits)
        low[-1], high[-1] = np.clip(delays, low[-1], high[-1])
        first, spring = self.at(start.clip(low, high)), 0 * start if spring is None else spring

        def linearised(here: Candidate) -> tuple[Series, Rows]:
            extra = np.zeros((len(start), 3))
            extra[:, 0], extra[-1, 1] = spring, np.sqrt(here.bend)
            refusal = np.linalg.norm(self.recording.root_weight) * (here.cost == np.inf)
            errors = np.r_[-here.residuals, spring @ (here.point - start), 0, 2 * refusal]
            slope = (rows := np.hstack([here.tangents, extra])) @ errors
            blocked = ((here.point <= low) & (slope > 0)) | ((here.point >= high) & (slope < 0))
            return errors, rows * (first.scales * ~blocked)[:, None]

        def move(here: Candidate, step: Point) -> Candidate:
            step = step / max(1, abs(step).max() / 1.5)
            return self.at((here.point + step * first.scales).clip(low, high))

        return least_squares_on_host(first, move, linearised, tolerance, goal)

    def hop(self, here: Candidate, spring: Point | None = None) -> Candidate:
        """Descend again between the delays at which a jump crosses a sample, while that pays."""
        crossings, tried = self.recording.crossings, set()
        best = int(np.searchsorted(crossings, here.point[-1] - 1e-7))
        pending = [best, best - 1, best + 1] if here.jumps else []
        while pending:
            if (index := pending.pop(0)) in tried or not 0 <= index < len(crossings):
                continue
            tried.add(index)
            # Where a gain absorbs any shift between two crossings, the later one stands for all.
            share = 1e-3 if here.tangents[-1].any() else 1
            earliest = (1 - share) * crossings[max(index - 1, 0)] + share * crossings[index]
            there = self.descend(here.point, 1e-2, here.cost, spring, (earliest, crossings[index]))
            if there.cost < here.cost * (1 - 1e-2 / len(here.residuals)):
                pending = [index + 2 * (index - best), index - 1, index + 1]
                here, best = there, index
        return here
