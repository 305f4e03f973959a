"""The clock of an EVT 3 stream, with the ticks that faery needs to follow it.

A TIME_HIGH word counts ticks of 4.096 ms, from 0 to 4095 and round again. faery ignores a first
tick above 4093, and sees the count go round only from exactly 4095 to 0. It then misdates events.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdyn.io.events.source import CHUNK

# A word has 16 bits. The top 4 give its type, and in a TIME_HIGH word the other 12 are the tick.
_WORD = np.dtype("<u2")
WORD_BYTES = _WORD.itemsize
_TYPE_MASK = 0xF000
_TICK_MASK = 0x0FFF
_TIME_HIGH = 0x8000

_LAST_TICK = 4095
_HALF_CYCLE = 2048
_MAX_FIRST_TICK = 4093  # The latest that faery accepts at the start of a file.


class _Chunk(NamedTuple):
    """Some words of a file, and the ticks that are missing among them.

    Attributes:
        words: The words as they are in the file.
        places: For each missing tick, the index of the word before which it belongs.
        ticks: The missing ticks.
    """

    words: np.ndarray
    places: list[int]
    ticks: list[int]


@contextlib.contextmanager
def with_every_tick(path: Path, header: bytes) -> Iterator[Path]:
    """The file itself or, if it lacks a tick that faery needs, a temporary copy that has it."""
    if not any(chunk.ticks for chunk in _find_missing_ticks(path, len(header))):
        yield path
        return

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        with copy.open("wb") as file:
            file.write(header)
            for chunk in _find_missing_ticks(path, len(header)):
                added_words = [_TIME_HIGH | tick for tick in chunk.ticks]
                np.insert(chunk.words, chunk.places, added_words).tofile(file)
        yield copy


def _find_missing_ticks(path: Path, header_bytes: int) -> Iterator[_Chunk]:
    """All the words after the header, in chunks that each list the ticks that they lack."""
    previous_tick = None
    for words in _read_words(path, header_bytes):
        chunk = _Chunk(words, places=[], ticks=[])
        tick_places = np.flatnonzero((words & _TYPE_MASK) == _TIME_HIGH)
        if tick_places.size == 0:
            yield chunk
            continue
        ticks = (words[tick_places] & _TICK_MASK).astype(int)

        # faery follows a late first tick once it has seen one from the middle of the cycle.
        if previous_tick is None and ticks[0] > _MAX_FIRST_TICK:
            chunk.places.append(tick_places[0])
            chunk.ticks.append(_HALF_CYCLE)

        # A fall by over half a cycle is the count going round. Spell it out as 4095 and then 0.
        steps = np.diff(ticks, prepend=previous_tick or 0)
        goes_round = steps < -_HALF_CYCLE
        is_spelt_out = steps == -_LAST_TICK
        for place in tick_places[goes_round & ~is_spelt_out]:
            chunk.places.extend([place, place])
            chunk.ticks.extend([_LAST_TICK, 0])

        previous_tick = ticks[-1]
        yield chunk


def _read_words(path: Path, header_bytes: int) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        file.seek(header_bytes)
        while data := file.read(WORD_BYTES * CHUNK):
            yield np.frombuffer(data, _WORD)
