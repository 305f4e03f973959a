"""The .bin files of N-MNIST. Those of N-Caltech101 differ only in the size of the sensor.

There is no header. A record has five bytes: x, y, and then one bit of polarity and 23 bits of time
in µs, with the most significant first.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pcdyn.io.events.binary import require_whole_events
from pcdyn.io.events.source import CHUNK, Columns, Sensor, Source

_SENSOR = (34, 34)
_RECORD_BYTES = 5
# The third byte holds the polarity, above the top 7 bits of the time.
_POLARITY_SHIFT = 7
_TIME_MASK = 0x7F
# A record with this y is no event: it adds so many µs to all later times.
_OVERFLOW_Y = 240
_OVERFLOW_US = 1 << 13


def open_nmnist(path: Path, sensor: Sensor | None) -> Source:
    """N-MNIST, whose sensor has 34 × 34 pixels unless `sensor` gives another size."""
    require_whole_events(path.stat().st_size % _RECORD_BYTES)
    return Source("N-MNIST", lambda: _read_chunks(path), sensor or _SENSOR, time_unit="us")


def _read_chunks(path: Path) -> Iterator[Columns]:
    earlier_overflows = 0
    with path.open("rb") as file:
        while data := file.read(_RECORD_BYTES * CHUNK):
            records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
            x, y, high, middle, low = records.T.astype(int)

            is_event = y != _OVERFLOW_Y
            overflows = earlier_overflows + np.cumsum(~is_event)
            earlier_overflows = overflows[-1]

            timestamp = ((high & _TIME_MASK) << 16) | (middle << 8) | low
            t = timestamp + overflows * _OVERFLOW_US
            yield {
                "t": t[is_event],
                "x": x[is_event],
                "y": y[is_event],
                "p": high[is_event] >> _POLARITY_SHIFT,
            }
