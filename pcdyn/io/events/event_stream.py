"""Event Stream (.es) files, from a DVS or an ATIS."""

import struct
from collections.abc import Iterator
from pathlib import Path

from pcdyn.core.errors import InputError
from pcdyn.io.events.binary import columns_of, import_faery, require_whole_events, sensor_of
from pcdyn.io.events.source import Columns, Source

# An event ends with its x and y in this form, and the header with the width and the height.
_ADDRESS = struct.Struct("<HH")
# Each of these bytes, between events, only advances the clock or marks a reset.
_CLOCK_BYTES = b"\xfc\xfd\xfe\xff"
_TAIL_BYTES = 1 << 20  # How much of the file's end is searched for the last event.


def open_es(path: Path) -> Source:
    """Event Stream. Its y counts from the bottom, and is turned to count from the top."""
    with import_faery().es.Decoder(path, 0) as decoder:
        kind = decoder.event_type
        sensor = sensor_of(decoder.dimensions)
    if kind not in ("dvs", "atis") or sensor is None:
        raise InputError(f"It holds {kind} events, with no polarity. Use a DVS or ATIS recording.")
    height, width = sensor

    def chunks() -> Iterator[Columns]:
        last_address = _ADDRESS.pack(width, height)  # A file with no events ends with its header.
        with import_faery().es.Decoder(path, 0) as decoder:
            for events in decoder:
                if events.size == 0:
                    continue
                last_address = _ADDRESS.pack(events["x"][-1], events["y"][-1])
                events["y"] = height - 1 - events["y"]
                if kind == "atis":
                    # An ATIS also measures exposure, in events that are not changes of brightness.
                    changes = events[~events["exposure"]]
                    yield columns_of(changes, polarity_field="polarity")
                else:
                    yield columns_of(events)
        require_whole_events(_bytes_after(last_address, path))

    return Source("Event Stream", chunks, sensor, time_unit="us")


def _bytes_after(last_address: bytes, path: Path) -> int:
    """How many bytes follow the last whole event, apart from those of the clock.

    Clock bytes lie between the events, so the file's size does not show whether it was cut.
    """
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        tail = file.read().rstrip(_CLOCK_BYTES)
    _, _, left_over = tail.rpartition(last_address)
    return len(left_over)
