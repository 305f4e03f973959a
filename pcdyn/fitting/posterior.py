"""A likelihood with priors, and the model's evidence by Laplace's method."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from pcdyn.fitting.coordinates import Coordinates, Point
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Channel, Cost, Iterate, Matrix, WhiteNoise
from pcdyn.fitting.priors import Priors, latin_hypercube

_NEGLIGIBLE_COST = 20.0  # A mode that is higher by so much adds nothing to the evidence.
# Laplace's approximation is corrected by so many more runs, if enough of them count.
_POINTS = 128
_MIN_EFFECTIVE_POINTS = 32
_HOPELESS_SHARE = 0.15  # If under this share of the points so far count, the rest are not run.
_WIDENING = 0.5  # For one value. With more, a widening wastes more of the points.


@dataclass(frozen=True)
class Posterior:
    """−2 log of the posterior's density in the priors' coordinates, up to a constant.

    A value that has no prior counts as flat.
    """

    likelihood: Cost
    priors: Priors

    def __call__(self, values: Values) -> Iterate:
        with np.errstate(all="ignore"):  # A value on its bound has no density.
            cost, slope, curvature = self.priors.penalty(values, self._coordinates)
        if not np.isfinite(cost):
            return Iterate.failure(values)
        return self.likelihood(values).plus(cost, slope, np.diag(curvature))

    def prior_channel(self, values: Values, sd: float = 1.0) -> Channel:
        """The priors as if they were more data: one measurement of each value, with this noise."""
        curvature = self.priors.penalty(values, self._coordinates).curvature
        return Channel(np.zeros(len(values)), sd * np.diag(np.sqrt(curvature)), WhiteNoise(sd))

    def axes(self, mode: Iterate) -> Matrix:
        """A root of the covariance that Laplace's method gives the coordinates at a mode."""
        # Curvatures can differ by more than float64 spans, so each coordinate is scaled first.
        curvature = self._coordinates.curvature(mode)
        widths = np.diag(curvature) ** -0.5
        eigenvalues, vectors = np.linalg.eigh(widths[:, None] * curvature * widths)
        eigenvalues = np.maximum(eigenvalues, np.finfo(float).eps * eigenvalues[-1])
        return widths[:, None] * (vectors / np.sqrt(eigenvalues)) @ vectors.T

    def log_volume(self, modes: list[Iterate]) -> float:
        """The log of ∫ exp(−deviance / 2) × prior, with a Gaussian at each of these modes."""
        least_cost = min(mode.cost for mode in modes)
        modes = [mode for mode in modes if mode.cost < least_cost + _NEGLIGIBLE_COST]
        gaussians = [self._gaussian(mode) for mode in modes]
        logs = [one.log_volume + self._log_correction(one, gaussians) for one in gaussians]
        return float(np.logaddexp.reduce(logs) + self.priors.cost_offset / 2)

    def log_gaussian_volume(self, mode: Iterate) -> float:
        """The same for one mode, without any correction."""
        return self._gaussian(mode).log_volume + self.priors.cost_offset / 2

    def _gaussian(self, mode: Iterate) -> "_Gaussian":
        return _Gaussian(self._coordinates.of(mode.values), self.axes(mode), mode.cost)

    def _log_correction(self, gaussian: "_Gaussian", gaussians: list["_Gaussian"]) -> float:
        """The posterior's volume over that of the Gaussians, by importance sampling around one.

        On a long curved ridge few points land, and they would miss more than the Gaussian does. So
        there is then no correction.
        """
        size = len(gaussian.mean)
        half = special.ndtri(latin_hypercube(_POINTS // 2, size))
        # The points spread wider than the Gaussian, so that they reach a heavier tail.
        widening = 1 + _WIDENING / np.sqrt(size)
        offsets = widening * np.vstack([half, -half])
        points = gaussian.mean + offsets @ gaussian.axes.T
        of_gaussian = special.softmax(-np.sum(offsets**2, axis=1) * (1 - widening**-2) / 2)

        weights = np.zeros(_POINTS)
        effective_points = 0.0
        with np.errstate(all="ignore"):
            log_mixture = np.logaddexp.reduce([one.log_density(points) for one in gaussians])
            for count, values in enumerate(self._coordinates.values(points)):
                cost = np.nan_to_num(self(values).cost, nan=np.inf)
                weights[count] = of_gaussian[count] * np.exp(-cost / 2 - log_mixture[count])
                effective_points = weights.sum() ** 2 / np.sum(weights**2)
                is_hopeless = not effective_points >= _HOPELESS_SHARE * count
                if is_hopeless and count >= _MIN_EFFECTIVE_POINTS:
                    return 0.0
        return float(np.log(weights.sum())) if effective_points >= _MIN_EFFECTIVE_POINTS else 0.0

    @cached_property
    def _coordinates(self) -> Coordinates:
        """Only those of the values with priors are used, and they depend on no starting point."""
        return self.priors.coordinates(self.priors.inside(np.zeros(len(self.priors.low))))


class _Gaussian(NamedTuple):
    """exp(−cost / 2) at its mean, falling as a unit Gaussian along its axes."""

    mean: Values
    axes: Matrix
    cost: float

    @property
    def log_volume(self) -> float:
        return np.linalg.slogdet(np.sqrt(2 * np.pi) * self.axes).logabsdet - self.cost / 2

    def log_density(self, points: Point) -> Float[np.ndarray, " points"]:
        offsets = np.linalg.solve(self.axes, (points - self.mean).T)
        return -(self.cost + np.sum(offsets**2, axis=0)) / 2
