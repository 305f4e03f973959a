"""`read_response`: a recorded response and its stimulus, from the files that people have."""

from pathlib import Path

from pcdyn.core.errors import InputError
from pcdyn.io.abf import abf_trials, channel_names, open_abf
from pcdyn.io.columns import table_trials
from pcdyn.io.nwb import nwb_trials, open_nwb
from pcdyn.io.reading import FilePath, existing_file, reading
from pcdyn.io.table import read_table
from pcdyn.io.trials import Choice, Response, assemble, choose_sweeps


def _format(path: Path) -> str:
    """One of "ABF", "NWB" and "a table", by the file's first bytes and its suffix."""
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(4)
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".mat", ".numbers") and start[:2] in (b"PK", b"\xd0\xcf", b"MA"):
        raise InputError(f"{path}: pcdyn does not read {suffix} files. Save it as xlsx or CSV.")
    if suffix == ".abf" or start == b"ABF2":
        return "ABF"
    return "NWB" if suffix == ".nwb" or start == b"\x89HDF" else "a table"


def response_contents(path: Path) -> tuple[str, list[str]]:
    """A recording's format, and the names that --stimulus and --response can choose from."""
    kind = _format(path)
    with reading(path, kind):
        if kind == "ABF":
            return kind, channel_names(open_abf(path))
        if kind == "NWB":
            with open_nwb(path) as (_, recorded, stimuli):
                return kind, [series.name for series in recorded + stimuli]
        return "table", read_table(path).names


def read_response(
    path: FilePath,
    *,
    time: str | int | None = None,
    stimulus: Choice | None = None,
    response: Choice | None = None,
    time_unit: str | None = None,
    sweep: Choice | None = None,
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
        stimulus: The column, channel or time series that holds the stimulus.
        response: The one that holds the response. For trials, give a list or a pattern such as
            ``"trial*"``.
        time_unit: The unit of a table's time column: "s", "ms", "us", "ns" or "min".
        sweep: The sweep or trial to read, from 0; a list of them; or "all". Needed where the
            sweeps of an ABF or NWB file have different stimuli.
        sheet: The sheet of a workbook, if several hold numbers.
        on: When a unit step starts, in seconds. It replaces any stimulus in the file.
        off: When that step ends, in seconds. By default it stays on.

    Raises:
        InputError: If the file is unreadable, ambiguous or too large.
    """
    if on is None and off is not None:
        raise InputError("--off needs --on.")
    if on is not None and stimulus is not None:
        raise InputError("Give either --stimulus or --on, not both.")
    path = existing_file(path)
    kind = _format(path)
    with reading(path, kind):
        if kind == "a table":
            table = read_table(path, sheet)
            trials = table_trials(table, time, stimulus, response, time_unit, on is None)
            return assemble([trials[n] for n in choose_sweeps(sweep, len(trials))], on, off)
        if (time, time_unit, sheet) != (None, None, None):
            raise InputError(f"--time, --time-unit and --sheet are for tables, and this is {kind}.")
        trials = (abf_trials if kind == "ABF" else nwb_trials)(path, stimulus, response, sweep)
        if sweep is None:
            stimuli = {None if t.stimulus is None else t.stimulus.tobytes() for t in trials}
            if len(stimuli) > 1:
                raise InputError(
                    f"Its {len(trials)} sweeps have different stimuli. Choose one with --sweep N, "
                    f"from 0 to {len(trials) - 1}, or take them together with --sweep all."
                )
        return assemble(trials, on, off)
