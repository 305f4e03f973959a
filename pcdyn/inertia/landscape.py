"""One rival's sum of squares on one recording, and the way down it.

The readout's gains and the baseline are linear, so they are solved for at every point (variable
projection). A point is the rival's, followed by the delay in sampling intervals.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.disturbance import Disturbance, Rows, Series
from pcdyn.fitting.marquardt import least_squares_on_host
from pcdyn.inertia.propagator import Modal, poles, unfiltered_motion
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


class Spring(NamedTuple):
    """It holds one quantity of a point in place, by adding its squared pull to the cost."""

    stiffness: Point | float = 0.0
    anchor: Point | float = 0.0

    def pull(self, point: Point) -> float:
        return float(np.sum(self.stiffness * (point - self.anchor)))


_SLACK = Spring()


@dataclass(frozen=True)
class Candidate:
    """A point with its best readout. Its series carry the roots of the weights.

    A search keeps many, so each holds only one series as long as the recording.

    Attributes:
        gains: The baseline, and the gain of each term of the readout.
        products: The inner products of the tangents and, last, of the errors.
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
    products: Float[np.ndarray, "free+1 free+1"]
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
        return (self.point <= low) | (self.point >= high) | (self.products.diagonal()[:-1] == 0)

    def directions(self) -> tuple[Rows, Rows]:
        """The readout's features, and what each coordinate does that they cannot: its tangent."""
        series = self.landscape.read(self.rates, self.amplitudes, self.point[-1])
        features, inverse, changes = series[2:]
        changes -= changes @ features.T @ inverse @ features
        scales = np.append(np.ones(len(changes) - 1), 1 / pace(self.rates, self.amplitudes)[0])
        changes *= ((self.products.diagonal()[:-1] > 0) / (_NUDGE * scales))[:, None]
        return features, changes

    def linearised(self) -> tuple[Series, Rows]:
        """The residuals, and all directions in which the fit can move."""
        features, tangents = self.directions()
        return self.residuals, np.vstack([features, tangents[~self.held]])

    @cached_property
    def noise(self) -> Disturbance:
        """The noise around this fit."""
        return Disturbance(*self.linearised(), self.curve, self.landscape.recording.runs)

    @property
    def jumps(self) -> bool:
        """Whether the response jumps within a sample, so that each delay has its own minimum."""
        if self.landscape.recording.protocol.oversampling > 1:
            return False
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
        gains, residuals, features, inverse, changes = self.read(rates, amplitudes, point[-1])

        cost, slope = float(residuals @ residuals), -(changes @ residuals)
        whole, shared = changes @ changes.T, changes @ features.T
        own = whole - shared @ inverse @ shared.T
        factors = np.append((own.diagonal() > 1e-10 * whole.diagonal()) / (_NUDGE * scales), 1)
        products = np.vstack([np.column_stack([own, slope]), np.append(slope, cost)])
        bend = np.sqrt(whole[-1, -1] * cost / len(residuals)) / abs(_NUDGE * scales[-1])
        scales = scales.clip(min=1)
        rest = products * np.outer(factors, factors), bend / scales[-1], scales, rates, amplitudes
        return Candidate(self, point, np.inf if refused else cost, gains, residuals, *rest)

    def read(self, rates: Modal, amplitudes: Modal, delay: float) -> tuple[np.ndarray, ...]:
        """Solve the readout for the first row of poles.

        Returns:
            The gains, the residuals, the features, the inverse of their inner products, and the
            change in the fit that each other row would make.
        """
        data = self.recording
        motion = unfiltered_motion(rates, amplitudes, data.protocol, delay)
        terms = list(READOUTS[self.readout](motion[:, 0], motion[:, 1]).values())
        mixture = np.eye(len(terms)) if self.mixture is None else self.mixture[None]
        plain = np.tensordot(mixture, [x[0] for x in terms], 1)
        features = np.vstack([data.root_weight, data.sampled(plain)])
        target, gram = data.response * data.root_weight, features @ features.T
        inverse = np.linalg.inv(gram + np.diag(1e-13 * gram.diagonal() + 1e-100))
        weights = inverse @ (features @ target)
        gains = np.append(weights[0], weights[1:] @ mixture)
        for gain, term in zip(gains[1:], terms, strict=True):
            term *= gain  # In place, since copies of long series take most of the time.
        curves = reduce(operator.iadd, terms)
        curves[1:] -= curves[0]
        return gains, target - weights @ features, features, inverse, data.sampled(curves[1:])

    def descend(
        self,
        start: Point,
        tolerance: float = 1e-3,
        goal: float = np.inf,
        spring: Spring = _SLACK,
        delays: tuple[float, float] = (0, np.inf),
    ) -> Candidate:
        """The nearest minimum, to within `tolerance` of one sample's cost.

        It gives up if the cost `goal` is out of reach. The delay stays within `delays`.
        """
        low, high = (x.copy() for x in self.limits)
        low[-1], high[-1] = np.clip(delays, low[-1], high[-1])
        first = self.at(start.clip(low, high))

        def linearised(here: Candidate) -> tuple[Series, Rows]:
            extra = np.zeros((len(start), 3))
            extra[:, 0], extra[-1, 1] = spring.stiffness, np.sqrt(here.bend)
            refusal = self.recording.weight.sum() ** 0.5 if here.cost == np.inf else 0
            root = _root(here.products)
            errors = np.append(root[-1], [spring.pull(here.point), 0, 2 * refusal])
            slope = (rows := np.hstack([root[:-1], extra])) @ errors
            blocked = ((here.point <= low) & (slope > 0)) | ((here.point >= high) & (slope < 0))
            return errors, rows * (first.scales * ~blocked)[:, None]

        def move(here: Candidate, step: Point) -> Candidate:
            step = step / max(1, abs(step).max() / 1.5)
            return self.at((here.point + step * first.scales).clip(low, high))

        return least_squares_on_host(first, move, linearised, len(first.residuals), tolerance, goal)

    def hop(self, here: Candidate, spring: Spring = _SLACK) -> Candidate:
        """Descend again between the delays at which a jump crosses a sample, while that pays."""
        crossings, tried = self.recording.crossings, set()
        best = int(np.searchsorted(crossings, here.point[-1] - 1e-7))
        pending = [best, best - 1, best + 1] if here.jumps else []
        least = here.cost + spring.pull(here.point) ** 2
        while pending:
            if (index := pending.pop(0)) in tried or not 0 <= index < len(crossings):
                continue
            tried.add(index)
            # Where a gain absorbs any shift between two crossings, the later one stands for all.
            share = 1e-3 if here.products[-2, -2] else 1
            earliest = (1 - share) * crossings[max(index - 1, 0)] + share * crossings[index]
            there = self.descend(here.point, 1e-2, least, spring, (earliest, crossings[index]))
            cost = there.cost + spring.pull(there.point) ** 2
            if cost < least * (1 - 1e-2 / len(here.residuals)):
                pending = [index + 2 * (index - best), index - 1, index + 1]
                here, best, least = there, index, cost
        return here


def _root(products: np.ndarray) -> np.ndarray:
    """Short rows that have these inner products."""
    lengths = np.sqrt(products.diagonal())
    sizes, axes = np.linalg.eigh(products / (np.outer(lengths, lengths) + 1e-300))
    return lengths[:, None] * axes * np.sqrt(sizes.clip(0))
