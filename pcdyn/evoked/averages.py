"""The averages that are fitted: of a subject's trials, and of subjects."""

from collections.abc import Iterable, Sequence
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
    return float(np.clip(highest, frequencies[1], _MAX_FREQUENCY))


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
    return _like(data, time, responses, stimulus=_in_own_units(data), lowpass=lowpass)


def grand_mean(subjects: Sequence[EvokedResponse]) -> EvokedResponse:
    """The average of prepared subjects, over the times and the channels that all of them have."""
    first = subjects[0]
    coarsest = max(subjects, key=interval_of)
    margin = interval_of(coarsest) / 2
    start = max(subject.time[0] for subject in subjects) - margin
    end = min(subject.time[-1] for subject in subjects) + margin
    time = coarsest.time[(coarsest.time > start) & (coarsest.time < end)]
    channels = [x for x in first.channels if all(x in subject.channels for subject in subjects)]

    each = [resampled(subject, time, channels) for subject in subjects]
    responses = {name: _mean(np.stack([one[name] for one in each])) for name in first.conditions}
    lowpass = _if_shared(subject.lowpass for subject in subjects)
    highpass = _if_shared(subject.highpass for subject in subjects)
    return _like(first, time, responses, channels=channels, lowpass=lowpass, highpass=highpass)


def resampled(
    data: EvokedResponse, time: Float[np.ndarray, " times"], channels: Sequence[str]
) -> dict[str, Series]:
    """Each condition's average at other times, in some of the channels."""
    columns = [data.channels.index(channel) for channel in channels]
    return {
        name: np.column_stack([np.interp(time, data.time, response[:, n]) for n in columns])
        for name, response in by_condition(data).items()
    }


def with_conditions(data: EvokedResponse, conditions: dict[str, Any]) -> EvokedResponse:
    """The same recording, with other trials or with fewer conditions."""
    stimulus = {name: data.changes[name] for name in conditions}
    return _like(data, data.time, conditions, stimulus=stimulus)


def r2(observed: Iterable[Series], predicted: Iterable[Series]) -> float:
    """The share of the variance about each channel's mean that is predicted, in all conditions."""
    data = np.concatenate(list(observed))
    errors = data - np.concatenate(list(predicted))
    deviations = np.where(np.isnan(errors), np.nan, data - _mean(data))
    return float(1 - np.nansum(errors**2) / np.nansum(deviations**2))


def _in_own_units(data: EvokedResponse) -> dict[str, Changes]:
    """The changes, as multiples of the largest. The direction of the first counts as a rise."""
    times = np.concatenate([changes.times for changes in data.changes.values()])
    sizes = np.concatenate([changes.sizes for changes in data.changes.values()])
    unit = np.sign(sizes[times.argmin()]) * abs(sizes).max()
    return {name: Changes(x.times, x.sizes / unit) for name, x in data.changes.items()}


def _like(data: EvokedResponse, time: Any, conditions: Any, **changed: Any) -> EvokedResponse:
    options: dict[str, Any] = {
        "stimulus": data.changes,
        "channels": data.channels,
        "unit": data.unit,
        "lowpass": data.lowpass,
        "highpass": data.highpass,
    }
    return EvokedResponse(time, conditions, **(options | changed))


def _binned(values: np.ndarray, width: int) -> np.ndarray:
    """The means of so many neighbours along the first axis. Any that are left over are dropped."""
    count = len(values) // width
    return values[: count * width].reshape(count, width, *values.shape[1:]).mean(axis=1)


def _mean(values: np.ndarray) -> np.ndarray:
    """That along the first axis, of the values that are there. `nanmean` warns if none is."""
    return np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)


def _if_shared(values: Iterable[Any]) -> Any:
    """The value that all have, or None."""
    first, *others = values
    return first if all(other == first for other in others) else None
