"""EEG and MEG as labs keep them: MNE's evoked responses and epochs, and ERPLAB's averages."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.trials import Choice, Trial, choose, choose_one, listing, require_samples

_UNITS = {"eeg": ("µV", 1e6), "eog": ("µV", 1e6), "mag": ("fT", 1e15), "grad": ("fT/cm", 1e13)}


@dataclass(frozen=True)
class Evoked:
    """Channels in several conditions.

    Attributes:
        read: From a condition's and some channels' positions to the times in seconds, and the
            values [trial, channel, time].
        bad: The channels that a pattern must not select.
    """

    conditions: list[str]
    channels: list[str]
    units: list[str]
    read: Callable[[int, list[int]], tuple[np.ndarray, np.ndarray]]
    lowpass: LowPass | None
    bad: frozenset[str] = frozenset()
    highpass: HighPass | None = None

    def trials(
        self, response: Choice | None, stimulus: Choice | None, condition: Choice | None
    ) -> list[Trial]:
        """A trial for each epoch or average, as the mean of the chosen channels."""
        if response is None and len(self.channels) > 1:
            raise option_error("Choose a channel with response=: {}.", listing(self.channels))
        if condition is None and len(self.conditions) > 1:
            raise option_error("Choose with condition=: {}.", listing(self.conditions))
        picks = choose(1 if response is None else response, self.channels, "response=")
        picks = [n for n in picks if self.channels[n] not in self.bad] or picks
        if len(units := {self.units[n] for n in picks}) > 1:
            raise option_error("response= must choose channels of one kind, not {}.", sorted(units))
        drive = [] if stimulus is None else [choose_one(stimulus, self.channels, "stimulus=")]
        trials = []
        for index in choose(1 if condition is None else condition, self.conditions, "condition="):
            time, values = self.read(index, picks)
            played = self.read(index, drive)[1][:, 0] if drive else [None] * len(values)
            for number, pair in enumerate(zip(values.mean(1), played, strict=True), 1):
                name = self.conditions[index] + f", epoch {number}" * (len(values) > 1)
                trials.append(Trial(name, time, pair[0], self.units[picks[0]], pair[1]))
        return trials


def is_mne(source: Any) -> bool:
    """Whether this is an object of MNE's, or a list of them."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return any(kind.__module__.startswith("mne.") for kind in type(first).__mro__)


def from_mne(source: Any) -> Evoked:
    """A `.fif` file, an `Epochs`, an `Evoked`, or a list of those."""
    mne = import_extra("mne", "eeg")
    if isinstance(source, Path):
        read = {"evoked": mne.read_evokeds, "epochs": mne.read_epochs}.get(kind := mne.what(source))
        if read is None and kind == "unknown":
            raise ValueError("MNE does not know it")
        options = {"preload": False} if kind == "epochs" else {}
        source = read and read(source, verbose="error", **options)
    if isinstance(source, mne.BaseEpochs):
        codes = source.events[:, 2]
        parts = [(name, source[codes == x]) for name, x in source.event_id.items() if x in codes]
    else:
        given = source if isinstance(source, list | tuple) else [source]
        parts = [
            (x.comment or "", x) for x in given if isinstance(x, mne.Evoked) and x.kind == "average"
        ]
    if not parts:
        raise InputError("It holds no Evoked and no Epochs. Cut a Raw recording into Epochs first.")
    info = parts[0][1].info
    units, scales = zip(*(_UNITS.get(x, ("", 1)) for x in info.get_channel_types()), strict=True)

    def read_part(index: int, picks: list[int]) -> tuple[np.ndarray, np.ndarray]:
        part = parts[index][1]
        require_samples(len(getattr(part, "events", "1")) * len(picks) * len(part.times))
        with mne.use_log_level("error"):
            values = part.get_data([info.ch_names[n] for n in picks]) * scales[picks[0]]
        return part.times, values.reshape(-1, len(picks), len(part.times))

    # The file gives only the cutoff, which may be an amplifier's or that of any of MNE's filters.
    lowpass = (
        LowPass(info["lowpass"], "unknown") if 0 < info["lowpass"] < 0.499 * info["sfreq"] else None
    )
    highpass = HighPass(info["highpass"], "unknown") if info["highpass"] > 0 else None
    names = [name.strip() for name, _ in parts]
    bad = frozenset(info["bads"])
    return Evoked(names, info.ch_names, list(units), read_part, lowpass, bad, highpass)


def from_erplab(erp: dict[str, Any]) -> Evoked:
    """An ERP structure, as SciPy loads it with `simplify_cells`."""
    if "FFT" in str(erp.get("datatype")).upper():
        raise InputError("This ERP set holds spectra. Save the averages against time.")
    time = np.ravel(erp["times"]) / 1000
    bins = [str(name).strip() for name in np.atleast_1d(erp["bindescr"])]
    values = np.reshape(erp["bindata"], (-1, len(time), len(bins))).astype(float)
    labels = [str(x["labels"]).strip() for x in np.atleast_1d(erp.get("chanlocs", []))]
    if len(labels) != len(values):
        labels = [f"channel {n + 1}" for n in range(len(values))]
    lowpass = _erplab_filter(" ".join(map(str, np.atleast_1d(erp.get("history", "")))))
    unit = "" if "CSD" in str(erp.get("datatype")).upper() else "µV"
    read = lambda index, picks: (time, values[..., index][None, picks])  # noqa: E731
    return Evoked(bins, labels, [unit] * len(labels), read, lowpass)


def _erplab_filter(history: str) -> LowPass | None:
    """The lowest Butterworth low-pass among the commands that made the set."""
    found = []
    for call in re.findall(r"pop_(?:filterp|basicfilter)\([^;]*", history):
        given = dict(re.findall(r"'(\w+)'\s*,\s*'?\[?\s*([\w. ]+)", call))
        if given.get("Design") == "butter" and given.get("Filter") in ("lowpass", "bandpass"):
            order = int(given.get("Order", 2)) // 2  # ERPLAB counts both passes.
            found.append(LowPass(float(given["Cutoff"].split()[-1]), order=order))
    return min(found, key=lambda x: x.cutoff, default=None)
