"""The formats that cameras write: AEDAT 4, Prophesee RAW and DAT, Event Stream and N-MNIST."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from xml.parsers import expat

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.events.evt3 import with_every_tick
from pcdyn.io.events.source import CHUNK, Columns, Source

# faery needs a size for a file that states none. No header can hold this one and mean it.
_UNSTATED = (65535, 65535)
_LONGEST_AEDAT_HEADER = 1 << 24
# An N-MNIST record in this row is no event: it adds 2^13 µs to all later times.
_OVERFLOW_ROW, _OVERFLOW_US = 240, 1 << 13
_PROPHESEE_HEADER = re.compile(rb"(?:%[^\x00-\x08\n]*\n)*")


def _faery() -> Any:
    return import_extra("faery", "events")


def _columns(events: np.ndarray, polarity: str = "on") -> Columns:
    return {"t": events["t"], "x": events["x"], "y": events["y"], "p": events[polarity]}


def _sensor(dimensions: tuple[int, int] | None) -> tuple[int, int] | None:
    return None if dimensions in (None, _UNSTATED) else (dimensions[1], dimensions[0])


def _require_whole(bytes_left_over: int) -> None:
    """faery drops a partial event without a word, so a cut file would pass for a whole one."""
    if bytes_left_over:
        raise InputError("The file is truncated: it ends within an event. Copy it again.")


def _prophesee_header(path: Path) -> bytes:
    with path.open("rb") as file:
        match = _PROPHESEE_HEADER.match(file.read(1 << 16))
    if not (match and match[0]):
        raise InputError("It has no Prophesee header. Check its suffix, or convert it to HDF5.")
    header, end, _ = match[0].partition(b"% end\n")
    return header + end


def open_raw(path: Path) -> Source:
    """Prophesee RAW, in EVT 2 or EVT 3."""
    header = _prophesee_header(path)
    if re.search(rb"evt 2\.1|EVT2\.?1|evt 4|EVT4", header):
        raise InputError(
            "pcdyn reads EVT 2.0 and 3.0 only. Convert it with Prophesee's metavision_file_to_dat."
        )
    with _faery().evt.Decoder(path, _UNSTATED, None) as decoder:
        version, sensor = decoder.version, _sensor(decoder.dimensions)
    _require_whole((path.stat().st_size - len(header)) % (2 if version == "evt3" else 4))

    def chunks() -> Iterator[Columns]:
        file = with_every_tick(path, header) if version == "evt3" else contextlib.nullcontext(path)
        with file as whole, _faery().evt.Decoder(whole, _UNSTATED, None) as decoder:
            yield from (_columns(packet["events"]) for packet in decoder if "events" in packet)

    return Source(f"Prophesee RAW (EVT {version[3:]})", chunks, sensor, "us")


def open_dat(path: Path) -> Source:
    """Prophesee DAT. Two bytes after the header give the events' type and size."""
    _require_whole((path.stat().st_size - len(_prophesee_header(path)) - 2) % 8)
    with _faery().dat.Decoder(path, _UNSTATED, "dat2") as decoder:
        if decoder.event_type == "trigger":
            raise InputError("It holds triggers, not pixel events. Use the _cd or _td file.")
        sensor = _sensor(decoder.dimensions)

    def chunks() -> Iterator[Columns]:
        with _faery().dat.Decoder(path, _UNSTATED, "dat2") as decoder:
            yield from (_columns(events, "payload") for events in decoder)

    return Source("Prophesee DAT", chunks, sensor, "us")


def open_es(path: Path) -> Source:
    """Event Stream, from a DVS or an ATIS. Its y counts from the bottom, and is turned over."""
    with _faery().es.Decoder(path, 0) as decoder:
        kind, sensor = decoder.event_type, _sensor(decoder.dimensions)
    if kind not in ("dvs", "atis") or sensor is None:
        raise InputError(f"It holds {kind} events, with no polarity. Use a DVS or ATIS recording.")

    def chunks() -> Iterator[Columns]:
        address = struct.pack("<HH", *sensor[::-1])  # The header's last bytes.
        with _faery().es.Decoder(path, 0) as decoder:
            for events in (packet for packet in decoder if packet.size):
                address = struct.pack("<HH", events["x"][-1], events["y"][-1])
                events["y"] = sensor[0] - 1 - events["y"]
                if kind == "atis":
                    yield _columns(events[~events["exposure"]], "polarity")
                else:
                    yield _columns(events)
        # Events vary in length, so check that the last whole one ends the file, bar clock ticks.
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - (1 << 20)))
            tail = file.read().rstrip(b"\xfc\xfd\xfe\xff")
        _require_whole(len(tail.rpartition(address)[2]))

    return Source("Event Stream", chunks, sensor, "us")


def _check_aedat(file: BinaryIO, size: int) -> None:
    """Check the header and the packets' lengths, which faery trusts: bad ones abort the process."""
    if re.match(rb"#!AER-DAT[123]", file.read(14)):
        raise InputError("pcdyn reads AEDAT 4 only. Convert it with iniVation's DV software.")
    header = file.read(min(int.from_bytes(file.read(4), "little"), _LONGEST_AEDAT_HEADER))

    def number(form: str, at: int) -> int:
        if at < 0:
            raise ValueError("its header points outside itself")
        return struct.unpack_from(f"<{form}", header, at)[0]

    # A flatbuffer table of the compression, the position of the index, and an XML description.
    table = number("I", 0)
    fields = table - number("i", table)
    if not 10 <= number("H", fields) <= len(header) - fields:
        raise ValueError("its header has no description")
    compression, index, description = (table + number("H", fields + n) for n in (4, 6, 8))
    number("i", compression)
    text = description + number("I", description)
    (xml,) = struct.unpack_from(f"{number('I', text)}s", header, text + 4)
    expat.ParserCreate().Parse(xml.decode(), True)

    end = number("q", index) if index != table and number("q", index) >= 0 else size
    while file.tell() < min(end, size):
        file.seek(struct.unpack("<iI", file.read(8))[1], os.SEEK_CUR)
    if file.tell() != end or end > size:
        raise ValueError("its packets do not end where they should")


def open_aedat(path: Path) -> Source:
    """AEDAT 4. Each of its event tracks is a camera, and its frames are skipped."""
    with path.open("rb") as file:
        _check_aedat(file, path.stat().st_size)
    with _faery().aedat.Decoder(path) as decoder:
        tracks = [track for track in decoder.tracks() if track.data_type == "events"]
    if len(sizes := {_sensor(track.dimensions) for track in tracks}) != 1:
        raise InputError("It has no event tracks, or tracks of several sizes. Export one camera.")
    cameras = {track.id: number for number, track in enumerate(tracks)}

    def chunks() -> Iterator[Columns]:
        with _faery().aedat.Decoder(path) as decoder:
            for track, events in decoder:
                if track.id in cameras:
                    yield _columns(events) | {"c": np.full(len(events), cameras[track.id])}

    return Source("AEDAT 4", chunks, sizes.pop(), "us")


def open_nmnist(path: Path, sensor: tuple[int, int] | None) -> Source:
    """N-MNIST: x, y, a bit of polarity and 23 bits of time. N-Caltech101 differs only in size."""
    _require_whole(path.stat().st_size % 5)

    def chunks() -> Iterator[Columns]:
        earlier = 0
        with path.open("rb") as file:
            while data := file.read(5 * CHUNK):
                x, y, high, middle, low = np.frombuffer(data, np.uint8).reshape(-1, 5).T.astype(int)
                real = y != _OVERFLOW_ROW
                overflows = earlier + np.cumsum(~real)
                earlier = overflows[-1]
                t = ((high & 127) << 16 | middle << 8 | low) + overflows * _OVERFLOW_US
                yield {"t": t[real], "x": x[real], "y": y[real], "p": high[real] >> 7}

    return Source("N-MNIST", chunks, sensor or (34, 34), "us")
