"""`read_response`: a recorded response and its stimulus, from the files that people have."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pcdyn.core.errors import InputError, option_error, unknown
from pcdyn.core.labels import canonical, folded, require_distinct
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import FilePath, existing_file, reading
from pcdyn.io.responses.eeg.evoked import Evoked
from pcdyn.io.responses.eeg.mne_objects import is_mne, read_mne
from pcdyn.io.responses.ephys.abf import abf_trials
from pcdyn.io.responses.ephys.nwb import nwb_trials
from pcdyn.io.responses.matlab import read_matlab
from pcdyn.io.responses.stated_filters import Given
from pcdyn.io.responses.tables.columns import label_columns, table_trials
from pcdyn.io.responses.tables.table import Table, read_table
from pcdyn.io.responses.trials import (
    Choice,
    Response,
    Trial,
    assemble,
    choose_sweeps,
    different_stimuli,
)


def format_of(path: Path) -> str:
    """One of "ABF", "NWB", "MNE", "MATLAB" and "a table", by the file's first bytes and name."""
    suffix, unread = path.suffix.lower(), (".xls", ".ods", ".numbers")
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(16)
        if suffix in unread and start[:2] in (b"PK", b"\xd0\xcf"):
            raise InputError(f"pcdyn does not read {suffix} files. Save it as xlsx or CSV.")
        if suffix == ".fdt":
            raise InputError("This holds only an EEGLAB set's samples. Give its .set file.")
    if suffix == ".abf" or start.startswith(b"ABF2"):
        return "ABF"
    if path.name.lower().endswith((".fif", ".fif.gz")):
        return "MNE"
    if start[10:14] == b" MAT" or suffix == ".erp" or (suffix == ".mat" and b"\0" in start[:4]):
        return "MATLAB"
    return "NWB" if suffix == ".nwb" or start.startswith(b"\x89HDF") else "a table"


def read_response(
    path: FilePath | Any,
    *,
    time: str | int | None = None,
    stimulus: Choice | None = None,
    response: Choice | None = None,
    condition: Choice | None = None,
    time_unit: str | None = None,
    sweep: Choice | None = None,
    sweep_number: Choice | None = None,
    sheet: str | None = None,
    on: float | None = None,
    off: float | None = None,
    lowpass: float | LowPass | None = None,
    highpass: float | HighPass | None = None,
) -> Response:
    """Read a recorded response and its stimulus from a table, or a MATLAB, ABF, NWB or EEG file.

    What the file does not settle is never guessed: the error names the option that settles it.
    Columns and channels are chosen by name, in any letter case, or by number from 1.

    Args:
        path: The file, or MNE's `Evoked`, a list of them, or `Epochs`. ABF and NWB need the `ephys`
            extra. MNE, EEGLAB and FieldTrip need the `eeg` one.
        time: A table's time column.
        stimulus: The column, channel, ABF output or time series that holds the stimulus.
        response: The one that holds the response. For trials, give a list or a pattern such as
            ``"trial*"``. Several EEG or MEG channels, or all of a kind such as "mag", are averaged.
        condition: In EEG or MEG, the conditions to read, by name, tag or event code. In a long
            table, the column that tells them apart, or ``"dose=2"`` for one of them.
        time_unit: The unit of a table's time column: "s", "ms", "us", "ns" or "min".
        sweep: The position of the sweep or trial to read, from 0; a list of them; or "all". Needed
            where the sweeps of an ABF or NWB file have different stimuli.
        sweep_number: In place of `sweep`, an NWB file's own number for a sweep, or a list of them.
        sheet: The sheet of a workbook, if several hold numbers.
        on: When a unit step starts, in seconds. It replaces any stimulus in the file.
        off: When that step ends, in seconds. By default it stays on.
        lowpass: The low-pass that the response went through, its cutoff in Hz, or 0 for none. It
            replaces the file's, and is needed where the file records one that is not interpreted.
        highpass: Likewise, the high-pass.

    Raises:
        InputError: If the file is unreadable, ambiguous or too large.
    """
    options = dict(locals())
    return _read(options.pop("path"), None, SimpleNamespace(**options))[""]


def read_groups(
    paths: FilePath | Iterable[FilePath], by: str | None = None, **options: Any
) -> dict[str, Response]:
    """Read a response for each subject or cell, for `compare_groups`.

    Args:
        paths: A long table, or a file for each group, whose name the group then takes.
        by: The long table's column that names the groups.
        **options: Those of `read_response`, such as ``condition="dose"``.
    """
    defaults = read_response.__kwdefaults__ or {}
    for name in options.keys() - defaults:
        raise unknown("option", name, defaults)
    paths = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    files, groups = list(map(existing_file, paths)), {}
    for file, name in zip(files, _names(files), strict=True):
        for group, response in _read(file, by, SimpleNamespace(**defaults | options)).items():
            if (group := group or name) in groups:
                raise InputError(f"{group} occurs twice. Give each group once, in one file.")
            groups[group] = response
    require_distinct(groups, "the groups' names")
    return groups


def _names(files: list[Path]) -> list[str]:
    """Each file's name, after as few of its folders as tell them all apart."""
    paths = [file.absolute().parts for file in files]
    count = len({folded("/".join(parts)) for parts in paths})
    depth = 1
    while len({folded("/".join(parts[-depth:])) for parts in paths}) < count:
        depth += 1
    return [canonical("/".join(parts[-depth:])) for parts in paths]


def _read(source: Any, by: str | None, given: SimpleNamespace) -> dict[str, Response]:
    """Each group's response, `given` read_response's options. Without `by`, one is named ""."""
    plain = {n: x.tolist() if hasattr(x, "tolist") else x for n, x in vars(given).items()}
    given = SimpleNamespace(**plain)
    if given.on is None and given.off is not None:
        raise option_error("off= needs on=.")
    if given.on is not None and given.stimulus is not None:
        raise option_error("Give either stimulus= or on=, not both.")
    if given.sweep is not None and given.sweep_number is not None:
        raise option_error("Give either sweep= or sweep_number=, not both.")
    filters = Given(given.lowpass, given.highpass)

    if is_mne(source):
        kind, where = "MNE", type(source).__name__
    else:
        source = where = existing_file(source)
        kind = format_of(source)
    with reading(where, kind):
        if given.sweep_number is not None and kind != "NWB":
            raise option_error(
                "sweep_number= is for NWB, and this is {}. Use sweep=, from 0.", kind
            )
        if kind in ("ABF", "NWB"):
            return {"": assemble(_sweeps(source, kind, by, given), given.on, given.off, filters)}
        trials = _trials(source, kind, by, given)
        groups = {}
        for name in dict.fromkeys(trial.group for trial in trials):
            own = [trial for trial in trials if trial.group == name]
            with reading(name, kind) if name else contextlib.nullcontext():
                own = [own[n] for n in choose_sweeps(given.sweep, len(own))]
                groups[name] = assemble(own, given.on, given.off, filters)
        return groups


def _trials(source: Any, kind: str, by: str | None, given: SimpleNamespace) -> list[Trial]:
    """All trials of a table, or of the chosen conditions in EEG and MEG."""
    found: Table | Evoked
    if kind == "MNE":
        found = read_mne(source)
    elif kind == "MATLAB":
        kind, found = read_matlab(source, given.time)
    else:
        labels = functools.partial(label_columns, by=by, condition=given.condition)
        found = read_table(source, given.sheet, labels)

    if isinstance(found, Evoked):
        _refuse_table_options(kind, by, given)
        return found.trials(given.response, given.stimulus, given.condition)
    needs_stimulus = given.on is None
    columns = given.time, given.stimulus, given.response
    return table_trials(found, *columns, given.time_unit, needs_stimulus, by, given.condition)


def _sweeps(path: Path, kind: str, by: str | None, given: SimpleNamespace) -> list[Trial]:
    """The chosen sweeps of an ABF or NWB file."""
    _refuse_table_options(kind, by, given)
    if given.condition is not None:
        raise option_error("{} has no conditions. Choose with sweep=.", kind)
    needs_stimulus = given.on is None
    choices = given.stimulus, given.response, given.sweep
    if kind == "ABF":
        trials = abf_trials(path, *choices, needs_stimulus)
    else:
        trials = nwb_trials(path, *choices, given.sweep_number, needs_stimulus)

    stimuli = {None if x.stimulus is None else x.stimulus.tobytes() for x in trials}
    if given.sweep is None and given.sweep_number is None and len(stimuli) > 1:
        raise different_stimuli(len(trials), trials[0].sweep_number is not None)
    return trials


def _refuse_table_options(kind: str, by: str | None, given: SimpleNamespace) -> None:
    if any(option is not None for option in (given.time, given.time_unit, given.sheet, by)):
        raise option_error(
            "time=, time_unit=, sheet= and by= are for tables, and this is {}.", kind
        )
