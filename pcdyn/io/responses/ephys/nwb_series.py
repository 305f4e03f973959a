"""One time series of an NWB file: its electrode, its clock, and a segment of its samples."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError
from pcdyn.io.responses.trials import require_sample_limit

Series = Any
"""A `pynwb.TimeSeries`, which has either `timestamps`, or a `starting_time` and a `rate` in Hz."""

SAME_SAMPLE = 0.5
"""One clock drives all of an amplifier's samples, so times under half a step apart are the same."""

_MAX_COLUMNS = 100_000


def electrode_of(series: Series) -> str | None:
    """The name of a patch-clamp series' electrode, and None for any other series."""
    electrode = getattr(series, "electrode", None)
    return getattr(electrode, "name", None)


def is_patch_clamp(series: Series) -> bool:
    return bool(electrode_of(series))


def sweep_number_of(series: Series) -> int | None:
    number = getattr(series, "sweep_number", None)
    return None if number is None else int(number)


def count_columns(series: Series) -> int:
    """The width of a 2-D series, and 0 for any other."""
    shape = series.data.shape
    width = shape[1] if len(shape) == 2 else 0
    if width > _MAX_COLUMNS:
        raise InputError(
            f"{series.name!r} has {width:,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Store it with a row per time."
        )
    return width


def start_together(one: Series, other: Series) -> bool:
    """Whether two time series start at the same sample."""
    times = _first_two_times(one)
    other_times = _first_two_times(other)
    if len(times) < 2 or len(other_times) < 2:
        return one is other
    longer_step = max(times[1] - times[0], other_times[1] - other_times[0])
    return abs(times[0] - other_times[0]) < SAME_SAMPLE * longer_step


def _first_two_times(series: Series) -> np.ndarray:
    if series.timestamps is None:
        return series.starting_time + np.arange(2) / series.rate
    return np.asarray(series.timestamps[:2], float)


def last_equally_long(one: Series, other: Series) -> bool:
    """Whether two time series span the same time, to within the longer of their steps."""
    duration, step = _duration_and_step(one)
    other_duration, other_step = _duration_and_step(other)
    return abs(duration - other_duration) < max(step, other_step)


def _duration_and_step(series: Series) -> tuple[float, float]:
    steps = max(len(series.data) - 1, 1)
    times = series.timestamps
    duration = steps / series.rate if times is None else times[-1] - times[0]
    return duration, duration / steps


class Segment(NamedTuple):
    """Some samples of a time series.

    Attributes:
        series: The series.
        rows: Which of its samples.
        column: Which of its columns, if it is 2-D.
        is_template: Whether it is a stimulus template, whose times count from its own start.
    """

    series: Series
    rows: slice = slice(None)
    column: int | None = None
    is_template: bool = False

    @property
    def samples(self) -> range:
        """The positions of the samples in the series."""
        return range(len(self.series.data))[self.rows]

    def read(self) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """The times in seconds, and the values as they are stored."""
        series = self.series
        samples = self.samples
        require_sample_limit(len(samples))

        index = (self.rows,) if self.column is None else (self.rows, self.column)
        timestamps = series.timestamps
        has_more_axes = len(series.data.shape) > len(index)
        do_times_fit = timestamps is None or timestamps.shape == series.data.shape[:1]
        if has_more_axes or not do_times_fit:
            raise InputError(f"{series.name!r} does not hold one number per time. Choose another.")

        if timestamps is None:
            time = series.starting_time + np.arange(samples.start, samples.stop) / series.rate
        else:
            time = np.asarray(timestamps[self.rows], float)
        return time, np.asarray(series.data[index], float)

    def in_unit(self, stored: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Stored values in the series' unit."""
        series = self.series
        scale = series.conversion
        if getattr(series, "channel_conversion", None) is not None:
            scale = scale * series.channel_conversion[self.column or 0]
        return stored * scale + series.offset


class Sweep(NamedTuple):
    """A response, and its stimulus if the file has one."""

    response: Segment
    stimulus: Segment | None

    @property
    def number(self) -> int | None:
        """The file's own `sweep_number`."""
        return sweep_number_of(self.response.series)
