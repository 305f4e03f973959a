"""Tables of numbers as people save them: finding the separator, the header and the data."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
from jaxtyping import Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.io.reading import SECONDS, shorten

MOST_BYTES = 500_000_000
MOST_CELLS = 50_000_000
MOST_COLUMNS = 16_384
_MOST_SHEET_ROWS = 1_048_576
_HEAD_LINES = 500
_HEAD_CHARACTERS = 1_000_000

# In order of precedence: a comma or a space can also stand inside a cell of the earlier kinds.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SPACED_CELL = re.compile(r'"[^"]*"|\S+(?: +[(\[][^)\]]{1,20}[)\]])?')
_SPACED_NUMBERS = re.compile(r"\d[\deE+-]*( +[\deE+-]+)+")
_MISSING = {"", "-", "--", ".", "na", "n/a", "nan", "-nan", "null", "none", "#n/a"}


@dataclass(frozen=True)
class Table:
    """Columns that hold numbers. A stray word is an error only in a column that gets used.

    Attributes:
        names: The name of every column. One without is called "column N", counting from 1.
        cells: The cells, indexed by line number, without the columns and rows that are empty.
        decimal: The decimal mark.
    """

    names: list[str]
    cells: pd.DataFrame
    decimal: str

    def numbers(self, column: int) -> Float[np.ndarray, " rows"]:
        """One column's values, NaN where a cell is empty."""
        name = shorten(self.names[column])
        if column not in self.cells:
            raise InputError(f"Column {name!r} has no values. Choose another.")
        cells = pd.Series(self.cells[column])
        values = _to_numbers(cells, self.decimal)
        suspect = cells[~np.isfinite(values)].dropna().astype(str).str.strip()  # pyright: ignore
        for line, cell in suspect[~suspect.str.lower().isin(_MISSING)].head(1).items():
            raise InputError(
                f"Line {line}, column {name!r}: {shorten(cell)!r} is not a plain finite number. "
                f"Write it like -1234{self.decimal}5."
            )
        return values


def _to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    if cells.dtype.kind not in "biuf":
        cells = cells.astype(str).str.strip().str.lower().replace({"true": "1", "false": "0"})
        if decimal == ",":
            cells = cells.str.translate(str.maketrans(",.", ".,"))
    return np.asarray(pd.to_numeric(cells, errors="coerce"), float)


def read_table(path: Path, sheet: str | None = None) -> Table:
    """Read delimited text, or a sheet of an xlsx workbook."""
    _require_size(path.stat().st_size)
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        text = _sheet_as_text(data, sheet)
    elif sheet is None:
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
    else:
        raise InputError("Only an xlsx workbook has sheets. Leave out --sheet.")
    layout = find_layout(text)
    return layout.parse(text.split("\n", layout.start)[-1].lstrip("\ufeff"), layout.start)


def encoding_of(data: bytes) -> str:
    """The encoding of text as Unix, Windows and spreadsheets save it."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError("This is neither text nor a format that pcdyn reads. Export it as CSV.")
    return match.encoding


def _require_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"The table takes {size / 1e6:,.0f} MB, and the limit is {MOST_BYTES / 1e6:.0f} MB. "
            "Cut it to the part that you need."
        )


def _require_cells(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"The table has {rows:,} rows of {columns:,} cells, and the limit is {MOST_CELLS:,} "
            f"cells in {MOST_COLUMNS:,} columns. Give each sample a row, and cut the rest."
        )


def _sheet_as_text(data: bytes, name: str | None) -> str:
    import openpyxl

    _require_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).filelist))
    with warnings.catch_warnings(action="ignore"):  # About styles and charts, which we never use.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}

        def as_text(title: str, most_rows: int) -> str:
            sheets[title].reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue]
            text, rows = io.StringIO(), sheets[title].iter_rows(values_only=True)
            writer = csv.writer(text, delimiter="\t", lineterminator="\n")
            for line, row in enumerate(itertools.islice(rows, most_rows), 1):
                _require_cells(line, len(row))
                writer.writerow(" ".join(x.split()) if isinstance(x, str) else x for x in row)
            return text.getvalue()

        if name is None:
            found = [title for title in sheets if _find_separator(as_text(title, _HEAD_LINES))]
            if len(found) > 1:
                raise InputError(f"Several sheets hold numbers: {found}. Choose one with --sheet.")
            name = (found or list(sheets))[0]
        if name not in sheets:
            raise unknown("sheet", name, sheets)
        return as_text(name, _MOST_SHEET_ROWS)


def _head(text: str, separator: str) -> list[list[str]]:
    """The cells of the first lines. A header may be written as a comment."""
    lines = [line.lstrip("#%") for line in text[:_HEAD_CHARACTERS].split("\n")[:_HEAD_LINES]]
    if separator == " ":
        return [[cell.strip('"') for cell in _SPACED_CELL.findall(line)] for line in lines]
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _count_numbers(row: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row)


def _find_separator(text: str) -> str | None:
    def is_data(row: list[str], separator: str) -> bool:
        # Cut at its commas, "0,5 1,5" would pass for three cells.
        miscut = separator == "," and any(map(_SPACED_NUMBERS.fullmatch, row))
        return _count_numbers(row) > 1 and not miscut

    counts = {s: sum(is_data(row, s) for row in _head(text, s)) for s in _SEPARATORS}
    return next((s for s, count in counts.items() if 2 * count > max(counts.values())), None)


def _find_header(rows: list[list[str]], spaced: bool) -> tuple[list[str], int]:
    """The columns' names, with any row of units folded in, and the line where the data begin."""
    filled = [i for i, row in enumerate(rows) if any(row)]
    numeric = [i for i in filled if _count_numbers(rows[i]) > 1]
    # Notes above the table can hold numbers too, so look above a run of rows that do.
    runs = (i for n, i in enumerate(filled) if set(filled[n : n + 3]) <= set(numeric))
    first = next(runs, numeric[0])
    typical = rows[numeric[len(numeric) // 2]]
    columns = [c for c, cell in enumerate(typical) if _NUMBER.fullmatch(cell)]

    def words(row: list[str]) -> int:
        cells = (row[c] for c in columns if c < len(row))
        return sum(x.lower() not in _MISSING and not _NUMBER.fullmatch(x) for x in cells)

    def names_columns(row: list[str]) -> bool:
        wide = len(row) == len(typical) if spaced else 2 * sum(map(bool, row)) > len(columns)
        return wide and words(row) > 0 and any(map(str.isalpha, "".join(row)))

    # Trials may be named by numbers, which makes a header look like data.
    above = [i for i in filled if i <= first and names_columns(rows[i])]
    plain = [i for i in above if _count_numbers(rows[i]) == 0 and words(rows[i]) > 1]
    if not above:
        return [], numeric[0]
    header = max(above, key=lambda i: (_names_time(rows[i]), i in plain, i))
    names, below = rows[header], [*rows, []][header + 1]
    units = [cell.strip("()[] ") for cell in below]
    if _count_numbers(below) == 0 and any(unit.lower() in SECONDS for unit in units):
        pairs = itertools.zip_longest(names, units, fillvalue="")
        return [f"{name} ({unit})" if unit else name for name, unit in pairs], header + 2
    return names, header + 1


def _names_time(row: list[str]) -> bool:
    return any(re.match(r"(t|times?)(\b|_)", cell, re.IGNORECASE) for cell in row)


def _find_decimal(rows: list[list[str]], separator: str) -> str:
    """A comma, where one can only be decimal: 1,234 alone could also be a thousand."""
    numbers = [cell for row in rows for cell in row if _NUMBER.fullmatch(cell)]
    if any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers):
        return ","
    return "," if separator == ";" and not any("." in cell for cell in numbers) else "."


@dataclass(frozen=True)
class Layout:
    """How a table is written, as its first lines show.

    Attributes:
        rows: The cells of those lines.
        header: The columns' names, if it has any.
        start: How many lines come before the data.
    """

    rows: list[list[str]]
    header: list[str]
    start: int
    separator: str
    decimal: str

    @property
    def width(self) -> int:
        """The number of columns."""
        return max(map(len, [self.header, *self.rows[self.start :]]))

    def parse(self, lines: str, skipped: int) -> Table:
        """Parse whole lines of data, which follow `skipped` others in the file."""
        _require_cells(lines.count("\n"), self.width)
        try:
            cells = pd.read_csv(
                # The leading line stops pandas from taking a long first row for an index.
                io.BytesIO(("\n" + lines.replace("−", "-")).encode()),
                sep=r"\s+" if self.separator == " " else self.separator,
                names=range(self.width),
                decimal=self.decimal,
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            cause = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + skipped - 1), str(error))
            raise InputError(f"{cause.split(':')[-1].strip()}. Correct that line.") from None
        cells.index += skipped
        numeric = [~np.isnan(_to_numbers(column, self.decimal)) for _, column in cells.items()]
        cells = cells.loc[np.any(numeric, axis=0)].dropna(axis=1, how="all")
        _require_alignment(cells, len(self.header), self.separator)
        names = itertools.zip_longest(self.header, range(1, self.width + 1))
        return Table([name or f"column {n}" for name, n in names], cells, self.decimal)


def find_layout(text: str) -> Layout:
    """Find the separator, the header and the decimal mark from the start of a table."""
    text = text[:_HEAD_CHARACTERS].lstrip("\ufeff").replace("−", "-")
    if (separator := _find_separator(text)) is None:
        raise InputError(
            "Found no rows with two or more plain numbers. "
            "A recording needs a column for the time, and others beside it."
        )
    rows = _head(text, separator)
    header, start = _find_header(rows, spaced=separator == " ")
    return Layout(rows, header, start, separator, _find_decimal(rows[start:], separator))


def _require_alignment(cells: pd.DataFrame, named: int, separator: str) -> None:
    """Refuse rows whose values could have slipped into a neighbouring column."""
    if separator == " " and (short := cells.isna().any(axis=1)).any():
        raise InputError(
            f"Line {short.idxmax()} has fewer values than others, and spaces do not show which "
            "is missing. Write NaN in its place, or copy the file again if it is truncated."
        )
    if named and separator == "," and (extra := cells.loc[:, named:].notna().any(axis=1)).any():
        raise InputError(
            f"Line {extra.idxmax()} has more values than the header has names. "
            "Name every column, and with decimal commas, separate the columns by semicolons."
        )
