"""The stimulus that `on=` and `off=` describe, at the times of a recording."""

import math
import numbers

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import option_error
from pcdyn.io.responses.times import SAME_TIME

Samples = Float[np.ndarray, " n"]


def unit_step(time: Samples, on: float, off: float | None) -> tuple[Samples, Samples]:
    """The times, and a unit step at those times. All times are in seconds.

    An epoch with nothing before its onset gains earlier times, so that a fit starts from rest.
    """
    on, off = checked_edges(on, off)

    # Times are often stored in single precision, which can put the sample at the onset before it.
    tolerance = SAME_TIME * np.diff(time).min()
    time = _with_time_at_rest(time, on, off, tolerance)

    is_on = (time + tolerance >= on) & (time + tolerance < off)
    if is_on.all() or not is_on.any():
        raise option_error(
            "With on={:g}, the stimulus never changes between {:g} and {:g} s. "
            "Give on= and off= in seconds, inside the recording.",
            on,
            time[0],
            time[-1],
        )

    # A sample's value holds until the next. Where an edge falls between them, it is the share of
    # that time for which the step is on, so that the step's area and centre are kept.
    interval_ends = np.append(time[1:], 2 * time[-1] - time[-2])
    time_on = np.minimum(interval_ends, off) - np.maximum(time, on)
    share_on = time_on / (interval_ends - time)
    is_partial = (share_on > SAME_TIME) & (share_on < 1 - SAME_TIME)
    is_partial[0] = False  # The first sample gives the level at rest.
    return time, np.where(is_partial, share_on, is_on)


def checked_edges(on: float, off: float | None) -> tuple[float, float]:
    """The times at which a step starts and ends. One that stays on ends at infinity."""
    if off is None:
        off = math.inf
    if not (isinstance(on, numbers.Real) and isinstance(off, numbers.Real) and on < off):
        raise option_error("on= and off= must be increasing times, but got {!r} and {!r}.", on, off)
    return on, off


def _with_time_at_rest(time: Samples, on: float, off: float, tolerance: float) -> Samples:
    """The times, with one before the onset if the recording starts at it or soon after."""
    late_by = time[0] - on
    # An onset that is much earlier is more likely a mistake, which the caller refuses.
    starts_near_onset = -tolerance <= late_by <= np.ptp(time) / 2
    if not (starts_near_onset and off > time[0]):
        return time

    interval = time[1] - time[0]
    if late_by > tolerance:
        return np.concatenate([[on - interval, on], time])
    return np.concatenate([[time[0] - interval], time])
