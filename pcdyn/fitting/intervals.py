"""The 95 % intervals of a fit's values and of its damping ratios, linearised or by profile."""

from functools import cached_property

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.fitting.objective import Iterate
from pcdyn.fitting.priors import Priors
from pcdyn.fitting.profile import Profile, Quantity
from pcdyn.fitting.ratios import Ratio, off_zero
from pcdyn.fitting.search import search
from pcdyn.fitting.uncertainty import Uncertainty, interval

Ends = Float[np.ndarray, "2 *shape"]

_MAX_LOG_SPREAD = 0.5  # A ratio's interval is symmetric in its logarithm, up to this half-width.
_MIN_HALF_WIDTH = 1e-9  # A profile's first step must move the values, even in data without noise.
_POLISHING_STEPS = 50
# A linearised end is too near if the cost there has risen by under this share of what it should.
_MIN_SHARE_OF_RISE = 0.7
_MAX_CHECKED_VALUES = 50  # Checking each takes two runs, and profiling one about twenty.


class Intervals:
    """Those of one estimate. Each is worked out when it is first asked for."""

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        self._values = estimate.values
        self._priors = estimate.method.priors
        self._precision = float(np.finfo(np.float64 if estimate.problem.x64 else np.float32).eps)

    @cached_property
    def of_data(self) -> Uncertainty:
        """What the data alone determine."""
        return Uncertainty(self._estimate.data_channels, self._values, self._precision)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        """What the data and the priors determine."""
        if not self._priors.has_prior.any():
            return self.of_data
        return Uncertainty(self._estimate.channels, self._values, self._precision)

    @cached_property
    def linearised(self) -> Float[np.ndarray, "2 values"]:
        """The ends for every value. One with a prior is symmetric in its coordinate."""
        halves = np.array([self.uncertainty.half_width(axis) for axis in np.eye(len(self._values))])
        plain = interval(self._values, halves, self._priors.low, self._priors.high)

        coordinates = self._priors.coordinates(self._values)
        z = coordinates.of(self._values)
        moves = halves / coordinates.slopes(z).scale
        in_coordinates = coordinates.values(np.array([z - moves, z + moves]))
        return np.where(self._priors.has_prior, in_coordinates, plain)

    @cached_property
    def ends(self) -> Float[np.ndarray, "2 values"]:
        """The linearised ends. Under priors, any that the posterior does not bear out is profiled.

        Whitening gives weight to fine detail, such as the one sample at which a delayed response
        begins. The curvature at the estimate then holds over less than a standard error.
        """
        ends = self.linearised.copy()
        if self._estimate.fitted_under is None or len(self._values) > _MAX_CHECKED_VALUES:
            return ends
        for place in np.flatnonzero(self._priors.has_prior).tolist():
            if not self._is_borne_out(place):
                low, high = self.profile_of_value(place)
                ends[:, place] = min(ends[0, place], low), max(ends[1, place], high)
        return ends

    def _is_borne_out(self, place: int) -> bool:
        """Whether the cost rises as its curvature says, on the way to both ends of an interval."""
        best = self._estimate.search.best.end
        coordinates = self._priors.coordinates(best.values, best)
        curvature = coordinates.curvature(best)
        valley = np.linalg.lstsq(curvature, np.eye(len(curvature))[place])[0]
        if not valley[place] > 0:
            return True
        move = CRITICAL * valley / np.sqrt(valley[place])
        z = coordinates.of(best.values)
        with np.errstate(all="ignore"):
            costs = [
                self._estimate.objective(coordinates.values(z + x)).cost for x in (-move, move)
            ]
        return min(costs) - best.cost > _MIN_SHARE_OF_RISE * CRITICAL**2

    def of_ratio(self, ratio: Ratio) -> Ends:
        """The linearised ends of a damping ratio."""
        spread = np.apply_along_axis(self.uncertainty.half_width, -1, ratio.log_gradient)
        # A ratio goes as a power of each parameter, which carries a wide interval over to it.
        inside = off_zero(self._values)
        powers = (ratio.log_gradient * inside)[..., None, :]
        with np.errstate(all="ignore"):
            factors = np.maximum(self.ends / inside, 0) ** powers
            wide = factors.min(axis=-2).prod(axis=-1), factors.max(axis=-2).prod(axis=-1)
            low, high = np.where(spread < _MAX_LOG_SPREAD, np.exp([-spread, spread]), wide)
            centre = np.maximum(ratio.estimate, ratio.near)
            highest = np.where(high < np.inf, centre * high, np.inf)
            return np.array([np.nan_to_num(centre * low), highest])

    def profile_of_value(self, place: int) -> Ends:
        """The profile ends of one value."""
        coordinates = self._coordinates

        def coordinate(values: Values) -> tuple[float, Values]:
            z = coordinates.of(values)
            gradient = np.zeros(len(values))
            gradient[place] = 1 / coordinates.slopes(z).scale[place]
            return z[place], gradient

        ends = np.tile(coordinates.of(self._values), (2, 1))
        ends[:, place] = self.profile(coordinate)
        return np.sort(coordinates.values(ends)[:, place])

    def profile(self, quantity: Quantity) -> Ends:
        """The profile ends of any quantity."""
        best = self._minima[0]
        gradient = quantity(best.values)[1]
        half_width = max(self.uncertainty.half_width(gradient), _MIN_HALF_WIDTH)

        # The noise that the estimate feels, as a multiple of white noise with a variance of 1.
        influence = self.uncertainty.influence(gradient)
        deviation = np.sqrt(best.unit)
        if np.isfinite(half_width) and influence.any():
            deviation = half_width / (CRITICAL * np.linalg.norm(influence))

        def z(other: Iterate) -> float:
            excess = max(other.cost - best.cost, 0)
            if other.has_failed or not excess:
                return excess
            if other.residuals is None or best.residuals is None:  # These are whitened already.
                return np.sqrt(excess) / deviation
            change = other.residuals - best.residuals
            along = self.uncertainty.half_width_along(change / np.linalg.norm(change))
            return CRITICAL * np.sqrt(excess) / along

        rise = float((CRITICAL * deviation) ** 2 + best.rounding)
        profile = Profile(self._estimate.objective, self._coordinates, self._minima, z, rise)
        return np.array([profile.end(quantity, side, half_width) for side in (-1, 1)])

    @cached_property
    def _minima(self) -> list[Iterate]:
        """The estimate's, made exact, since an optimiser of the user's may have stopped short."""
        starts = [minimum.values for minimum in self._estimate.minima]
        found = search(self._estimate.objective, self._space, starts, _POLISHING_STEPS)
        return [descent.end for descent in found.descents]

    @cached_property
    def _coordinates(self) -> Coordinates:
        return self._space.coordinates(self._minima[0].values, self._minima[0])

    @property
    def _space(self) -> Priors:
        """That of a profile. Least squares knows of the priors only where they end."""
        if self._estimate.fitted_under is None:
            return Priors.none(self._priors.low, self._priors.high)
        return self._priors
