"""What a file with a recorded response holds, for `describe`."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, Message
from pcdyn.io.filters import LowPass
from pcdyn.io.reading import reading
from pcdyn.io.responses.eeg.evoked import Evoked
from pcdyn.io.responses.eeg.mne_objects import read_mne
from pcdyn.io.responses.ephys.abf import channel_names, open_abf
from pcdyn.io.responses.ephys.nwb import nwb_contents
from pcdyn.io.responses.matlab import read_matlab
from pcdyn.io.responses.read import format_of, read_response
from pcdyn.io.responses.stated_filters import Given, Stated, Unread
from pcdyn.io.responses.tables.table import Table, read_table
from pcdyn.io.responses.trials import Response, assemble

_KEYS = ["format", "channels", "conditions", "trials", "samples", "first_s", "last_s", "missing"]
_KEYS += ["stimulus_unit", "response_unit", "filters", "sweep_numbers", "needs"]


def describe_response(path: Path) -> dict[str, Any]:
    """Plain values by name. Under "needs" is what must be given before the file can be read."""
    found: dict[str, Any] = {"kind": "response"} | dict.fromkeys(_KEYS)
    try:
        kind = format_of(path)
        found["format"] = kind.removeprefix("a ")
        with reading(path, kind):
            evoked = _list_contents(path, kind, found)
            if evoked is not None:
                # This names the first option that is needed, which is at least the stimulus.
                assemble(evoked.trials(None, None, None), None, None, Given())
        return found | _about(read_response(path, sweep="all"))
    except InputError as error:
        if error.__cause__ is not None:  # The file could not be parsed at all.
            raise
        _, needs = error.args[0].values  # `reading` put the path first.
        if not isinstance(needs, Message) and (found["trials"] or 0) < 2:  # No option can help.
            raise
        return found | {"needs": needs}


def _list_contents(path: Path, kind: str, found: dict[str, Any]) -> Evoked | None:
    """Add to `found` what needs no options. EEG is returned, so that it is not loaded twice."""
    if kind == "ABF":
        found["channels"] = channel_names(open_abf(path)[1])
        return None
    if kind == "NWB":
        found["channels"], numbers = nwb_contents(path)
        found["trials"] = len(numbers) or None
        found["sweep_numbers"] = numbers if set(numbers) - {None} else None
        return None

    contents: Table | Evoked
    if kind == "MATLAB":
        found["format"], contents = read_matlab(path)
    else:
        contents = read_mne(path) if kind == "MNE" else read_table(path)
    if isinstance(contents, Table):
        found["channels"] = contents.names
        return None
    found |= _about_evoked(contents)
    return contents


def _about_evoked(evoked: Evoked) -> dict[str, Any]:
    blocks = evoked.blocks
    units = {channel.unit for block in blocks for channel in block.channels}
    filters = [x for block in blocks for x in block.filters(list(range(len(block.channels))))]
    return {
        "channels": evoked.channels,
        "conditions": evoked.conditions,
        "trials": sum(len(set().union(*block.conditions.values())) for block in blocks),
        "samples": max(len(block.time) for block in blocks),
        "first_s": min(float(block.time[0]) for block in blocks),
        "last_s": max(float(block.time[-1]) for block in blocks),
        "response_unit": units.pop() if len(units) == 1 else None,
        "filters": _in_words(tuple(filters)),
    }


def _about(response: Response) -> dict[str, Any]:
    filters = tuple(x for x in (response.lowpass, response.highpass) if x is not None)
    return {
        "trials": len(response.trials),
        "samples": len(response.time),
        "first_s": float(response.time[0]),
        "last_s": float(response.time[-1]),
        "missing": int(np.isnan(response.response).sum()),
        "stimulus_unit": response.stimulus_unit,
        "response_unit": response.response_unit,
        "filters": _in_words(filters),
    }


def _in_words(filters: Stated) -> list[str] | None:
    words = []
    for x in dict.fromkeys(filters):
        if isinstance(x, Unread):
            words.append(f"not interpreted: {x.words}")
        else:
            side = "low-pass" if isinstance(x, LowPass) else "high-pass"
            words.append(f"{side} at {x.cutoff:.4g} Hz ({x})")
    return words or None
