"""Putting a stream of events in time order, in memory that does not grow with its length."""

from collections.abc import Iterable, Iterator

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.checking import EVENT, MAX_TIME_US
from pcdyn.io.events.source import CHUNK

MAX_DISORDER_US = 100_000
"""How far an event's time may lie before that of one which came earlier in the file."""

_MAX_HELD_EVENTS = 8 * CHUNK
_BEFORE_ALL_EVENTS = -int(MAX_TIME_US)
_RAW_EVENT = np.dtype((np.void, EVENT.itemsize))


def in_time_order(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Sort events that are slightly out of order. No chunk may be empty.

    This is a reorder buffer. An event is held back until the stream is `MAX_DISORDER_US` past it,
    so that no earlier one can follow, or until the buffer overflows.
    """
    held: list[np.ndarray] = []
    unsorted_count = 0
    latest_seen = _BEFORE_ALL_EVENTS
    latest_released = _BEFORE_ALL_EVENTS

    for chunk in chunks:
        latest_seen = _check_disorder(chunk["t"], latest_seen)
        held.append(chunk)
        unsorted_count += len(chunk)
        if unsorted_count < CHUNK:
            continue  # Each sort copies all that is held, so wait for a full chunk.

        events = _sorted(held, not_before=latest_released)
        old_enough = np.searchsorted(events["t"], latest_seen - MAX_DISORDER_US)
        overflow = len(events) - _MAX_HELD_EVENTS
        release_count = max(old_enough, overflow)

        held = [events[release_count:]]
        unsorted_count = 0
        if release_count > 0:
            latest_released = events["t"][release_count - 1]
            yield events[:release_count]

    if held:
        yield _sorted(held, not_before=latest_released)


def concatenate(chunks: list[np.ndarray]) -> np.ndarray:
    """Join any number of arrays of `EVENT`.

    They are joined as raw records, which NumPy copies far faster than field by field.
    """
    no_events = np.empty(0, EVENT)
    records = [events.view(_RAW_EVENT) for events in [no_events, *chunks]]
    return np.concatenate(records).view(EVENT)


def _check_disorder(t: np.ndarray, latest_before: int) -> int:
    """Refuse times that go back too far, and return the latest time that has been seen."""
    running_latest = np.maximum(np.maximum.accumulate(t), latest_before)
    is_too_late = running_latest - t > MAX_DISORDER_US
    if is_too_late.any():
        first = is_too_late.argmax()
        raise InputError(
            f"Time goes back from {running_latest[first]} to {t[first]} µs, which is "
            f"over {MAX_DISORDER_US // 1000} ms. Sort the events, or split the recording."
        )
    return running_latest[-1]


def _sorted(chunks: list[np.ndarray], not_before: int) -> np.ndarray:
    """The chunks as one array in time order, with any time before `not_before` moved up to it."""
    events = concatenate(chunks)
    if (np.diff(events["t"]) < 0).any():
        events = events.take(np.argsort(events["t"], kind="stable"))
    # Only a burst that overflows the buffer can leave an event behind those already released.
    np.maximum(events["t"], not_before, out=events["t"])
    return events
