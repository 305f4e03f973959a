"""The averages that are fitted: of a subject's trials, and of subjects."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import signal

from pcdyn import EvokedResponse
from pcdyn.io import Changes

Series = Float[np.ndarray, "times channels"]

# Neighbouring samples are averaged, but down to no fewer than so many a second, or so many in all.
# A cortical response has nothing above 100 Hz, and the mean only widens the transient a little.
_MIN_RATE = 250
_MIN_SAMPLES = 200
_MIN_BASELINE = 0.04  # The mean of a shorter time before the stimulus is mostly noise.
_MAX_FREQUENCY = 25.0  # The usual low-pass, at 30 Hz, is flat up to here.
_MIN_POWER = 3e-4  # As a share of the peak. Weaker frequencies are taken to be filtered out.

_MIN_SHARE_OF_SUBJECTS = 0.5  # The grand mean has a value only where so many of them have one.
_MAX_DISTANCE = 0.6  # In intervals. A time that is further from any sample lies in a gap.
_SAME_RATE = 0.01


def interval_of(data: EvokedResponse) -> float:
    """The usual time between samples."""
    return float(np.median(np.diff(data.time)))


def onset_of(data: EvokedResponse) -> float:
    """When the stimulus first changes in any condition, or infinity."""
    return float(min(changes.times.min(initial=np.inf) for changes in data.changes.values()))


def by_condition(data: EvokedResponse) -> dict[str, Series]:
    """The mean over the trials of each condition."""
    return {name: _mean(trials) for name, trials in data.conditions.items()}


def max_frequency(data: EvokedResponse) -> float:
    """The highest that counts towards the evidence, in Hz.

    Most averages were low-passed, whether or not their file says so. Above the cutoff, all that is
    left comes from the epoch's two ends, and a model could win by fitting just those.
    """
    responses = np.nan_to_num([x - _mean(x) for x in by_condition(data).values()])
    frequencies, powers = signal.periodogram(responses, 1 / interval_of(data), "hann", axis=1)
    power = powers.sum(axis=(0, 2))
    highest = frequencies[power >= _MIN_POWER * power.max()].max()
    return float(max(min(highest, _MAX_FREQUENCY), frequencies[1]))


def prepared(data: EvokedResponse) -> EvokedResponse:
    """The averages as they are fitted: less their baselines, and no finer than they need be."""
    width = int(min(1 / (_MIN_RATE * interval_of(data)), len(data.time) / _MIN_SAMPLES) + 0.01)
    width = max(width, 1)
    time = _binned(data.time, width)
    onset = onset_of(data)

    responses = {}
    for name, response in by_condition(data).items():
        response = _binned(response, width)
        if onset - time[0] >= _MIN_BASELINE:
            response = response - np.nan_to_num(_mean(response[time < onset]))
        responses[name] = response

    # Above Nyquist's frequency, a low-pass too only widens and delays the transient a little.
    has_trace = data.lowpass and data.lowpass.cutoff < 1 / (2 * width * interval_of(data))
    lowpass = data.lowpass if has_trace else None
    return changed(data, time, responses, stimulus=_in_own_units(data), lowpass=lowpass)


def grand_mean(subjects: Sequence[EvokedResponse]) -> EvokedResponse:
    """The average of prepared subjects, at the times and in the channels that half of them have."""
    time = _usual_times(subjects)
    channels = usual_channels(subjects)
    each = np.array([list(resampled(subject, time, channels).values()) for subject in subjects])

    # A subject's own level would leave a step in the mean wherever it has a gap. So the levels are
    # averaged apart. The shape of `each` is [subjects, conditions, times, channels].
    typical = np.ma.median(np.ma.masked_invalid(each), axis=0).filled(np.nan)
    levels = _mean(each - typical, axis=(1, 2))
    mean = _mean(each - levels[:, None, None]) + _mean(levels)
    have_channel = np.isfinite(levels).sum(axis=0)
    mean[np.isfinite(each).sum(axis=0) < _MIN_SHARE_OF_SUBJECTS * have_channel] = np.nan

    first, *_, last = np.flatnonzero(np.isfinite(mean).any(axis=(0, 2)))
    return changed(
        subjects[0],
        time[first : last + 1],
        dict(zip(subjects[0].conditions, mean[:, first : last + 1], strict=True)),
        channels=channels,
        lowpass=_if_shared(subject.lowpass for subject in subjects),
        highpass=_if_shared(subject.highpass for subject in subjects),
    )


def usual_channels(subjects: Collection[EvokedResponse]) -> list[str]:
    """Those that at least half of the subjects have, or if none is, the most common ones."""
    counts = Counter(channel for subject in subjects for channel in subject.channels)
    enough = min(_MIN_SHARE_OF_SUBJECTS * len(subjects), max(counts.values()))
    return [channel for channel, count in counts.items() if count >= enough]


def resampled(
    data: EvokedResponse, time: Float[np.ndarray, " times"], channels: Sequence[str]
) -> dict[str, Series]:
    """Each condition's average at other times and in other channels, with NaN where it has none."""
    after = np.searchsorted(data.time, time).clip(1, len(data.time) - 1)
    distances = np.minimum(abs(time - data.time[after]), abs(time - data.time[after - 1]))
    is_covered = distances < _MAX_DISTANCE * interval_of(data)

    found = {}
    for name, response in by_condition(data).items():
        found[name] = np.full((len(time), len(channels)), np.nan)
        for channel, series in zip(data.channels, response.T, strict=True):
            if channel in channels:
                values = np.interp(time[is_covered], data.time, series)
                found[name][is_covered, channels.index(channel)] = values
    return found


def with_conditions(data: EvokedResponse, conditions: dict[str, Any]) -> EvokedResponse:
    """The same recording, with other trials or with fewer conditions."""
    stimulus = {name: data.changes[name] for name in conditions}
    return changed(data, data.time, conditions, stimulus=stimulus)


def r2(observed: Iterable[Series], predicted: Iterable[Series]) -> float:
    """The share of the variance about each channel's mean that is predicted, in all conditions."""
    data = np.concatenate(list(observed))
    errors = data - np.concatenate(list(predicted))
    deviations = np.where(np.isnan(errors), np.nan, data - _mean(data))
    return float(1 - np.nansum(errors**2) / np.nansum(deviations**2))


def changed(data: EvokedResponse, time: Any, conditions: Any, **others: Any) -> EvokedResponse:
    """A recording with these data, which is like another in all that is not given."""
    options: dict[str, Any] = {
        "stimulus": data.changes,
        "channels": data.channels,
        "unit": data.unit,
        "lowpass": data.lowpass,
        "highpass": data.highpass,
    }
    return EvokedResponse(time, conditions, **(options | others))


def _in_own_units(data: EvokedResponse) -> dict[str, Changes]:
    """The changes, as multiples of the largest in their condition. The very first is a rise.

    A stimulus often holds trigger codes, whose size means nothing. So whether the input is larger
    in one condition is left to the fit.
    """
    times = np.concatenate([changes.times for changes in data.changes.values()])
    sizes = np.concatenate([changes.sizes for changes in data.changes.values()])
    direction = np.sign(sizes[times.argmin()])
    return {
        name: Changes(own.times, direction * own.sizes / abs(own.sizes).max(initial=0))
        for name, own in data.changes.items()
    }


def _usual_times(subjects: Sequence[EvokedResponse]) -> Float[np.ndarray, " times"]:
    """Those of the longest subject that has the usual sampling rate."""
    usual = statistics.median_high(map(interval_of, subjects))
    alike = [x.time for x in subjects if np.isclose(interval_of(x), usual, rtol=_SAME_RATE, atol=0)]
    return max(alike, key=len)


def _binned(values: np.ndarray, width: int) -> np.ndarray:
    """The means of so many neighbours along the first axis. Any that are left over are dropped."""
    count = len(values) // width
    return _mean(values[: count * width].reshape(count, width, *values.shape[1:]), axis=1)


def _mean(values: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """That of the values that are there, or NaN. `nanmean` warns if none is."""
    return np.ma.masked_invalid(values).mean(axis=axis).filled(np.nan)


def _if_shared(values: Iterable[Any]) -> Any:
    """The value that all have, or None."""
    first, *others = values
    return first if all(other == first for other in others) else None
