"""From users' lists of events to the checked, sorted and padded arrays that `Events` holds."""

from typing import Any

import numpy as np

from pcdyn.core.arrays import as_numbers
from pcdyn.core.bisection import padded_length
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import NEVER

# Each new capacity of a batch compiles again, so the default ones lie far apart.
_MIN_CAPACITY = 1024
_CAPACITY_GROWTH = 4


def stored(times: Any, channels: Any, length: int, xp: Any) -> tuple[Any, Any, Any]:
    """The arrays of `Events`, sorted and brought to a length along their last axis."""
    order = xp.argsort(times, stable=True)[..., :length]
    times = xp.take_along_axis(times, order, -1)
    channels = xp.take_along_axis(channels, order, -1)
    happens = times != xp.inf
    times = xp.where(happens, times, 0)
    floor = xp.floor(times)
    whole = xp.where(happens, floor.astype("int32"), NEVER).astype("int32")

    padding = [(0, 0)] * (times.ndim - 1) + [(0, length - times.shape[-1])]
    return (
        xp.pad(whole, padding, constant_values=NEVER),
        xp.pad(times - floor, padding),
        xp.pad(channels.astype("int32"), padding),
    )


def as_tables(times: Any, channels: Any) -> tuple[np.ndarray, np.ndarray]:
    """A batch's times and channels with a row for each run. Short rows end in infinite times."""
    if is_traced(times, channels):
        raise InputError("Make Events.batch outside jit. Inside a vmap, use Events itself.")
    times = list(times) if np.iterable(times) else []
    if not times or not all(np.ndim(x) == 1 for x in times):
        raise InputError("Events.batch needs a list of times for each run.")
    channels = list(channels) if np.iterable(channels) else [channels]
    has_rows = any(np.ndim(x) for x in channels[:1])
    if has_rows and len(channels) != len(times):
        raise InputError(
            f"There are times for {len(times)} runs, but channels for {len(channels)}."
        )

    counts = np.array([len(own_times) for own_times in times])
    is_given = np.arange(counts.max()) < counts[:, None]
    time_table = np.full(is_given.shape, np.inf)
    time_table[is_given] = np.concatenate([as_numbers(x, "times", "ms") for x in times])
    channel_table = np.zeros(is_given.shape, np.int64)
    if has_rows:
        rows = zip(channels, counts, strict=True)
        channel_table[is_given] = np.concatenate([as_channels(x, (n,), np) for x, n in rows])
    else:
        for count in np.unique(counts):
            channel_table[counts == count, :count] = as_channels(channels, (count,), np)
    return time_table, channel_table


def batch_length(longest: int, capacity: int | None) -> int:
    """The entries for each run of a batch, whose longest list has so many events."""
    if capacity is None:
        capacity = _MIN_CAPACITY
        while capacity < longest:
            capacity *= _CAPACITY_GROWTH
    if longest > as_count(capacity, "capacity"):
        raise InputError(f"A run has {longest:,} events, but capacity is {capacity:,}. Raise it.")
    return padded_length(capacity)


def as_channels(channels: Any, shape: tuple[int, ...], xp: Any) -> Any:
    """An integer for each event, as an array of `xp`, which is NumPy or `jax.numpy`."""
    channels = xp.ravel(xp.asarray(as_numbers(channels, "channels")))
    try:
        channels = xp.broadcast_to(channels, shape)
    except (TypeError, ValueError):
        raise InputError("Events needs a list of times, and a channel for each.") from None
    if channels.size and channels.dtype.kind not in "iu":
        raise InputError(f"Event channels must be integers, but they are {channels.dtype}.")
    return channels


def check_events(times: np.ndarray, channels: np.ndarray, size: int) -> None:
    bad_times = times[~((times >= 0) & (times < NEVER))]  # In this form, NaN is bad too.
    if bad_times.size:
        raise InputError(
            f"Event times must lie between 0 and {NEVER:.1e} ms, but one is {bad_times[0]:g}. "
            "Count them from the start of the run."
        )
    bad_channels = channels[(channels < 0) | (channels >= size)]
    if bad_channels.size:
        raise InputError(f"Event channel {bad_channels[0]} is outside 0 to {size - 1}. Set size.")
