"""MNE's `Epochs` and `Evoked`, and the `.fif` files that hold them."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.responses.eeg.evoked import Block, Channel, Evoked
from pcdyn.io.responses.stated_filters import Stated
from pcdyn.io.responses.trials import SAME_TIME

# MNE states half the sampling rate, give or take rounding, where there was no low-pass.
_MAX_LOWPASS_PER_RATE = 0.499


def is_mne(source: Any) -> bool:
    """Whether this is an object of MNE's, or a list of them."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return any(kind.__module__.startswith("mne.") for kind in type(first).__mro__)


def read_mne(source: Any) -> Evoked:
    """A `.fif` file, an `Epochs`, an `Evoked`, or a list of those."""
    mne = import_extra("mne", "eeg")
    if isinstance(source, Path):
        source = _read_fif(source)
    objects = source if isinstance(source, list | tuple) else [source]
    # A file of averages can hold their standard errors too.
    objects = [x for x in objects if not isinstance(x, mne.Evoked) or x.kind == "average"]
    if not objects or not all(isinstance(x, mne.BaseEpochs | mne.Evoked) for x in objects):
        raise InputError("It holds no Evoked and no Epochs. Cut a Raw recording into Epochs first.")
    return Evoked([block_of(x) for x in objects])


def _read_fif(path: Path) -> Any:
    mne = import_extra("mne", "eeg")
    kind = mne.what(path)
    if kind == "evoked":
        return mne.read_evokeds(path, verbose="error")
    if kind == "epochs":
        return mne.read_epochs(path, preload=False, verbose="error")
    if kind == "unknown":
        raise ValueError("MNE does not know it")
    return []


def block_of(recording: Any) -> Block:
    """An `Epochs`, or one trial as an `Evoked` or a `Raw`."""
    mne = import_extra("mne", "eeg")
    is_epochs = isinstance(recording, mne.BaseEpochs)
    if is_epochs:
        if not recording.preload:
            # MNE rejects epochs only as it loads them, and the user's object must not change.
            recording = recording.copy().drop_bad(verbose="error")
        codes = recording.events[:, 2]
        conditions = {
            name.strip(): np.flatnonzero(codes == code).tolist()
            for name, code in recording.event_id.items()
        }
    else:
        comment = getattr(recording, "comment", None) or ""
        conditions = {comment.strip(): [0]}

    def read(rows: list[int], picks: list[int]) -> np.ndarray:
        if is_epochs:
            return recording.get_data(picks, item=rows, verbose="error")
        return recording.get_data(picks)[None]

    info = recording.info
    time = _on_grid(recording.times, info["sfreq"])
    filters = _filters(info)
    return Block(conditions, _channels(info), time, read, lambda picks: filters, not is_epochs)


def _channels(info: Any) -> list[Channel]:
    """The channels, in the units in which MNE plots their kinds."""
    defaults = import_extra("mne", "eeg").defaults.DEFAULTS
    channels = []
    for name, kind in zip(info.ch_names, info.get_channel_types(), strict=True):
        unit = defaults["units"].get(kind, "").removeprefix("AU")  # Arbitrary units are none.
        scale = defaults["scalings"].get(kind, 1.0)
        channels.append(Channel(name, kind, unit, scale, name in info["bads"]))
    return channels


def _on_grid(time: np.ndarray, rate: float) -> np.ndarray:
    """Times without the error of their start, which a `.fif` file keeps in single precision."""
    first = round(time[0] * rate)
    if abs(time[0] * rate - first) > SAME_TIME:  # They were shifted on purpose.
        return time
    return (first + np.arange(len(time))) / rate


def _filters(info: Any) -> Stated:
    """MNE keeps only the cutoffs, which may be an amplifier's or those of any of its filters."""
    filters = []
    if 0 < info["lowpass"] < _MAX_LOWPASS_PER_RATE * info["sfreq"]:
        filters.append(LowPass(info["lowpass"], "unknown"))
    if info["highpass"] > 0:
        filters.append(HighPass(info["highpass"], "unknown"))
    return tuple(filters)
