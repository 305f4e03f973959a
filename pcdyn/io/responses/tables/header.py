"""Finding a table's header among the titles, notes and units above its numbers."""

import itertools
import re
from typing import NamedTuple

from pcdyn.io.reading import SECONDS
from pcdyn.io.responses.tables.cells import MISSING, Row, count_numbers, looks_like_number

# Notes above the table can hold numbers too, but seldom in this many rows on end.
_MIN_DATA_RUN = 3

_TIME_NAME = re.compile(r"(t|times?|seconds)(\b|_)", re.IGNORECASE)
# Text without digits. Neither "inf" nor a spreadsheet's error, such as "#REF!", is a name.
_PLAIN_NAME = re.compile(r"(?!-?inf)[^\d!]+", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d]")


class Header(NamedTuple):
    """The columns' names, if the table has any, and the index of the first line of data."""

    names: list[str]
    data_start: int


class _Candidate(NamedTuple):
    """A row that could be the header."""

    line: int
    names_time: bool
    numbers: int

    def rank(self) -> tuple[bool, int, int]:
        """The best one names the time, then has the fewest numbers, then is nearest the data."""
        return self.names_time, -self.numbers, self.line


def find_header(rows: list[Row], data_lines: list[int], is_spaced: bool) -> Header:
    """The header, with any row of units folded into its names.

    Args:
        rows: The first rows of the file.
        data_lines: The indices of those that have two or more numbers.
        is_spaced: Whether cells are separated by spaces, so that empty ones leave no trace.
    """
    typical_row = rows[data_lines[len(data_lines) // 2]]
    numeric_columns = [n for n, cell in enumerate(typical_row) if looks_like_number(cell)]
    last_line = _start_of_data_run(rows, data_lines)

    candidates = []
    data_start = data_lines[0]
    for line, row in enumerate(rows[: last_line + 1]):
        has_typical_width = len(row) == len(typical_row)
        filled_cells = sum(1 for cell in row if cell)
        spans_table = has_typical_width if is_spaced else filled_cells > len(numeric_columns) / 2
        if not spans_table:  # It is a title or a note.
            continue

        above_numbers = [row[n] for n in numeric_columns if n < len(row)]
        above_numbers = [cell for cell in above_numbers if cell.lower() not in MISSING]
        names_time = any(_TIME_NAME.match(cell) for cell in row)
        # Trials may be named by numbers, but beside those "about 5" or "#REF!" is a spoilt value.
        has_name = names_time or any(_PLAIN_NAME.fullmatch(cell) for cell in above_numbers)
        if has_typical_width and count_numbers(above_numbers) > 0 and not has_name:
            # It is kept as data, so that a spoilt value in it is refused and not skipped.
            data_start = min(data_start, line)
        elif any(_is_word(cell) for cell in above_numbers):
            candidates.append(_Candidate(line, names_time, count_numbers(row)))

    if not candidates:
        return Header([], data_start)
    best = max(candidates, key=_Candidate.rank)
    return _with_units(rows, best.line)


def _start_of_data_run(rows: list[Row], data_lines: list[int]) -> int:
    """The first line that starts a run of data rows. Empty rows do not break a run."""
    is_data = set(data_lines)
    filled_lines = [line for line, row in enumerate(rows) if any(row)]
    for position, line in enumerate(filled_lines):
        if is_data.issuperset(filled_lines[position : position + _MIN_DATA_RUN]):
            return line
    return data_lines[0]


def _is_word(cell: str) -> bool:
    return _LETTER.search(cell) is not None and not looks_like_number(cell)


def _with_units(rows: list[Row], line: int) -> Header:
    """The header at `line`. The row under it holds units if one of them is a unit of time."""
    names = rows[line]
    next_row = rows[line + 1] if line + 1 < len(rows) else []
    units = [cell.strip("()[]- ") for cell in next_row]
    if count_numbers(units) > 0 or not any(unit.lower() in SECONDS for unit in units):
        return Header(names, line + 1)

    pairs = itertools.zip_longest(names, units, fillvalue="")
    return Header([f"{name} ({unit})" if unit else name for name, unit in pairs], line + 2)
