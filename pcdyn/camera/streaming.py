"""A recording of any length as a stream of blocks, each of which is one call to `simulate`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.core.errors import option_error
from pcdyn.io.events.recording import EventRecording

DT = 0.5
"""The step of every run, in ms."""

US_PER_MS = 1000

# Each call to `simulate` copies the weights, so blocks are long. Only the first is short, since
# many recordings end within it.
_FIRST_BLOCK_US = 500_000
_BLOCK_US = 2_000_000

# Each length of a list of events compiles anew, so lists are padded to one of these few. The
# smallest is only for first blocks.
_FIRST_BLOCK_CAPACITIES = [2**14, 2**17, 2**20, 2**22, 2**24, 2**25, 2**26]
_CAPACITIES = _FIRST_BLOCK_CAPACITIES[1:]
_MAX_EVENTS_PER_BLOCK = _CAPACITIES[-1]


class Block(NamedTuple):
    """A stretch of a recording, for one call to `simulate`.

    Attributes:
        input: The events, timed from the start of the simulation, and padding after the block.
        start_us: The recording's own time at which the block starts.
        duration: Its length in ms.
        channels: The input channel of each event, without the padding.
    """

    input: pc.Events
    start_us: int
    duration: float
    channels: np.ndarray


class _Piece(NamedTuple):
    """Some events that all lie in one window of time."""

    window: int
    events: np.ndarray


def blocks(recording: EventRecording) -> Iterator[Block]:
    """A recording in blocks, from its first event.

    The recording's time is divided into numbered windows. Each one that has events becomes a block,
    and a silence of any number of windows becomes a single empty block.
    """
    chunks = recording.chunks()
    first_chunk = next(chunks, None)
    if first_chunk is None:
        return
    origin_us = int(first_chunk["t"][0])
    builder = _BlockBuilder(recording, origin_us)
    pieces = _split_by_window(itertools.chain([first_chunk], chunks), origin_us)

    next_window = 0
    for window, group in itertools.groupby(pieces, key=lambda piece: piece.window):
        if window > next_window:
            yield builder.build(next_window, chunks=[])
        yield builder.build(window, chunks=(piece.events for piece in group))
        next_window = window + 1


def _split_by_window(chunks: Iterable[np.ndarray], origin_us: int) -> Iterator[_Piece]:
    """Chunks of events in time order, cut wherever a new window starts."""
    second_window_us = origin_us + _FIRST_BLOCK_US
    for events in chunks:
        windows = (events["t"] - second_window_us) // _BLOCK_US + 1
        starts = np.flatnonzero(np.diff(windows, prepend=-1))
        for start, part in zip(starts, np.split(events, starts[1:]), strict=True):
            yield _Piece(int(windows[start]), part)


class _BlockBuilder:
    """Makes a recording's blocks, which must be asked for in order.

    Attributes:
        origin_us: The recording's own time of its first event.
        elapsed: The simulated time in ms at the end of the latest block. It falls behind the
            recording's own time wherever a silence is shortened.
        capacity: The length of the latest list of events. It never shrinks.
    """

    def __init__(self, recording: EventRecording, origin_us: int) -> None:
        height, width = recording.known_sensor()
        self.recording = recording
        self.channel_count = 2 * height * width
        self.origin_us = origin_us
        self.elapsed = 0.0
        self.capacity = 0

    def build(self, window: int, chunks: Iterable[np.ndarray]) -> Block:
        """The block for a window, given all the events that lie in it."""
        if window == 0:
            start_us = self.origin_us
            duration = _FIRST_BLOCK_US / US_PER_MS
            capacities = _FIRST_BLOCK_CAPACITIES
        else:
            start_us = self.origin_us + _FIRST_BLOCK_US + (window - 1) * _BLOCK_US
            duration = _BLOCK_US / US_PER_MS
            capacities = _CAPACITIES

        times = []
        channels = []
        count = 0
        for events in chunks:
            times.append(self.elapsed + (events["t"] - start_us) / US_PER_MS)
            channels.append(self.recording.channels(events))
            count += len(events)
            if count > _MAX_EVENTS_PER_BLOCK:
                raise self._too_many_events(duration)
        self.elapsed += duration

        # The padding is timed at the end of the block, so the run stops just short of it.
        needed = max(count, self.capacity)
        self.capacity = next(capacity for capacity in capacities if capacity >= needed)
        padding = self.capacity - count
        times = np.concatenate([*times, np.full(padding, self.elapsed)])
        channels = np.concatenate([*channels, np.zeros(padding, np.int32)])

        padded = pc.Events(times, channels, self.channel_count)
        return Block(padded, start_us, duration, channels[:count])

    def _too_many_events(self, duration: float) -> pc.InputError:
        name = self.recording.name
        cause = f"{name} has over {_MAX_EVENTS_PER_BLOCK:,} events in {duration:g} ms."
        return option_error("{} Check time_unit=, or use crop=.", cause)
