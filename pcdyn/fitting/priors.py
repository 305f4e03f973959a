"""What is known about the free values before the data: their bounds, and their priors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from pcdyn.core.errors import InputError
from pcdyn.core.paths import select
from pcdyn.fitting.coordinates import Coordinates, Point, Shape
from pcdyn.fitting.distributions import Distributions, Prior, as_prior
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.free import Free, FreeValues
from pcdyn.fitting.objective import Iterate

Mask = Bool[np.ndarray, " values"]

# Starts cover a value that has no prior within a factor of 10, which is so far in its coordinate.
_SPREAD_WITHOUT_PRIOR = np.log(10)
# Between positive bounds, starts are even in the logarithm, and from 0 they span this ratio. A mass
# between 0 and 1 is as likely to be near 0.001 as near 0.5.
_SPREAD_FROM_ZERO = 1e4
_INSIDE = 0.05  # A start that is outside its prior moves to the nearer of this quantile and 1 − it.
# A heavy tail bends the wrong way. It counts as a Gaussian that is 10 coordinates wide.
_MIN_CURVATURE = 0.01
# Added to the cost for each value, so that it stays positive under the narrowest prior.
_COST_OFFSET = 100.0


class Penalty(NamedTuple):
    """−2 log prior in the coordinates, plus an offset, in the form of an `Iterate`."""

    cost: float
    slope: Values
    curvature: Values


@dataclass(frozen=True)
class Priors:
    """The space that a search explores.

    Attributes:
        low: The least of each value that its domain, its bounds and its prior allow.
        high: The greatest.
        is_uniform: Which values have two bounds as their only prior.
        distributions: The priors that the user gave, if any.
    """

    low: Values
    high: Values
    is_uniform: Mask
    distributions: Distributions | None = None

    @classmethod
    def none(cls, low: Values, high: Values) -> "Priors":
        """Only a domain."""
        return cls(low, high, np.zeros(len(low), bool))

    @property
    def has_prior(self) -> Mask:
        """Which values have a proper prior."""
        if self.distributions is None:
            return self.is_uniform
        return self.is_uniform | self.distributions.covers

    def coordinates(self, values: Values, at: Iterate | None = None) -> Coordinates:
        """For a search from `values`. Those with a prior are unconstrained, and always the same."""
        plain = Coordinates.around(values, self.low, self.high, at)
        if not self.has_prior.any():
            return plain

        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        cases = [~self.has_prior, has_low & has_high, has_low, has_high]
        shapes = np.select(
            cases, [Shape.SINH, Shape.NORMAL_CDF, Shape.EXP, Shape.EXP], Shape.LINEAR
        )
        lower, median, upper = self._quantiles(special.ndtr([[-1.0], [0.0], [1.0]]))
        origin = np.select(cases, [plain.origin, self.low, self.low, self.high], median)
        width = np.select(cases, [plain.width, self.high - self.low, 1, -1], (upper - lower) / 2)
        return replace(plain, shapes=shapes, origin=origin, width=width)

    def inside(self, values: Values) -> Values:
        """The values, with any that its bounds or its prior rule out moved to a likely place."""
        lower, upper = self._quantiles(np.array([[_INSIDE], [1 - _INSIDE]]))
        values = np.where(self.has_prior & (values <= self.low), lower, values)
        values = np.where(self.has_prior & (values >= self.high), upper, values)
        return np.clip(values, self.low, self.high)

    def spread(self, values: Values, count: int) -> Point:
        """Starts in a Latin hypercube over the priors, and around `values` where there are none."""
        levels = latin_hypercube(count, len(values))
        plain = Coordinates.around(values, self.low, self.high)
        centre = plain.of(values)
        lowest = np.maximum(centre - _SPREAD_WITHOUT_PRIOR, plain.box[0])
        highest = np.minimum(centre + _SPREAD_WITHOUT_PRIOR, plain.box[1])
        nearby = plain.values(lowest + levels * (highest - lowest))
        starts = np.where(self.has_prior, self._quantiles(levels), nearby)

        is_positive = self.is_uniform & (self.low >= 0)
        high = self.high[is_positive]
        low = np.where(self.low[is_positive] > 0, self.low[is_positive], high / _SPREAD_FROM_ZERO)
        starts[:, is_positive] = low * (high / low) ** levels[:, is_positive]
        return starts

    @property
    def cost_offset(self) -> float:
        """What a `Penalty` adds to −2 log prior."""
        return _COST_OFFSET * self.has_prior.sum()

    def penalty(self, values: Values, coordinates: Coordinates) -> Penalty:
        """That of the values that have a prior. Its derivatives are by the values."""
        log_density = np.zeros((3, len(values)))  # And its first two derivatives.
        if self.distributions is not None:
            log_density = self.distributions.log_density(values)
        log_density[0, self.is_uniform] = -np.log((self.high - self.low)[self.is_uniform])

        # The density of a coordinate is that of its value, times |dvalue / dz|.
        own = self.has_prior
        density, first, second = log_density[:, own]
        scale, bend, twist = (x[own] for x in coordinates.slopes(coordinates.of(values)))
        density = density + np.log(abs(scale))
        slope_in_z = first * scale + bend
        curvature_in_z = second * scale**2 + first * scale * bend + twist

        slope = np.zeros(len(values))
        curvature = np.zeros(len(values))
        slope[own] = -slope_in_z / scale
        curvature[own] = np.maximum(-curvature_in_z, _MIN_CURVATURE) / scale**2
        return Penalty(self.cost_offset - 2 * density.sum(), slope, curvature)

    def _quantiles(self, levels: Float[np.ndarray, "n #values"]) -> Point:
        """Those of each prior, and 0 where there is none."""
        levels = np.broadcast_to(levels, (len(levels), len(self.low)))
        found = np.zeros(levels.shape)
        if self.distributions is not None:
            found = self.distributions.quantiles(levels)
        low = self.low[self.is_uniform]
        high = self.high[self.is_uniform]
        found[:, self.is_uniform] = low + levels[:, self.is_uniform] * (high - low)
        return found


def latin_hypercube(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Points between 0 and 1, with one in each of `count` equal parts of every axis."""
    generator = np.random.default_rng(0)  # A fit gives the same answer each time.
    parts = np.tile(np.arange(count)[:, None], size)
    return (generator.permuted(parts, axis=0) + generator.random(parts.shape)) / count


def as_priors(free: FreeValues, priors: Any, bounds: Any) -> Priors:
    """From `fit`'s arguments. Where several patterns match a parameter, the last one holds."""
    low = free.low.copy()
    high = free.high.copy()
    is_bounded = np.zeros(len(low), bool)
    for parameter, given in _by_parameter(free, bounds, "bounds", "(0.01, 2)"):
        _narrow(low, high, parameter, *_as_bounds(parameter, given), by="bounds")
        is_bounded[parameter.places] = True

    chosen: list[Prior] = []
    for parameter, given in _by_parameter(free, priors, "priors", "dist.LogNormal(-2, 1)"):
        chosen.append(as_prior(parameter, given))
        _narrow(low, high, parameter, *chosen[-1].support, by="prior")
        is_bounded[parameter.places] = False

    is_uniform = is_bounded & np.isfinite(high - low)
    return Priors(low, high, is_uniform, Distributions(chosen, low, high) if chosen else None)


def _by_parameter(
    free: FreeValues, given: Any, argument: str, example: str
) -> Iterator[tuple[Free, Any]]:
    if given is None:
        return
    if not isinstance(given, Mapping):
        raise InputError(f'{argument} must be a dictionary by path, as in {{"*.mass": {example}}}.')
    # A tied parameter answers to its pattern, and to each of its paths.
    known = {name: one for one in free.parameters for name in (one.name, *one.paths)}
    chosen = {}
    for pattern, value in given.items():
        for name in select([pattern], known, "free parameter"):
            chosen[known[name].name] = value
    for name, value in chosen.items():
        yield known[name], value


def _as_bounds(parameter: Free, given: Any) -> tuple[np.ndarray, np.ndarray]:
    shape = parameter.places.shape
    try:
        low, high = given
        low = np.broadcast_to(np.asarray(-np.inf if low is None else low, float), shape)
        high = np.broadcast_to(np.asarray(np.inf if high is None else high, float), shape)
    except (TypeError, ValueError):
        raise InputError(
            f"The bounds of {parameter.name} must be (low, high), each a number, None or an array "
            f"of shape {shape}, not {given!r}."
        ) from None
    if not np.all(low < high):
        raise InputError(
            f"The bounds of {parameter.name} must have low below high, not {given!r}. To hold a "
            "parameter at one value, leave it out of free."
        )
    return low, high


def _narrow(low: Values, high: Values, parameter: Free, least: Any, most: Any, by: str) -> None:
    """Narrow a parameter's part of `low` and `high`, in place."""
    places = parameter.places
    before = f"{np.min(low[places]):g} to {np.max(high[places]):g}"
    low[places] = np.maximum(low[places], least)
    high[places] = np.minimum(high[places], most)
    if not np.all(low[places] < high[places]):
        raise InputError(f"{parameter.name} lies from {before}, and its {by} cannot. Change that.")
