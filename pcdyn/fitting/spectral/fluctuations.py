"""When a fit uses a spectrum, and how it sets out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput, Constant, is_term
from pcdyn.core.model_input import complete_input
from pcdyn.fitting.evaluator import Response, Values
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.spectral.likelihood import SpectralLikelihood
from pcdyn.fitting.spectral.linearised import Settled

# A change in a response below this share of the data's standard deviation is a solver's error.
_MIN_EFFECT = 1e-6

# The ends of a recording are kept apart until the model's autocorrelation has fallen to this.
_MAX_CORRELATION = 0.05
_MIN_MARGIN = 64
_MAX_MARGIN = 512  # The work grows as the cube of the margin times the channels,
_MAX_MARGIN_VALUES = 1024  # so that product has a limit too.


@dataclass(frozen=True)
class Fluctuations:
    """The part of a fit's method that explains the residuals by the model's temperature.

    Attributes:
        margin: The least number of places between the ends of a recording on its circle.
    """

    experiment: Experiment
    margin: int = _MIN_MARGIN

    @classmethod
    def if_needed(cls, experiment: Experiment, problem: Problem) -> "Fluctuations | None":
        """They are if a temperature is free, or if nothing that is free moves the response."""
        if not experiment.is_warm:
            return None
        if not (experiment.temperature_places.size or _is_uninformative(experiment, problem)):
            return None
        if experiment.weights:
            raise InputError("A spectrum weighs each signal by its noise. Leave out weights.")
        return cls(experiment)

    def likelihood(self, problem: Problem, known: Mapping[str, float]) -> SpectralLikelihood:
        """With the measurement noise that is `known`."""
        return SpectralLikelihood(self.experiment, problem, known, self.margin)

    def beginnings(self, problem: Problem, values: Values) -> list[Problem]:
        """The problem for each way in which its recordings may have begun.

        Under a constant input, the model may have been at its equilibrium all along, or may have
        set out from its initial state as a run does.
        """
        is_constant = [_is_constant(self.experiment, x.inputs) for x in self.experiment.conditions]
        if self.experiment.options.get("state") is not None or not any(is_constant):
            return [problem]
        pairs = zip(problem.recorders, is_constant, strict=True)
        recorders = [Settled.given_to(x) if settles else x for x, settles in pairs]
        settled = replace(problem, recorders=recorders)

        responses = problem.responses(values)
        each = zip(responses, is_constant, strict=False)  # They stop at a failure.
        is_same = all(_is_flat(problem, response) for response, settles in each if settles)
        return [settled] if is_same else [settled, problem]

    def scaled(self, likelihood: SpectralLikelihood, start: Values) -> Values:
        """The start with fluctuations as large as the residuals, since data can be in any unit.

        Far smaller ones would be lost under the measurement noise, and have no gradient.
        """
        temperatures = self.experiment.temperature_places
        start = start.copy()
        start[temperatures] = np.where(start[temperatures] > 0, start[temperatures], 1)
        observed = likelihood.observed(start)
        if observed is None:
            return start

        joint = likelihood.with_first_nuisances(start, observed)
        ratios = []
        for condition in observed:
            moments = condition.moments(joint)
            for channel, name in enumerate(condition.recording.names):
                sensor = likelihood.sensors.of(name, condition.number)
                gain = likelihood.sensors.settings(name, condition.number, joint)[0]
                fluctuation = gain**2 * moments.fluctuation[channel]
                if name in self.experiment.readouts or not fluctuation > 0:
                    continue
                ratios.append(moments.unexplained[channel] / fluctuation)

                is_at_rest = moments.response_variance[channel] < _MIN_EFFECT**2 * fluctuation
                if is_at_rest and sensor.gain is not None and not temperatures.size:
                    start[sensor.gain] = gain * np.sqrt(ratios[-1])
                    if sensor.offset is not None:
                        level = start[sensor.gain] * moments.response_mean[channel]
                        start[sensor.offset] = moments.data_mean[channel] - level
        if ratios and np.median(ratios) > 0:
            start[temperatures] *= np.median(ratios)
        return start

    def widened(self, likelihood: SpectralLikelihood, values: Values) -> "Fluctuations | None":
        """With a wider margin, if the model at these values remembers for longer than this one."""
        memory = 0
        for condition in likelihood.observed(values) or []:
            power = condition.spectrum.powers(4 * _MAX_MARGIN)
            limit = min(_MAX_MARGIN, _MAX_MARGIN_VALUES // power.shape[1])
            covariance = np.fft.irfft(power, axis=0)[: 2 * _MAX_MARGIN]
            is_correlated = (abs(covariance) > _MAX_CORRELATION * covariance[0]).any(axis=1)
            longest_lag = np.flatnonzero(is_correlated).max(initial=1)
            # Powers of two keep a fit from being repeated for a few more places.
            memory = max(memory, min(2 ** int(np.ceil(np.log2(longest_lag))), limit))
        return replace(self, margin=memory) if memory > self.margin else None


def _is_constant(experiment: Experiment, inputs: AbstractInput) -> bool:
    terms = jax.tree.leaves(complete_input(experiment.model, inputs), is_leaf=is_term)
    return all(isinstance(term, Constant) for term in terms)


def _is_flat(problem: Problem, response: Response) -> bool:
    """Whether neither a response nor its derivatives change in time."""
    return np.isfinite(response.effort) and all(
        np.ptp(response.signals[signal.name], axis=-1).max() <= _MIN_EFFECT * signal.data.std()
        for signal in problem.signals
        if signal.name in response.signals
    )


def _is_uninformative(experiment: Experiment, problem: Problem) -> bool:
    """Whether the model has free parameters, and its response depends on none of them."""
    start = experiment.free.start
    if not any(free.is_of_model for free in experiment.free.parameters):
        return False
    sizes = np.where(start == 0, 1, abs(start))
    for response, places in zip(problem.responses(start), problem.places, strict=False):
        if not np.isfinite(response.effort):
            return False
        for rows in response.signals.values():
            # The data may be in another unit, so the yardstick is the response's own size.
            effects = sizes[places] * abs(rows[1:]).max(axis=(1, 2))
            if effects.max() > _MIN_EFFECT * abs(rows[0]).max():
                return False
    return True
