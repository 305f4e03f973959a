"""Axon Binary Format, versions 1 and 2. pyabf reads the recorded channels."""

import mmap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.filters import HighPass
from pcdyn.io.responses.choosing import choose_one, choose_sweeps, different_stimuli, listing
from pcdyn.io.responses.ephys.abf_command import rebuild_command, uncertain, varies_by_sweep
from pcdyn.io.responses.ephys.abf_header import read_header
from pcdyn.io.responses.ephys.abf_records import Header, InputChannel, Output
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.stated_filters import FilterChain
from pcdyn.io.responses.trials import Trial, require_sample_limit

_MIN_VERSION_WITH_PROTOCOL = 1.6
_MICROSECONDS_PER_SECOND = 1e6

# The values of `InputChannel.highpass_type`.
_NO_FILTER = 0
_RC_FILTER = 2

_Sweep = Float[np.ndarray, "channels n"]


class _Stimulus(NamedTuple):
    """The stimulus of each sweep, and its unit."""

    by_sweep: Sequence[np.ndarray] | np.ndarray
    unit: str


def abf_channel_names(path: Path) -> list[str]:
    """The names of a file's recorded channels, with their units."""
    _, header = _open(path)
    return _channel_names(header)


def abf_trials(path: Path, options: Options) -> list[Trial]:
    """The chosen sweeps. Their stimulus is an output's command, or another recorded channel."""
    abf, header = _open(path)
    source = None
    if options.stimulus is not None:
        source = choose_one(options.stimulus, _source_names(header), "stimulus=")
    position = _response_channel(header, options, source)
    channel = header.channels[position]

    sweeps = _load_sweeps(abf, header)
    stimulus = _find_stimulus(path, header, sweeps, source, options)
    filters = _conditioner_highpass(channel)

    trials = []
    for number in choose_sweeps(options.sweep, len(sweeps)):
        response = sweeps[number][position].astype(float)
        trial = Trial(
            name=f"sweep {number}",
            time=np.arange(len(response)) * header.protocol.interval / _MICROSECONDS_PER_SECOND,
            response=response,
            response_unit=channel.unit,
            stimulus=None if stimulus is None else stimulus.by_sweep[number],
            stimulus_unit="" if stimulus is None else stimulus.unit,
            filters=filters,
            channels=(channel.name,),
            starts_at_rest=True,
        )
        trials.append(trial)
    return trials


def _open(path: Path) -> tuple[Any, Header]:
    """The file as a `pyabf.ABF` that has not loaded its data, and its header."""
    with np.printoptions():  # Importing pyabf changes them for the whole program.
        pyabf = import_extra("pyabf", "ephys")

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = read_header(data)
    if header.protocol.is_episodic and header.protocol.has_split_clock:
        raise InputError("Its rate changes within each sweep. Export it from Clampfit as text.")

    abf = pyabf.ABF(path, loadData=False)
    require_sample_limit(abf.dataPointCount)
    return abf, header


def _channel_names(header: Header) -> list[str]:
    return [f"{channel.name} ({channel.unit})" for channel in header.channels]


def _playing_outputs(header: Header) -> list[Output]:
    if not header.protocol.is_episodic:
        return []
    return [output for output in header.outputs if output.enabled and output.source]


def _source_names(header: Header) -> list[str]:
    """What `stimulus` can name: the recorded channels, and after them the outputs that play."""
    outputs = [f"{output.name} (output, {output.unit})" for output in _playing_outputs(header)]
    return _channel_names(header) + outputs


def _response_channel(header: Header, options: Options, stimulus_source: int | None) -> int:
    """The position of the channel that was chosen, or of the only one that is not the stimulus."""
    names = _channel_names(header)
    if options.response is not None:
        return choose_one(options.response, names, "response=")
    others = [position for position in range(len(names)) if position != stimulus_source]
    if len(others) != 1:
        raise option_error("Choose the recorded channel with response=: {}.", listing(names))
    return others[0]


def _load_sweeps(abf: Any, header: Header) -> list[_Sweep]:
    with warnings.catch_warnings(action="ignore"):
        abf.setSweep(0)  # This loads the data.

    # Sweeps can differ in length. The header's list is used if it accounts for all the data.
    lengths = np.array(header.sweep_lengths) // abf.channelCount
    if len(lengths) != abf.sweepCount or lengths.sum() != abf.data.shape[1]:
        lengths = [abf.sweepPointCount] * abf.sweepCount
    *sweeps, _ = np.split(abf.data, np.cumsum(lengths), axis=1)
    return sweeps


def _find_stimulus(
    path: Path, header: Header, sweeps: list[_Sweep], source: int | None, options: Options
) -> _Stimulus | None:
    """The stimulus at a position among `_source_names`, or else the only command that changes."""
    channels = header.channels
    if source is not None and source < len(channels):
        return _Stimulus([sweep[source].astype(float) for sweep in sweeps], channels[source].unit)

    outputs = _playing_outputs(header)
    if source is not None:
        outputs = [outputs[source - len(channels)]]
    try:
        return _changing_command(path, header, outputs, sweeps)
    except InputError:
        if options.needs_stimulus:
            raise
        # The user's step replaces the command, but sweeps that differ are still not its trials.
        do_sweeps_differ = any(varies_by_sweep(header, output) for output in outputs)
        if do_sweeps_differ and options.sweep is None and len(sweeps) > 1:
            raise different_stimuli(len(sweeps)) from None
        return None


def _changing_command(
    path: Path, header: Header, outputs: list[Output], sweeps: list[_Sweep]
) -> _Stimulus | None:
    """The command of the one output that changes at some time in the file, if any does."""
    if header.version < _MIN_VERSION_WITH_PROTOCOL:
        raise uncertain("pcdyn reads protocols from ABF 1.6 on, and this file is older")
    samples, *other_lengths = {sweep.shape[1] for sweep in sweeps}
    if outputs and other_lengths:
        raise uncertain("its sweeps differ in length")

    several_outputs = option_error(
        "Several outputs are on. Choose with stimulus=: {}.", listing(_source_names(header))
    )
    changing = []
    for output in outputs:
        try:
            command = rebuild_command(path, header, output, len(sweeps), samples)
        except InputError:
            if len(outputs) > 1:  # The user may mean another, whose command is certain.
                raise several_outputs from None
            raise
        if np.ptp(command) != 0:
            changing.append(_Stimulus(command, output.unit))

    if len(changing) > 1:
        raise several_outputs
    return changing[0] if changing else None


def _conditioner_highpass(channel: InputChannel) -> FilterChain:
    """A signal conditioner's high-pass. Its cutoff in Hz is filled in even if there was none."""
    if channel.highpass_type == _NO_FILTER or channel.highpass <= 0:
        return ()
    if channel.highpass_type == _RC_FILTER:
        return (HighPass(channel.highpass, "causal", 1),)
    return (HighPass(channel.highpass, "unknown"),)
