"""MNE's `Epochs` and `Evoked`, and the `.fif` files that hold them."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.responses.eeg.block import Block, Channel
from pcdyn.io.responses.eeg.recording import EegRecording
from pcdyn.io.responses.stated_filters import FilterChain
from pcdyn.io.responses.times import SAME_TIME

# MNE states half the sampling rate, give or take rounding, where there was no low-pass.
_MAX_LOWPASS_PER_RATE = 0.499

EVENT_CODE_COLUMN = 2
"""The column of MNE's `events` that holds their codes. The first holds their samples."""


def is_mne(source: object) -> bool:
    """Whether this is an object of MNE's, or a list of them. It does not import MNE."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return any(cls.__module__.startswith("mne.") for cls in type(first).__mro__)


def read_mne(source: Any) -> EegRecording:
    """A `.fif` file, an `Epochs`, an `Evoked`, or a list of those."""
    mne = import_extra("mne", "eeg")
    if isinstance(source, Path):
        source = _read_fif(source)
    items = source if isinstance(source, list | tuple) else [source]

    # A file of averages can hold their standard errors too.
    items = [item for item in items if not isinstance(item, mne.Evoked) or item.kind == "average"]
    if not items or not all(isinstance(item, mne.BaseEpochs | mne.Evoked) for item in items):
        raise InputError("It holds no Evoked and no Epochs. Cut a Raw recording into Epochs first.")
    return EegRecording([block_of(item) for item in items])


def _read_fif(path: Path) -> Any:
    """A file's epochs or its list of averages. The list is empty if it holds something else."""
    mne = import_extra("mne", "eeg")
    contents = mne.what(path)
    if contents == "evoked":
        return mne.read_evokeds(path, verbose="error")
    if contents == "epochs":
        return mne.read_epochs(path, preload=False, verbose="error")
    if contents == "unknown":
        raise ValueError("MNE does not know it")
    return []


def block_of(mne_object: Any) -> Block:
    """The block of an `Epochs`, or of one trial as an `Evoked` or a `Raw`."""
    mne = import_extra("mne", "eeg")
    is_epochs = isinstance(mne_object, mne.BaseEpochs)
    if is_epochs and not mne_object.preload:
        # MNE rejects epochs only as it loads them, and the user's object must not change.
        mne_object = mne_object.copy().drop_bad(verbose="error")

    if is_epochs:
        conditions = _epochs_by_event(mne_object)
    else:
        comment = getattr(mne_object, "comment", None) or ""
        conditions = {comment.strip(): [0]}

    def read(positions: list[int], picks: list[int]) -> np.ndarray:
        if is_epochs:
            return mne_object.get_data(picks, item=positions, verbose="error")
        return mne_object.get_data(picks)[None]

    info = mne_object.info
    filters = _filters(info)
    return Block(
        conditions=conditions,
        channels=_channels(info),
        time=_on_sample_grid(mne_object.times, info["sfreq"]),
        read=read,
        filters=lambda picks: filters,
        is_average=not is_epochs,
    )


def _epochs_by_event(epochs: Any) -> dict[str, list[int]]:
    codes = epochs.events[:, EVENT_CODE_COLUMN]
    return {
        name.strip(): np.flatnonzero(codes == code).tolist()
        for name, code in epochs.event_id.items()
    }


def _channels(info: Any) -> list[Channel]:
    """The channels, in the units in which MNE plots their kinds."""
    defaults = import_extra("mne", "eeg").defaults.DEFAULTS
    channels = []
    for name, kind in zip(info.ch_names, info.get_channel_types(), strict=True):
        unit = defaults["units"].get(kind, "").removeprefix("AU")  # Arbitrary units are none.
        scale = defaults["scalings"].get(kind, 1.0)
        channels.append(Channel(name, kind, unit, scale, bad=name in info["bads"]))
    return channels


def _on_sample_grid(time: Float[np.ndarray, " n"], rate: float) -> Float[np.ndarray, " n"]:
    """Times without the error of their start, which a `.fif` file keeps in single precision.

    `rate` is the sampling rate, in Hz.
    """
    first_sample = round(time[0] * rate)
    if abs(time[0] * rate - first_sample) > SAME_TIME:  # They were shifted on purpose.
        return time
    return (first_sample + np.arange(len(time))) / rate


def _filters(info: Any) -> FilterChain:
    """MNE keeps only the cutoffs, in Hz. They may be an amplifier's, or any of its own filters'."""
    filters = []
    if 0 < info["lowpass"] < _MAX_LOWPASS_PER_RATE * info["sfreq"]:
        filters.append(LowPass(info["lowpass"], "unknown"))
    if info["highpass"] > 0:
        filters.append(HighPass(info["highpass"], "unknown"))
    return tuple(filters)
