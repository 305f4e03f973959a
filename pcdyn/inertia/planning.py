"""The search for a stimulus under which two fitted models differ most, by gradient."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.fft import dct
from jaxtyping import Array, Float, Int
from scipy import fft, optimize

from pcdyn.fitting.filters import Filters
from pcdyn.fitting.noise.cosines import TINY, Series
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.motion import Readout, motions
from pcdyn.inertia.protocol import ROUNDING, Protocol
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.search import by_cost, search

_MAX_SAMPLES = 16_384
_ROUNDS = 3  # The stimulus and the wrong models are improved in turn, so many times.
_MAX_ITERATIONS = 100
# The stimulus changes at most so many times within the fits' time scale, as apparatus can.
_CHANGES_PER_TIME_SCALE = 4
_FIRST_SPREAD = 0.1  # It starts as noise of this size, in the middle of its range.
_RIDGE = 1e-7  # Keeps the wrong model's tangents, of length 1, from being dependent.


class Trial(NamedTuple):
    """A stimulus, and for each model as the truth, the other's best fit and its deviance."""

    stimulus: Series
    deviances: list[float]
    wrong_fits: list[Candidate]


class _Linearised(NamedTuple):
    """A fit's response to a step and its derivatives, and the gains of its readout."""

    steps: Float[np.ndarray, "rows 2 times"]
    gains: Float[np.ndarray, " terms"]


class _Spectra(NamedTuple):
    """For each cosine, the noise's power, and the share of the response that the filters pass."""

    noise: Series
    passed: Series


class Planner:
    """Plans a recording like that to which two models were fitted.

    Attributes:
        protocol: Even times that span the recording, with its widest stimulus.
    """

    def __init__(self, first: Candidate, second: Candidate) -> None:
        self._truths = [first, second]
        recording = first.objective.recording
        given = recording.protocol
        self._range = given.stimulus.min(), given.stimulus.max()

        width = np.ceil(given.ticks[-1] / _MAX_SAMPLES)
        ticks = np.arange(int(given.ticks[-1] / width) + 1.0)
        widest = given.stimulus[np.ptp(given.stimulus, axis=1).argmax()]
        stimulus = widest[np.searchsorted(given.ticks, width * ticks + ROUNDING) - 1]
        self.protocol: Protocol = replace(
            given,
            ticks=ticks,
            stimulus=stimulus[None],
            places=ticks.astype(int),
            interval=given.interval * width,
            is_even=True,
            filters=replace(given.filters, decimated=False),
        )

        # A new sample stands for `width` old ones, each the mean of some trials.
        noise = by_cost(self._truths)[0].noise
        power = noise.power(ticks / len(ticks) / width) / (width * recording.weight.mean())
        self._spectra = _Spectra(power, self._passed())

    def recorded_and_best(self) -> tuple[Trial, Trial]:
        """The stimulus that was recorded, and the best that was found, which may be the same."""
        recorded = self._tried(self.protocol.stimulus[0])
        blocks = self._blocks()
        rest = recorded.stimulus[0]
        bounds = [(rest, rest)] + [self._range] * blocks[-1]
        spread = np.random.default_rng(0).normal(0, _FIRST_SPREAD, len(bounds))
        levels = np.mean(bounds, axis=1) + spread

        trials = [recorded]
        wrong_fits = self._truths[::-1]
        for _ in range(_ROUNDS):
            levels = self._improved(levels, blocks, bounds, wrong_fits)
            trials.append(self._tried(levels[blocks]))
            wrong_fits = trials[-1].wrong_fits
        return recorded, max(trials, key=lambda trial: np.prod(trial.deviances))

    def _passed(self) -> Series:
        """The filters' gain at each cosine, from their response to an impulse."""
        count = len(self.protocol.ticks)
        acquisition = self.protocol.acquisition
        impulse = 1.0 * (np.arange(len(acquisition.times)) == count // 2)
        return abs(np.fft.rfft(acquisition.sampled(impulse, self.protocol.filters), 2 * count))[:-1]

    def _blocks(self) -> Int[np.ndarray, " times"]:
        """Which of the stimulus's levels each time has. Until the onset it is the first."""
        recorded = self.protocol.stimulus[0]
        onset = np.argmax(recorded != recorded[0])
        time_scale = self._truths[0].details.time_scale / self.protocol.interval
        hold = max(int(time_scale / _CHANGES_PER_TIME_SCALE), 1)
        places = self.protocol.places
        return np.where(places < onset, 0, 1 + (places - onset) // hold)

    def _tried(self, stimulus: Series) -> Trial:
        """Fit each model, from scratch, to the other's response without noise."""
        protocol = replace(self.protocol, stimulus=stimulus[None])
        wrong_fits = []
        deviances = []
        for truth, other in zip(self._truths, self._truths[::-1], strict=True):
            (curve,) = truth.response_to(protocol)
            clean = Recording(protocol, protocol.places, curve - curve.mean(), np.ones(len(curve)))
            wrong_fits.append(search(replace(other.objective, recording=clean))[0])
            misfit = fft.dct(wrong_fits[-1].residuals, norm="ortho")
            deviances.append(float(_deviance(misfit, self._spectra.noise)))
        return Trial(stimulus, deviances, wrong_fits)

    def _improved(
        self, levels: Series, blocks: np.ndarray, bounds: list[Any], wrong_fits: list[Candidate]
    ) -> Series:
        pairs = [
            (self._linearised(truth), self._linearised(wrong))
            for truth, wrong in zip(self._truths, wrong_fits, strict=True)
        ]
        readout = Readout(self._truths[0].objective.readout.kind)

        def with_gradient(levels: Series) -> Any:
            return jax.device_get(_closeness(levels, blocks, pairs, self._spectra, readout))

        with jax.enable_x64():
            options = {"maxiter": _MAX_ITERATIONS}
            found = optimize.minimize(
                with_gradient, levels, jac=True, bounds=bounds, options=options
            )
        return found.x

    def _linearised(self, fit: Candidate) -> _Linearised:
        # The first time is at rest, so the step comes at the second.
        ticks = np.arange(len(self.protocol.ticks) + 1.0)
        step = Protocol(
            ticks,
            1.0 * (ticks[None] > 0),
            ticks.astype(int),
            self.protocol.interval,
            True,
            Filters(),
        )
        (motion,) = motions(fit.objective.rival, step)
        signals = motion(fit.point).signals
        steps = np.concatenate([signals["state"], signals["velocity"]], axis=1)
        return _Linearised(steps[..., 1:], fit.details.gains[1:])


def _deviance(misfit: Any, power: Any) -> Any:
    """The squared z-score that a misfit would get, from its cosine transform."""
    return (misfit @ misfit) ** 2 / (misfit**2 @ power + TINY)


@functools.partial(jax.jit, static_argnums=4)
@jax.value_and_grad
def _closeness(
    levels: Array,
    blocks: Array,
    pairs: list[tuple[_Linearised, _Linearised]],
    spectra: _Spectra,
    readout: Readout,
) -> Array:
    """−log of both deviances, where the wrong model is fitted again along its tangents."""
    count = len(blocks)
    jumps = jnp.fft.rfft(jnp.diff(levels[blocks], prepend=levels[0]), 2 * count)

    def cosines(steps: Any) -> Float[Array, "terms rows cosines"]:
        motion = jnp.fft.irfft(jnp.fft.rfft(steps, 2 * count) * jumps)[..., :count]
        terms = jnp.stack(readout.terms(motion[:, 0], motion[:, 1], motion[0, 1] > 0))
        # The baseline takes the first cosine.
        return (dct(terms, norm="ortho") * spectra.passed)[..., 1:]

    total = jnp.zeros(())
    for truth, wrong in pairs:
        target = truth.gains @ cosines(truth.steps[:1])[:, 0]
        terms = cosines(wrong.steps)
        tangents = jnp.vstack([terms[:, 0], jnp.tensordot(wrong.gains, terms[:, 1:], 1)])
        tangents /= jnp.sqrt(jnp.sum(tangents**2, axis=1, keepdims=True) + 1e-100)
        gram = tangents @ tangents.T + _RIDGE * jnp.eye(len(tangents))
        misfit = target - jnp.linalg.solve(gram, tangents @ target) @ tangents
        total -= jnp.log(_deviance(misfit, spectra.noise[1:]))
    return total
