"""A rival's fit at one point."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import SimulationError
from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.noise.cosines import Rows, Series
from pcdyn.fitting.noise.model import NoiseModel
from pcdyn.fitting.objective import Iterate
from pcdyn.inertia.descents import Descents
from pcdyn.inertia.motion import Readout, recorders
from pcdyn.inertia.objective import Details, Objective, Point
from pcdyn.inertia.protocol import Protocol
from pcdyn.inertia.recording import RESPONSE

_TOLERANCE = 1e-3  # In units of one point's cost.
_AT_LIMIT = 1e-3  # A coordinate that is so near to a limit is held by it.


@dataclass(frozen=True)
class Candidate:
    """Its series carry the roots of the weights."""

    objective: Objective
    iterate: Iterate

    @classmethod
    def at(cls, objective: Objective, point: Point) -> "Candidate":
        """The fit at the nearest point within the limits."""
        with np.errstate(all="ignore"):
            return cls(objective, objective(point.clip(*objective.limits)))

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
        return Candidate(self.objective, self._descents.nearest(self.iterate, tolerance, goal))

    def hopped(self) -> "Candidate":
        """The best of the minima at neighbouring delays."""
        return Candidate(self.objective, self._descents.hop(self.iterate))

    @property
    def _descents(self) -> Descents:
        return Descents(self.objective, self.objective)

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
