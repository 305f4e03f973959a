"""Neurodata Without Borders, through pynwb: finding a file's sweeps and their stimuli."""

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pcdyn.core.errors import InputError, import_extra, option_error
from pcdyn.io.responses.ephys.nwb_sweeps import (
    Stretch,
    Sweep,
    electrode,
    read_sweeps,
    start_together,
)
from pcdyn.io.responses.trials import (
    Choice,
    Trial,
    choose,
    choose_one,
    choose_sweeps,
    listing,
    numbers_among,
)

_MAX_COLUMNS = 100_000


class _File(NamedTuple):
    """A file's table of intracellular recordings, and its time series in natural order."""

    table: Any
    recorded: list[Any]
    stimuli: list[Any]
    templates: list[Any]

    def stretch(self, series: Any, rows: slice = slice(None)) -> Stretch:
        return Stretch(series, rows, template=any(series is x for x in self.templates))


@contextlib.contextmanager
def _open(path: Path) -> Iterator[_File]:
    pynwb = import_extra("pynwb", "ephys")
    with import_extra("h5py", "ephys").File(path, "r") as file:
        version = pynwb.get_nwbfile_version(file)[1]
        # NWB 1 keeps its version in a dataset, under either name.
        if version[0] == 1 if version else {"nwb_version", "neurodata_version"} & set(file):
            raise InputError(
                "This is NWB 1, and pcdyn reads NWB 2. "
                "Get the recording in NWB 2, or export the sweeps as CSV."
            )
        if version is None:
            raise InputError("This is HDF5, but not NWB. Export the response as CSV.")
    with warnings.catch_warnings(action="ignore"), pynwb.NWBHDF5IO(path, "r") as file:
        nwb = file.read()
        found = [x for x in nwb.objects.values() if isinstance(x, pynwb.TimeSeries)]
        found.sort(key=lambda series: re.sub(r"\d+", lambda m: m[0].zfill(12), series.name))
        stimuli = [x for x in found if x is nwb.stimulus.get(x.name)]
        given = set(map(id, stimuli))
        others = [x for x in found if id(x) not in given]
        templates = [x for x in others if x is nwb.stimulus_template.get(x.name)]
        recorded = [x for x in others if x is not nwb.stimulus_template.get(x.name)]
        yield _File(nwb.intracellular_recordings, recorded, stimuli, templates)


def nwb_contents(path: Path) -> tuple[list[str], list[int | None]]:
    """The names of the time series, and each sweep's number if no choice of series is needed."""
    with _open(path) as file:
        names = [series.name for series in file.recorded + file.stimuli + file.templates]
        try:
            return names, [sweep.number for sweep in _sweeps(file, _responses(file, None))]
        except InputError:
            return names, []


def nwb_trials(
    path: Path,
    stimulus: Choice | None,
    response: Choice | None,
    sweep: Choice | None,
    sweep_number: Choice | None,
    needs_stimulus: bool,
) -> list[Trial]:
    """The chosen sweeps of an intracellular recording, or any other time series."""
    with _open(path) as file:
        responses = _responses(file, response)
        for series in responses:
            if (sweep, sweep_number) == (None, None) and (width := _columns(series)) > 1:
                raise option_error("{!r} has {} columns. Choose with sweep=N.", series.name, width)
        sweeps = _sweeps(file, responses)
        if sweep_number is None:
            sweeps = [sweeps[position] for position in choose_sweeps(sweep, len(sweeps))]
        else:
            sweeps = _numbered(sweeps, sweep_number)
        if stimulus is not None:
            known = file.stimuli + file.recorded + file.templates
            series = known[choose_one(stimulus, [x.name for x in known], "stimulus=")]
            sweeps = [Sweep(x.response, file.stretch(series)) for x in sweeps]
        unpaired = [x.response.series.name for x in sweeps if x.stimulus is None]
        candidates = [series.name for series in file.stimuli + file.templates]
        if needs_stimulus and unpaired and candidates:
            raise option_error(
                "Cannot tell which stimulus was played during {!r}. Choose with stimulus=: {}. "
                "Or give its times in seconds with on= and off=.",
                unpaired[0],
                listing(candidates),
            )
        return read_sweeps(sweeps, needs_stimulus)


def _numbered(sweeps: list[Sweep], choice: Choice) -> list[Sweep]:
    """The sweeps that `sweep_number` selects."""
    known = defaultdict(list)
    for sweep in sweeps:
        if sweep.number is not None:
            known[sweep.number].append(sweep)
    if not known:
        raise option_error("Its series have no sweep_number. Choose by position, with sweep=.")
    if choice == "all":
        return sweeps
    if not (chosen := numbers_among(choice, known)):
        numbers = ", ".join(map(str, sorted(known)[:30])) + f", … {max(known)}" * (len(known) > 30)
        raise option_error("sweep_number= must be among {}, but got {!r}.", numbers, choice)
    for number in chosen:
        first, *others = (sweep.response.series for sweep in known[number])
        if not all(start_together(first, other) for other in others):
            raise option_error(
                "Sweeps that start at different times have the number {}. "
                "Choose by position with sweep=, among {}.",
                number,
                ", ".join(str(n) for n, sweep in enumerate(sweeps) if sweep.number == number),
            )
    return [sweep for number in chosen for sweep in known[number]]


def _responses(file: _File, response: Choice | None) -> list[Any]:
    recorded, names = file.recorded, [series.name for series in file.recorded]
    if not recorded:
        raise InputError("The file holds no recorded time series. Export the response as CSV.")
    if response is not None:
        return [recorded[i] for i in choose(response, names, "response=")]
    patched = [series for series in recorded if electrode(series)]
    if len(set(map(electrode, patched))) == 1:
        return patched
    if len(recorded) > 1:
        raise option_error("Choose the time series with response=: {}.", listing(names))
    return recorded


def _columns(series: Any) -> int:
    """The width of a 2-D series, and 0 for any other."""
    width = series.data.shape[1] if len(series.data.shape) == 2 else 0
    if width > _MAX_COLUMNS:
        raise InputError(
            f"{series.name!r} has {width:,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Store it with a row per time."
        )
    return width


def _sweeps(file: _File, responses: list[Any]) -> list[Sweep]:
    """Each response with its stimulus: as the file's table pairs them, or else by sweep number."""
    listed, sweeps = _listed(file), []
    for series in responses:
        drive = _matching(file, series)
        if width := _columns(series):
            sweeps += [Sweep(Stretch(series, column=(c,)), drive) for c in range(width)]
        else:
            rows = listed[id(series)] or [Sweep(Stretch(series), None)]
            sweeps += [Sweep(row.response, row.stimulus or drive) for row in rows]
    return sweeps


def _listed(file: _File) -> dict[int, list[Sweep]]:
    """The rows of the table of recordings, by the id of their response's series."""

    def column(category: str, name: str) -> list[Stretch | None]:
        table = file.table.get_category(category)
        if name not in table.colnames:
            return [None] * len(file.table)
        return [
            None if series is None else file.stretch(series, slice(start, start + count))
            for start, count, series in table[name][:]
        ]

    listed = defaultdict(list)
    if file.table is not None:
        drives = column("stimuli", "stimulus"), column("stimuli", "stimulus_template")
        for response, given, template in zip(column("responses", "response"), *drives, strict=True):
            if response is not None:
                listed[id(response.series)].append(Sweep(response, given or template))
    return listed


def _matching(file: _File, series: Any) -> Stretch | None:
    """The one stimulus, or else template, that was played during a response."""

    def key(series: Any) -> tuple[Any, Any]:
        return electrode(series), getattr(series, "sweep_number", None)

    own = key(series)
    matches = [x for x in file.stimuli if key(x) == own]
    if len(matches) > 1 and electrode(series):
        # Two amplifiers, or two sessions, can repeat the sweep numbers.
        matches = [x for x in matches if start_together(x, series)]
    if not matches:
        # A template does not say when it was played, which is plain only if it fills the sweep.
        matches = [x for x in file.templates if key(x) == own and own[1] is not None] or [
            x
            for x in file.templates
            if key(x) in ((own[0], None), (None, None))
            and len(file.stimuli + file.templates) == 1
            and Stretch(x).lasts_as_long_as(Stretch(series))
        ]
    if not matches and electrode(series):
        # Some converters give an amplifier's input and its output an electrode each.
        same_sweep = [x for x in file.stimuli if electrode(x) and key(x)[1] == own[1]]
        matches = [x for x in same_sweep if start_together(x, series)]
    return file.stretch(matches[0]) if len(matches) == 1 else None
