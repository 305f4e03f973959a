"""Axon Binary Format, versions 1 and 2. pyabf reads the recorded channels."""

import mmap
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.filters import HighPass
from pcdyn.io.responses.ephys.abf_command import commands, uncertain, varies
from pcdyn.io.responses.ephys.abf_header import Header, read_header
from pcdyn.io.responses.stated_filters import Stated
from pcdyn.io.responses.trials import (
    Choice,
    Trial,
    choose_one,
    choose_sweeps,
    different_stimuli,
    listing,
    require_samples,
)

_EPISODIC = 5  # The only mode of acquisition in which outputs play waveforms.
_NO_FILTER = 0
_RC_FILTER = 2


def open_abf(path: Path) -> tuple[Any, Header]:
    """The file as a `pyabf.ABF` that has not loaded its data, and its header."""
    with np.printoptions():  # Importing pyabf changes them for the whole program.
        pyabf = import_extra("pyabf", "ephys")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = read_header(data)
    if header.protocol.mode == _EPISODIC and header.protocol.split_clock:
        raise InputError("Its rate changes within each sweep. Export it from Clampfit as text.")
    abf = pyabf.ABF(path, loadData=False)
    require_samples(abf.dataPointCount)
    return abf, header


def channel_names(header: Header) -> list[str]:
    """The recorded channels, with their units."""
    return [f"{channel.name} ({channel.unit})" for channel in header.channels]


def abf_trials(
    path: Path,
    stimulus: Choice | None,
    response: Choice | None,
    sweep: Choice | None,
    needs_stimulus: bool,
) -> list[Trial]:
    """The chosen sweeps. Their stimulus is an output's command, or another recorded channel."""
    abf, header = open_abf(path)
    names, episodic = channel_names(header), header.protocol.mode == _EPISODIC
    outputs = [x for x in header.outputs if episodic and x.enabled and x.source]
    sources = names + [f"{x.name} (output, {x.unit})" for x in outputs]
    drive = None if stimulus is None else choose_one(stimulus, sources, "stimulus=")
    others = [channel for channel in range(len(names)) if channel != drive]
    if response is None and len(others) != 1:
        raise option_error("Choose the recorded channel with response=: {}.", listing(names))
    channel = others[0] if response is None else choose_one(response, names, "response=")

    sweeps = _sweeps(abf, header)
    stimuli, unit = [None] * len(sweeps), ""
    if drive is not None and drive < len(names):
        stimuli, unit = [x[drive].astype(float) for x in sweeps], header.channels[drive].unit
    else:
        chosen = outputs if drive is None else [outputs[drive - len(names)]]
        try:
            stimuli, unit = _command(path, header, chosen, sweeps, sources) or (stimuli, unit)
        except InputError:
            if needs_stimulus:
                raise
            if sweep is None and len(sweeps) > 1 and any(varies(header, x) for x in chosen):
                raise different_stimuli(len(sweeps)) from None

    filters = _coupling(header.channels[channel])

    def read(number: int) -> Trial:
        values = sweeps[number][channel].astype(float)
        time = np.arange(len(values)) * header.protocol.interval / 1e6
        own_unit = header.channels[channel].unit
        return Trial(
            f"sweep {number}", time, values, own_unit, stimuli[number], unit, filters=filters
        )

    return [read(number) for number in choose_sweeps(sweep, len(sweeps))]


def _coupling(channel: SimpleNamespace) -> Stated:
    """A signal conditioner's high-pass. Its cutoff is filled in even where there was none."""
    if channel.highpass_type == _NO_FILTER or channel.highpass <= 0:
        return ()
    if channel.highpass_type == _RC_FILTER:
        return (HighPass(channel.highpass, "causal", 1),)
    return (HighPass(channel.highpass, "unknown"),)


def _sweeps(abf: Any, header: Header) -> list[np.ndarray]:
    """Each sweep, with a row per channel."""
    with warnings.catch_warnings(action="ignore"):
        abf.setSweep(0)  # This loads the data.
    lengths = np.array(header.lengths) // abf.channelCount
    if len(lengths) != abf.sweepCount or lengths.sum() != abf.data.shape[1]:
        lengths = [abf.sweepPointCount] * abf.sweepCount
    return np.split(abf.data, np.cumsum(lengths), axis=1)[:-1]


def _command(
    path: Path,
    header: Header,
    outputs: list[SimpleNamespace],
    sweeps: list[np.ndarray],
    sources: list[str],
) -> tuple[np.ndarray, str] | None:
    """The command of the one output that changes at some time in the file, and its unit."""
    if header.version < 1.6:
        raise uncertain("pcdyn reads protocols from ABF 1.6 on, and this file is older")
    samples, *other_lengths = {sweep.shape[1] for sweep in sweeps}
    if outputs and other_lengths:
        raise uncertain("its sweeps differ in length")
    several = option_error("Several outputs are on. Choose with stimulus=: {}.", listing(sources))
    try:
        found = ((commands(path, header, x, len(sweeps), samples), x.unit) for x in outputs)
        changing = [(rows, unit) for rows, unit in found if np.ptp(rows) != 0]
    except InputError as error:
        raise (several if len(outputs) > 1 else error) from None
    if len(changing) > 1:
        raise several
    return changing[0] if changing else None
