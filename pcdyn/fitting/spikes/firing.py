"""How well a cell's hazard or threshold accounts for the spikes that were imposed on it."""

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from pcdyn.fitting.evaluator import Rows
from pcdyn.fitting.noise.confidence import CRITICAL, LEVEL
from pcdyn.fitting.objective import Channel, Direction, Iterate, UnitNoise
from pcdyn.fitting.spikes.trains import Spikes

# No spike is less likely than this, so one where the hazard is 0 does not end a search.
_MIN_EXPECTED = 1e-300
# In mV. Without it, a threshold that met a lone spike exactly would have an infinite likelihood.
_MIN_SCATTER = 0.01


class Score(NamedTuple):
    """−2 log likelihood, and residuals whose sum of squares has the same slope and curvature."""

    deviance: float
    channel: Channel


def with_scores(iterate: Iterate, scores: Sequence[Score]) -> Iterate:
    """An objective whose unit is that of a deviance, with these added."""
    for deviance, (residuals, jacobian, _) in scores:
        iterate = iterate.plus(deviance, -jacobian @ residuals, jacobian @ jacobian.T)
    return iterate._replace(unit=1.0, residuals=None) if scores else iterate


@dataclass(frozen=True)
class AbstractFiring(abc.ABC):
    """One population's spikes, beside a recording of what would make it fire.

    Attributes:
        name: That of the population.
        spikes: Those of each condition.
    """

    variable: ClassVar[str]
    is_likelihood: ClassVar[bool]
    """Whether its score is that of the spikes themselves, and so comparable between models."""

    name: str
    spikes: list[Spikes]

    @property
    def path(self) -> str:
        """That of the recording, which is needed at every step."""
        return f"{self.name}.{self.variable}"

    @cached_property
    def rasters(self) -> list[Bool[np.ndarray, "neurons steps"]]:
        """In each condition, who fired in the steps that were watched, which are the last ones."""
        return [
            own.trains[self.name].raster(own.clock.first_watched, own.clock.end)
            for own in self.spikes
        ]

    @property
    def count(self) -> int:
        """The number of spikes that are scored."""
        return sum(int(raster.sum()) for raster in self.rasters)

    @abc.abstractmethod
    def score(self, rows: list[Rows]) -> Score:
        """From the recording in each condition, with its derivatives by all of the fit's values."""


@dataclass(frozen=True)
class Hazard(AbstractFiring):
    """The likelihood of a spike, or of none, in each step."""

    variable: ClassVar[str] = "hazard"
    is_likelihood: ClassVar[bool] = True

    def score(self, rows: list[Rows]) -> Score:
        pairs = zip(rows, self.rasters, strict=True)
        watched = [own[..., -raster.shape[1] :].reshape(len(own), -1) for own, raster in pairs]
        hazards = np.concatenate(watched, axis=1)
        fired = self._fired
        dt = self.spikes[0].clock.dt
        expected = np.maximum(dt * hazards[0], _MIN_EXPECTED)

        # The log likelihood is concave in the log of the hazard. These are its slope and minus its
        # curvature by that, first for silence, whose log likelihood is −expected.
        slopes = -expected
        curvatures = expected.copy()
        at_spikes = expected[fired]
        chances = -np.expm1(-at_spikes)
        slopes[fired] = at_spikes * np.exp(-at_spikes) / chances
        # The second term is the limit of the first, which rounding spoils for an unlikely spike.
        curvatures[fired] = slopes[fired] * np.maximum(at_spikes / chances - 1, at_spikes / 2)

        deviance = 2 * (expected[~fired].sum() - np.log(chances).sum())
        roots = np.sqrt(np.maximum(curvatures, _MIN_EXPECTED))
        jacobian = hazards[1:] * (dt * roots / expected)
        return Score(float(deviance), Channel(slopes / roots, jacobian, UnitNoise()))

    def bits_per_spike(self, score: Score) -> float:
        """The gain in log likelihood over a constant hazard, for each spike."""
        chance = self._fired.mean()
        entropy = self._fired.size * (special.entr(chance) + special.entr(1 - chance))
        return float((entropy - score.deviance / 2) / (self.count * np.log(2)))

    @cached_property
    def _fired(self) -> Bool[np.ndarray, " steps"]:
        return np.concatenate([raster.ravel() for raster in self.rasters])


@dataclass(frozen=True)
class Onsets(AbstractFiring):
    """How far from a hard threshold each spike began. That scatters about 0, by an unknown amount.

    Attributes:
        fitted_values: How many values rest on these spikes alone.
    """

    variable: ClassVar[str] = "above_threshold"
    is_likelihood: ClassVar[bool] = False

    fitted_values: int = 1

    def score(self, rows: list[Rows]) -> Score:
        pairs = [_around_spikes(*pair) for pair in zip(rows, self.rasters, strict=True)]
        before, after = np.concatenate(pairs, axis=-1)
        # On average, a cell crosses its threshold in the middle of the step in which it fires.
        excess = (before + after) / 2
        squares = excess[0] @ excess[0]
        count = self.count
        deviance = count * np.log1p(squares / (count * _MIN_SCATTER**2))

        scatter = np.sqrt(squares / count + _MIN_SCATTER**2)
        freedom = max(count - self.fitted_values, 1)
        # However well they agree, crossings are known only to within their steps.
        of_steps = np.mean((after[0] - before[0]) ** 2) / 12
        noise = _StudentNoise(np.sqrt(max(squares / freedom, of_steps)) / scatter, freedom)
        return Score(float(deviance), Channel(-excess[0] / scatter, excess[1:] / scatter, noise))


def firing_of(circuit: Any, spikes: list[Spikes], signals: Collection[str]) -> list[AbstractFiring]:
    """What can be scored in a fit. A threshold is placed on a potential, so it needs that too."""
    found: list[AbstractFiring] = []
    for name in spikes[0].trains if spikes else ():
        onsets = Onsets(name, spikes)
        if circuit.parts[name].has_hazard:
            found.append(Hazard(name, spikes))
        elif f"{name}.v" in signals and onsets.count:
            found.append(onsets)
    return found


def _around_spikes(
    rows: Rows, raster: Bool[np.ndarray, "neurons steps"]
) -> Float[np.ndarray, "2 1+values spikes"]:
    """A recording at the start and at the end of each step that has a spike."""
    neurons, steps = np.nonzero(raster)
    ends = steps + rows.shape[-1] - raster.shape[1]
    starts = np.maximum(ends - 1, 1)  # Before the first step, nothing has been recorded.
    return np.array([rows[:, neurons, starts], rows[:, neurons, ends]])


class _StudentNoise(NamedTuple):
    """White `Noise`, whose standard deviation was estimated with so many degrees of freedom."""

    deviation: float
    freedom: int

    def half_width(self, direction: Direction) -> float:
        return self._half_width_of_one * float(np.linalg.norm(direction))

    def covariance(self, rows: Float[np.ndarray, "k n"]) -> Float[np.ndarray, "k k"]:
        return (self._half_width_of_one / CRITICAL) ** 2 * rows @ rows.T

    @property
    def _half_width_of_one(self) -> float:
        return float(self.deviation * special.stdtrit(self.freedom, (1 + LEVEL) / 2))
