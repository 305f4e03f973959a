"""`read_response`: a recorded response and its stimulus, from the files that people have."""

from pathlib import Path

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.abf import abf_trials, channel_names, open_abf
from pcdyn.io.columns import table_trials
from pcdyn.io.nwb import nwb_contents, nwb_trials
from pcdyn.io.reading import FilePath, existing_file, reading
from pcdyn.io.table import read_table
from pcdyn.io.trials import Choice, Response, assemble, choose_sweeps, different_stimuli


def _format(path: Path) -> str:
    """One of "ABF", "NWB" and "a table", by the file's first bytes and its suffix."""
    suffix, unread = path.suffix.lower(), (".xls", ".ods", ".mat", ".numbers")
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(4)
        if suffix in unread and start[:2] in (b"PK", b"\xd0\xcf", b"MA"):
            raise InputError(f"pcdyn does not read {suffix} files. Save it as xlsx or CSV.")
    if suffix == ".abf" or start == b"ABF2":
        return "ABF"
    return "NWB" if suffix == ".nwb" or start == b"\x89HDF" else "a table"


def response_contents(path: Path) -> tuple[str, list[str], list[int | None]]:
    """A recording's format, the names of its channels, and an NWB file's number for each sweep."""
    kind = _format(path)
    with reading(path, kind):
        if kind == "ABF":
            return kind, channel_names(open_abf(path)[1]), []
        if kind == "NWB":
            return kind, *nwb_contents(path)
        return "table", read_table(path).names, []


def read_response(
    path: FilePath,
    *,
    time: str | int | None = None,
    stimulus: Choice | None = None,
    response: Choice | None = None,
    time_unit: str | None = None,
    sweep: Choice | None = None,
    sweep_number: Choice | None = None,
    sheet: str | None = None,
    on: float | None = None,
    off: float | None = None,
) -> Response:
    """Read a recorded response and its stimulus from CSV, TSV, text, xlsx, ABF or NWB.

    What the file does not settle is never guessed: the error names the option that settles it.
    Columns and channels are chosen by name, in any letter case, or by number from 1.

    Args:
        path: The file. ABF and NWB need the `ephys` extra.
        time: A table's time column.
        stimulus: The column, channel, ABF output or time series that holds the stimulus.
        response: The one that holds the response. For trials, give a list or a pattern such as
            ``"trial*"``.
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
    if on is None and off is not None:
        raise option_error("off= needs on=.")
    if on is not None and stimulus is not None:
        raise option_error("Give either stimulus= or on=, not both.")
    if sweep is not None and sweep_number is not None:
        raise option_error("Give either sweep= or sweep_number=, not both.")
    path = existing_file(path)
    kind = _format(path)
    with reading(path, kind):
        if sweep_number is not None and kind != "NWB":
            raise option_error(
                "sweep_number= is for NWB, and this is {}. Use sweep=, from 0.", kind
            )
        if kind == "a table":
            table = read_table(path, sheet)
            trials = table_trials(table, time, stimulus, response, time_unit, on is None)
            return assemble([trials[n] for n in choose_sweeps(sweep, len(trials))], on, off)
        if (time, time_unit, sheet) != (None, None, None):
            raise option_error("time=, time_unit= and sheet= are for tables, and this is {}.", kind)
        if kind == "ABF":
            trials = abf_trials(path, stimulus, response, sweep, on is None)
        else:
            trials = nwb_trials(path, stimulus, response, sweep, sweep_number, on is None)
        if sweep is None and sweep_number is None:
            stimuli = {None if t.stimulus is None else t.stimulus.tobytes() for t in trials}
            if len(stimuli) > 1:
                raise different_stimuli(len(trials), trials[0].sweep_number is not None)
        return assemble(trials, on, off)
