"""Streaming event recordings into a column, for `train` and `encode`."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.core.errors import option_error
from pcdyn.io.events.recording import EventRecording, event_files
from pcdyn.io.reading import FilePath
from pcdyn.spiking.projection import Synapses

DT = 0.5
# Each call to `simulate` copies the weights, so blocks are long, once a recording proves to be.
_FIRST_BLOCK_US, _BLOCK_US = 500_000, 2_000_000
_CAPACITIES = [1 << bits for bits in (14, 17, 20, 22, 24, 25, 26)]
_MAX_PER_BLOCK = _CAPACITIES[-1]

Sources = FilePath | np.ndarray | Iterable[FilePath | np.ndarray]
OnProgress = Callable[[float, float | None], None]


class Block(NamedTuple):
    """A stretch of a recording, for one call to `simulate`.

    Attributes:
        input: The events, timed from the start of the simulation.
        start_us: The recording's own time at which the block starts.
        duration: Its length in ms.
        channels: The input channel of each event.
    """

    input: pc.Events
    start_us: int
    duration: float
    channels: np.ndarray


def as_sources(recordings: Sources) -> list[Path | np.ndarray]:
    """Files and arrays, with each folder replaced by the event files in it."""
    numeric = isinstance(recordings, np.ndarray) and recordings.dtype.kind not in "OU"
    if numeric or isinstance(recordings, str | os.PathLike):
        recordings = [recordings]  # pyright: ignore[reportAssignmentType]
    if not isinstance(recordings, Iterable) or not (given := list(recordings)):
        raise pc.InputError("Give event files, folders of them, or structured arrays.")
    return [
        source
        for item in given
        for source in (event_files([item]) if isinstance(item, str | os.PathLike) else [item])
    ]


def digest(source: Path | np.ndarray) -> str:
    """Identifies a recording by its content, wherever it is moved."""
    if isinstance(source, np.ndarray):
        return hashlib.sha256(source.tobytes()).hexdigest()[:16]
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def input_sensor(column: Any) -> tuple[int, int]:
    """The (height, width) that a column hears."""
    eye = column.parts.get("input") if isinstance(column, pc.Circuit) else None
    if not (isinstance(eye, pc.SpikeSource) and eye.shape[2:] == (2,)):
        raise pc.InputError(
            'This needs a circuit whose "input" is a SpikeSource of shape (height, width, 2), '
            "such as a LIF column or a file from `pcdyn train`."
        )
    return eye.shape[0], eye.shape[1]


def projections(column: pc.Circuit) -> list[str]:
    """The names of a column's projections."""
    return [name for name, part in column.parts.items() if isinstance(part, Synapses)]


def predictive(column: pc.Circuit) -> list[str]:
    """The names of those that are its predictive inhibition."""
    return [name for name in projections(column) if name in pc.PREDICTIVE]


def require_sensor(recordings: Iterable[EventRecording], sensor: tuple[int, int]) -> None:
    """Refuse any recording that does not fit the column."""
    for recording in recordings:
        if (found := recording.known_sensor()) != sensor:
            gives = f"{recording.name} gives {found[1]}x{found[0]} pixels"
            raise option_error(
                "{0}, but the column takes {2}x{1}. Make them match with crop= and downsample=.",
                gives,
                *sensor,
            )


def blocks(recording: EventRecording) -> Iterator[Block]:
    """A recording in blocks, from its first event. Long silences are cut to one block."""
    height, width = recording.known_sensor()
    chunks = recording.chunks()
    if (first := next(chunks, None)) is None:
        return
    origin, elapsed, capacity = int(first["t"][0]), 0.0, 0
    grid = origin + _FIRST_BLOCK_US - _BLOCK_US

    def pieces() -> Iterator[tuple[int, np.ndarray]]:
        for events in itertools.chain([first], chunks):
            index = (events["t"] - grid) // _BLOCK_US
            starts = np.flatnonzero(np.diff(index, prepend=-1))
            yield from zip(index[starts].tolist(), np.split(events, starts[1:]), strict=True)

    def block(index: int, parts: Iterable[np.ndarray]) -> Block:
        nonlocal elapsed, capacity
        start_us = max(origin, grid + index * _BLOCK_US)
        duration = (_BLOCK_US if index else _FIRST_BLOCK_US) / 1000
        times, channels, count = [], [], 0
        for events in parts:
            times.append(elapsed + (events["t"] - start_us) / 1000)
            channels.append(recording.channels(events))
            if (count := count + len(events)) > _MAX_PER_BLOCK:
                cause = f"{recording.name} has over {_MAX_PER_BLOCK:,} events in {duration:g} ms."
                raise option_error("{} Check time_unit=, or use crop=.", cause)
        elapsed += duration
        # Each length of list compiles anew, so fill up to one of few, with events after the block.
        capacity = next(n for n in _CAPACITIES[bool(index) :] if n >= max(count, capacity))
        spare = capacity - count
        times = np.concatenate([*times, np.full(spare, elapsed)])
        channels = np.concatenate([*channels, np.zeros(spare, np.int32)])
        events = pc.Events(times, channels, 2 * height * width)
        return Block(events, start_us, duration, channels[:count])

    expected = 0
    for index, group in itertools.groupby(pieces(), key=lambda piece: piece[0]):
        if index > expected:
            yield block(expected, [])
        yield block(index, (events for _, events in group))
        expected = index + 1


def present(column: pc.Circuit, block: Block, state: pc.State | None, **options: Any) -> pc.Result:
    """Run one block, from rest or from the state that the last block left."""
    inputs = {"input": block.input}
    return pc.simulate(column, inputs, duration=block.duration, dt=DT, state=state, **options)
