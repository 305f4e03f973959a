"""The clock of an EVT 3 stream, with the ticks that faery needs to follow it.

A TIME_HIGH word counts ticks of 4.096 ms, from 0 to 4095 and round again. faery ignores a first
tick above 4093, and sees the count go round only from exactly 4095 to 0. It then misdates events.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pcdyn.io.events.source import CHUNK

_TIME_HIGH = 0x8000
_LAST, _HALF = 4095, 2048


@contextlib.contextmanager
def with_every_tick(path: Path, header: bytes) -> Iterator[Path]:
    """The file itself or, if it lacks a tick that faery needs, a temporary copy that has it."""
    if not any(places for _, places, _ in _missing_ticks(path, len(header))):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder, path.name)).open("wb") as file:
            file.write(header)
            for words, places, ticks in _missing_ticks(path, len(header)):
                np.insert(words, places, [_TIME_HIGH | tick for tick in ticks]).tofile(file)
        yield copy


def _missing_ticks(path: Path, start: int) -> Iterator[tuple[np.ndarray, list[int], list[int]]]:
    """Chunks of words, each with the places where ticks are missing, and those ticks."""
    latest = None
    with path.open("rb") as file:
        file.seek(start)
        while len(words := np.frombuffer(file.read(2 * CHUNK), "<u2")):
            places, missing = [], []
            if len(at := np.flatnonzero(words & 0xF000 == _TIME_HIGH)):
                ticks = words[at].astype(int) - _TIME_HIGH
                if latest is None and ticks[0] >= _LAST - 1:
                    places, missing = [at[0]], [_HALF]
                steps, latest = np.diff(ticks, prepend=latest or 0), ticks[-1]
                for place in at[(steps < -_HALF) & (steps > -_LAST)]:
                    places += [place, place]
                    missing += [_LAST, 0]
            yield words, places, missing
