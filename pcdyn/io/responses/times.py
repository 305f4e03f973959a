"""Comparing sample times that were rounded, or taken by different clocks."""

import numpy as np
from jaxtyping import Float

SAME_TIME = 1e-2
"""The share of a sampling interval by which two times can differ and still be one."""

# The share of a sampling interval that is put down to the rounding of arithmetic.
_ROUNDING = 1e-6


def zero_order_hold(
    time: Float[np.ndarray, " n"], values: Float[np.ndarray, " n"], at: Float[np.ndarray, " m"]
) -> Float[np.ndarray, " m"]:
    """The latest of `values` at each time in `at`. Before the first, it is the first."""
    tolerance = _ROUNDING * (time[-1] - time[0]) / len(time)
    latest = np.searchsorted(time, at + tolerance, "right") - 1
    return values[np.maximum(latest, 0)]


def snapped(
    time: Float[np.ndarray, " n"], axis: Float[np.ndarray, " m"], tolerance: float
) -> Float[np.ndarray, " n"]:
    """Increasing times, each moved to the nearest time of `axis` if that is close enough.

    `tolerance` is a share of the shortest interval in either series of times.
    """
    if min(len(time), len(axis)) < 2 or np.array_equal(time, axis):
        return time
    midpoints = (axis[1:] + axis[:-1]) / 2
    nearest = axis[np.searchsorted(midpoints, time)]
    shortest_interval = min(np.diff(time).min(), np.diff(axis).min())
    is_close = abs(nearest - time) < tolerance * shortest_interval
    return np.where(is_close, nearest, time)
