"""What a file with a recorded response holds, for `describe`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, Message
from pcdyn.io.filters import LowPass
from pcdyn.io.reading import reading
from pcdyn.io.responses.eeg.mne_objects import read_mne
from pcdyn.io.responses.eeg.recording import EegRecording
from pcdyn.io.responses.ephys.abf import abf_channel_names
from pcdyn.io.responses.ephys.nwb import nwb_contents
from pcdyn.io.responses.formats import Format, format_of
from pcdyn.io.responses.matlab import read_matlab
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.read import read_response
from pcdyn.io.responses.response import Response
from pcdyn.io.responses.stated_filters import StatedFilter, UninterpretedFilter
from pcdyn.io.responses.tables.files import read_table
from pcdyn.io.responses.tables.table import Table
from pcdyn.io.responses.trials import assemble


@dataclass
class _Description:
    """The entries that `describe` gives, in order. They are filled in as far as reading gets.

    Attributes:
        missing: How many samples of the response are missing.
        needs: What the user must give before the file can be read.
    """

    kind: str = "response"
    format: str | None = None
    channels: list[str] | None = None
    conditions: list[str] | None = None
    trials: int | None = None
    samples: int | None = None
    first_s: float | None = None
    last_s: float | None = None
    missing: int | None = None
    stimulus_unit: str | None = None
    response_unit: str | None = None
    filters: list[str] | None = None
    sweep_numbers: list[int | None] | None = None
    needs: str | None = None


def describe_response(path: Path) -> dict[str, Any]:
    """Plain values by name. Under "needs" is what must be given before the file can be read."""
    description = _Description()
    try:
        file_format = format_of(path)
        description.format = file_format.removeprefix("a ")
        with reading(path, file_format):
            _add_contents(description, path, file_format)
        _add_response(description, read_response(path, sweep="all"))
    except InputError as error:
        if error.__cause__ is not None:  # The file could not be parsed at all.
            raise
        _, reason = error.args[0].values  # `reading` put the path first.
        names_an_option = isinstance(reason, Message)
        has_other_trials = (description.trials or 0) > 1
        if not (names_an_option or has_other_trials):  # No choice of the user's can help.
            raise
        description.needs = reason
    return vars(description)


def _add_contents(description: _Description, path: Path, file_format: Format) -> None:
    """Fill in what can be said of a file without any option."""
    if file_format == "ABF":
        description.channels = abf_channel_names(path)
        return
    if file_format == "NWB":
        description.channels, sweep_numbers = nwb_contents(path)
        description.trials = len(sweep_numbers) or None
        if any(number is not None for number in sweep_numbers):
            description.sweep_numbers = sweep_numbers
        return

    contents: Table | EegRecording
    if file_format == "MATLAB":
        description.format, contents = read_matlab(path)
    elif file_format == "MNE":
        contents = read_mne(path)
    else:
        contents = read_table(path)

    if isinstance(contents, Table):
        description.channels = contents.names
        return
    _add_eeg(description, contents)
    # This raises an error that names the first option needed, which is at least the stimulus.
    # `read_response` would raise the same, but only after loading the file again.
    assemble(contents.trials(Options()), Options())


def _add_eeg(description: _Description, recording: EegRecording) -> None:
    blocks = recording.blocks
    units = set()
    filters = []
    trials = 0
    for block in blocks:
        units.update(channel.unit for channel in block.channels)
        filters += block.filters(list(range(len(block.channels))))
        trials += len(set().union(*block.conditions.values()))

    description.channels = recording.channel_names
    description.conditions = recording.condition_names
    description.trials = trials
    description.samples = max(len(block.time) for block in blocks)
    description.first_s = min(float(block.time[0]) for block in blocks)
    description.last_s = max(float(block.time[-1]) for block in blocks)
    description.response_unit = units.pop() if len(units) == 1 else None
    description.filters = _filters_in_words(filters)


def _add_response(description: _Description, response: Response) -> None:
    description.trials = len(response.trials)
    description.samples = len(response.time)
    description.first_s = float(response.time[0])
    description.last_s = float(response.time[-1])
    description.missing = int(np.isnan(response.response).sum())
    description.stimulus_unit = response.stimulus_unit
    description.response_unit = response.response_unit
    filters = (response.lowpass, response.highpass)
    description.filters = _filters_in_words(found for found in filters if found is not None)


def _filters_in_words(filters: Iterable[StatedFilter]) -> list[str] | None:
    """A phrase for each distinct filter, or None if there are none."""
    phrases = []
    for stated in dict.fromkeys(filters):
        if isinstance(stated, UninterpretedFilter):
            phrases.append(f"not interpreted: {stated.description}")
        else:
            band = "low-pass" if isinstance(stated, LowPass) else "high-pass"
            phrases.append(f"{band} at {stated.cutoff:.4g} Hz ({stated})")
    return phrases or None
