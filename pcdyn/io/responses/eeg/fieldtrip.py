"""FieldTrip's epochs and averages. MNE reads them, and drops their filters and some times."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import shorten
from pcdyn.io.responses.eeg.evoked import Block, Channel, is_ocular
from pcdyn.io.responses.eeg.mne_objects import block_of
from pcdyn.io.responses.stated_filters import Stated, Unread
from pcdyn.io.responses.trials import SAME_TIME

# By the prefix of their settings, FieldTrip's Butterworth filters and their default orders.
_BUTTERWORTH = {"lp": ([LowPass], 6), "hp": ([HighPass], 6), "bp": ([HighPass, LowPass], 4)}
_DIRECTIONS = {"twopass": "butterworth", "onepass": "causal"}
_OTHER_FILTERS = "bsfilter", "dftfilter", "medianfilter", "boxcar", "conv"
# A band-pass is a high-pass followed by a low-pass only where its edges are far apart.
_MIN_BAND_RATIO = 10
_MICROVOLTS = {"uV": 1.0, "µV": 1.0, "mV": 1e3, "V": 1e6}


def is_fieldtrip(struct: dict[str, Any]) -> bool:
    """Whether a MATLAB structure is FieldTrip's."""
    is_raw = "trial" in struct and ("fsample" in struct or isinstance(struct["trial"], list))
    return "label" in struct and ("dimord" in struct or "avg" in struct or is_raw)


def read_fieldtrip(path: Path, variable: str, struct: dict[str, Any]) -> Block:
    """The epochs or the average in one variable of a file."""
    is_average = "avg" in struct
    if "time" not in struct or not (is_average or "trial" in struct):
        raise InputError(
            f"FieldTrip's {variable!r} holds neither epochs nor an average against time. "
            "Save the result of ft_preprocessing or ft_timelockanalysis."
        )
    time = _time(struct, variable)
    is_one_trial = not (is_average or "dimord" in struct or isinstance(struct["trial"], list))
    if is_one_trial and time[0] >= 0:
        raise InputError(f"{variable!r} is continuous. Cut it with ft_redefinetrial first.")

    if isinstance(struct["label"], str):
        recording = _one_channel(struct, len(time))
    else:
        recording = _read_with_mne(path, variable, struct)
    block = block_of(recording)
    filters = _filters(struct.get("cfg"))
    return replace(
        block,
        conditions={variable: [0]} if block.is_average else block.conditions,
        channels=[_as_stated(channel, struct.get("hdr")) for channel in block.channels],
        time=time,
        filters=lambda picks: filters,
    )


def _time(struct: dict[str, Any], variable: str) -> np.ndarray:
    """The file's own times. MNE starts an average at 0, and rounds the start of epochs."""
    first, *others = struct["time"] if isinstance(struct["time"], list) else [struct["time"]]
    time = np.asarray(first, float)
    slack = SAME_TIME * np.ptp(time) / np.size(time)
    if any(np.shape(x) != time.shape or abs(x - time).max() > slack for x in others):
        raise InputError(
            f"The trials of {variable!r} differ in their times. "
            "Cut them to one window, with cfg.toilim in ft_redefinetrial."
        )
    return time


def _read_with_mne(path: Path, variable: str, struct: dict[str, Any]) -> Any:
    mne = import_extra("mne", "eeg")
    if "avg" in struct:
        read = mne.read_evoked_fieldtrip
    elif isinstance(struct["trial"], list):
        read = mne.read_epochs_fieldtrip
    elif np.ndim(struct["trial"]) == 2:  # A cell array with a single trial.
        read = mne.io.read_raw_fieldtrip
    else:
        raise InputError(
            f"{variable!r} keeps its trials in one array, which MNE does not read. Save their "
            f"average, or ft_checkdata({variable}, 'datatype', 'raw')."
        )
    try:
        with mne.use_log_level("error"):
            return read(path, None, data_name=variable)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"MNE cannot read FieldTrip's {variable!r} ({shorten(str(error), 160)}). Save it "
            "without the fields elec and grad, and with plain numbers in any trialinfo."
        ) from None


def _one_channel(struct: dict[str, Any], samples: int) -> Any:
    """MNE's readers need two channels, because MATLAB drops the axis of a single one."""
    mne = import_extra("mne", "eeg")
    info = mne.create_info([struct["label"]], 1.0, "misc")  # The times are the file's own.
    if "avg" in struct:
        return mne.EvokedArray(np.reshape(struct["avg"], (1, samples)), info, verbose="error")
    values = np.reshape(struct["trial"], (-1, 1, samples))
    events = np.zeros((len(values), 3), int)
    events[:, 0] = np.arange(len(values))
    events[:, 2] = np.reshape(struct.get("trialinfo", np.ones(len(values))), (len(values), -1))[
        :, 0
    ]
    return mne.EpochsArray(values, info, events, verbose="error")


def _as_stated(channel: Channel, header: Any) -> Channel:
    """A channel with what MNE does not read: the kind and the unit in the amplifier's header."""
    if is_ocular(channel.name):
        channel = channel._replace(kind="eog")
    if channel.kind == "misc":
        kind = _header_field(header, "chantype", channel.name)
        channel = channel._replace(kind="misc" if kind in ("", "unknown") else kind)
    # MNE takes all potentials for volts, but FieldTrip keeps the amplifier's unit.
    unit = _header_field(header, "chanunit", channel.name)
    if unit in _MICROVOLTS:
        channel = channel._replace(unit="µV", scale=_MICROVOLTS[unit])
    return channel


def _header_field(header: Any, field: str, label: str) -> str:
    if not isinstance(header, dict):
        return ""
    labels = np.ravel(header.get("label", []))
    values = np.ravel(header.get(field, []))
    return str(dict(zip(labels, values, strict=False)).get(label, ""))


def _filters(cfg: Any) -> Stated:
    """The filters in a `cfg`, and in those of the steps before it."""
    if isinstance(cfg, list):  # Data from several sources were appended or averaged.
        sources = {_filters(source) for source in cfg}
        if len(sources) > 1:
            return (Unread("the data that were joined had different filters"),)
        return sources.pop() if sources else ()
    if not isinstance(cfg, dict):
        return ()

    # Other fields, such as artfctdef, hold filters that served only to find artefacts.
    found = [*_filters(cfg.get("previous")), *_filters(cfg.get("preproc"))]
    for prefix in _BUTTERWORTH:
        if _setting(cfg, f"{prefix}filter", "no") == "yes":
            found += _butterworth(cfg, prefix)
    for name in _OTHER_FILTERS:
        if str(_setting(cfg, name, "no")) != "no":
            found.append(Unread(f"cfg.{name}", needs_highpass=False))
    return tuple(found)


def _butterworth(cfg: dict[str, Any], prefix: str) -> list[LowPass | HighPass | Unread]:
    sides, default_order = _BUTTERWORTH[prefix]
    design = _setting(cfg, f"{prefix}filttype", "but")
    kind = _DIRECTIONS.get(_setting(cfg, f"{prefix}filtdir", "twopass"))
    order = int(_setting(cfg, f"{prefix}filtord", default_order))
    cutoffs = sorted(np.ravel(_setting(cfg, f"{prefix}freq", [])).astype(float).tolist())

    is_narrow = len(cutoffs) == 2 and cutoffs[1] < _MIN_BAND_RATIO * cutoffs[0]
    may_be_altered = _setting(cfg, f"{prefix}instabilityfix", "no") != "no"
    if design != "but" or not kind or len(cutoffs) != len(sides) or is_narrow or may_be_altered:
        words = f"cfg.{prefix}filter of type {design!r} at {cutoffs} Hz"
        return [Unread(words, LowPass in sides, HighPass in sides)]
    return [side(cutoff, kind, order) for side, cutoff in zip(sides, cutoffs, strict=True)]


def _setting(cfg: dict[str, Any], name: str, default: Any) -> Any:
    """As in FieldTrip, an empty setting takes its default."""
    value = cfg.get(name)
    return default if value is None or np.size(value) == 0 else value
