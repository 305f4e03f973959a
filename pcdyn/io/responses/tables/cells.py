"""The cells of a table as text: splitting lines into them, and telling numbers from words."""

import csv
import io
import re
from collections.abc import Iterable

Row = list[str]

SPACES = " "
"""The separator of a table whose cells are set apart by any amount of white space."""

MISSING = {"", "-", "--", ".", "na", "n/a", "nan", "-nan", "null", "none", "#n/a"}
"""How a missing value is written, in lower case."""

_INFINITY = re.compile(r"[-−+]?inf(inity)?", re.IGNORECASE)
# Looser than what pandas parses, so that "1.234,5" or "5 ms" is found, and then refused by name.
_NUMBER = re.compile(
    r"""
    [-−+]?
    [.,]? \d [\d.,\xa0]*    # digits, with any decimal marks and thousands separators
    ([eE] [-−+]? \d+)?      # an exponent
    ([ ] [^\W\d]{1,3})?     # a unit of up to three letters
    """,
    re.VERBOSE,
)
_CELL_BETWEEN_SPACES = re.compile(
    r"""
    "[^"]*"                             # quoted text
    | \S+                               # or a word,
      (?: [ ]+ [(\[] [^)\]]{1,20} [)\]] )?  # with any unit in brackets, as in "Time (s)"
    """,
    re.VERBOSE,
)


def looks_like_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def count_numbers(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if looks_like_number(cell))


def is_data_row(row: Row) -> bool:
    """Whether a row has at least two numbers, as a time and a value would be."""
    return count_numbers(row) >= 2


def is_row_without_value(row: Row) -> bool:
    """Whether a row has a number, as a time would be, and a cell that is missing or infinite."""
    has_gap = any(cell.lower() in MISSING or _INFINITY.fullmatch(cell) for cell in row)
    return has_gap and count_numbers(row) > 0


def split_lines(lines: Iterable[str], separator: str) -> list[Row]:
    """The cells of each line."""
    rows = []
    for line in lines:
        uncommented = line.lstrip("#%")  # A header may be written as a comment.
        if separator == SPACES:
            rows.append([cell.strip('"') for cell in _CELL_BETWEEN_SPACES.findall(uncommented)])
        else:
            # Each line has its own reader, so that a stray quote cannot swallow the next.
            reader = csv.reader([uncommented], delimiter=separator, skipinitialspace=True)
            rows.append([cell.strip() for cell in next(reader)])
    return rows


def join_rows(rows: Iterable[Iterable[str | None]], separator: str) -> str:
    """Rows of cells as delimited text. None is an empty cell."""
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()
