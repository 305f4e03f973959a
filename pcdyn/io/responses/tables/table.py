"""Tables of numbers as people save them. pandas parses them, once their layout is known."""

import io
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import charset_normalizer
import numpy as np
import pandas as pd
from jaxtyping import Float

from pcdyn.core.errors import InputError
from pcdyn.io.reading import NUMERIC_KINDS, require_table_size, shorten
from pcdyn.io.responses.tables.cells import (
    MISSING,
    SPACES,
    Row,
    is_data_row,
    is_row_without_value,
    looks_like_number,
    split_lines,
)
from pcdyn.io.responses.tables.header import find_header

BYTE_ORDER_MARK = "\ufeff"

# The layout is found from this much of a table's start.
HEAD_LINES = 500
_HEAD_CHARACTERS = 1_000_000

# Both are in order of preference. The later separators can also stand inside a cell.
_ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252", "latin_1")
_SEPARATORS = ("\t", ";", "|", ",", SPACES)

# The middle of "0,5 1,5", which is two numbers with decimal commas and not three cells.
_SPACED_DECIMAL_COMMAS = re.compile(r",[\deE+-]+( +[\deE+-]+)+,")
# A number such as "1,234" or "-12,345.6", whose commas could separate thousands.
_THOUSANDS = re.compile(r"\D?[1-9]\d?\d?(,\d{3})+(\..*)?")


@dataclass(frozen=True)
class Table:
    """Named columns of cells. A stray word in one is an error only if that column is used.

    Attributes:
        names: The name of each column.
        cells: Its columns are positions in `names`, without those that are empty. Its index is each
            row's number in the file, from 1.
        decimal: The decimal mark.
        row_word: What a row is in the file, for messages: a "line", a "column" or an "element".
    """

    names: list[str]
    cells: pd.DataFrame
    decimal: str
    row_word: str = "line"

    def has_values(self, column: int) -> bool:
        return column in self.cells

    def require_values(self, column: int) -> None:
        if not self.has_values(column):
            name = shorten(self.names[column])
            raise InputError(f"Column {name!r} has no values. Choose another.")

    def numbers_or_nan(self, column: int) -> Float[np.ndarray, " rows"]:
        """One column's values, NaN wherever a cell is not a number."""
        cells = self.cells[column]
        if cells.dtype.kind not in NUMERIC_KINDS:
            cells = cells.astype(str).str.strip().str.lower()
            cells = cells.replace({"true": "1", "false": "0"})
            # The marks are swapped, so that among decimal commas "1.234" is not a number.
            swap_marks = str.maketrans(self.decimal + ".", "." + self.decimal)
            cells = cells.str.translate(swap_marks)
        return np.asarray(pd.to_numeric(cells, errors="coerce"), float)

    def numbers(self, column: int, may_be_infinite: bool = False) -> Float[np.ndarray, " rows"]:
        """One column's values, NaN where one is missing. Any other cell is refused."""
        self.require_values(column)
        values = self.numbers_or_nan(column)

        is_suspect = np.isnan(values) if may_be_infinite else ~np.isfinite(values)
        not_numbers = self.cells.loc[is_suspect, column].dropna().astype(str).str.strip()
        words = not_numbers[~not_numbers.str.lower().isin(MISSING)]
        if len(words) > 0:
            raise InputError(
                f"{self.row_word.title()} {words.index[0]}, in {shorten(self.names[column])!r}: "
                f"{shorten(words.iloc[0])!r} is not a plain finite number. "
                f"Write it like -1234{self.decimal}5."
            )
        return values


@dataclass(frozen=True)
class TableLayout:
    """How a table is written, as its start shows.

    Attributes:
        rows: The cells of its first lines.
        header: The names that it gives its columns. Empty if it has none.
        start: How many lines come before the data.
        separator: What stands between cells.
        decimal: The decimal mark.
    """

    rows: list[Row]
    header: list[str]
    start: int
    separator: str
    decimal: str

    @property
    def width(self) -> int:
        """The number of columns."""
        return max(len(row) for row in [self.header, *self.rows[self.start :]])

    @property
    def names(self) -> list[str]:
        """A name for every column, which is "column 3" where the header gives none."""
        numbered = itertools.zip_longest(self.header, range(1, self.width + 1))
        return [name or f"column {number}" for name, number in numbered]

    def parse(self, lines: str, skipped: int, text_columns: Iterable[int] = ()) -> Table:
        """Parse whole lines of data, which follow `skipped` others in the file.

        Rows without any number and columns without any value are left out.
        """
        require_table_size(rows=lines.count("\n"), columns=self.width)
        table = Table(self.names, self._read_cells(lines, skipped, text_columns), self.decimal)

        is_nan = [np.isnan(table.numbers_or_nan(column)) for column in range(self.width)]
        has_number = ~np.all(is_nan, axis=0)
        cells = table.cells.loc[has_number].dropna(axis=1, how="all")
        self._require_aligned(cells)
        return replace(table, cells=cells)

    def _read_cells(self, lines: str, skipped: int, text_columns: Iterable[int]) -> pd.DataFrame:
        """All cells of some lines, indexed by their line in the file."""
        # A leading empty line stops pandas from taking a long first row for an index.
        text = "\n" + lines.replace("−", "-")
        try:
            cells = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=r"\s+" if self.separator == SPACES else self.separator,
                names=range(self.width),
                dtype=dict.fromkeys(text_columns, str),
                decimal=self.decimal,
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            raise _parser_error(str(error), skipped) from None
        cells.index += skipped
        return cells

    def _require_aligned(self, cells: pd.DataFrame) -> None:
        """Refuse a row whose values may have slipped into other columns."""
        if self.separator == SPACES:
            is_short = cells.isna().any(axis=1)
            if is_short.any():
                raise InputError(
                    f"Line {is_short.idxmax()} has fewer values than others, and spaces do not "
                    "show which is missing. Write NaN in its place, or copy the file again if it "
                    "is truncated."
                )
        if self.separator == "," and self.header:
            is_long = cells.loc[:, len(self.header) :].notna().any(axis=1)
            if is_long.any():
                raise InputError(
                    f"Line {is_long.idxmax()} has more values than the header has names. Name "
                    "every column, and with decimal commas, separate the columns by semicolons."
                )


def _parser_error(message: str, skipped: int) -> InputError:
    """An error of pandas's, without its preamble and with the line's number in the file."""

    def line_in_file(number: re.Match[str]) -> str:
        return str(int(number[0]) + skipped - 1)  # pandas counted the leading empty line too.

    message = re.sub(r"(?<=line )\d+", line_in_file, message)
    cause = message.split(":")[-1].strip()
    return InputError(f"{cause}. Correct that line.")


def encoding_of(data: bytes) -> str:
    """The encoding of text: the first of the usual ones in which it is valid."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=1)
    # The library's own `best` can prefer a garbled "−1" or "ΔF/F" to valid UTF-8.
    preferred = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if preferred is None or "\0" in str(preferred):
        raise InputError("It has NUL bytes: it is neither text nor a known format. Save it as CSV.")
    return preferred.encoding


def find_layout(text: str, may_be_empty: bool = False) -> TableLayout:
    """Find the separator, the header and the decimal mark from the start of a table.

    With `may_be_empty`, that start may have only times, as when the first subject has no data.
    """
    lines = text[:_HEAD_CHARACTERS].lstrip(BYTE_ORDER_MARK).split("\n")[:HEAD_LINES]
    separator, data_lines = _find_separator(lines, may_be_empty)
    rows = split_lines(lines, separator)
    header = find_header(rows, data_lines, is_spaced=separator == SPACES)
    decimal = _find_decimal_mark(rows[header.data_start :], separator)
    return TableLayout(rows, header.names, header.data_start, separator, decimal)


def _find_separator(lines: list[str], may_be_empty: bool) -> tuple[str, list[int]]:
    """The separator, and the indices of the lines that it splits into rows of data.

    It is the first that finds over half as many such rows as the best does. `csv.Sniffer` is misled
    by titles, and by separators that also stand inside cells.
    """
    for is_data in (is_data_row, is_row_without_value) if may_be_empty else (is_data_row,):
        data_lines = {mark: _data_lines(lines, mark, is_data) for mark in _SEPARATORS}
        most_found = max(len(found) for found in data_lines.values())
        for separator, found in data_lines.items():
            if len(found) > most_found / 2:
                return separator, found
    raise InputError(
        "Found no rows with two or more plain numbers. "
        "A recording needs a column for the time, and others beside it."
    )


def _data_lines(lines: list[str], separator: str, is_data: Callable[[Row], bool]) -> list[int]:
    """The indices of the lines that a separator splits into rows of data."""
    found = [n for n, row in enumerate(split_lines(lines, separator)) if is_data(row)]
    if separator == ",":
        return [n for n in found if not _SPACED_DECIMAL_COMMAS.search(lines[n])]
    return found


def _find_decimal_mark(data_rows: list[Row], separator: str) -> str:
    numbers = [cell for row in data_rows for cell in row if looks_like_number(cell)]
    if any("," in number and not _THOUSANDS.fullmatch(number) for number in numbers):
        return ","
    # Spreadsheets write semicolons where the comma is the decimal mark.
    if separator == ";" and not any("." in number for number in numbers):
        return ","
    return "."
