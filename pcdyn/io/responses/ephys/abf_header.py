"""What pyabf drops or keeps private of an ABF header: the exact clock, µ, and the protocols.

The offsets are those of Axon's File Support Pack, in abfheadr.h and ProtocolStructs.h.
"""

import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

BLOCK = 512
_MAX_SWEEPS = 100_000
_ABF1_OUTPUTS, _ABF1_EPOCHS = 2, 10
# Places in the table of sections of ABF 2.
_PROTOCOL, _CHANNELS, _OUTPUTS, _EPOCHS, _LISTS, _STRINGS, _SYNCH = 0, 1, 2, 5, 6, 9, 15

# A field's format, its offset in the ABF 1 header, and its offset in a record of ABF 2. ABF 1 has
# an array for each field. For text, ABF 2 has an index into its strings.
_Fields = dict[str, tuple[str, int, int]]
_PROTOCOL_FIELDS: _Fields = {
    "mode": ("h", 8, 0),
    "interval": ("f", 122, 2),
    "planned_sweeps": ("i", 146, 30),
    "output_range": ("f", 248, 114),
    "output_steps": ("i", 256, 122),
    "alternates": ("h", 5876, 182),
}
_CHANNEL_FIELDS: _Fields = {
    "name": ("10s", 442, 74),
    "unit": ("8s", 602, 78),
    "highpass": ("f", 1242, 60),
    "highpass_type": ("b", 2004, 65),
}
_OUTPUT_FIELDS: _Fields = {
    "name": ("10s", 1306, 24),
    "unit": ("8s", 1346, 28),
    "per_volt": ("f", 1378, 8),
    "holding": ("f", 1394, 12),
    "file_block": ("i", 2048, 32),
    "file_sweeps": ("i", 2056, 36),
    "calibration_gain": ("f", 2074, 16),
    "calibration_offset": ("f", 2090, 20),
    "enabled": ("h", 2296, 40),
    "source": ("h", 2300, 42),
    "keeps_level": ("h", 2304, 44),
    "conditioned": ("h", 3260, 60),
    "post_train_time": ("f", 3304, 82),
    "post_train_level": ("f", 3312, 86),
}
_EPOCH_FIELDS: _Fields = {
    "period": ("i", 2136, 22),
    "width": ("i", 2216, 26),
    "shape": ("h", 2308, 4),
    "level": ("f", 2348, 6),
    "level_step": ("f", 2428, 10),
    "duration": ("i", 2508, 14),
    "duration_step": ("i", 2588, 18),
}
_LIST_FIELDS: _Fields = {
    "parameter": ("h", 3368, 4),
    "values": ("256s", 3376, 8),
    "repeats": ("h", 4400, 6),
}


class Header(NamedTuple):
    """The header of either version.

    Attributes:
        version: Such as 1.83 or 2.9.
        protocol: The fields of the protocol. Its `interval` is in µs, for one channel.
        channels: The fields of each recorded channel.
        outputs: The fields of each output, with its `number`, its `epochs` by number, and its
            `user_list` or None.
        lengths: The samples of all channels in each sweep, if the file lists them.
    """

    version: float
    protocol: SimpleNamespace
    channels: list[SimpleNamespace]
    outputs: list[SimpleNamespace]
    lengths: list[int]


def read_header(data: Any) -> Header:
    """The header of the file whose bytes are `data`."""
    if data[:4] not in (b"ABF ", b"ABF2"):
        raise ValueError("it does not start as ABF does")
    return _version_2(data) if data[:4] == b"ABF2" else _version_1(data)


def _require_counts(sweeps: int, sections: list[tuple[int, int, int]], size: int) -> None:
    """pyabf allocates whatever the header's counts say, so hold them against the file's size."""
    ends = [block * BLOCK + max(length, 1) * count for block, length, count in sections if count]
    if not 0 <= sweeps <= _MAX_SWEEPS or not all(0 <= end <= size for end in ends):
        raise ValueError("its header describes more data than it holds")


def _number(data: Any, form: str, at: int) -> Any:
    return struct.unpack_from(f"<{form}", data, at)[0]


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode("latin-1").strip()


def _version_1(data: Any) -> Header:
    version, _, samples, _, sweeps = struct.unpack_from("<fhihi", data, 4)
    data_block, tag_block, tags = struct.unpack_from("<3i", data, 40)
    synch_block, synchs = struct.unpack_from("<2i", data, 92)
    sections = [(data_block, 2, samples), (tag_block, 64, tags), (synch_block, 8, synchs)]
    _require_counts(sweeps, sections, len(data))
    data_start = data_block * BLOCK
    header = data[: min(data_start, 6144)].ljust(6144, b"\0")  # It had 2 kB before version 1.6.

    def record(fields: _Fields, index: int) -> SimpleNamespace:
        found = {}
        for name, (form, at, _) in fields.items():
            value = _number(header, form, at + index * struct.calcsize(form))
            found[name] = _text(value) if form.endswith("s") else value
        return SimpleNamespace(**found)

    protocol = record(_PROTOCOL_FIELDS, 0)
    protocol.split_clock = _number(header, "f", 126) not in (0, protocol.interval)
    sampled = struct.unpack_from("<16h", header, 410)[: _number(header, "h", 120)]
    channels = [record(_CHANNEL_FIELDS, n) for n in sampled]
    protocol.interval *= len(channels)  # They are sampled in turn.
    outputs = [record(_OUTPUT_FIELDS, n) for n in range(_ABF1_OUTPUTS)]
    for n, output in enumerate(outputs):
        epochs = (record(_EPOCH_FIELDS, n * _ABF1_EPOCHS + e) for e in range(_ABF1_EPOCHS))
        output.number, output.epochs = n, dict(enumerate(epochs))
        output.user_list = record(_LIST_FIELDS, n) if _number(header, "h", 3360 + 2 * n) else None
    lengths = [_number(data, "i", synch_block * BLOCK + 8 * n + 4) for n in range(synchs)]
    return Header(round(version, 2), protocol, channels, outputs, lengths)


def _version_2(data: Any) -> Header:
    sections = list(struct.iter_unpack("<IIq", data[76 : 76 + 18 * 16]))
    block, length, count = sections[_STRINGS]  # Their length is that of all of them together.
    sections[_STRINGS] = (block, 1, max(length, count))
    _require_counts(_number(data, "I", 12), sections, len(data))
    # They follow a header of 44 bytes, and count from 1.
    strings = [b"", *data[block * BLOCK + 44 : block * BLOCK + length].split(b"\0")]

    def starts(section: int) -> list[int]:
        block, length, count = sections[section]
        return [block * BLOCK + n * length for n in range(count)]

    def record(fields: _Fields, start: int) -> SimpleNamespace:
        found = {}
        for name, (form, _, at) in fields.items():
            value = _number(data, "i" if form.endswith("s") else form, start + at)
            found[name] = _text(strings[value]) if form.endswith("s") else value
        return SimpleNamespace(**found)

    protocol = record(_PROTOCOL_FIELDS, starts(_PROTOCOL)[0])
    protocol.split_clock = False
    channels = [record(_CHANNEL_FIELDS, at) for at in starts(_CHANNELS)]
    # Records begin with their own number, and an epoch's goes on with that of its output.
    lists = {_number(data, "h", at): record(_LIST_FIELDS, at) for at in starts(_LISTS)}
    epochs = {struct.unpack_from("<2h", data, at): at for at in starts(_EPOCHS)}
    outputs = []
    for start in starts(_OUTPUTS):
        outputs.append(output := record(_OUTPUT_FIELDS, start))
        output.number = n = _number(data, "h", start)
        output.epochs = {e: record(_EPOCH_FIELDS, at) for (e, of), at in epochs.items() if of == n}
        output.user_list = lists.get(n)
    lengths = [_number(data, "i", at + 4) for at in starts(_SYNCH)]
    return Header(2 + data[6] / 10, protocol, channels, outputs, lengths)
