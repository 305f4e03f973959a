"""AEDAT 4 files.

A file has a line with its version, the length of its header, and that header, which is a
FlatBuffers table. Packets of data follow, and then there may be an index of them.
"""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from xml.parsers import expat

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.binary import columns_of, import_faery, sensor_of
from pcdyn.io.events.source import Columns, Source

_VERSION_LINE_BYTES = len(b"#!AER-DAT4.0\r\n")
_OLDER_VERSION = re.compile(rb"#!AER-DAT[123]")
_MAX_HEADER_BYTES = 1 << 24  # A damaged length must not fill the memory.
_PACKET_HEADER = struct.Struct("<iI")  # The track, and the number of bytes that follow.

_UINT16 = struct.Struct("<H")
_INT32 = struct.Struct("<i")
_UINT32 = struct.Struct("<I")
_INT64 = struct.Struct("<q")

# A FlatBuffers table points to a "vtable", which gives its own size and the table's, and then the
# offset of each field in the table. These are the places of the header's fields in its vtable.
_COMPRESSION_SLOT = 4
_INDEX_POSITION_SLOT = 6
_DESCRIPTION_SLOT = 8
_MIN_VTABLE_BYTES = _DESCRIPTION_SLOT + _UINT16.size


def open_aedat(path: Path) -> Source:
    """AEDAT 4. Each of its event tracks is a camera, and its frames are skipped."""
    _check_structure(path)
    with import_faery().aedat.Decoder(path) as decoder:
        tracks = [track for track in decoder.tracks() if track.data_type == "events"]
    sensors = {sensor_of(track.dimensions) for track in tracks}
    if len(sensors) != 1:
        raise InputError("It has no event tracks, or tracks of several sizes. Export one camera.")
    camera_of_track = {track.id: camera for camera, track in enumerate(tracks)}

    def chunks() -> Iterator[Columns]:
        with import_faery().aedat.Decoder(path) as decoder:
            for track, events in decoder:
                if track.id in camera_of_track:
                    columns = columns_of(events)
                    columns["c"] = np.full(len(events), camera_of_track[track.id])
                    yield columns

    return Source("AEDAT 4", chunks, sensors.pop(), time_unit="us")


def _check_structure(path: Path) -> None:
    """Check the header and the packets' lengths, which faery trusts: bad ones abort the process."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        if _OLDER_VERSION.match(file.read(_VERSION_LINE_BYTES)):
            raise InputError("pcdyn reads AEDAT 4 only. Convert it with iniVation's DV software.")
        header_bytes = int.from_bytes(file.read(_UINT32.size), "little")
        header = file.read(min(header_bytes, _MAX_HEADER_BYTES))

        index_position = _parse_header(header)
        end_of_packets = file_bytes if index_position is None else index_position
        _check_packets(file, end_of_packets, file_bytes)


def _parse_header(header: bytes) -> int | None:
    """The position in the file of its index, if it has one.

    Every field is read, so that one which is damaged or lies outside the header raises an error.
    """

    def read(number: struct.Struct, position: int) -> int:
        if position < 0:  # `unpack_from` would count it from the end.
            raise ValueError("its header points outside itself")
        return number.unpack_from(header, position)[0]

    table = read(_UINT32, 0)
    vtable = table - read(_INT32, table)
    vtable_bytes = read(_UINT16, vtable)
    if not _MIN_VTABLE_BYTES <= vtable_bytes <= len(header) - vtable:
        raise ValueError("its header has no description")
    compression_offset = read(_UINT16, vtable + _COMPRESSION_SLOT)
    index_offset = read(_UINT16, vtable + _INDEX_POSITION_SLOT)
    description_offset = read(_UINT16, vtable + _DESCRIPTION_SLOT)

    read(_INT32, table + compression_offset)

    # The description field holds the distance to a string of XML, which starts with its length.
    description = table + description_offset
    string = description + read(_UINT32, description)
    xml_bytes = read(_UINT32, string)
    (xml,) = struct.unpack_from(f"{xml_bytes}s", header, string + _UINT32.size)
    expat.ParserCreate().Parse(xml.decode(), True)

    if index_offset == 0:  # The field is left out.
        return None
    index_position = read(_INT64, table + index_offset)
    return index_position if index_position >= 0 else None


def _check_packets(file: BinaryIO, end_of_packets: int, file_bytes: int) -> None:
    """Skip from packet to packet, and check that the last one ends where it should."""
    while file.tell() < min(end_of_packets, file_bytes):
        _, packet_bytes = _PACKET_HEADER.unpack(file.read(_PACKET_HEADER.size))
        file.seek(packet_bytes, os.SEEK_CUR)
    if file.tell() != end_of_packets or end_of_packets > file_bytes:
        raise ValueError("its packets do not end where they should")
