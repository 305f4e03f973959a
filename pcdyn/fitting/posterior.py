"""A likelihood with priors, and the model's evidence by Laplace's method."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Channel, Cost, Iterate, UnitNoise
from pcdyn.fitting.priors import Priors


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

    def prior_channel(self, values: Values) -> Channel:
        """The priors as if they were more data: one measurement of each value."""
        curvature = self.priors.penalty(values, self._coordinates).curvature
        return Channel(np.zeros(len(values)), np.diag(np.sqrt(curvature)), UnitNoise())

    def log_volume(self, modes: list[Iterate]) -> float:
        """The log of ∫ exp(−deviance / 2) × prior, with a Gaussian at each of these modes."""
        logs = []
        for mode in modes:
            curvature = self._coordinates.curvature(mode)
            log_width = -np.linalg.slogdet(curvature / (2 * np.pi)).logabsdet / 2
            logs.append(log_width - (mode.cost - self.priors.cost_offset) / 2)
        return float(special.logsumexp(logs))  # pyright: ignore[reportArgumentType]

    @cached_property
    def _coordinates(self) -> Coordinates:
        """Only those of the values with priors are used, and they depend on no starting point."""
        return self.priors.coordinates(self.priors.inside(np.zeros(len(self.priors.low))))
