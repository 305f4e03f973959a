"""Neurodata Without Borders, through pynwb."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.trials import (
    Choice,
    Trial,
    choose,
    choose_one,
    choose_sweeps,
    held,
    listing,
    require_samples,
)


class _Stretch(NamedTuple):
    """Some samples of a time series, or of one of its columns."""

    series: Any
    rows: slice = slice(None)
    column: tuple[int, ...] = ()

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        series = self.series
        require_samples(math.prod(series.data.shape[:1]))
        scale = series.conversion
        if getattr(series, "channel_conversion", None) is not None:
            scale = scale * series.channel_conversion[(*self.column, 0)[0]]
        values = np.asarray(series.data[(self.rows, *self.column)], float) * scale + series.offset
        if series.timestamps is not None:
            require_samples(len(series.timestamps))
            time = np.asarray(series.timestamps[self.rows], float)
        else:
            time = series.starting_time + np.arange(len(series.data))[self.rows] / series.rate
        if values.shape != time.shape:
            raise InputError(f"{series.name!r} does not hold one number per time. Choose another.")
        return time, values


@contextlib.contextmanager
def open_nwb(path: Path) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """The file, with its recorded and its stimulus time series in natural order."""
    pynwb = import_extra("pynwb", "ephys")
    with warnings.catch_warnings(action="ignore"), pynwb.NWBHDF5IO(path, "r") as file:
        nwb = file.read()
        found = [x for x in nwb.objects.values() if isinstance(x, pynwb.TimeSeries)]
        found.sort(key=lambda series: re.sub(r"\d+", lambda m: m[0].zfill(12), series.name))
        given = {id(x) for x in (*nwb.stimulus.values(), *nwb.stimulus_template.values())}
        stimuli = [x for x in found if x is nwb.stimulus.get(x.name)]
        yield nwb, [x for x in found if id(x) not in given], stimuli


def nwb_trials(
    path: Path, stimulus: Choice | None, response: Choice | None, sweep: Choice | None
) -> list[Trial]:
    """The chosen sweeps of an intracellular recording, or any other time series."""
    with open_nwb(path) as (nwb, recorded, stimuli):
        sweeps = _sweeps(nwb, _responses(recorded, response), stimuli, sweep is not None)
        if stimulus is not None:
            known = stimuli + recorded
            drive = _Stretch(known[choose_one(stimulus, [x.name for x in known], "--stimulus")])
            sweeps = [(stretch, drive) for stretch, _ in sweeps]
        sweeps = [sweeps[number] for number in choose_sweeps(sweep, len(sweeps))]
        require_samples(sum(len(range(len(s.series.data))[s.rows]) for s, _ in sweeps))
        return [_trial(*pair) for pair in sweeps]


def _electrode(series: Any) -> str | None:
    return getattr(getattr(series, "electrode", None), "name", None)


def _responses(recorded: list[Any], response: Choice | None) -> list[Any]:
    names = [series.name for series in recorded]
    if not recorded:
        raise InputError("The file holds no recorded time series. Export the response as CSV.")
    if response is not None:
        return [recorded[i] for i in choose(response, names, "--response")]
    patched = [series for series in recorded if _electrode(series)]
    if len(set(map(_electrode, patched))) == 1:
        return patched
    if len(recorded) > 1:
        raise InputError(f"Choose the time series with --response: {listing(names)}.")
    return recorded


def _sweeps(
    nwb: Any, responses: list[Any], stimuli: list[Any], chosen: bool
) -> list[tuple[_Stretch, _Stretch | None]]:
    """Each response with its stimulus: as the file's table pairs them, or else by sweep number."""

    def stretch(reference: Any) -> _Stretch | None:
        start, count, series = reference
        return None if series is None else _Stretch(series, slice(start, start + count))

    listed = []
    if (table := nwb.intracellular_recordings) is not None:
        columns = (table["responses"]["response"][:], table["stimuli"]["stimulus"][:])
        listed = [(stretch(r), stretch(s)) for r, s in zip(*columns, strict=True)]

    def key(series: Any) -> tuple[Any, Any]:
        return _electrode(series), getattr(series, "sweep_number", None)

    sweeps = []
    for series in responses:
        matches = [_Stretch(x) for x in stimuli if key(x) == key(series)]
        drive = matches[0] if len(matches) == 1 else None
        if len(series.data.shape) == 2:
            if (width := series.data.shape[1]) > 1 and not chosen:
                raise InputError(f"{series.name!r} has {width} columns. Choose with --sweep N.")
            require_samples(math.prod(series.data.shape))
            sweeps += [(_Stretch(series, column=(c,)), drive) for c in range(width)]
        else:
            pairs = [(r, s) for r, s in listed if r is not None and r.series is series]
            sweeps += pairs or [(_Stretch(series), drive)]
    return sweeps


def _trial(response: _Stretch, drive: _Stretch | None) -> Trial:
    series = response.series
    time, values = response.read()
    stimulus, unit = None, ""
    if drive is not None:
        (given, levels), unit = drive.read(), drive.series.unit
        if not (np.diff(given) > 0).all() or given[0] > time[-1] or given[-1] < time[0]:
            raise InputError(
                f"The times of {drive.series.name!r} do not match those of {series.name!r}. "
                "Choose another stimulus with --stimulus."
            )
        # Before its first sample, a stimulus had not begun.
        stimulus = held(np.r_[min(time[0], given[0]) - 1e-9, given], np.r_[0, levels], time)
    if _electrode(series):  # Sweeps share an axis that starts with each of them.
        time = time - time[0] if series.rate is None else np.arange(len(time)) / series.rate
    name = series.name + "".join(f", column {c}" for c in response.column)
    return Trial(name, time, values, series.unit, stimulus, unit)
