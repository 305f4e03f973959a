"""One rival's sum of squares on one recording.

A point is the rival's logs, followed by the onset delay.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pcdyn.fitting.coordinates import Coordinates, Shape
from pcdyn.fitting.evaluator import Poles
from pcdyn.fitting.least_squares import SumOfSquares
from pcdyn.fitting.noise.cosines import Rows
from pcdyn.fitting.objective import Iterate, Matrix
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Explained
from pcdyn.fitting.signals import Terms
from pcdyn.inertia.motion import Readout, recorders
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Rival

Point = Float[np.ndarray, " free"]

# A tangent of which the readout absorbs all but this share of the squares does nothing.
_MIN_OWN_SHARE = 1e-10
_SMOOTH_SHARE = 0.99  # At least this share of the bins hold no jump, or else none stands out.
_MAX_TIME_SCALE = 100  # In durations of the recording.


class Details(NamedTuple):
    """What an `Iterate` of an `Objective` knows beside its cost.

    Attributes:
        gains: The baseline, and the gain of each term of the readout.
        poles: None for a rival that is not linear.
        time_scale: That of the response, and at least the time between its points.
        is_idle: Which coordinates do nothing that the readout cannot.
        curvature_of_jumps: On bins, the part of the curvature that holds only within a bin.
    """

    gains: Float[np.ndarray, " 1+terms"]
    poles: Poles | None
    time_scale: float
    is_idle: Bool[np.ndarray, " free"]
    curvature_of_jumps: Matrix | float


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

        protocol = self.recording.protocol
        if evaluation.poles is not None:
            time_scale = 1 / evaluation.poles.dominant_rate()
        else:
            time_scale = np.sqrt(self.recording.total) / (changes[-1] + np.finfo(float).tiny)
        time_scale = float(
            np.clip(time_scale, protocol.spacing, _MAX_TIME_SCALE * protocol.duration)
        )

        # Where the velocity's gain is near 0, that gain absorbs a small delay, and the delay's
        # tangent vanishes. What then holds the delay is the cost's second-order term.
        fit.curvature[-1, -1] += changes[-1] * np.sqrt(fit.unit) / time_scale
        gains = self.readout.gains(explained.baselines[0], explained.weights[0])
        of_jumps = _curvature_of_jumps(explained.jacobian[:, 0]) if protocol.bin > 1 else 0.0
        return fit._replace(details=Details(gains, evaluation.poles, time_scale, is_idle, of_jumps))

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
        return np.real(poles.rates).max() > 0 or poles.dominant_frequency() > nyquist

    def __getstate__(self) -> dict[str, object]:
        # The evaluators are quick to make again, and hold several copies of the times.
        return {"recording": self.recording, "rival": self.rival, "readout": self.readout}


def _curvature_of_jumps(jacobian: Rows) -> Matrix:
    """What the few bins that hold a jump add to the curvature, beyond what any others would."""
    delay = jacobian[-1]
    limit = np.quantile(abs(delay), _SMOOTH_SHARE)
    smooth = np.vstack([jacobian[:-1], delay.clip(-limit, limit)])
    return jacobian @ jacobian.T - smooth @ smooth.T
