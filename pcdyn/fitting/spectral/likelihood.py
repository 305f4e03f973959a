"""The likelihood of a warm model's recordings, with the nuisance values at their best."""

import copy
import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
from jaxtyping import Bool
from scipy import integrate

from pcdyn.fitting.descent import Descent, Status
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.objective import Channel, Iterate, Matrix, UnitNoise
from pcdyn.fitting.priors import Priors
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.projection import Readouts
from pcdyn.fitting.search import continued
from pcdyn.fitting.spectral.linearised import Linearised
from pcdyn.fitting.spectral.observed import MIN_POWER, Observed
from pcdyn.fitting.spectral.recording import Recording
from pcdyn.fitting.spectral.sensors import Sensors

_MAX_NUISANCE_STEPS = 100
_FIRST_NOISE = 0.01  # The share of the data's variance at which the search for the noise starts.
# A share of a curvature that is below this is only rounding, and the data say nothing there.
_MIN_INFORMATION = 1e-11
_REACH_IN_ERRORS = 8  # The integral over a noise's variance ends so far from its estimate.
_QUADRATURE_NODES = 200
_TINY = 1e-300


class SpectralLikelihood:
    """A `Cost`: the data less the response are stationary noise with the model's spectrum.

    Args:
        known: The standard deviation of the measurement noise, for the signals where it is known.
        margin: The least number of places between the ends of a recording on its circle.
    """

    kind = "spectrum"

    def __init__(
        self, experiment: Experiment, problem: Problem, known: Mapping[str, float], margin: int
    ) -> None:
        self.problem = problem
        self._count = len(experiment.free.start)
        self.sensors = Sensors(problem, self._count, known)
        self.recordings = [
            Recording(condition, recorder, self.sensors.scales, margin)
            for condition, recorder in zip(experiment.conditions, problem.recorders, strict=True)
        ]
        self._linearised = [Linearised(recorder) for recorder in problem.recorders]
        self._samples = sum(signal.data.size for signal in problem.signals)

        # Each search for the nuisance values starts from those of the best point so far.
        self._anchor: Iterate | None = None
        self._is_anchored = False

    def __call__(self, values: Values) -> Iterate:
        joint = self._at_best_nuisances(values)
        if joint.has_failed:
            return Iterate.failure(values)
        if not self._is_anchored and (self._anchor is None or joint.cost < self._anchor.cost):
            self._anchor = joint
        return self._profiled(joint, ~self._is_held_at_zero(joint))

    def anchored_at(self, values: Values) -> Self:
        """A copy for the estimate `values`, whose answers depend on no earlier call."""
        anchored = copy.copy(self)
        anchored._anchor = self._at_best_nuisances(values)
        anchored._is_anchored = True
        return anchored

    def observed(self, values: Values) -> list[Observed] | None:
        """Each condition under the model at these values, or None if that has no spectrum."""
        return self._observed(values)[0]

    def failure(self, values: Values) -> Exception | None:
        """Why the model has no spectrum at these values, if it has none."""
        pairs = zip(self._linearised, self.problem.places, strict=True)
        failures = (linearised(values[places]).failure() for linearised, places in pairs)
        return next(filter(None, failures), None)

    def channels(self, values: Values) -> list[Channel]:
        """Unit noise, with a Jacobian that holds the information left by the nuisance values."""
        # A noise that is estimated as 0 may still be above it, so the intervals allow for it.
        everything = np.ones_like(self.sensors.is_variance)
        curvature = self._profiled(self._at_best_nuisances(values), everything).curvature
        lengths = _lengths(curvature)
        sizes, axes = np.linalg.eigh(curvature / np.outer(lengths, lengths))
        roots = np.sqrt(np.where(sizes > _MIN_INFORMATION, sizes, 0))
        jacobian = np.sqrt(np.diag(curvature))[:, None] * axes * roots
        return [Channel(np.ones(len(values)), jacobian, UnitNoise())]

    def log_likelihood(self, values: Values) -> float:
        """With the measurement noise and the readouts at their best values."""
        return self._log_constant - self(values).cost / 2

    @property
    def log_normaliser(self) -> float:
        """The log of the data's density, less −cost / 2, with the nuisances integrated out."""
        joint = self._anchor
        assert self._is_anchored and joint is not None
        total = self._log_constant
        for signal in self.problem.signals:
            gain, offset, noise = self.sensors.of(signal.name, signal.pieces[0].condition)
            if noise is not None:
                total += _log_noise_factor(joint, noise)
            if signal.has_readout:
                # Both priors are Gaussians about the estimate, as wide as the data vary.
                widths = np.array([joint.values[gain], self.sensors.scales[signal.name]])
                places = np.array([gain, offset])
                curvature = joint.curvature[np.ix_(places, places)]
                narrowing = np.eye(2) + np.outer(widths, widths) * curvature
                total -= np.linalg.slogdet(narrowing).logabsdet / 2
        return float(total)

    def readouts(self, values: Values) -> list[Readouts]:
        """Each signal's."""
        found = []
        settings = self._best_settings(values)
        for signal in self.problem.signals:
            weight, baseline, _ = settings[signal.name] if signal.has_readout else (1.0, 0.0, 0.0)
            found.append(Readouts(np.array([[weight]]), np.array([baseline])))
        return found

    def measurement_noise(self, values: Values) -> dict[str, float]:
        """Its standard deviation in each signal, before any filter."""
        return {
            name: self.sensors.scales[name] * float(np.sqrt(variance))
            for name, (_, _, variance) in self._best_settings(values).items()
        }

    def with_first_nuisances(self, values: Values, observed: list[Observed]) -> Values:
        """The values and a guess at the others, with each readout as large as its data."""
        joint = np.concatenate([values, np.where(self.sensors.is_variance, _FIRST_NOISE, 0.0)])
        for signal in self.problem.signals:
            if signal.has_readout:
                own = observed[signal.pieces[0].condition]
                channel = own.recording.names.index(signal.name)
                moments = own.moments(joint)
                variance = (moments.response_variance + moments.fluctuation)[channel]
                size = self.sensors.scales[signal.name] / np.sqrt(variance + _TINY)
                weight = -size if moments.covariance[channel] < 0 else size
                gain, offset, _ = self.sensors.of(signal.name, own.number)
                joint[gain] = weight
                joint[offset] = (moments.data_mean - weight * moments.response_mean)[channel]
        return joint

    def _best_settings(self, values: Values) -> dict[str, tuple[float, float, float]]:
        joint = self._at_best_nuisances(values).values
        return {
            signal.name: self.sensors.settings(signal.name, signal.pieces[0].condition, joint)
            for signal in self.problem.signals
        }

    @property
    def _log_constant(self) -> float:
        """The log likelihood at a cost of 0."""
        scales = self.sensors.scales
        log_scales = sum(x.data.size * np.log(scales[x.name]) for x in self.problem.signals)
        return float(-self._samples * np.log(2 * np.pi * MIN_POWER) / 2 - log_scales)

    def _observed(self, values: Values) -> tuple[list[Observed] | None, float]:
        """With the evaluators' effort."""
        places = self.problem.places
        expansions = [x(values[own]) for x, own in zip(self._linearised, places, strict=True)]
        if any(expansion.failure() for expansion in expansions):
            return None, np.inf
        responses = self.problem.responses(values)
        effort = max(response.effort for response in responses)
        if not np.isfinite(effort):
            return None, np.inf

        each = zip(places, self.recordings, responses, expansions, strict=True)
        observed = [
            Observed(number, own, recording, self.sensors, response, expansion)
            for number, (own, recording, response, expansion) in enumerate(each)
        ]
        return observed, effort

    def _at_best_nuisances(self, values: Values) -> Iterate:
        """The deviance by all values, of which the fit's own come first."""
        if self._anchor is not None and np.array_equal(values, self._anchor.values[: self._count]):
            return self._anchor
        observed, effort = self._observed(values)
        if observed is None:
            return Iterate.failure(values)

        nuisances = np.zeros(0)
        if len(self.sensors.is_variance):
            cost = functools.partial(self._deviance, observed, values)
            starts = [self.with_first_nuisances(values, observed)]
            starts += [] if self._anchor is None else [self._anchor.values]
            firsts = [cost(start[self._count :]) for start in starts]
            first = min(firsts, key=lambda each: np.inf if each.has_failed else each.cost)
            if first.has_failed:
                return Iterate.failure(values)
            low = np.where(self.sensors.is_variance, 0, -np.inf)
            domain = Priors.none(low, np.full(len(low), np.inf))
            descent = Descent(first, Status.OUT_OF_STEPS)
            nuisances = continued(cost, domain, descent, _MAX_NUISANCE_STEPS).end.values

        joint = np.concatenate([values, nuisances])
        return self._deviance(observed, np.zeros(0), joint)._replace(effort=effort)

    def _deviance(self, observed: list[Observed], fixed: Values, moving: Values) -> Iterate:
        """As a function of the last values. It is 0 for no residuals and the least power."""
        values = np.concatenate([fixed, moving])
        cost = -self._samples * np.log(MIN_POWER)
        slope = np.zeros(len(moving))
        curvature = np.zeros((len(moving), len(moving)))
        try:
            for condition in observed:
                for places, part in condition.deviances(values, len(fixed)):
                    own = places - len(fixed)
                    cost += part.cost
                    slope[own] += part.slope
                    curvature[np.ix_(own, own)] += part.curvature
        except np.linalg.LinAlgError:
            return Iterate.failure(moving)
        return Iterate(moving, max(cost, 0.0), slope, curvature)

    def _is_held_at_zero(self, joint: Iterate) -> Bool[np.ndarray, " nuisances"]:
        """Which nuisance values are variances that would go below 0 if they could."""
        pushes_through = joint.slope >= joint.values * np.diag(joint.curvature)
        return self.sensors.is_variance & pushes_through[self._count :]

    def _profiled(self, joint: Iterate, follows: Bool[np.ndarray, " nuisances"]) -> Iterate:
        """By the fit's own values, where these nuisance values follow them by Newton's step."""
        own = slice(self._count)
        others = self._count + np.flatnonzero(follows)
        inverse = _pseudoinverse(joint.curvature[np.ix_(others, others)])
        coupling = joint.curvature[own, others]
        slope = joint.slope[own] - coupling @ inverse @ joint.slope[others]
        curvature = joint.curvature[own, own] - coupling @ inverse @ coupling.T

        # A readout's weight can take over all that a temperature does.
        is_felt = np.diag(curvature) > _MIN_INFORMATION * np.diag(joint.curvature)[own]
        curvature = curvature * np.outer(is_felt, is_felt)
        # What rounding leaves below 0 would make the curvature indefinite.
        lengths = np.outer(_lengths(curvature), _lengths(curvature))
        sizes, axes = np.linalg.eigh(curvature / lengths)
        curvature = (axes * sizes.clip(0)) @ axes.T * lengths * np.outer(is_felt, is_felt)
        return joint._replace(values=joint.values[own], slope=slope * is_felt, curvature=curvature)


def _lengths(curvature: Matrix) -> Values:
    diagonal = np.diag(curvature)
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))


def _pseudoinverse(curvature: Matrix) -> Matrix:
    """It does not depend on the values' units."""
    lengths = np.outer(_lengths(curvature), _lengths(curvature))
    return np.linalg.pinv(curvature / lengths, _MIN_INFORMATION, hermitian=True) / lengths


def _log_noise_factor(joint: Iterate, place: int) -> float:
    """What integrating over a noise adds to the log evidence.

    Its standard deviation is uniform from 0 to the data's. The likelihood is Gaussian in its
    variance, which often has its estimate at 0, where Laplace's method would not hold.
    """
    variance = joint.values[place]
    curvature = joint.curvature[place, place]
    reach = _REACH_IN_ERRORS / np.sqrt(curvature + _TINY)
    ends = np.sqrt([max(variance - reach, 0), variance + min(reach, 1)])
    deviations = np.linspace(ends[0], ends[1], _QUADRATURE_NODES)
    steps = deviations**2 - variance
    density = np.exp(-joint.slope[place] * steps - curvature * steps**2 / 2)
    return float(np.log(integrate.trapezoid(density, deviations)))
