"""FieldTrip's epochs and averages. MNE reads them, and drops their filters and some times.

These are the fields of FieldTrip's structures that matter here:

- `label`: the names of the channels.
- `trial`: the epochs, as a cell array or in one array. `avg`: their average.
- `time`: the times in seconds, for each epoch or for all. `fsample`: the sampling rate.
- `dimord`: the order of the axes, where the data are in one array.
- `trialinfo`: a row for each epoch, whose first number is taken for its event code.
- `hdr`: the amplifier's header. `cfg`: the settings of every step of the analysis so far.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.reading import MAX_DETAIL_LENGTH, shorten
from pcdyn.io.responses.eeg.block import Block, Channel, is_ocular
from pcdyn.io.responses.eeg.fieldtrip_filters import filters_in_cfg
from pcdyn.io.responses.eeg.mne_objects import EVENT_CODE_COLUMN, block_of
from pcdyn.io.responses.times import SAME_TIME

_MICROVOLTS_PER_UNIT = {"uV": 1.0, "µV": 1.0, "mV": 1e3, "V": 1e6}


def is_fieldtrip(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is FieldTrip's."""
    has_epochs = "trial" in struct and ("fsample" in struct or isinstance(struct["trial"], list))
    return "label" in struct and ("dimord" in struct or "avg" in struct or has_epochs)


def read_fieldtrip(path: Path, variable: str, struct: dict[str, Any]) -> Block:
    """The epochs or the average in one variable of a file."""
    is_average = "avg" in struct
    if "time" not in struct or not (is_average or "trial" in struct):
        raise InputError(
            f"FieldTrip's {variable!r} holds neither epochs nor an average against time. "
            "Save the result of ft_preprocessing or ft_timelockanalysis."
        )

    time = _shared_time(struct, variable)
    # A cell array with a single trial is loaded as that trial, and not as a list.
    is_one_trial = not (is_average or "dimord" in struct or isinstance(struct["trial"], list))
    # FieldTrip keeps a continuous recording as one trial too. Only an epoch has times before 0.
    if is_one_trial and time[0] >= 0:
        raise InputError(f"{variable!r} is continuous. Cut it with ft_redefinetrial first.")

    has_one_channel = isinstance(struct["label"], str)
    if has_one_channel:
        block = block_of(_single_channel_as_mne(struct, len(time)))
    else:
        block = block_of(_read_with_mne(path, variable, struct))

    filters = filters_in_cfg(struct.get("cfg"))
    # An average has no event code to name its condition, so it takes the variable's name.
    conditions = {variable: [0]} if block.is_average else block.conditions
    return replace(
        block,
        conditions=conditions,
        channels=[_with_header(channel, struct.get("hdr")) for channel in block.channels],
        time=time,
        filters=lambda picks: filters,
    )


def _shared_time(struct: dict[str, Any], variable: str) -> Float[np.ndarray, " n"]:
    """The file's own times. MNE starts an average at 0, and rounds the start of epochs."""
    times_by_trial = struct["time"] if isinstance(struct["time"], list) else [struct["time"]]
    time = np.asarray(times_by_trial[0], float)
    tolerance = SAME_TIME * np.ptp(time) / np.size(time)
    for other in times_by_trial[1:]:
        if np.shape(other) != time.shape or abs(other - time).max() > tolerance:
            raise InputError(
                f"The trials of {variable!r} differ in their times. "
                "Cut them to one window, with cfg.toilim in ft_redefinetrial."
            )
    return time


def _read_with_mne(path: Path, variable: str, struct: dict[str, Any]) -> Any:
    """An `Evoked`, an `Epochs`, or for a single trial a `Raw`."""
    mne = import_extra("mne", "eeg")
    if "avg" in struct:
        read = mne.read_evoked_fieldtrip
    elif isinstance(struct["trial"], list):
        read = mne.read_epochs_fieldtrip
    elif np.ndim(struct["trial"]) == 2:
        read = mne.io.read_raw_fieldtrip
    else:
        raise InputError(
            f"{variable!r} keeps its trials in one array, which MNE does not read. Save their "
            f"average, or ft_checkdata({variable}, 'datatype', 'raw')."
        )

    try:
        with mne.use_log_level("error"):
            return read(path, info=None, data_name=variable)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        detail = shorten(str(error), MAX_DETAIL_LENGTH)
        raise InputError(
            f"MNE cannot read FieldTrip's {variable!r} ({detail}). Save it "
            "without the fields elec and grad, and with plain numbers in any trialinfo."
        ) from None


def _single_channel_as_mne(struct: dict[str, Any], samples: int) -> Any:
    """An `Evoked` or an `Epochs` of one channel.

    MNE's readers need two channels, because loading drops the axis of a single one.
    """
    mne = import_extra("mne", "eeg")
    # The rate does not matter, since the times are replaced by the file's own.
    info = mne.create_info([struct["label"]], sfreq=1.0, ch_types="misc")
    if "avg" in struct:
        return mne.EvokedArray(np.reshape(struct["avg"], (1, samples)), info, verbose="error")

    values = np.reshape(struct["trial"], (-1, 1, samples))
    count = len(values)
    trial_info = np.reshape(struct.get("trialinfo", np.ones(count)), (count, -1))
    events = np.zeros((count, 3), int)
    events[:, 0] = np.arange(count)  # MNE needs each event at a sample of its own.
    events[:, EVENT_CODE_COLUMN] = trial_info[:, 0]
    return mne.EpochsArray(values, info, events, verbose="error")


def _with_header(channel: Channel, header: Any) -> Channel:
    """A channel with what MNE does not read: the kind and the unit in the amplifier's header."""
    stated_kind = _header_field(header, "chantype", channel.name)
    if is_ocular(channel.name):
        channel = channel._replace(kind="eog")
    elif channel.kind == "misc" and stated_kind not in ("", "unknown"):
        channel = channel._replace(kind=stated_kind)

    # MNE takes all potentials for volts, but FieldTrip keeps the amplifier's unit.
    stated_unit = _header_field(header, "chanunit", channel.name)
    if stated_unit in _MICROVOLTS_PER_UNIT:
        channel = channel._replace(unit="µV", scale=_MICROVOLTS_PER_UNIT[stated_unit])
    return channel


def _header_field(header: Any, field: str, label: str) -> str:
    """What a field of the header says of the channel with a label, or ""."""
    if not isinstance(header, dict):
        return ""
    labels = np.ravel(header.get("label", []))
    values = np.ravel(header.get(field, []))
    values_by_label = dict(zip(labels, values, strict=False))
    return str(values_by_label.get(label, ""))
