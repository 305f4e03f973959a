"""Recorded responses and their stimuli, from the files that people have."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pcdyn.core.errors import InputError, option_error, unknown
from pcdyn.core.labels import canonical, folded, require_distinct
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import FilePath, existing_file, reading
from pcdyn.io.responses.choosing import Choice, choose_sweeps, different_stimuli
from pcdyn.io.responses.eeg.mne_objects import is_mne, read_mne
from pcdyn.io.responses.eeg.recording import EegRecording
from pcdyn.io.responses.ephys.abf import abf_trials
from pcdyn.io.responses.ephys.nwb import nwb_trials
from pcdyn.io.responses.evoked import EvokedResponse
from pcdyn.io.responses.evoked_trials import assemble_evoked
from pcdyn.io.responses.formats import Format, format_of
from pcdyn.io.responses.matlab import read_matlab
from pcdyn.io.responses.options import EvokedOptions, Options
from pcdyn.io.responses.response import Response
from pcdyn.io.responses.tables.columns import label_columns
from pcdyn.io.responses.tables.files import read_table
from pcdyn.io.responses.tables.table import Table
from pcdyn.io.responses.tables.to_trials import table_trials
from pcdyn.io.responses.trials import NO_GROUP, Trial, assemble, by_presentation

_MNE_SUBJECT = "subject"
"""The name of the subject in an object of MNE's, which has no file to be named after."""

_Data = TypeVar("_Data", Response, EvokedResponse)
_Assemble = Callable[[Sequence[Trial], Options], _Data]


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
        highpass: Likewise, the high-pass, its cutoff in Hz, or 0 for none.

    Raises:
        InputError: If the file is unreadable, ambiguous or too large.
    """
    options = Options(
        time=time,
        stimulus=stimulus,
        response=response,
        condition=condition,
        time_unit=time_unit,
        sweep=sweep,
        sweep_number=sweep_number,
        sheet=sheet,
        on=on,
        off=off,
        lowpass=lowpass,
        highpass=highpass,
    )
    return _read_by_group(path, options, None, assemble)[NO_GROUP]


def read_groups(
    paths: FilePath | Iterable[FilePath], by: str | None = None, **options: Any
) -> dict[str, Response]:
    """Read a response for each subject or cell, for `compare_groups`.

    Args:
        paths: A long table, or a file for each group, whose name the group then takes.
        by: The long table's column that names the groups.
        **options: Those of `read_response`, such as ``condition="dose"``.
    """
    _require_known(options)
    return _read_files(paths, Options(**options), by, assemble)


def read_evoked(
    paths: FilePath | Iterable[FilePath] | Any, by: str | None = None, **options: Any
) -> dict[str, EvokedResponse]:
    """Read each subject's evoked responses, with their conditions and channels kept apart.

    Without a stimulus in the file or in the options, it is an onset at time 0. A subject whose data
    are too few, missing or infinite is returned as it is.

    Args:
        paths: A long table, or a file for each subject, whose name the subject then takes. MNE's
            `Evoked`, a list of them, or `Epochs` is one subject, named "subject".
        by: The long table's column that names the subjects.
        **options: Those of `read_response`. Here `response` chooses channels, or columns whose
            names say that they are trials. `condition` may also list a table's columns, as in
            ``"standard,deviant"``. In EEG and MEG, both are all that the file has by default.

    Raises:
        InputError: If a file is unreadable, ambiguous or too large.
    """
    _require_known(options)
    chosen = EvokedOptions(**options)
    if is_mne(paths):
        subjects = {_MNE_SUBJECT: _read_by_group(paths, chosen, by, assemble_evoked)[NO_GROUP]}
    else:
        subjects = _read_files(paths, chosen, by, assemble_evoked)
    if chosen.on is not None:
        _refuse_late_onset(chosen.on, subjects.values())
    return subjects


def _require_known(options: Iterable[str]) -> None:
    known_options = [field.name for field in dataclasses.fields(Options)]
    for name in options:
        if name not in known_options:
            raise unknown("option", name, known_options)


def _refuse_late_onset(on: float, subjects: Iterable[EvokedResponse]) -> None:
    """Refuse an onset after all recordings, as one in milliseconds is. Some may be cut short."""
    ends = [subject.time[-1] for subject in subjects if len(subject.time) > 1]
    if ends and on > max(ends):
        raise option_error(
            "With on={:g}, the stimulus starts after the last sample, at {:g} s. "
            "Give on= and off= in seconds.",
            on,
            max(ends),
        )


def _read_files(
    paths: FilePath | Iterable[FilePath],
    options: Options,
    by: str | None,
    assemble_group: _Assemble[_Data],
) -> dict[str, _Data]:
    """The groups in some files, by their label in a long table or else by their file's name."""
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        paths = [paths]
    files = [existing_file(path) for path in paths]

    groups = {}
    for file, file_name in zip(files, _distinct_names(files), strict=True):
        for group, response in _read_by_group(file, options, by, assemble_group).items():
            name = file_name if group == NO_GROUP else group
            if name in groups:
                raise InputError(f"{name} occurs twice. Give each group once, in one file.")
            groups[name] = response
    require_distinct(groups, "the groups' names")
    return groups


def _distinct_names(files: list[Path]) -> list[str]:
    """Each file's name, after as few of its folders as tell them all apart."""
    paths = [file.absolute().parts for file in files]

    def count_distinct(names: Iterable[str]) -> int:
        return len({folded(name) for name in names})

    def endings(depth: int) -> list[str]:
        return ["/".join(parts[-depth:]) for parts in paths]

    # This is below the number of files if one was given twice, which no depth can tell apart.
    distinct_paths = count_distinct("/".join(parts) for parts in paths)
    depth = 1
    while count_distinct(endings(depth)) < distinct_paths:
        depth += 1
    return [canonical(name) for name in endings(depth)]


def _read_by_group(
    source: FilePath | Any, options: Options, by: str | None, assemble_group: _Assemble[_Data]
) -> dict[str, _Data]:
    """Each group's response in a file or an object of MNE's. Without `by`, there is `NO_GROUP`."""
    if is_mne(source):
        file_format = "MNE"
        source_name = type(source).__name__
    else:
        source = existing_file(source)
        file_format = format_of(source)
        source_name = str(source)

    with reading(source_name, file_format):
        if options.sweep_number is not None and file_format != "NWB":
            raise option_error(
                "sweep_number= is for NWB, and this is {}. Use sweep=, from 0.", file_format
            )
        if file_format in ("ABF", "NWB"):
            sweeps = _ephys_trials(Path(source), file_format, options, by)
            return {NO_GROUP: assemble_group(sweeps, options)}
        trials = _table_or_eeg_trials(source, file_format, options, by)
        return _assemble_groups(trials, file_format, options, assemble_group)


def _assemble_groups(
    trials: list[Trial], file_format: Format, options: Options, assemble_group: _Assemble[_Data]
) -> dict[str, _Data]:
    """A response for each group, from those of its trials that `sweep` chooses."""
    trials_by_group: dict[str, list[Trial]] = {}
    for trial in trials:
        trials_by_group.setdefault(trial.group, []).append(trial)

    responses = {}
    for group, members in trials_by_group.items():
        # An error then starts with the group's name, after the file's.
        with contextlib.nullcontext() if group == NO_GROUP else reading(group, file_format):
            presentations = by_presentation(members)
            positions = choose_sweeps(options.sweep, len(presentations))
            chosen = [trial for position in positions for trial in presentations[position]]
            responses[group] = assemble_group(chosen, options)
    return responses


def _table_or_eeg_trials(
    source: Any, file_format: Format, options: Options, by: str | None
) -> list[Trial]:
    """All trials of a table, or of the chosen conditions in EEG and MEG."""
    contents: Table | EegRecording
    format_name: str = file_format  # For an error. A MATLAB file's may be "EEGLAB" or the like.
    if file_format == "MNE":
        contents = read_mne(source)
    elif file_format == "MATLAB":
        format_name, contents = read_matlab(source, options.time)
    else:
        find_labels = functools.partial(label_columns, by=by, options=options)
        contents = read_table(source, options.sheet, find_labels, may_be_empty=options.is_evoked)

    if isinstance(contents, Table):
        return table_trials(contents, options, by)
    _refuse_table_options(format_name, options, by)
    return contents.trials(options)


def _ephys_trials(path: Path, file_format: Format, options: Options, by: str | None) -> list[Trial]:
    """The chosen sweeps of an ABF or NWB file. Unless chosen, a `Response`'s have one stimulus."""
    _refuse_table_options(file_format, options, by)
    if options.condition is not None:
        raise option_error("{} has no conditions. Choose with sweep=.", file_format)

    read_trials = abf_trials if file_format == "ABF" else nwb_trials
    trials = read_trials(path, options)

    stimuli = {None if trial.stimulus is None else trial.stimulus.tobytes() for trial in trials}
    if len(stimuli) > 1 and not (options.chooses_sweeps or options.is_evoked):
        raise different_stimuli(len(trials), has_numbers=trials[0].sweep_number is not None)
    return trials


def _refuse_table_options(format_name: str, options: Options, by: str | None) -> None:
    for_tables = (options.time, options.time_unit, options.sheet, by)
    if any(option is not None for option in for_tables):
        raise option_error(
            "time=, time_unit=, sheet= and by= are for tables, and this is {}.", format_name
        )
