"""Prophesee's RAW and DAT files. Both start with lines of text that begin with "%"."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from pcdyn.core.errors import InputError
from pcdyn.io.events import evt3
from pcdyn.io.events.binary import (
    UNSTATED_SIZE,
    columns_of,
    import_faery,
    require_whole_events,
    sensor_of,
)
from pcdyn.io.events.source import Columns, Source

# A line with a control character is binary data that happens to start with "%".
_HEADER_LINES = re.compile(rb"(?:%[^\x00-\x08\n]*\n)*")
_END_OF_HEADER = b"% end\n"  # Not every file has it.
_MAX_HEADER_BYTES = 1 << 16
_UNSUPPORTED_ENCODING = re.compile(rb"evt 2\.1|EVT2\.?1|evt 4|EVT4")

_EVT2_WORD_BYTES = 4
_DAT_TYPE_AND_SIZE_BYTES = 2  # They follow the header, and describe the events.
_DAT_EVENT_BYTES = 8


def open_raw(path: Path) -> Source:
    """Prophesee RAW, in EVT 2 or EVT 3."""
    header = _read_header(path)
    if _UNSUPPORTED_ENCODING.search(header):
        raise InputError(
            "pcdyn reads EVT 2.0 and 3.0 only. Convert it with Prophesee's metavision_file_to_dat."
        )

    with import_faery().evt.Decoder(path, UNSTATED_SIZE, None) as decoder:
        version = decoder.version
        sensor = sensor_of(decoder.dimensions)
    is_evt3 = version == "evt3"
    word_bytes = evt3.WORD_BYTES if is_evt3 else _EVT2_WORD_BYTES
    data_bytes = path.stat().st_size - len(header)
    require_whole_events(data_bytes % word_bytes)

    def chunks() -> Iterator[Columns]:
        file = evt3.with_every_tick(path, header) if is_evt3 else contextlib.nullcontext(path)
        with file as readable, import_faery().evt.Decoder(readable, UNSTATED_SIZE, None) as decoder:
            for packet in decoder:
                if "events" in packet:
                    yield columns_of(packet["events"])

    name = f"Prophesee RAW (EVT {version.removeprefix('evt')})"
    return Source(name, chunks, sensor, time_unit="us")


def open_dat(path: Path) -> Source:
    """Prophesee DAT, whose events all have one size."""
    data_bytes = path.stat().st_size - len(_read_header(path)) - _DAT_TYPE_AND_SIZE_BYTES
    require_whole_events(data_bytes % _DAT_EVENT_BYTES)
    with import_faery().dat.Decoder(path, UNSTATED_SIZE, "dat2") as decoder:
        if decoder.event_type == "trigger":
            raise InputError("It holds triggers, not pixel events. Use the _cd or _td file.")
        sensor = sensor_of(decoder.dimensions)

    def chunks() -> Iterator[Columns]:
        with import_faery().dat.Decoder(path, UNSTATED_SIZE, "dat2") as decoder:
            for events in decoder:
                yield columns_of(events, polarity_field="payload")

    return Source("Prophesee DAT", chunks, sensor, time_unit="us")


def _read_header(path: Path) -> bytes:
    """The lines of text at the start of the file, up to and including any "% end"."""
    with path.open("rb") as file:
        match = _HEADER_LINES.match(file.read(_MAX_HEADER_BYTES))
    lines = match[0] if match else b""
    if not lines:
        raise InputError("It has no Prophesee header. Check its suffix, or convert it to HDF5.")
    before_end, end, _ = lines.partition(_END_OF_HEADER)
    return before_end + end
