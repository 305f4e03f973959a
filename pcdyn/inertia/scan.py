"""A scan of a linear rival's shapes over all time scales and all delays, for starting points."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft

from pcdyn.fitting.evaluator import Poles
from pcdyn.inertia.motion import poles_of
from pcdyn.inertia.objective import Objective, Point
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Logs, Rival

_MAX_BINS = 16_384
_MIN_BINS = 64
_BINS_PER_TIME_SCALE = 3  # A slow response is scanned on bins that are this much shorter than it.
_FEW_SHAPES = 3  # A rival with fewer starts from the two best scales of each, and not the one.
_DECIMALS = 9  # The stimulus's means are rounded, so that a constant stretch has no jumps.


class _Trial(NamedTuple):
    """One shape at one time scale."""

    shape: int
    logs: Logs
    poles: Poles


def scan(objective: Objective) -> list[Point]:
    """Each of the rival's shapes at its best time scale and delay, best first."""
    protocol = objective.recording.protocol
    finest = max(np.ceil(protocol.ticks[-1] / _MAX_BINS), protocol.bin)
    trials = _trials(objective, finest * protocol.interval)
    if not trials:
        return []

    # Widths are in sampling intervals, and powers of 2 times the finest, so that few differ.
    time_scales = np.array([1 / trial.poles.dominant_rate() for trial in trials])
    widest = np.minimum(time_scales / _BINS_PER_TIME_SCALE, protocol.duration / _MIN_BINS)
    doublings = np.log2(np.maximum(widest / (finest * protocol.interval), 1)).astype(int)
    explained = np.zeros(len(trials))
    delays = np.zeros(len(trials))
    for doubling in np.unique(doublings):
        members = np.flatnonzero(doublings == doubling)
        width = finest * 2**doubling
        by_delay = _Bins(objective, width).explained([trials[n].poles for n in members])
        explained[members] = by_delay.max(axis=1)
        delays[members] = by_delay.argmax(axis=1) * width * protocol.interval

    shapes = np.array([trial.shape for trial in trials])
    count = 2 if len(objective.rival.shapes) < _FEW_SHAPES else 1
    ranked = np.argsort(-explained, kind="stable")
    chosen = np.concatenate([ranked[shapes[ranked] == shape][:count] for shape in set(shapes)])
    chosen = chosen[np.argsort(-explained[chosen], kind="stable")]
    return [np.append(trials[n].logs, delays[n]) for n in chosen]


def _trials(objective: Objective, finest: float) -> list[_Trial]:
    """Each shape from half the finest bin to half the recording, unless its ringing is aliased."""
    rival = objective.rival
    protocol = objective.recording.protocol
    trials = []
    for number, (shape, poles) in enumerate(zip(rival.shapes, _poles(rival), strict=True)):
        if poles is None:
            continue
        log_factors = [0.0]
        if rival.stretch.any():
            longest = max(protocol.duration, 2 * protocol.interval) / 2
            scales = np.arange(np.log(finest / 2), np.log(longest), np.log(shape.ratio))
            # A shape of the user's may have any time scale, and ours have one near 1.
            log_factors = scales + (np.log(poles.dominant_rate()) if rival.starts else 0)
        for log_factor in log_factors:
            slowed = poles._replace(rates=poles.rates * np.exp(-log_factor))
            if slowed.dominant_frequency() <= np.pi / protocol.spacing:
                trials.append(_Trial(number, shape.logs + log_factor * rival.stretch, slowed))
    return trials


@functools.lru_cache(64)
def _poles(rival: Rival) -> list[Poles | None]:
    """Those of each shape that matter for a scan. An unstable one counts as just stable."""
    found = []
    for shape in rival.shapes:
        poles = poles_of(rival, shape.logs)
        if poles is not None:
            rates = np.minimum(np.real(poles.rates), 0) + 1j * np.imag(poles.rates)
            poles = poles._replace(rates=rates).without_negligible()
        found.append(poles)
    return found


class _Bins:
    """A recording on even bins, on which one FFT tries every delay at once."""

    def __init__(self, objective: Objective, width: float) -> None:
        recording = objective.recording
        protocol = recording.protocol
        self._readout = objective.readout
        self._width = width
        self._interval = protocol.interval
        self._count = int(protocol.ticks[-1] / width) + 1
        self._delays = int(recording.longest_delay / (width * protocol.interval))
        self._size = fft.next_fast_len(self._count + self._delays, real=True)
        self._first_levels, self._means = _played(recording, width, self._count)

        condition, place = recording.conditions_and_places
        bins = condition * self._count + (protocol.point_ticks[place] / width).astype(int)
        centred = recording.response - np.average(recording.response, weights=recording.weight)

        def spectrum(series: np.ndarray) -> np.ndarray:
            sums = np.bincount(bins, series, self._means.size).reshape(self._means.shape)
            return np.fft.rfft(sums, self._size).conj()

        self._total_weight = recording.weight.sum()
        self._weights = spectrum(recording.weight)
        self._response = spectrum(recording.weight * centred)

    def explained(self, trials: list[Poles]) -> Float[np.ndarray, "trials delays"]:
        """The sum of squares that each trial explains at each delay, in whole bins."""
        state, velocity = self._motion(trials)
        terms = self._readout.terms(state, velocity, velocity > 0)
        spectra = np.fft.rfft(terms, self._size)
        sums = [self._by_delay(spectrum, self._weights) for spectrum in spectra]
        overlaps = [self._by_delay(spectrum, self._response) for spectrum in spectra]

        # The inner products of the terms, about their means.
        gram = {}
        for i, j in zip(*np.triu_indices(len(terms)), strict=True):
            products = self._by_delay(np.fft.rfft(terms[i] * terms[j], self._size), self._weights)
            gram[i, j] = products - sums[i] * sums[j] / self._total_weight

        # Gram-Schmidt on those alone: each term explains what the ones before it have left.
        explained = np.zeros_like(sums[0])
        for i, term in enumerate(terms):
            rounding = 1e-10 * self._width * np.sum(term**2, axis=(1, 2))[:, None] + 1e-18
            pivot = abs(gram[i, i]) + rounding
            explained += overlaps[i] ** 2 / pivot
            for j in range(i + 1, len(terms)):
                overlaps[j] = overlaps[j] - gram[i, j] / pivot * overlaps[i]
                for k in range(j, len(terms)):
                    gram[j, k] = gram[j, k] - gram[i, j] / pivot * gram[i, k]
        return explained

    def _motion(self, trials: list[Poles]) -> Float[np.ndarray, "2 trials conditions bins"]:
        """The state and the velocity per bin, with as many bins of rest in front as are delays."""
        # The samples in a bin lie, on average, half a sample less than half a bin after its start.
        bin_length = self._width * self._interval
        ages = (np.arange(self._count) + (1 - 1 / self._width) / 2) * bin_length
        steps = np.stack([poles.step_response(ages) for poles in trials], axis=1)
        steps[1] *= bin_length

        size = fft.next_fast_len(2 * self._count, real=True)
        jumps = np.fft.rfft(np.diff(self._means, prepend=self._first_levels), size)
        moving = np.fft.irfft(np.fft.rfft(steps, size)[:, :, None] * jumps, size)
        motion = np.pad(moving[..., : self._count], [(0, 0)] * 3 + [(self._delays, 0)])
        steady_gains = np.array([poles.steady_gain for poles in trials])
        motion[0] += steady_gains[:, None, None] * self._first_levels
        return motion

    def _by_delay(self, spectrum: np.ndarray, against: np.ndarray) -> np.ndarray:
        correlation = np.fft.irfft((spectrum * against).sum(axis=1), self._size)
        return correlation[:, self._delays :: -1]


def _played(recording: Recording, width: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The filtered stimulus's first value in each condition, and its mean in each bin.

    A filter commutes with a linear model, so it can act on the stimulus once for all trials.
    """
    protocol = recording.protocol
    ticks = protocol.ticks
    played = protocol.stimulus
    if protocol.filters:
        acquisition = protocol.acquisition
        fine_ticks = acquisition.times / protocol.interval
        held = played[:, np.searchsorted(ticks, fine_ticks + 1e-6, "right") - 1]
        played = acquisition.sampled(held, protocol.filters)
        ticks = protocol.point_ticks

    end = 2 * count * width
    areas = np.cumsum(np.diff(ticks, append=end) * played, axis=1)
    boundaries = width * np.arange(count + 1)
    integrals = [np.interp(boundaries, np.append(ticks, end), np.append(0, row)) for row in areas]
    return played[:, :1].round(_DECIMALS), np.diff(integrals).round(_DECIMALS) / width
