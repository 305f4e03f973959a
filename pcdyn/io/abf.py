"""Axon Binary Format, versions 1 and 2, through pyabf."""

import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.trials import Choice, Trial, choose_one, choose_sweeps, listing, require_samples

_BLOCK = 512
_MOST_SWEEPS = 100_000


def open_abf(path: Path) -> Any:
    """The file's header, as a `pyabf.ABF`."""
    with np.printoptions():  # Importing pyabf changes them for the whole program.
        pyabf = import_extra("pyabf", "ephys")
    with path.open("rb") as file:
        header = file.read(4 * _BLOCK)
    _require_counts(header, path.stat().st_size)
    abf = pyabf.ABF(path, loadData=False, cacheStimulusFiles=False)
    require_samples(abf.dataPointCount)
    if header.startswith(b"ABF "):
        # pyabf takes the first epoch's level for the holding level, which would hide that step.
        abf.holdingCommand = struct.unpack_from("<4f", header, 1394)
    return abf


def _require_counts(header: bytes, size: int) -> None:
    """pyabf allocates whatever the header's counts say, so hold them against the file's size."""
    if header.startswith(b"ABF2"):
        (sweeps,) = struct.unpack_from("<I", header, 12)
        sections = list(struct.iter_unpack("<IIq", header[76 : 76 + 18 * 16]))
        block, length, count = sections[9]  # The strings' length is that of all of them together.
        sections[9] = (block, 1, max(length, count))
    else:
        samples, _, sweeps = struct.unpack_from("<ihi", header, 10)
        data_block, tag_block, tags = struct.unpack_from("<3i", header, 40)
        sections = [(data_block, 2, samples), (tag_block, 64, tags)]
    ends = [block * _BLOCK + max(length, 1) * count for block, length, count in sections if count]
    if not 0 <= sweeps <= _MOST_SWEEPS or not all(0 <= end <= size for end in ends):
        raise ValueError("its header describes more data than it holds")


def channel_names(abf: Any) -> list[str]:
    """The recorded channels, with their units."""
    pairs = zip(abf.adcNames, abf.adcUnits, strict=True)
    return [f"{_clean(name)} ({_clean(unit)})" for name, unit in pairs]


def _clean(text: str | None) -> str:
    return (text or "").strip("\0 ?")


def abf_trials(
    path: Path, stimulus: Choice | None, response: Choice | None, sweep: Choice | None
) -> list[Trial]:
    """The chosen sweeps. Their stimulus is the command waveform, or another recorded channel."""
    abf = open_abf(path)
    names = channel_names(abf)
    drive = None if stimulus is None else choose_one(stimulus, names, "--stimulus")
    others = [channel for channel in range(len(names)) if channel != drive]
    if response is None and len(others) != 1:
        raise InputError(f"Choose the recorded channel with --response: {listing(names)}.")
    channel = others[0] if response is None else choose_one(response, names, "--response")

    def read(number: int) -> Trial:
        abf.setSweep(number, channel)
        time, values, unit = abf.sweepX, abf.sweepY.astype(float), _clean(abf.sweepUnitsY)
        if drive is None:
            command, command_unit = _command(abf), abf.sweepUnitsC
        else:
            abf.setSweep(number, drive)
            command, command_unit = abf.sweepY.astype(float), abf.sweepUnitsY
        return Trial(f"sweep {number}", time, values, unit, command, _clean(command_unit))

    with warnings.catch_warnings(action="ignore"):
        return [read(number) for number in choose_sweeps(sweep, abf.sweepCount)]


def _command(abf: Any) -> np.ndarray | None:
    """The protocol's waveform for the current sweep, or None if it has none."""
    try:
        command = np.asarray(abf.sweepC, float)
    except (IndexError, ValueError):  # The channel has no output, or the epochs overrun the sweep.
        return None
    return command if command.shape == abf.sweepY.shape and np.ptp(command) > 0 else None
