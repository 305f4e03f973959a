"""The command that an output sent in each sweep, by the rules of Axon's File Support Pack."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import shorten
from pcdyn.io.responses.ephys.abf_header import BLOCK, Header

_FROM_EPOCHS, _FROM_FILE = 1, 2
_SHAPES = {1: "Step", 2: "Ramp", 3: "Pulse", 4: "Tri", 5: "Cos", 7: "BiPhsc"}  # As pyabf names them
# What a user list can vary, by number. From 11 on, each of the five has a number for every epoch.
_LISTED_FOR_OUTPUT = {5: "post_train_time", 6: "post_train_level"}
_LISTED_FOR_EPOCH = dict(enumerate(("digital", "level", "duration", "period", "width")))


def uncertain(cause: str) -> InputError:
    """The error for a command that cannot be rebuilt for certain."""
    return option_error(
        "The stimulus is uncertain: {}. Name a channel that recorded it with stimulus=, "
        "or give a step's times in seconds with on= and off=.",
        cause,
    )


def varies(header: Header, output: SimpleNamespace) -> bool:
    """Whether the protocol changes an output's command from sweep to sweep."""
    steps = any(e.shape and (e.level_step or e.duration_step) for e in output.epochs.values())
    return bool(steps or output.user_list or output.file_sweeps > 1 or header.protocol.alternates)


def commands(
    path: Path, header: Header, output: SimpleNamespace, sweeps: int, samples: int
) -> Float[np.ndarray, "sweeps samples"]:
    """An output's command in every sweep, in the output's unit."""
    if 0 < header.protocol.planned_sweeps < sweeps:
        raise uncertain("the file has more sweeps than its protocol, as when files are joined")
    if output.source == _FROM_FILE:
        rows = _stored(path, header, output, sweeps, samples)
    elif output.source == _FROM_EPOCHS:
        rows, level = np.empty((sweeps, samples)), output.holding
        for sweep, row in enumerate(rows):
            row[:], level = _from_epochs(*_settings(header, output, sweep), level, samples)
    else:
        raise uncertain(f"its waveform has the unknown source {output.source}")
    if header.protocol.alternates and output.number < 2:
        rows[1 - output.number :: 2] = output.holding
    return rows


def _stored(
    path: Path, header: Header, output: SimpleNamespace, sweeps: int, samples: int
) -> Float[np.ndarray, "sweeps samples"]:
    """Clampex keeps a stimulus file as it was played: scaled, offset, and held at both ends."""
    if output.file_block <= 0 or output.file_sweeps <= 0:
        raise uncertain("it was played from a file, of which the recording keeps no copy")
    count = min(output.file_sweeps, sweeps)
    codes = np.fromfile(path, "<i2", count * samples, offset=output.file_block * BLOCK)
    step = output.per_volt * header.protocol.output_range / header.protocol.output_steps
    rows = codes.reshape(count, samples)[np.minimum(np.arange(sweeps), count - 1)]
    return (rows * output.calibration_gain + output.calibration_offset) * step


def _settings(
    header: Header, output: SimpleNamespace, sweep: int
) -> tuple[SimpleNamespace, list[SimpleNamespace]]:
    """The output and its epochs as they are in one sweep, after increments and the user list."""
    output = SimpleNamespace(**vars(output))
    epochs = {n: SimpleNamespace(**vars(e)) for n, e in sorted(output.epochs.items()) if e.shape}
    for epoch in epochs.values():
        epoch.level += sweep * epoch.level_step
        epoch.duration += sweep * epoch.duration_step
    if listed := output.user_list:
        # pCLAMP 11 raised the number of epochs from 10 to 50.
        most = 50 if header.version >= 2.9 or listed.parameter > 60 else 10
        kind, number = divmod(listed.parameter - 11, most)
        if listed.parameter in _LISTED_FOR_OUTPUT:
            setattr(output, _LISTED_FOR_OUTPUT[listed.parameter], _entry(listed, sweep, float))
        elif kind not in _LISTED_FOR_EPOCH and kind > 0:
            raise uncertain(f"its user list varies the unknown parameter {listed.parameter}")
        elif kind > 0 and number in epochs:
            field = _LISTED_FOR_EPOCH[kind]
            setattr(epochs[number], field, _entry(listed, sweep, float if kind == 1 else int))
    return output, [epoch for epoch in epochs.values() if epoch.duration > 0]


def _entry(listed: SimpleNamespace, sweep: int, kind: type) -> float:
    """A sweep's value in a user list, which either starts again or stays at its last one."""
    try:
        values = [kind(value) for value in listed.values.split(",") if value.strip()]
        return values[sweep % len(values) if listed.repeats else min(sweep, len(values) - 1)]
    except (ValueError, LookupError, ZeroDivisionError):
        raise uncertain(f"its user list reads {shorten(listed.values)!r}") from None


def _from_epochs(
    output: SimpleNamespace, epochs: list[SimpleNamespace], level: float, samples: int
) -> tuple[Float[np.ndarray, " samples"], float]:
    """One sweep that follows one that ended at `level`, and the level at which it ends."""
    from pyabf.waveform import EpochSweepWaveform

    waveform, digital = EpochSweepWaveform(), [0] * 8
    if output.conditioned:
        level = output.post_train_level if output.post_train_time > 0 else output.holding
    start = max(1, samples // 64)  # Every sweep opens with this long a hold.
    waveform.addEpoch(0, start, level, "Step", 0, 0, digital)
    for epoch in epochs:
        shape, level, stop = _SHAPES.get(epoch.shape), epoch.level, start + epoch.duration
        if shape is None:
            raise uncertain(f"an epoch has the unknown shape {epoch.shape}")
        if stop > samples:
            raise uncertain("its epochs last longer than a sweep")
        if shape not in ("Step", "Ramp"):
            # Readers of the format disagree on what fills an unfinished period.
            if epoch.period <= 0 or epoch.duration % epoch.period:
                raise uncertain("a train does not last a whole number of periods")
            if shape != "Cos" and not 0 <= epoch.width <= epoch.period:
                raise uncertain("a train's pulses are wider than its period")
        waveform.addEpoch(start, stop, level, shape, epoch.width, epoch.period, digital)
        start = stop
    level = level if output.keeps_level else output.holding
    waveform.addEpoch(start, samples, level, "Step", 0, 0, digital)
    return waveform.getWaveform(), level
