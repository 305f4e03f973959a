"""The command that an output sent in each sweep, by the rules of Axon's File Support Pack."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import shorten
from pcdyn.io.responses.ephys.abf_records import BLOCK_BYTES, Epoch, Header, Output, UserList

_Number = TypeVar("_Number", int, float)

# The values of `Output.source`.
_FROM_EPOCHS = 1
_FROM_FILE = 2

# The values of `Epoch.shape`, as pyabf names them. All but steps and ramps are trains.
_SHAPES = {1: "Step", 2: "Ramp", 3: "Pulse", 4: "Tri", 5: "Cos", 7: "BiPhsc"}

# Every sweep opens with a hold, for one in this many of its samples.
_OPENING_HOLD_DIVISOR = 64
_ALTERNATING_OUTPUTS = 2
_DIGITAL_LINES = 8

# The values of `UserList.parameter`. From the first of the epochs' parameters on, each of
# `_EPOCH_FIELDS` in turn has a number for every epoch.
_POST_TRAIN_TIME = 5
_POST_TRAIN_LEVEL = 6
_FIRST_EPOCH_PARAMETER = 11
_EPOCH_FIELDS = ("digital", "level", "duration", "period", "width")

# pCLAMP 11 raised the number of epochs, and with it the numbers of their parameters.
_PCLAMP_11_VERSION = 2.9
_EPOCHS_BEFORE_PCLAMP_11 = 10
_EPOCHS_SINCE_PCLAMP_11 = 50


def uncertain(cause: str) -> InputError:
    """The error for a command that cannot be rebuilt for certain."""
    return option_error(
        "The stimulus is uncertain: {}. Name a channel that recorded it with stimulus=, "
        "or give a step's times in seconds with on= and off=.",
        cause,
    )


def varies_by_sweep(header: Header, output: Output) -> bool:
    """Whether the protocol changes an output's command from sweep to sweep."""
    epochs_on = [epoch for epoch in output.epochs.values() if epoch.shape]
    return (
        any(epoch.level_increment or epoch.duration_increment for epoch in epochs_on)
        or output.user_list is not None
        or output.file_sweeps > 1
        or bool(header.protocol.alternates)
    )


def rebuild_command(
    path: Path, header: Header, output: Output, sweeps: int, samples: int
) -> Float[np.ndarray, "sweeps samples"]:
    """An output's command in every sweep, in the output's unit."""
    if 0 < header.protocol.planned_sweeps < sweeps:
        raise uncertain("the file has more sweeps than its protocol, as when files are joined")

    if output.source == _FROM_FILE:
        command = _from_stimulus_file(path, header, output, sweeps, samples)
    elif output.source == _FROM_EPOCHS:
        command = _from_epochs(header, output, sweeps, samples)
    else:
        raise uncertain(f"its waveform has the unknown source {output.source}")

    if header.protocol.alternates and output.number < _ALTERNATING_OUTPUTS:
        # Output 0 plays in the even sweeps, and output 1 in the odd ones.
        first_idle_sweep = 1 - output.number
        command[first_idle_sweep::2] = output.holding
    return command


def _from_stimulus_file(
    path: Path, header: Header, output: Output, sweeps: int, samples: int
) -> Float[np.ndarray, "sweeps samples"]:
    """Clampex keeps a stimulus file as it was played: scaled, offset, and held at both ends."""
    if output.file_block <= 0 or output.file_sweeps <= 0:
        raise uncertain("it was played from a file, of which the recording keeps no copy")

    stored_sweeps = min(output.file_sweeps, sweeps)
    start = output.file_block * BLOCK_BYTES
    stored = np.fromfile(path, "<i2", stored_sweeps * samples, offset=start)
    # A file with too few sweeps repeats its last.
    played = np.minimum(np.arange(sweeps), stored_sweeps - 1)
    codes = stored.reshape(stored_sweeps, samples)[played]

    protocol = header.protocol
    units_per_code = output.units_per_volt * protocol.output_range / protocol.output_steps
    return (codes * output.calibration_gain + output.calibration_offset) * units_per_code


def _from_epochs(
    header: Header, output: Output, sweeps: int, samples: int
) -> Float[np.ndarray, "sweeps samples"]:
    command = np.empty((sweeps, samples))
    level = output.holding
    for sweep in range(sweeps):
        settings = _output_in_sweep(output, sweep, header.version)
        command[sweep], level = _sweep_waveform(settings, level, samples)
    return command


def _output_in_sweep(output: Output, sweep: int, version: float) -> Output:
    """A copy of an output as it is in one sweep, after its increments and its user list."""
    epochs = {}
    for position, epoch in sorted(output.epochs.items()):
        if epoch.shape:
            level = epoch.level + sweep * epoch.level_increment
            duration = epoch.duration + sweep * epoch.duration_increment
            epochs[position] = replace(epoch, level=level, duration=duration)

    settings = replace(output, epochs=epochs)
    if output.user_list is not None:
        _apply_user_list(settings, output.user_list, sweep, version)
    return settings


def _apply_user_list(output: Output, user_list: UserList, sweep: int, version: float) -> None:
    """Set the listed parameter of `output` to its value in a sweep, if it shapes the command."""
    parameter = user_list.parameter
    if parameter == _POST_TRAIN_TIME:
        output.post_train_time = _listed_value(user_list, sweep, float)
    elif parameter == _POST_TRAIN_LEVEL:
        output.post_train_level = _listed_value(user_list, sweep, float)
    elif parameter >= _FIRST_EPOCH_PARAMETER:
        field, position = _epoch_parameter(parameter, version)
        if field != "digital" and position in output.epochs:
            number_type = float if field == "level" else int
            setattr(output.epochs[position], field, _listed_value(user_list, sweep, number_type))


def _epoch_parameter(parameter: int, version: float) -> tuple[str, int]:
    """The field, and the position of the epoch, that a user list's parameter stands for."""
    index = parameter - _FIRST_EPOCH_PARAMETER
    is_beyond_old_range = index >= len(_EPOCH_FIELDS) * _EPOCHS_BEFORE_PCLAMP_11
    if version >= _PCLAMP_11_VERSION or is_beyond_old_range:
        field_index, position = divmod(index, _EPOCHS_SINCE_PCLAMP_11)
    else:
        field_index, position = divmod(index, _EPOCHS_BEFORE_PCLAMP_11)

    if field_index >= len(_EPOCH_FIELDS):
        raise uncertain(f"its user list varies the unknown parameter {parameter}")
    return _EPOCH_FIELDS[field_index], position


def _listed_value(user_list: UserList, sweep: int, number_type: type[_Number]) -> _Number:
    """A sweep's value in a user list, which either starts again or stays at its last one."""
    try:
        values = [number_type(text) for text in user_list.values.split(",") if text.strip()]
    except ValueError:
        values = []
    if not values:
        raise uncertain(f"its user list reads {shorten(user_list.values)!r}")

    if user_list.repeats:
        return values[sweep % len(values)]
    return values[min(sweep, len(values) - 1)]


def _sweep_waveform(
    output: Output, previous_level: float, samples: int
) -> tuple[Float[np.ndarray, " samples"], float]:
    """One sweep's command, and the level at which it ends. pyabf draws the epochs."""
    from pyabf.waveform import EpochSweepWaveform

    waveform = EpochSweepWaveform()
    digital_outputs = [0] * _DIGITAL_LINES

    def hold(start: int, stop: int, level: float) -> None:
        waveform.addEpoch(start, stop, level, "Step", 0, 0, digital_outputs)

    level = _opening_level(output, previous_level)
    start = max(1, samples // _OPENING_HOLD_DIVISOR)
    hold(0, start, level)

    for epoch in output.epochs.values():
        if epoch.duration <= 0:
            continue
        stop = start + epoch.duration
        _require_certain(epoch, stop, samples)
        level = epoch.level
        shape = _SHAPES[epoch.shape]
        waveform.addEpoch(start, stop, level, shape, epoch.width, epoch.period, digital_outputs)
        start = stop

    final_level = level if output.keeps_level else output.holding
    hold(start, samples, final_level)
    return waveform.getWaveform(), final_level


def _opening_level(output: Output, previous_level: float) -> float:
    """The level at which a sweep opens: where the last one, or a conditioning train, left it."""
    if not output.has_conditioning:
        return previous_level
    return output.post_train_level if output.post_train_time > 0 else output.holding


def _require_certain(epoch: Epoch, stop: int, samples: int) -> None:
    """Refuse an epoch, which ends at the sample `stop`, if it is not certain how it was played."""
    shape = _SHAPES.get(epoch.shape)
    if shape is None:
        raise uncertain(f"an epoch has the unknown shape {epoch.shape}")
    if stop > samples:
        raise uncertain("its epochs last longer than a sweep")
    if shape in ("Step", "Ramp"):
        return

    # Readers of the format disagree on what fills an unfinished period.
    if epoch.period <= 0 or epoch.duration % epoch.period != 0:
        raise uncertain("a train does not last a whole number of periods")
    if shape != "Cos" and not 0 <= epoch.width <= epoch.period:
        raise uncertain("a train's pulses are wider than its period")
