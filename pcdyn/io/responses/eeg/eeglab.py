"""EEGLAB's datasets, which MNE reads, and the averages of its plug-in ERPLAB, which it does not."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.responses.eeg.block import Block, Channel, is_ocular
from pcdyn.io.responses.eeg.history import filters_in_history
from pcdyn.io.responses.eeg.mne_objects import block_of

_MS_PER_SECOND = 1000


def is_eeglab(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is EEGLAB's."""
    return {"nbchan", "srate", "data"} <= struct.keys()


def is_erplab(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is ERPLAB's."""
    return {"bindata", "bindescr", "times"} <= struct.keys()


def read_eeglab(path: Path, eeg: dict[str, Any]) -> Block:
    """The epochs, or the one average, of a file whose structure is `eeg`."""
    mne = import_extra("mne", "eeg")
    if "xmin" not in eeg or "pnts" not in eeg:
        raise InputError("This EEGLAB set lacks xmin or pnts. Save it again with pop_saveset.")
    first_time = eeg["xmin"]
    is_epochs = eeg.get("trials", 1) > 1
    if not is_epochs and first_time >= 0 and np.size(_field_of_each(eeg, "event", "type")) > 1:
        raise InputError("This EEGLAB set is continuous. Cut it into epochs first, with pop_epoch.")

    read = mne.read_epochs_eeglab if is_epochs else mne.io.read_raw_eeglab
    try:
        mne_object = read(path, eog="auto", verbose="error")
    except FileNotFoundError:
        raise InputError(
            f"Its samples are in another file, which is missing. Put {path.stem}.fdt beside it."
        ) from None

    block = replace(block_of(mne_object), filters=functools.partial(filters_in_history, eeg))
    if is_epochs:
        return block
    # MNE takes a single trial for a raw recording, which starts at 0.
    return replace(block, time=block.time + first_time, conditions={"average": [0]})


def read_erplab(erp: dict[str, Any]) -> list[Block]:
    """A block for each bin of an ERP structure. A bin is the average of one condition."""
    datatype = str(erp.get("datatype")).upper()
    if "FFT" in datatype:
        raise InputError("This ERP set holds spectra. Save the averages against time.")

    time = np.ravel(erp["times"]) / _MS_PER_SECOND
    bin_names = _bin_names(erp)
    # The axes are channel, time and bin. Loading drops any of length 1.
    values = np.reshape(erp["bindata"], (-1, len(time), len(bin_names))).astype(float)

    unit = "" if "CSD" in datatype else "µV"  # A current source density is not a potential.
    channels = [
        Channel(name, "eog" if is_ocular(name) else "eeg", unit)
        for name in _channel_names(erp, count=len(values))
    ]
    return [
        Block(
            conditions={name: [0]},
            channels=channels,
            time=time,
            read=functools.partial(_read_bin, values[:, :, index]),
            filters=functools.partial(filters_in_history, erp),
            is_average=True,
            has_events=False,
        )
        for index, name in enumerate(bin_names)
    ]


def _read_bin(
    average: Float[np.ndarray, "channels n"], positions: list[int], picks: list[int]
) -> Float[np.ndarray, "1 picks n"]:
    """`Block.read` for a bin, which has one trial."""
    return average[picks][None]


def _bin_names(erp: dict[str, Any]) -> list[str]:
    """A name for each bin, which is "" if it has no description."""
    descriptions = erp["bindescr"]
    if not isinstance(descriptions, list | np.ndarray):
        descriptions = [descriptions]
    names = [text.strip() if isinstance(text, str) else "" for text in descriptions]
    return names or [""]


def _channel_names(erp: dict[str, Any], count: int) -> list[str]:
    """The channels' labels, or numbers if the structure does not have one for each."""
    labels = _field_of_each(erp, "chanlocs", "labels")
    if len(labels) == count:
        return [str(label).strip() for label in labels]
    return [f"channel {number}" for number in range(1, count + 1)]


def _field_of_each(struct: dict[str, Any], array: str, field: str) -> list[Any]:
    """One field of each element of a structure array. Loading drops the axis of a single one."""
    elements = struct.get(array)
    values = elements.get(field, []) if isinstance(elements, dict) else []
    return values if isinstance(values, list) else [values]
