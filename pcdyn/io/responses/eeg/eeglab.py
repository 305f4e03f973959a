"""EEGLAB's datasets, which MNE reads, and the averages of its plug-in ERPLAB, which it does not."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.responses.eeg.evoked import Block, Channel, is_ocular
from pcdyn.io.responses.eeg.history import filters_in
from pcdyn.io.responses.eeg.mne_objects import block_of


def is_eeglab(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is EEGLAB's."""
    return {"nbchan", "srate", "data"} <= struct.keys()


def is_erplab(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is ERPLAB's."""
    return {"bindata", "bindescr", "times"} <= struct.keys()


def read_eeglab(path: Path, eeg: dict[str, Any]) -> Block:
    """The epochs, or the one average, of a file whose structure is `eeg`."""
    mne = import_extra("mne", "eeg")
    is_epochs = eeg.get("trials", 1) > 1
    if "xmin" not in eeg or "pnts" not in eeg:
        raise InputError("This EEGLAB set lacks xmin or pnts. Save it again with pop_saveset.")
    if not is_epochs and eeg["xmin"] >= 0 and np.size(_column(eeg, "event", "type")) > 1:
        raise InputError("This EEGLAB set is continuous. Cut it into epochs first, with pop_epoch.")

    read = mne.read_epochs_eeglab if is_epochs else mne.io.read_raw_eeglab
    try:
        recording = read(path, eog="auto", verbose="error")
    except FileNotFoundError:
        raise InputError(
            f"Its samples are in another file, which is missing. Put {path.stem}.fdt beside it."
        ) from None
    block = replace(block_of(recording), filters=functools.partial(filters_in, eeg))
    if is_epochs:
        return block
    # MNE takes a single trial for a raw recording, which starts at 0.
    return replace(block, time=block.time + eeg["xmin"], conditions={"average": [0]})


def read_erplab(erp: dict[str, Any]) -> list[Block]:
    """The bins of an ERP structure."""
    datatype = str(erp.get("datatype")).upper()
    if "FFT" in datatype:
        raise InputError("This ERP set holds spectra. Save the averages against time.")
    time = np.ravel(erp["times"]) / 1000
    bins = erp["bindescr"] if isinstance(erp["bindescr"], list | np.ndarray) else [erp["bindescr"]]
    names = [name.strip() if isinstance(name, str) else "" for name in bins] or [""]
    values = np.reshape(erp["bindata"], (-1, len(time), len(names))).astype(float)

    labels = [str(label).strip() for label in _column(erp, "chanlocs", "labels")]
    if len(labels) != len(values):
        labels = [f"channel {n + 1}" for n in range(len(values))]
    unit = "" if "CSD" in datatype else "µV"
    channels = [Channel(label, "eog" if is_ocular(label) else "eeg", unit) for label in labels]

    def read(index: int, rows: list[int], picks: list[int]) -> np.ndarray:
        return values[picks, :, index][None]

    filters = functools.partial(filters_in, erp)
    return [
        Block(
            {name: [0]},
            channels,
            time,
            functools.partial(read, index),
            filters,
            is_average=True,
            has_events=False,
        )
        for index, name in enumerate(names)
    ]


def _column(struct: dict[str, Any], array: str, field: str) -> list[Any]:
    """One field of each element of a structure array. MATLAB drops the axis of a single one."""
    elements = struct.get(array)
    values = elements.get(field, []) if isinstance(elements, dict) else []
    return values if isinstance(values, list) else [values]
