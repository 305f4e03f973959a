"""From the sweeps of an NWB file to trials."""

import re
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.responses.channel_names import split_name
from pcdyn.io.responses.ephys.nwb_series import SAME_SAMPLE, Segment, Series, Sweep, is_patch_clamp
from pcdyn.io.responses.stated_filters import FilterChain, UninterpretedFilter
from pcdyn.io.responses.times import SAME_TIME, snapped, zero_order_hold
from pcdyn.io.responses.trials import UNNAMED_CHANNEL, Trial, on_one_axis, require_sample_limit

_Samples = Float[np.ndarray, " n"]

# One zero at the end of a response can be a measurement. This many are padding.
_MIN_PADDING = 2
# A response that starts with this many zeros is taken to rest at zero, as a simulated cell can.
_MIN_ZEROS_AT_REST = 10
# In seconds. It puts a time before another, by much less than any sampling interval.
_INSTANT = 1e-9


def read_sweeps(sweeps: list[Sweep], needs_stimulus: bool) -> list[Trial]:
    """The sweeps as trials. Those of an electrode share an axis that starts with each of them."""
    samples = sum(len(sweep.response.samples) for sweep in sweeps)
    require_sample_limit(samples, can_choose_sweeps=True)
    trials = [_read_sweep(sweep, needs_stimulus) for sweep in sweeps]

    responses = [sweep.response.series for sweep in sweeps]
    if not all(is_patch_clamp(series) for series in responses):
        return trials
    if any(series.rate is None for series in responses):  # Timestamps may jitter.
        trials = on_one_axis(trials, SAME_SAMPLE)
    longest = max(trials, key=lambda trial: _recorded_length(trial.response))
    return [_extend_if_aborted(trial, longest) for trial in trials]


def _read_sweep(sweep: Sweep, needs_stimulus: bool) -> Trial:
    series = sweep.response.series
    time, stored = sweep.response.read()

    stimulus = None
    stimulus_unit = ""
    if sweep.stimulus is not None and len(time) > 1:
        try:
            stimulus = _stimulus_at(time, sweep.stimulus, series)
            stimulus_unit = sweep.stimulus.series.unit
        except InputError:
            if needs_stimulus:
                raise

    if is_patch_clamp(series):
        # Each sweep's time counts from its own start.
        time = time - time[:1] if series.rate is None else np.arange(len(time)) / series.rate
        stored[_start_of_padding(stored) :] = np.nan
        if stimulus is not None:  # It may be padded with NaN, where it no longer matters.
            np.nan_to_num(stimulus[_recorded_length(stored) :], copy=False)

    column = sweep.response.column
    trial = Trial(
        name=series.name if column is None else f"{series.name}, column {column}",
        time=time,
        response=sweep.response.in_unit(stored),
        response_unit=series.unit,
        stimulus=stimulus,
        stimulus_unit=stimulus_unit,
        sweep_number=sweep.number,
        filters=_filters(series),
    )
    if is_patch_clamp(series):
        return replace(trial, channels=(series.electrode.name,), starts_at_rest=True)
    # As in a table, other series and their columns are channels unless they are named as trials.
    parts = split_name(trial.name)
    return replace(trial, channels=(parts.channel or UNNAMED_CHANNEL,), presentation=(parts.trial,))


def _filters(series: Series) -> FilterChain:
    """NWB describes filters in free text, so they are only noticed."""
    described = getattr(series, "electrode", series)
    description = getattr(described, "filtering", None) or ""

    def mentions(pattern: str) -> bool:
        return re.search(pattern, description, re.IGNORECASE) is not None

    has_bandpass = mentions(r"band.?pass")
    has_highpass = has_bandpass or mentions(r"high.?pass|\bAC.coupl")
    # Every patch-clamp amplifier has a Bessel low-pass, which does not ring.
    has_lowpass = has_bandpass or (mentions(r"low.?pass") and not mentions("bessel"))
    if not (has_lowpass or has_highpass):
        return ()
    stated = UninterpretedFilter(
        description, needs_lowpass=has_lowpass, needs_highpass=has_highpass
    )
    return (stated,)


def _stimulus_at(time: _Samples, stimulus: Segment, response: Series) -> _Samples:
    """A stimulus at the times of a response."""
    pynwb = import_extra("pynwb", "ephys")
    series = stimulus.series
    own_time, stored = stimulus.read()
    if isinstance(series, pynwb.misc.IntervalSeries):
        own_time, levels = _intervals_as_levels(series.name, own_time, stored)
    else:
        levels = stimulus.in_unit(stored)

    if stimulus.is_template:
        # A sampled waveform starts with the sweep. A list of changes counts from the sweep's start.
        is_sampled = series.rate is not None or len(own_time) == len(time)
        origin = own_time[:1] if is_sampled else 0
        own_time = own_time - origin + time[0]

    share_a_clock = is_patch_clamp(response) and is_patch_clamp(series)
    own_time = snapped(own_time, time, SAME_SAMPLE if share_a_clock else SAME_TIME)
    overlaps = len(own_time) > 0 and own_time[0] <= time[-1] and own_time[-1] >= time[0]
    if not (overlaps and (np.diff(own_time) > 0).all()):
        raise option_error(
            "The times of {!r} do not match those of {!r}. Choose another with stimulus=.",
            series.name,
            response.name,
        )

    # Before its first sample, a stimulus had not begun.
    before_both = min(time[0], own_time[0]) - _INSTANT
    return zero_order_hold(np.r_[before_both, own_time], np.r_[0, levels], time)


def _intervals_as_levels(name: str, time: _Samples, marks: _Samples) -> tuple[_Samples, _Samples]:
    """The distinct times of an `IntervalSeries`, and from each on, 1 if any interval is open.

    A positive mark opens an interval, and its negative closes it. Its size is the interval's kind.
    """
    distinct_times, time_of_mark = np.unique(time, return_inverse=True)
    newly_open = np.bincount(time_of_mark, weights=np.sign(marks))
    open_intervals = np.cumsum(newly_open)

    kinds = set(abs(marks)) - {0}
    if len(kinds) > 1 or (open_intervals < 0).any():
        raise option_error(
            "{!r} holds intervals of several kinds, or an end without a start. "
            "Give the stimulus's times in seconds with on= and off=.",
            name,
        )
    return distinct_times, (open_intervals > 0).astype(float)


def _start_of_padding(stored: _Samples) -> int:
    """Where the zeros start with which acquisition programs fill the rest of an aborted sweep.

    It is the sweep's length if there are none.
    """
    start_of_zeros = len(np.trim_zeros(stored, "b"))
    rests_at_zero = start_of_zeros > 0 and not stored[:_MIN_ZEROS_AT_REST].any()
    if len(stored) - start_of_zeros < _MIN_PADDING or rests_at_zero:
        return len(stored)
    return start_of_zeros


def _recorded_length(response: _Samples) -> int:
    """The length of a response without the missing samples at its end."""
    return len(np.trim_zeros(~np.isnan(response), "b"))


def _extend_if_aborted(trial: Trial, longest: Trial) -> Trial:
    """A sweep that stopped early, as a trial of the longest one's stimulus if it was until then.

    Otherwise the part of its stimulus that was never played would make it seem a different one.
    """
    end = _recorded_length(trial.response)
    is_aborted = end != _recorded_length(longest.response)
    if not is_aborted or trial.stimulus is None or longest.stimulus is None:
        return trial

    same_times = np.array_equal(trial.time[:end], longest.time[:end])
    same_stimulus = np.array_equal(trial.stimulus[:end], longest.stimulus[:end])
    if not (same_times and same_stimulus):
        return trial

    response = np.full(len(longest.time), np.nan)
    response[:end] = trial.response[:end]
    return replace(trial, time=longest.time, response=response, stimulus=longest.stimulus)
