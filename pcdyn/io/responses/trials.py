"""A recorded response, and how the trials of any format are assembled into one."""

import math
import numbers
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import LiteralString

import numpy as np
import pandas as pd
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.labels import folded
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import shorten
from pcdyn.io.responses.stated_filters import Given, Stated, settle

MAX_SAMPLES = 50_000_000
SAME_TIME = 1e-2
"""The share of a step by which two times can differ and still be one."""
Choice = str | int | Sequence[str | int]


@dataclass(frozen=True, eq=False)
class Response:
    """Trials of a recorded response, on one time axis.

    Attributes:
        time: The sample times in seconds, increasing.
        stimulus: The stimulus at those times, with a row per trial only where trials differ.
        response: A row per trial, NaN where a sample is missing.
        stimulus_unit: The stimulus's unit as the file gives it, or "".
        response_unit: The response's unit as the file gives it, or "".
        trials: The name of each trial.
        sweep_numbers: Each trial's `sweep_number` in an NWB file. None if the file has none.
        lowpass: The low-pass filter that the response went through, if any.
        highpass: Likewise, the high-pass filter.
    """

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "*trials n"]
    response: Float[np.ndarray, "trials n"]
    stimulus_unit: str
    response_unit: str
    trials: tuple[str, ...]
    sweep_numbers: tuple[int | None, ...] | None = None
    lowpass: LowPass | None = None
    highpass: HighPass | None = None

    def to_pandas(self) -> pd.DataFrame:
        """The stimulus and the response, with a row for each trial and time."""
        index = pd.MultiIndex.from_product([self.trials, self.time], names=["trial", "time"])
        stimulus = np.broadcast_to(self.stimulus, self.response.shape)
        return pd.DataFrame(
            {"stimulus": stimulus.ravel(), "response": self.response.ravel()}, index
        )

    def __repr__(self) -> str:
        return (
            f"Response({len(self.trials)} × {len(self.time):,} samples, "
            f"{self.time[0]:g} to {self.time[-1]:g} s, stimulus_unit={self.stimulus_unit!r}, "
            f"response_unit={self.response_unit!r})"
        )


@dataclass(frozen=True, eq=False)
class Trial:
    """One sweep or column, as a reader found it. Its stimulus is None if the file has none."""

    name: str
    time: Float[np.ndarray, " n"]
    response: Float[np.ndarray, " n"]
    response_unit: str
    stimulus: Float[np.ndarray, " n"] | None = None
    stimulus_unit: str = ""
    sweep_number: int | None = None
    group: str = ""
    filters: Stated = ()


def require_samples(count: int, of_sweeps: bool = False) -> None:
    """Refuse a recording that is too large to hold."""
    if count > MAX_SAMPLES:
        cause = f"The recording has {count:,} samples, and the limit is {MAX_SAMPLES:,}."
        if of_sweeps:
            raise option_error("{} Choose fewer with sweep=, or export what you need.", cause)
        raise InputError(f"{cause} Export the part that you need.")


def listing(names: Sequence[str], numbered: bool = True) -> str:
    """Names for a message, with the numbers by which they can be chosen."""
    shown = [f"{n}: " * numbered + repr(shorten(name)) for n, name in enumerate(names[:12], 1)]
    return ", ".join(shown) + (", …" if len(names) > 12 else "")


def choose(choice: Choice, names: Sequence[str], option: LiteralString) -> list[int]:
    """The positions that an option selects: by name, by pattern, or by number from 1."""
    if isinstance(choice, list | tuple | range) and len(choice):
        return list(dict.fromkeys(i for part in choice for i in choose(part, names, option)))
    if found := find(choice, names):
        return found
    if "," in str(choice):
        return choose(str(choice).split(","), names, option)
    raise option_error(option + "{!r} names none of these, or several: {}.", choice, listing(names))


def find(choice: Choice, names: Sequence[str]) -> list[int]:
    """The positions that one name, pattern or number selects, if any."""
    if choice in names:  # It may have a twin in another letter case.
        return [i for i, name in enumerate(names) if name == choice]
    wanted = _folded(str(choice))
    plain = [_folded(name) for name in names]
    if isinstance(choice, str) and wanted in plain:
        return [i for i, name in enumerate(plain) if name == wanted]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return [int(wanted) - 1]
    for pattern in (wanted, f"{wanted}[ _][([]*", f"{wanted}[ _/(]*"):  # The unit may be left off.
        found = [i for i, name in enumerate(plain) if fnmatchcase(name, pattern)]
        if len(found) == 1 or (found and "*" in wanted):
            return found
    return []


def _folded(name: str) -> str:
    return folded(name).replace("μ", "u")


def choose_one(choice: Choice, names: Sequence[str], option: LiteralString) -> int:
    """As `choose`, for an option that takes a single name."""
    first, *others = choose(choice, names, option)
    if others:
        raise option_error(
            option + "{!r} matches several. Give a number: {}.", choice, listing(names)
        )
    return first


def numbers_among(choice: Choice, known: Container[int]) -> list[int]:
    """The distinct numbers of a list or of text such as "0,2". Empty if any is not `known`."""
    parts = choice if isinstance(choice, list | tuple | range) else str(choice).split(",")
    valid = all(str(n).strip().isdecimal() and int(n) in known for n in parts)
    return list(dict.fromkeys(map(int, parts))) if valid else []


def choose_sweeps(sweep: Choice | None, count: int) -> list[int]:
    """The sweeps that `sweep` selects, from 0."""
    if sweep is None or sweep == "all":
        return list(range(count))
    if chosen := numbers_among(sweep, range(count)):
        return chosen
    raise option_error("sweep= must be from 0 to {}, or 'all', but got {!r}.", count - 1, sweep)


def different_stimuli(sweeps: int, numbered: bool = False) -> InputError:
    """The error for a family of sweeps from which none was chosen."""
    one = "Choose one with sweep=N, from 0 to {}" + (", or with sweep_number=" if numbered else "")
    remedy = f'{one}, or take them together with sweep="all".'
    return option_error("Its {} sweeps have different stimuli. " + remedy, sweeps, sweeps - 1)


def held(time: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The latest of `values` at each time in `at`, allowing for rounding in the times."""
    return values[np.maximum(np.searchsorted(time, at + _slack(time), "right") - 1, 0)]


def _slack(time: np.ndarray) -> float:
    return 1e-6 * (time[-1] - time[0]) / len(time)


def snapped(time: np.ndarray, axis: np.ndarray, share: float) -> np.ndarray:
    """Increasing times, each moved to a time of `axis` that is within `share` of a step of it."""
    if min(len(time), len(axis)) < 2 or np.array_equal(time, axis):
        return time
    nearest = axis[np.searchsorted((axis[1:] + axis[:-1]) / 2, time)]
    reach = share * min(np.diff(time).min(), np.diff(axis).min())
    return np.where(abs(nearest - time) < reach, nearest, time)


def on_one_axis(trials: Sequence[Trial], share: float) -> list[Trial]:
    """The trials, with their times snapped to those of the longest."""
    axis = max((trial.time for trial in trials), key=len)
    return [replace(trial, time=snapped(trial.time, axis, share)) for trial in trials]


def assemble(
    trials: Sequence[Trial], on: float | None, off: float | None, filters: Given
) -> Response:
    """Put trials on one time axis. With `on`, a unit step stands in for their own stimulus."""
    empty = all(np.isnan(trial.response).all() for trial in trials)
    for trial in trials:
        if len(trial.time) < 2 or empty:
            raise InputError(f"{shorten(trial.name)!r} has too few samples. Choose another.")
        if not (np.diff(trial.time) > 0).all() or not np.isfinite(trial.time).all():
            raise InputError(f"Time does not increase in {shorten(trial.name)!r}. Sort it by time.")
        if np.isinf(trial.response).any():
            raise InputError(f"{shorten(trial.name)!r} has infinite values. Choose another.")
    if len(units := {trial.response_unit for trial in trials}) > 1:
        raise option_error(
            "The trials differ in unit: {}. Choose with response= or sweep=.", sorted(units)
        )
    trials = on_one_axis(trials, SAME_TIME)
    time = np.unique(np.concatenate([trial.time for trial in trials]))
    time, step = (time, None) if on is None else _step(time, on, off)
    require_samples(len(time) * len(trials))
    response = np.full((len(trials), len(time)), np.nan)
    for row, trial in zip(response, trials, strict=True):
        row[np.searchsorted(time, trial.time)] = trial.response
    if step is None:
        stimulus, unit = _stored_stimulus(trials, time), trials[0].stimulus_unit
    else:
        stimulus, unit = step, ""
    names, numbered = zip(*((trial.name, trial.sweep_number) for trial in trials), strict=True)
    numbered = None if set(numbered) == {None} else numbered
    lowpass, highpass = settle((trial.filters for trial in trials), filters)
    return Response(time, stimulus, response, unit, units.pop(), names, numbered, lowpass, highpass)


def _stored_stimulus(trials: Sequence[Trial], time: np.ndarray) -> np.ndarray:
    rows = []
    for trial in trials:
        if trial.stimulus is None or not np.isfinite(trial.stimulus).all():
            raise option_error(
                "The file holds no stimulus for {!r}. Give its times in seconds with on= and off=, "
                "or name the column or channel with stimulus=.",
                shorten(trial.name),
            )
        rows.append(held(trial.time, trial.stimulus, time))
    return rows[0] if all(np.array_equal(row, rows[0]) for row in rows) else np.stack(rows)


def _step(time: np.ndarray, on: float, off: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The times and a unit step. An epoch with nothing before its onset gains a time at rest."""
    off = math.inf if off is None else off
    if not (isinstance(on, numbers.Real) and isinstance(off, numbers.Real) and on < off):
        raise option_error("on= and off= must be increasing times, but got {!r} and {!r}.", on, off)
    # Times are often stored in single precision, which can put the sample at the onset before it.
    slack = SAME_TIME * np.diff(time).min()
    lead = time[0] - on
    if -slack <= lead <= np.ptp(time) / 2 and off > time[0]:
        start = [on, time[0]] if lead > slack else [time[0]]
        time = np.r_[start[0] - (time[1] - time[0]), start, time[1:]]
    late = time + slack
    step = (late >= on) & (late < off)
    if step.all() or not step.any():
        raise option_error(
            "With on={:g}, the stimulus never changes between {:g} and {:g} s. "
            "Give on= and off= in seconds, inside the recording.",
            on,
            *time[[0, -1]],
        )
    # A sample's value holds until the next. Where an edge falls between them, it is the share of
    # that time for which the step is on, so that the step's area and centre are kept.
    ends = np.r_[time[1:], 2 * time[-1] - time[-2]]
    share = (np.minimum(ends, off) - np.maximum(time, on)) / (ends - time)
    is_partial = (share > SAME_TIME) & (share < 1 - SAME_TIME)
    is_partial[0] = False  # The first sample gives the level at rest.
    return time, np.where(is_partial, share, step)
