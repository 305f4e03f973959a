"""One rival's sum of squares on one recording, and the way down it.

A point is the rival's logs, followed by the onset delay.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from pcdyn.core.errors import SimulationError
from pcdyn.fitting.coordinates import Coordinates, Shape
from pcdyn.fitting.descent import Status, descend
from pcdyn.fitting.evaluator import Poles
from pcdyn.fitting.least_squares import SumOfSquares
from pcdyn.fitting.noise.cosines import Rows, Series
from pcdyn.fitting.noise.model import NoiseModel
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Explained
from pcdyn.fitting.signals import Terms
from pcdyn.inertia.motion import Readout, recorders
from pcdyn.inertia.protocol import ROUNDING, Protocol
from pcdyn.inertia.recording import RESPONSE, Recording
from pcdyn.inertia.rivals import Rival

Point = Float[np.ndarray, " free"]

_MAX_STEPS = 60
_TOLERANCE = 1e-3  # In units of one point's cost.
_HOP_TOLERANCE = 1e-2
# A tangent of which the readout absorbs all but this share of the squares does nothing.
_MIN_OWN_SHARE = 1e-10
_AT_LIMIT = 1e-3  # A coordinate that is so near to a limit is held by it.
# A velocity jumps if one sample after a step it has this share of what it has a time scale later.
_JUMP_SHARE = 0.7
_INSIDE_CROSSING = 1e-3  # A delay keeps this share of a gap clear of the crossing before it.


class Details(NamedTuple):
    """What an `Iterate` of an `Objective` knows beside its cost.

    Attributes:
        gains: The baseline, and the gain of each term of the readout.
        poles: None for a rival that is not linear.
        time_scale: That of the response, and at least the time between its points.
        is_idle: Which coordinates do nothing that the readout cannot.
    """

    gains: Float[np.ndarray, " 1+terms"]
    poles: Poles | None
    time_scale: float
    is_idle: Bool[np.ndarray, " free"]


@dataclass(frozen=True)
class Objective:
    """One recording, to be explained by one rival. It is a `Cost`."""

    recording: Recording
    rival: Rival
    readout: Readout

    @cached_property
    def limits(self) -> tuple[Point, Point]:
        """Far beyond anything that the sampling rate and the duration can resolve."""
        rival = self.rival
        protocol = self.recording.protocol
        low = rival.low + rival.stretch * np.log(protocol.interval)
        high = rival.high + rival.stretch * np.log(protocol.duration)
        return np.append(low, 0), np.append(high, self.recording.longest_delay)

    def __call__(self, point: Point) -> Iterate:
        evaluation = self._squares.problem.evaluate(point)
        if evaluation.has_failed or self._is_refused(evaluation.poles):
            return Iterate.failure(point)
        (terms,) = evaluation.terms
        explained, changes, is_idle = self._explain(terms)
        fit = self._squares.of(point, [explained], evaluation.effort)

        if evaluation.poles is not None:
            time_scale = 1 / evaluation.poles.dominant_rate()
        else:
            time_scale = np.sqrt(self.recording.total) / (changes[-1] + np.finfo(float).tiny)
        protocol = self.recording.protocol
        time_scale = float(np.clip(time_scale, protocol.spacing, 100 * protocol.duration))

        # Where the velocity's gain is near 0, that gain absorbs a small delay, and the delay's
        # tangent vanishes. What then holds the delay is the cost's second-order term.
        fit.curvature[-1, -1] += changes[-1] * np.sqrt(fit.unit) / time_scale
        gains = self.readout.gains(explained.baselines[0], explained.weights[0])
        return fit._replace(details=Details(gains, evaluation.poles, time_scale, is_idle))

    def at(self, point: Point) -> "Candidate":
        """The fit at the nearest point within the limits."""
        with np.errstate(all="ignore"):
            return Candidate(self, self(point.clip(*self.limits)))

    def explained(self, point: Point) -> Explained:
        """The residuals at a point, and the directions in which the fit can move."""
        (terms,) = self._squares.problem.evaluate(point).terms
        return self._explain(terms)[0]

    def coordinates(
        self, time_scale: float, delays: tuple[float, float] = (0, np.inf)
    ) -> Coordinates:
        """The logs as they are, and the delay in units of a time scale, between `delays`."""
        low, high = (limit.copy() for limit in self.limits)
        low[-1], high[-1] = np.clip(delays, low[-1], high[-1])
        width = np.append(np.ones(len(low) - 1), time_scale)
        return Coordinates(np.full(len(low), Shape.LINEAR), np.zeros(len(low)), width, low, high)

    def descend(
        self, start: Point, tolerance: float = _TOLERANCE, goal: float = np.inf
    ) -> "Candidate":
        """The nearest minimum. It gives up if the cost `goal` is out of reach."""
        return self.at(start).descended(tolerance, goal)

    def hop(self, cost: Cost, here: Iterate) -> Iterate:
        """Descend again between the delays at which a jump crosses a sample, while that pays.

        Args:
            cost: This objective, or that with a penalty.
            here: A minimum of it.
        """
        if here.has_failed or not self._jumps(here.details):
            return here
        best = self._next_crossing(here)
        pending = [best, best - 1, best + 1]
        tried = set()
        while pending:
            index = pending.pop(0)
            if index in tried or not 0 <= index < len(self.recording.crossings):
                continue
            tried.add(index)
            there = self._best_before(index, cost, here, _HOP_TOLERANCE, goal=here.cost)
            if there.cost < here.cost - _HOP_TOLERANCE * here.unit:
                # Try twice as far in the same direction, and then both neighbours.
                pending = [index + 2 * (index - best), index - 1, index + 1]
                here = there
                best = index
        return here

    def within_sample(self, here: Iterate, tolerance: float, goal: float) -> Iterate:
        """Go on from where a jump in the cost stopped a descent, with the delay kept from it."""
        index = self._next_crossing(here)
        if not self._jumps(here.details) or index == len(self.recording.crossings):
            return here
        there = self._best_before(index, self, here, tolerance, goal)
        return there if there.cost < here.cost else here

    def _next_crossing(self, here: Iterate) -> int:
        rounding = ROUNDING * self.recording.protocol.interval
        return int(np.searchsorted(self.recording.crossings, here.values[-1] - rounding))

    def _best_before(
        self, index: int, cost: Cost, here: Iterate, tolerance: float, goal: float
    ) -> Iterate:
        """The minimum with a delay between one crossing and the one before it."""
        crossings = self.recording.crossings
        latest = crossings[index]
        gap = latest - crossings[index - 1] if index else 0.0
        # Where a gain absorbs any shift between two crossings, the later one stands for all.
        share = _INSIDE_CROSSING if here.details.is_idle[-1] else 1 - _INSIDE_CROSSING
        earliest = max(latest - share * gap, 0)
        latest = max(latest, earliest + ROUNDING * self.recording.protocol.interval / 10)
        coordinates = self.coordinates(here.details.time_scale, (earliest, latest))
        if coordinates.low[-1] == coordinates.high[-1]:
            return here

        point = here.values.copy()
        point[-1] = latest if here.details.is_idle[-1] else np.clip(point[-1], earliest, latest)
        with np.errstate(all="ignore"):
            start = here if point[-1] == here.values[-1] else cost(point)
        return descend(cost, coordinates, start, _MAX_STEPS, tolerance, goal).end

    @cached_property
    def _squares(self) -> SumOfSquares:
        own = recorders(self.rival, self.recording.protocol, self.readout)
        places = [np.arange(len(self.rival.stretch) + 1)] * len(own)
        return SumOfSquares(Problem([self.recording.signal], own, places))

    def _explain(self, terms: Terms) -> tuple[Explained, Point, Bool[np.ndarray, " free"]]:
        """Also the size of each coordinate's change in the fit, and whether it is idle."""
        explained = self.recording.signal.least_squares(terms)
        changes = explained.changes[:, 0]
        own = np.einsum("vcn,vcn->v", explained.jacobian, explained.jacobian)
        is_idle = own <= _MIN_OWN_SHARE * changes**2
        explained.jacobian[is_idle] = 0
        return explained, changes, is_idle

    def _is_refused(self, poles: Poles | None) -> bool:
        """An unstable model is none, and ringing above Nyquist's frequency has a slower alias."""
        if poles is None:
            return False
        nyquist = np.pi / self.recording.protocol.spacing
        return poles.rates.real.max() > 0 or poles.dominant_frequency() > nyquist

    def _jumps(self, details: Details) -> bool:
        """Whether the response jumps within a sample, so that each delay has its own minimum."""
        protocol = self.recording.protocol
        if protocol.is_oversampled or protocol.bin > 1 or not self.readout.has_velocity:
            return False
        if details.poles is None:
            return True
        ages = np.array([protocol.interval, details.time_scale])
        soon, later = abs(details.poles.step_response(ages)[1])
        return bool(soon > _JUMP_SHARE * later)

    def __getstate__(self) -> dict[str, object]:
        # The evaluators are quick to make again, and hold several copies of the times.
        return {"recording": self.recording, "rival": self.rival, "readout": self.readout}


@dataclass(frozen=True)
class Candidate:
    """A rival's fit at one point. Its series carry the roots of the weights."""

    objective: Objective
    iterate: Iterate

    @property
    def point(self) -> Point:
        return self.iterate.values

    @property
    def cost(self) -> float:
        """It is infinite for a model that is refused, which has nothing else but its point."""
        return self.iterate.cost

    @property
    def residuals(self) -> Series:
        assert self.iterate.residuals is not None
        return self.iterate.residuals

    @property
    def details(self) -> Details:
        return self.iterate.details

    @property
    def delay(self) -> float:
        return float(self.point[-1])

    @property
    def values(self) -> dict[str, float]:
        """The rival's quantities."""
        return self.objective.rival.values(self.point[:-1])

    @property
    def curve(self) -> Series:
        """The fitted response, without weights."""
        recording = self.objective.recording
        return recording.response - self.residuals / recording.root_weight

    @property
    def coordinates(self) -> Coordinates:
        """Those in which to move on from here."""
        return self.objective.coordinates(self.details.time_scale)

    def response_to(self, protocol: Protocol) -> Float[np.ndarray, "conditions points"]:
        """The fitted model's response to any protocol, through the fitted readout."""
        baseline, *gains = self.details.gains
        readout = Readout(self.objective.readout.kind)
        rows = []
        with jax.enable_x64():
            for recorder in recorders(self.objective.rival, protocol, readout):
                response = recorder(self.point)
                if not np.isfinite(response.effort):
                    raise SimulationError("The fitted model cannot be run with this stimulus.")
                rows.append(baseline + np.array(gains) @ response.signals[RESPONSE][0])
        return np.array(rows)

    def descended(self, tolerance: float = _TOLERANCE, goal: float = np.inf) -> "Candidate":
        """The nearest minimum. It gives up if the cost `goal` is out of reach."""
        if self.iterate.has_failed:
            return self
        found = descend(self.objective, self.coordinates, self.iterate, _MAX_STEPS, tolerance, goal)
        if found.status is Status.STALLED:
            return Candidate(
                self.objective, self.objective.within_sample(found.end, tolerance, goal)
            )
        return Candidate(self.objective, found.end)

    def hopped(self) -> "Candidate":
        """The best of the minima at neighbouring delays."""
        return Candidate(self.objective, self.objective.hop(self.objective, self.iterate))

    def linearised(self) -> tuple[Series, Rows]:
        """The residuals, and all directions in which the fit can move."""
        explained = self.objective.explained(self.point)
        low, high = self.objective.limits
        room = np.minimum(self.point - low, high - self.point) / self.coordinates.width
        is_free = (room > _AT_LIMIT) & ~self.details.is_idle
        return self.residuals, np.vstack([explained.basis, explained.jacobian[is_free, 0]])

    @cached_property
    def noise(self) -> NoiseModel:
        """The noise around this fit."""
        return NoiseModel(*self.linearised(), self.curve, self.objective.recording.signal.runs)

    def z(self, worse: Iterate) -> float:
        """How much worse than this one another fit is, in standard deviations of the noise."""
        if worse.residuals is None:
            return np.inf
        return self.noise.z(max(worse.cost - self.cost, 0), worse.residuals - self.residuals)
