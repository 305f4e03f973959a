"""Parsing what pyabf drops or keeps private of an ABF header: the exact clock, µ and the protocol.

The offsets are those of Axon's File Support Pack, in abfheadr.h and ProtocolStructs.h.
"""

import dataclasses
import mmap
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from pcdyn.io.responses.ephys.abf_records import (
    BLOCK_BYTES,
    Epoch,
    Header,
    InputChannel,
    Location,
    Output,
    Protocol,
    UserList,
)

_Bytes = bytes | mmap.mmap
_Record = TypeVar("_Record", Protocol, InputChannel, Output, Epoch, UserList)

_MAX_SWEEPS = 100_000

# In both versions, the "synch array" has a record for each sweep: its start, and then its length.
_SYNCH_BYTES = 8
_SYNCH_LENGTH_AT = 4

# The offsets and sizes of ABF 1.
_ABF1_VERSION_AT = 4
_ABF1_SAMPLE_COUNT_AT = 10
_ABF1_SWEEP_COUNT_AT = 16
_ABF1_DATA_BLOCK_AT = 40
_ABF1_TAG_BLOCK_AT = 44
_ABF1_TAG_COUNT_AT = 48
_ABF1_SYNCH_BLOCK_AT = 92
_ABF1_SYNCH_COUNT_AT = 96
_ABF1_CHANNEL_COUNT_AT = 120
_ABF1_SECOND_INTERVAL_AT = 126
_ABF1_SAMPLING_ORDER_AT = 410
_ABF1_USER_LIST_ENABLED_AT = 3360
_ABF1_HEADER_BYTES = 6144
_ABF1_SAMPLE_BYTES = 2
_ABF1_TAG_BYTES = 64
_ABF1_CHANNELS = 16
_ABF1_OUTPUTS = 2
_ABF1_EPOCHS_PER_OUTPUT = 10

# The offsets and sizes of ABF 2.
_ABF2_MINOR_VERSION_AT = 6
_ABF2_SWEEP_COUNT_AT = 12
_ABF2_SECTION_TABLE_AT = 76
_ABF2_SECTION_ENTRY = struct.Struct("<IIq")
_ABF2_SECTIONS = 18
_ABF2_STRINGS_HEADER_BYTES = 44

# Places in the table of sections of ABF 2.
_PROTOCOL_SECTION = 0
_CHANNEL_SECTION = 1
_OUTPUT_SECTION = 2
_EPOCH_SECTION = 5
_USER_LIST_SECTION = 6
_STRINGS_SECTION = 9
_SYNCH_SECTION = 15


class _Section(NamedTuple):
    """A part of the file that holds records of one size."""

    block: int
    record_bytes: int
    records: int

    @property
    def start(self) -> int:
        return self.block * BLOCK_BYTES

    def record_starts(self) -> list[int]:
        return [self.start + n * self.record_bytes for n in range(self.records)]


def read_header(data: _Bytes) -> Header:
    """The header of the file whose bytes are `data`."""
    signature = data[:4]
    if signature == b"ABF ":
        return _read_abf1(data)
    if signature == b"ABF2":
        return _read_abf2(data)
    raise ValueError("it does not start as ABF does")


def _read_abf1(data: _Bytes) -> Header:
    def section(block_at: int, record_bytes: int, count_at: int) -> _Section:
        return _Section(_unpack(data, "i", block_at), record_bytes, _unpack(data, "i", count_at))

    samples = section(_ABF1_DATA_BLOCK_AT, _ABF1_SAMPLE_BYTES, _ABF1_SAMPLE_COUNT_AT)
    tags = section(_ABF1_TAG_BLOCK_AT, _ABF1_TAG_BYTES, _ABF1_TAG_COUNT_AT)
    synch = section(_ABF1_SYNCH_BLOCK_AT, _SYNCH_BYTES, _ABF1_SYNCH_COUNT_AT)
    sweep_count = _unpack(data, "i", _ABF1_SWEEP_COUNT_AT)
    _require_plausible_counts(sweep_count, [samples, tags, synch], len(data))

    # Before version 1.6 the header had 2 kB. The fields beyond that must read as 0, not as samples.
    header = data[: min(samples.start, _ABF1_HEADER_BYTES)].ljust(_ABF1_HEADER_BYTES, b"\0")

    channel_count = _unpack(header, "h", _ABF1_CHANNEL_COUNT_AT)
    sampling_order = struct.unpack_from(f"<{_ABF1_CHANNELS}h", header, _ABF1_SAMPLING_ORDER_AT)
    channels = [_abf1_record(InputChannel, header, n) for n in sampling_order[:channel_count]]

    protocol = _abf1_record(Protocol, header, 0)
    second_interval = _unpack(header, "f", _ABF1_SECOND_INTERVAL_AT)
    protocol.has_split_clock = second_interval not in (0, protocol.interval)
    protocol.interval *= len(channels)  # They are sampled in turn.

    return Header(
        version=round(_unpack(data, "f", _ABF1_VERSION_AT), 2),
        protocol=protocol,
        channels=channels,
        outputs=[_abf1_output(header, number) for number in range(_ABF1_OUTPUTS)],
        sweep_lengths=_sweep_lengths(data, synch),
    )


def _abf1_output(header: bytes, number: int) -> Output:
    output = _abf1_record(Output, header, number)
    output.number = number

    first_epoch = number * _ABF1_EPOCHS_PER_OUTPUT
    for position in range(_ABF1_EPOCHS_PER_OUTPUT):
        output.epochs[position] = _abf1_record(Epoch, header, first_epoch + position)

    if _unpack_entry(header, "h", _ABF1_USER_LIST_ENABLED_AT, number):
        output.user_list = _abf1_record(UserList, header, number)
    return output


def _abf1_record(record_type: type[_Record], header: bytes, index: int) -> _Record:
    """The record whose fields are at `index` in their arrays."""
    values = {}
    for name, location in _locations(record_type).items():
        value = _unpack_entry(header, location.format, location.abf1, index)
        values[name] = _decode(value) if location.is_text else value
    return record_type(**values)


def _read_abf2(data: _Bytes) -> Header:
    sections, strings = _abf2_sections_and_strings(data)

    def starts(section: int) -> list[int]:
        return sections[section].record_starts()

    def record(record_type: type[_Record], start: int) -> _Record:
        values = {}
        for name, location in _locations(record_type).items():
            if location.is_text:
                values[name] = _decode(strings[_unpack(data, "i", start + location.abf2)])
            else:
                values[name] = _unpack(data, location.format, start + location.abf2)
        return record_type(**values)

    # Records begin with their own number, and an epoch's goes on with that of its output.
    user_lists = {}
    for start in starts(_USER_LIST_SECTION):
        user_lists[_unpack(data, "h", start)] = record(UserList, start)

    epochs_by_output: dict[int, dict[int, Epoch]] = {}
    for start in starts(_EPOCH_SECTION):
        position, output_number = struct.unpack_from("<2h", data, start)
        epochs_by_output.setdefault(output_number, {})[position] = record(Epoch, start)

    outputs = []
    for start in starts(_OUTPUT_SECTION):
        output = record(Output, start)
        output.number = _unpack(data, "h", start)
        output.epochs = epochs_by_output.get(output.number, {})
        output.user_list = user_lists.get(output.number)
        outputs.append(output)

    return Header(
        version=2 + data[_ABF2_MINOR_VERSION_AT] / 10,
        protocol=record(Protocol, starts(_PROTOCOL_SECTION)[0]),
        channels=[record(InputChannel, start) for start in starts(_CHANNEL_SECTION)],
        outputs=outputs,
        sweep_lengths=_sweep_lengths(data, sections[_SYNCH_SECTION]),
    )


def _abf2_sections_and_strings(data: _Bytes) -> tuple[list[_Section], list[bytes]]:
    """The table of sections, checked against the file's size, and the strings by their index."""
    table_end = _ABF2_SECTION_TABLE_AT + _ABF2_SECTIONS * _ABF2_SECTION_ENTRY.size
    table = data[_ABF2_SECTION_TABLE_AT:table_end]
    sections = [_Section(*entry) for entry in _ABF2_SECTION_ENTRY.iter_unpack(table)]

    # The strings' entry gives the size of all of them together, so it is checked as plain bytes.
    text = sections[_STRINGS_SECTION]
    sections[_STRINGS_SECTION] = _Section(text.block, 1, max(text.record_bytes, text.records))
    _require_plausible_counts(_unpack(data, "I", _ABF2_SWEEP_COUNT_AT), sections, len(data))

    joined = data[text.start + _ABF2_STRINGS_HEADER_BYTES : text.start + text.record_bytes]
    return sections, [b"", *joined.split(b"\0")]  # The indices count from 1.


def _require_plausible_counts(sweeps: int, sections: Iterable[_Section], file_bytes: int) -> None:
    """pyabf allocates whatever the header's counts say, so hold them against the file's size."""
    ends = [
        section.start + max(section.record_bytes, 1) * section.records
        for section in sections
        if section.records != 0
    ]
    if not 0 <= sweeps <= _MAX_SWEEPS or not all(0 <= end <= file_bytes for end in ends):
        raise ValueError("its header describes more data than it holds")


def _sweep_lengths(data: _Bytes, synch: _Section) -> list[int]:
    return [_unpack(data, "i", start + _SYNCH_LENGTH_AT) for start in synch.record_starts()]


def _locations(record_type: type[_Record]) -> dict[str, Location]:
    """Where each stored field of a record is, by name."""
    fields = dataclasses.fields(record_type)
    return {field.name: field.metadata["location"] for field in fields if field.metadata}


def _unpack(data: _Bytes, format: str, offset: int) -> Any:
    """One little-endian value."""
    return struct.unpack_from(f"<{format}", data, offset)[0]


def _unpack_entry(data: _Bytes, format: str, array_offset: int, index: int) -> Any:
    """One entry of an array."""
    return _unpack(data, format, array_offset + index * struct.calcsize(format))


def _decode(text: bytes) -> str:
    return text.partition(b"\0")[0].decode("latin-1").strip()
