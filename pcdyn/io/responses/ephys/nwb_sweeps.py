"""From the time series of an NWB file to trials."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.responses.stated_filters import Stated, Unread
from pcdyn.io.responses.trials import SAME_TIME, Trial, held, on_one_axis, require_samples, snapped

# One clock drives all of an amplifier's samples, so times under half a step apart are the same.
_SAME_SAMPLE = 0.5
_MIN_AT_REST = 10


def electrode(series: Any) -> str | None:
    """The name of a patch-clamp series' electrode, and None for any other series."""
    return getattr(getattr(series, "electrode", None), "name", None)


def start_together(one: Any, other: Any) -> bool:
    """Whether two time series start at the same sample."""
    times, other_times = _first_times(one), _first_times(other)
    if min(len(times), len(other_times)) < 2:
        return one is other
    step = max(times[1] - times[0], other_times[1] - other_times[0])
    return abs(times[0] - other_times[0]) < _SAME_SAMPLE * step


def _first_times(series: Any) -> np.ndarray:
    if series.timestamps is None:
        return series.starting_time + np.arange(2) / series.rate
    return np.asarray(series.timestamps[:2], float)


class Stretch(NamedTuple):
    """Some samples of a time series, or of one of its columns. A template has its own clock."""

    series: Any
    rows: slice = slice(None)
    column: tuple[int, ...] = ()
    template: bool = False

    @property
    def samples(self) -> range:
        """The positions of the samples in the series."""
        return range(len(self.series.data))[self.rows]

    def lasts_as_long_as(self, other: "Stretch") -> bool:
        """Whether the two span the same time, to within the longer of their steps."""
        spans, steps = [], []
        for series, _, _, _ in (self, other):
            last = max(len(series.data) - 1, 1)
            times = series.timestamps
            spans.append(last / series.rate if times is None else times[-1] - times[0])
            steps.append(spans[-1] / last)
        return abs(spans[0] - spans[1]) < max(steps)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The times, and the values as they are stored."""
        series, samples = self.series, self.samples
        require_samples(len(samples))
        times = series.timestamps
        if series.data.shape[1 + len(self.column) :] or (
            times is not None and times.shape != series.data.shape[:1]
        ):
            raise InputError(f"{series.name!r} does not hold one number per time. Choose another.")
        if times is None:
            time = series.starting_time + np.arange(samples.start, samples.stop) / series.rate
        else:
            time = np.asarray(times[self.rows], float)
        return time, np.asarray(series.data[(self.rows, *self.column)], float)

    def scaled(self, stored: np.ndarray) -> np.ndarray:
        """Stored values in the series' unit."""
        series, scale = self.series, self.series.conversion
        if getattr(series, "channel_conversion", None) is not None:
            scale = scale * series.channel_conversion[(*self.column, 0)[0]]
        return stored * scale + series.offset


class Sweep(NamedTuple):
    """A response, and its stimulus if the file has one."""

    response: Stretch
    stimulus: Stretch | None

    @property
    def number(self) -> int | None:
        """The file's own `sweep_number`."""
        number = getattr(self.response.series, "sweep_number", None)
        return None if number is None else int(number)


def read_sweeps(sweeps: list[Sweep], needs_stimulus: bool) -> list[Trial]:
    """The sweeps as trials. Those of an electrode share an axis that starts with each of them."""
    require_samples(sum(len(sweep.response.samples) for sweep in sweeps), of_sweeps=True)
    trials = [_trial(sweep, needs_stimulus) for sweep in sweeps]
    if not all(electrode(sweep.response.series) for sweep in sweeps):
        return trials
    if any(sweep.response.series.rate is None for sweep in sweeps):
        trials = on_one_axis(trials, _SAME_SAMPLE)
    whole = max(trials, key=lambda trial: _recorded(trial.response))
    return [_completed(trial, whole) for trial in trials]


def _trial(sweep: Sweep, needs_stimulus: bool) -> Trial:
    (response, drive), series = sweep, sweep.response.series
    time, stored = response.read()
    stimulus, unit = None, ""
    if drive is not None and len(time) > 1:
        try:
            stimulus, unit = _stimulus(drive, series, time), drive.series.unit
        except InputError:
            if needs_stimulus:
                raise
    if electrode(series):
        time = time - time[:1] if series.rate is None else np.arange(len(time)) / series.rate
        stored[_before_padding(stored) :] = np.nan
        if stimulus is not None:  # It may be padded with NaN, where it no longer matters.
            np.nan_to_num(stimulus[_recorded(stored) :], copy=False)
    name = series.name + "".join(f", column {c}" for c in response.column)
    values = response.scaled(stored)
    filters = _filters(series)
    return Trial(name, time, values, series.unit, stimulus, unit, sweep.number, filters=filters)


def _filters(series: Any) -> Stated:
    """NWB describes filters in free text, so they are only noticed."""
    described = getattr(series, "electrode", series)
    words = getattr(described, "filtering", None) or ""
    is_band = bool(re.search(r"(?i)band.?pass", words))
    is_high = bool(re.search(r"(?i)high.?pass|\bAC.coupl", words))
    # Every patch-clamp amplifier has a Bessel low-pass, which does not ring.
    is_low = bool(re.search(r"(?i)low.?pass", words)) and "bessel" not in words.lower()
    if not (is_band or is_high or is_low):
        return ()
    return (Unread(words, needs_lowpass=is_band or is_low, needs_highpass=is_band or is_high),)


def _stimulus(drive: Stretch, response: Any, time: np.ndarray) -> np.ndarray:
    """A stimulus at the times of a response."""
    given, stored = drive.read()
    if isinstance(drive.series, import_extra("pynwb", "ephys").misc.IntervalSeries):
        given, levels = _intervals(drive.series.name, given, stored)
    else:
        levels = drive.scaled(stored)
    if drive.template:  # Its times count from its own start.
        sampled = drive.series.rate is not None or len(given) == len(time)
        given = given - (given[:1] if sampled else 0) + time[0]
    patched = electrode(response) and electrode(drive.series)
    given = snapped(given, time, _SAME_SAMPLE if patched else SAME_TIME)
    overlaps = len(given) and given[0] <= time[-1] and given[-1] >= time[0]
    if not (overlaps and (np.diff(given) > 0).all()):
        raise option_error(
            "The times of {!r} do not match those of {!r}. Choose another with stimulus=.",
            drive.series.name,
            response.name,
        )
    # Before its first sample, a stimulus had not begun.
    return held(np.r_[min(time[0], given[0]) - 1e-9, given], np.r_[0, levels], time)


def _intervals(name: str, time: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """1 while any interval is open. A positive mark opens one, and its negative closes it."""
    time, place = np.unique(time, return_inverse=True)
    still_open = np.cumsum(np.bincount(place, np.sign(marks)))
    if len(set(abs(marks)) - {0}) > 1 or (still_open < 0).any():
        raise option_error(
            "{!r} holds intervals of several kinds, or an end without a start. "
            "Give the stimulus's times in seconds with on= and off=.",
            name,
        )
    return time, (still_open > 0).astype(float)


def _before_padding(stored: np.ndarray) -> int:
    """Where the zeros start with which acquisition programs fill the rest of an aborted sweep."""
    end = len(np.trim_zeros(stored, "b"))
    # One zero can be a measurement, and a simulated cell can rest at exactly zero.
    measured = len(stored) - end < 2 or (end > 0 and not stored[:_MIN_AT_REST].any())
    return len(stored) if measured else end


def _recorded(response: np.ndarray) -> int:
    """The length of a response without the missing samples at its end."""
    return len(np.trim_zeros(~np.isnan(response), "b"))


def _completed(trial: Trial, whole: Trial) -> Trial:
    """A sweep that stopped early is a trial of the whole one's stimulus, if it was until then."""
    end = _recorded(trial.response)
    if (
        trial.stimulus is None
        or whole.stimulus is None
        or end == _recorded(whole.response)
        or not np.array_equal(trial.time[:end], whole.time[:end])
        or not np.array_equal(trial.stimulus[:end], whole.stimulus[:end])
    ):
        return trial
    response = np.r_[trial.response[:end], np.full(len(whole.time) - end, np.nan)]
    return replace(trial, time=whole.time, response=response, stimulus=whole.stimulus)
