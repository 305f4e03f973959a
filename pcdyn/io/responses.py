"""`read_response`: a recorded response and its stimulus, from the files that people have."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pcdyn.core.errors import InputError, option_error, unknown
from pcdyn.core.labels import canonical, folded, require_distinct
from pcdyn.io.abf import abf_trials, channel_names, open_abf
from pcdyn.io.columns import label_columns, table_trials
from pcdyn.io.evoked import Evoked, from_mne, is_mne
from pcdyn.io.matlab import read_matlab
from pcdyn.io.nwb import nwb_contents, nwb_trials
from pcdyn.io.reading import FilePath, existing_file, reading
from pcdyn.io.table import Table, read_table
from pcdyn.io.trials import Choice, Response, assemble, choose_sweeps, different_stimuli


def _format(path: Path) -> str:
    """One of "ABF", "NWB", "MNE", "MATLAB" and "a table", by the file's first bytes and name."""
    suffix, unread = path.suffix.lower(), (".xls", ".ods", ".numbers")
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(16)
        if suffix in unread and start[:2] in (b"PK", b"\xd0\xcf"):
            raise InputError(f"pcdyn does not read {suffix} files. Save it as xlsx or CSV.")
    if suffix == ".abf" or start.startswith(b"ABF2"):
        return "ABF"
    if path.name.lower().endswith((".fif", ".fif.gz")):
        return "MNE"
    if start[10:14] == b" MAT" or suffix == ".erp" or (suffix == ".mat" and b"\0" in start[:4]):
        return "MATLAB"
    return "NWB" if suffix == ".nwb" or start.startswith(b"\x89HDF") else "a table"


def _opened(source: Any, kind: str, *table_options: Any) -> Table | Evoked:
    if kind == "a table":
        return read_table(source, *table_options)
    return from_mne(source) if kind == "MNE" else read_matlab(source)


def response_contents(path: Path) -> tuple[str, list[str], list[int | None], list[str] | None]:
    """A recording's format, channels, number for each sweep in NWB, and conditions in EEG."""
    kind = _format(path)
    with reading(path, kind):
        if kind == "ABF":
            return kind, channel_names(open_abf(path)[1]), [], None
        if kind == "NWB":
            return kind, *nwb_contents(path), None
        if isinstance(found := _opened(path, kind), Table):
            return kind.removeprefix("a "), found.names, [], None
        return kind, found.channels, [], found.conditions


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
) -> Response:
    """Read a recorded response and its stimulus from a table, MATLAB, ABF, NWB, MNE or ERPLAB.

    What the file does not settle is never guessed: the error names the option that settles it.
    Columns and channels are chosen by name, in any letter case, or by number from 1.

    Args:
        path: The file, or MNE's `Evoked`, a list of them, or `Epochs`. ABF and NWB need the `ephys`
            extra, and MNE the `eeg` one.
        time: A table's time column.
        stimulus: The column, channel, ABF output or time series that holds the stimulus.
        response: The one that holds the response. For trials, give a list or a pattern such as
            ``"trial*"``. Several EEG or MEG channels are averaged.
        condition: In EEG or MEG, the conditions to read. In a long table, the column that tells
            them apart, or ``"dose=2"`` for one of them.
        time_unit: The unit of a table's time column: "s", "ms", "us", "ns" or "min".
        sweep: The position of the sweep or trial to read, from 0; a list of them; or "all". Needed
            where the sweeps of an ABF or NWB file have different stimuli.
        sweep_number: In place of `sweep`, an NWB file's own number for a sweep, or a list of them.
        sheet: The sheet of a workbook, if several hold numbers.
        on: When a unit step starts, in seconds. It replaces any stimulus in the file.
        off: When that step ends, in seconds. By default it stays on.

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
    on, off, sweep, sweep_number = given.on, given.off, given.sweep, given.sweep_number
    stimulus, response, condition = given.stimulus, given.response, given.condition
    if on is None and off is not None:
        raise option_error("off= needs on=.")
    if on is not None and stimulus is not None:
        raise option_error("Give either stimulus= or on=, not both.")
    if sweep is not None and sweep_number is not None:
        raise option_error("Give either sweep= or sweep_number=, not both.")
    kind = "MNE" if is_mne(source) else _format(source := existing_file(source))
    with reading(source if isinstance(source, Path) else type(source).__name__, kind):
        if sweep_number is not None and kind != "NWB":
            raise option_error(
                "sweep_number= is for NWB, and this is {}. Use sweep=, from 0.", kind
            )
        labels = functools.partial(label_columns, by=by, condition=condition)
        found = None if kind in ("ABF", "NWB") else _opened(source, kind, given.sheet, labels)
        for_tables = given.time, given.time_unit, given.sheet, by
        if not isinstance(found, Table) and for_tables != (None,) * 4:
            raise option_error(
                "time=, time_unit=, sheet= and by= are for tables, and this is {}.", kind
            )
        if isinstance(found, Table):
            trials = table_trials(
                found, given.time, stimulus, response, given.time_unit, on is None, by, condition
            )
        elif isinstance(found, Evoked):
            trials = found.trials(response, stimulus, condition)
        elif condition is not None:
            raise option_error("{} has no conditions. Choose with sweep=.", kind)
        elif kind == "ABF":
            trials = abf_trials(source, stimulus, response, sweep, on is None)
        else:
            trials = nwb_trials(source, stimulus, response, sweep, sweep_number, on is None)
        if found is None:
            stimuli = {None if t.stimulus is None else t.stimulus.tobytes() for t in trials}
            if sweep is None and sweep_number is None and len(stimuli) > 1:
                raise different_stimuli(len(trials), trials[0].sweep_number is not None)
            return {"": assemble(trials, on, off)}
        groups = {}
        for name in dict.fromkeys(trial.group for trial in trials):
            own = [trial for trial in trials if trial.group == name]
            with reading(name, kind) if name else contextlib.nullcontext():
                own = [own[n] for n in choose_sweeps(sweep, len(own))]
                filters = (
                    (found.lowpass, found.highpass) if isinstance(found, Evoked) else (None, None)
                )
                groups[name] = assemble(own, on, off, filters[0], filters[1])
        return groups
