"""The records of an ABF header that pcdyn uses, and where each of their fields is stored.

The offsets are those of Axon's File Support Pack, in abfheadr.h and ProtocolStructs.h.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

BLOCK_BYTES = 512
"""Sections of a file start at whole blocks."""

_EPISODIC_MODE = 5


class Location(NamedTuple):
    """Where a field is stored.

    Attributes:
        format: For `struct`. Where ABF 1 has text, ABF 2 has an index into its strings.
        abf1: Its offset in the header, which has an array for each field with an entry per record.
        abf2: Its offset in its own record.
    """

    format: str
    abf1: int
    abf2: int

    @property
    def is_text(self) -> bool:
        return self.format.endswith("s")


def _stored(format: str, *, abf1: int, abf2: int) -> Any:
    """A field that `abf_header` reads from the file."""
    return field(metadata={"location": Location(format, abf1, abf2)})


@dataclass
class Protocol:
    """The settings of the whole recording.

    Attributes:
        mode: The mode of acquisition, by number.
        interval: The time between two samples of one channel, in µs.
        planned_sweeps: How many sweeps the protocol has.
        output_range: The largest output of the digital-to-analogue converter, in volts.
        output_steps: The converter's number of steps in that range.
        alternates: Whether the first two outputs take turns from sweep to sweep.
        has_split_clock: Whether the sampling rate changes within a sweep, as ABF 1 allows.
    """

    mode: int = _stored("h", abf1=8, abf2=0)
    interval: float = _stored("f", abf1=122, abf2=2)
    planned_sweeps: int = _stored("i", abf1=146, abf2=30)
    output_range: float = _stored("f", abf1=248, abf2=114)
    output_steps: int = _stored("i", abf1=256, abf2=122)
    alternates: int = _stored("h", abf1=5876, abf2=182)
    has_split_clock: bool = False

    @property
    def is_episodic(self) -> bool:
        """Whether this is the only mode of acquisition in which outputs play waveforms."""
        return self.mode == _EPISODIC_MODE


@dataclass
class InputChannel:
    """A recorded channel, with the cutoff in Hz and the type of its conditioner's high-pass."""

    name: str = _stored("10s", abf1=442, abf2=74)
    unit: str = _stored("8s", abf1=602, abf2=78)
    highpass: float = _stored("f", abf1=1242, abf2=60)
    highpass_type: int = _stored("b", abf1=2004, abf2=65)


@dataclass
class Epoch:
    """One part of a command, such as a step or a train of pulses. Its times are in samples.

    Attributes:
        period: That of a train.
        width: That of a train's pulses.
        shape: By number. An epoch that is off has 0.
        level: In the first sweep, in the output's unit.
        level_increment: What each later sweep adds to it.
        duration: In the first sweep.
        duration_increment: What each later sweep adds to it.
    """

    period: int = _stored("i", abf1=2136, abf2=22)
    width: int = _stored("i", abf1=2216, abf2=26)
    shape: int = _stored("h", abf1=2308, abf2=4)
    level: float = _stored("f", abf1=2348, abf2=6)
    level_increment: float = _stored("f", abf1=2428, abf2=10)
    duration: int = _stored("i", abf1=2508, abf2=14)
    duration_increment: int = _stored("i", abf1=2588, abf2=18)


@dataclass
class UserList:
    """Values that one parameter of the protocol takes in successive sweeps.

    Attributes:
        parameter: Which one, by number.
        values: Text, with commas between them.
        repeats: Whether the list starts again at its end, and does not stay at its last value.
    """

    parameter: int = _stored("h", abf1=3368, abf2=4)
    values: str = _stored("256s", abf1=3376, abf2=8)
    repeats: int = _stored("h", abf1=4400, abf2=6)


@dataclass
class Output:
    """An analogue output, and the command that it plays.

    Attributes:
        units_per_volt: The command that one volt from the converter stands for.
        holding: The level outside the epochs.
        file_block: Where the recording keeps its copy of a stimulus file.
        file_sweeps: How many sweeps that copy has.
        calibration_gain: With `calibration_offset`, the converter's calibration.
        source: Where the command comes from, by number. With 0 there is none.
        keeps_level: Whether the last epoch's level stays until the next sweep's first.
        has_conditioning: Whether a conditioning train comes before each sweep.
        post_train_time: How long `post_train_level` is held between that train and the sweep.
        number: Its position among the outputs, from 0.
        epochs: By their position, from 0.
    """

    name: str = _stored("10s", abf1=1306, abf2=24)
    unit: str = _stored("8s", abf1=1346, abf2=28)
    units_per_volt: float = _stored("f", abf1=1378, abf2=8)
    holding: float = _stored("f", abf1=1394, abf2=12)
    file_block: int = _stored("i", abf1=2048, abf2=32)
    file_sweeps: int = _stored("i", abf1=2056, abf2=36)
    calibration_gain: float = _stored("f", abf1=2074, abf2=16)
    calibration_offset: float = _stored("f", abf1=2090, abf2=20)
    enabled: int = _stored("h", abf1=2296, abf2=40)
    source: int = _stored("h", abf1=2300, abf2=42)
    keeps_level: int = _stored("h", abf1=2304, abf2=44)
    has_conditioning: int = _stored("h", abf1=3260, abf2=60)
    post_train_time: float = _stored("f", abf1=3304, abf2=82)
    post_train_level: float = _stored("f", abf1=3312, abf2=86)
    number: int = 0
    epochs: dict[int, Epoch] = field(default_factory=dict)
    user_list: UserList | None = None


class Header(NamedTuple):
    """The header of either version.

    Attributes:
        version: Such as 1.83 or 2.9.
        sweep_lengths: The samples of all channels together in each sweep, if the file lists them.
    """

    version: float
    protocol: Protocol
    channels: list[InputChannel]
    outputs: list[Output]
    sweep_lengths: list[int]
