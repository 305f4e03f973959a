"""Tables of numbers as people save them. pandas parses them, once their layout is known."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import SECONDS, require_table_size, shorten
from pcdyn.io.responses.tables.workbook import sheet_rows

_HEAD_LINES, _HEAD_CHARACTERS = 500, 1_000_000
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# Looser than what pandas parses, so that "1.234,5" or "5 ms" is found, and then refused by name.
_NUMBER = re.compile(r"[-−+]?[.,]?\d[\d.,\xa0]*([eE][-−+]?\d+)?( [^\W\d]{1,3})?")
_SPACED_CELL = re.compile(r'"[^"]*"|\S+(?: +[(\[][^)\]]{1,20}[)\]])?')
_MISSING = {"", "-", "--", ".", "na", "n/a", "nan", "-nan", "null", "none", "#n/a"}


@dataclass(frozen=True)
class Table:
    """Named columns, with cells indexed by line. A stray word is an error only where it is used."""

    names: list[str]
    cells: pd.DataFrame
    decimal: str
    line: str = "line"  # What that index counts in the file.

    def floats(self, column: int) -> Float[np.ndarray, " rows"]:
        """One column's values, NaN where a cell is not a number."""
        cells = self.cells[column]
        if cells.dtype.kind not in "biuf":
            cells = cells.astype(str).str.strip().str.lower().replace({"true": "1", "false": "0"})
            cells = cells.str.translate(str.maketrans(self.decimal + ".", "." + self.decimal))
        return np.asarray(pd.to_numeric(cells, errors="coerce"), float)

    def numbers(self, column: int) -> Float[np.ndarray, " rows"]:
        """One column's values, NaN where a cell is empty."""
        name = shorten(self.names[column])
        if column not in self.cells:
            raise InputError(f"Column {name!r} has no values. Choose another.")
        values = self.floats(column)
        others = self.cells.loc[~np.isfinite(values), column].dropna().astype(str).str.strip()
        for line, cell in others[~others.str.lower().isin(_MISSING)].items():
            raise InputError(
                f"{self.line.title()} {line}, in {name!r}: {shorten(cell)!r} is not a plain "
                f"finite number. Write it like -1234{self.decimal}5."
            )
        return values


@dataclass(frozen=True)
class TableLayout:
    """How a table is written, as its first `rows` show. The data follow `start` other lines."""

    rows: list[list[str]]
    header: list[str]
    start: int
    separator: str
    decimal: str

    @property
    def width(self) -> int:
        return max(map(len, [self.header, *self.rows[self.start :]]))

    @property
    def names(self) -> list[str]:
        names = itertools.zip_longest(self.header, range(1, self.width + 1))
        return [name or f"column {n}" for name, n in names]

    def parse(self, lines: str, skipped: int, text: Iterable[int] = ()) -> Table:
        """Parse whole lines of data, which follow `skipped` others. `text` columns stay text."""
        require_table_size(rows=lines.count("\n"), columns=self.width)
        try:
            cells = pd.read_csv(
                # The leading line stops pandas from taking a long first row for an index.
                io.BytesIO(("\n" + lines.replace("−", "-")).encode()),
                sep=r"\s+" if self.separator == " " else self.separator,
                names=range(self.width),
                dtype=dict.fromkeys(text, str),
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
        table = Table(self.names, cells, self.decimal)
        wordy = np.all([np.isnan(table.floats(column)) for column in range(self.width)], axis=0)
        cells = cells.loc[~wordy].dropna(axis=1, how="all")
        if self.separator == " " and (short := cells.isna().any(axis=1)).any():
            raise InputError(
                f"Line {short.idxmax()} has fewer values than others, and spaces do not show which "
                "is missing. Write NaN in its place, or copy the file again if it is truncated."
            )
        unnamed = cells.loc[:, len(self.header) :].notna().any(axis=1)
        if self.separator == "," and self.header and unnamed.any():
            raise InputError(
                f"Line {unnamed.idxmax()} has more values than the header has names. "
                "Name every column, and with decimal commas, separate the columns by semicolons."
            )
        return replace(table, cells=cells)


def read_table(
    path: Path,
    sheet: str | None = None,
    as_text: Callable[[list[str]], Iterable[int]] | None = None,
) -> Table:
    """Read delimited text, or a sheet of an xlsx workbook.

    `as_text` finds among the names those columns in which 007 is not the number 7.
    """
    require_table_size(size=path.stat().st_size)
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        text = _joined(sheet_rows(data, sheet, lambda row: _count(row) > 1), "\t")
    elif sheet is None:
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read().lstrip("\ufeff")
    else:
        raise option_error("Only an xlsx workbook has sheets. Leave out sheet=.")
    layout, line = find_layout(text), "line"
    labels = {i: row[0].lower() for i, row in enumerate(layout.rows) if _count(row[1:]) > 1}
    wide = min(labels) if 0 < len(labels) < layout.width and not layout.header else None
    top = next((i for i, label in labels.items() if label.startswith("time")), wide)
    if top is not None and len({x for x in labels.values() if x[:1].isalpha()}) == len(labels) > 1:
        # Every row of numbers has a name of its own, so the rows are channels.
        rows = _split(text.split("\n")[top:], layout.separator)
        text = _joined(itertools.zip_longest(*rows), layout.separator.replace(" ", "\t"))
        layout, line = find_layout(text), "column"
    body = text.split("\n", layout.start)[-1]
    return replace(
        layout.parse(body, layout.start, as_text(layout.names) if as_text else ()), line=line
    )


def encoding_of(data: bytes) -> str:
    """The encoding of text. Valid UTF-8 comes first: `best` can prefer a garbled "−1" or "ΔF/F"."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError("It has NUL bytes: it is neither text nor a known format. Save it as CSV.")
    return match.encoding


def find_layout(text: str) -> TableLayout:
    """Find the separator, the header and the decimal mark from the start of a table."""
    lines = text[:_HEAD_CHARACTERS].lstrip("\ufeff").split("\n")[:_HEAD_LINES]
    # The later separators can also stand inside a cell, which misleads csv.Sniffer, as titles do.
    splits = {separator: _split(lines, separator) for separator in "\t;|, "}
    data = {s: [i for i, row in enumerate(rows) if _count(row) > 1] for s, rows in splits.items()}
    # Cut at its commas, "0,5 1,5" would pass for three cells.
    data[","] = [i for i in data[","] if not re.search(r",[\deE+-]+( +[\deE+-]+)+,", lines[i])]
    separator = next((s for s in data if 2 * len(data[s]) > max(map(len, data.values()))), None)
    if separator is None:
        raise InputError(
            "Found no rows with two or more plain numbers. "
            "A recording needs a column for the time, and others beside it."
        )
    rows = splits[separator]
    header, start = _find_header(rows, data[separator], spaced=separator == " ")
    numbers = [cell for row in rows[start:] for cell in row if _NUMBER.fullmatch(cell)]
    # 1,234 alone could also be a thousand.
    comma = any(
        "," in x and not re.fullmatch(r"\D?[1-9]\d?\d?(,\d{3})+(\..*)?", x) for x in numbers
    )
    comma |= separator == ";" and "." not in "".join(numbers)
    return TableLayout(rows, header, start, separator, "," if comma else ".")


def _find_header(rows: list[list[str]], data: list[int], spaced: bool) -> tuple[list[str], int]:
    """The columns' names, with any row of units folded in, and the line where the data begin."""
    filled, typical = [i for i, row in enumerate(rows) if any(row)], rows[data[len(data) // 2]]
    columns = [c for c, cell in enumerate(typical) if _count([cell])]
    # Notes above the table can hold numbers too, so look above a run of rows that do.
    first = next((i for n, i in enumerate(filled) if set(filled[n : n + 3]) <= set(data)), data[0])
    headers, start = [], data[0]
    for i, row in enumerate(rows[: first + 1]):
        cells = [row[c] for c in columns if c < len(row) and row[c].lower() not in _MISSING]
        if len(row) != len(typical) if spaced else 2 * sum(map(bool, row)) <= len(columns):
            continue
        timed = any(re.match(r"(?i)(t|times?|seconds)(\b|_)", cell) for cell in row)
        # Trials may be named by numbers, but beside those "about 5" or "#REF!" is a spoilt value.
        named = timed or any(re.fullmatch(r"(?i)(?!-?inf)[^\d!]+", cell) for cell in cells)
        if _count(cells) and not named and len(row) == len(typical):
            start = min(start, i)
        elif any(re.search(r"[^\W\d]", cell) and not _count([cell]) for cell in cells):
            headers.append((timed, -_count(row), i))
    if not headers:
        return [], start
    line = max(headers)[-1]
    names, units = rows[line], [cell.strip("()[]- ") for cell in [*rows, []][line + 1]]
    if _count(units) or not any(unit.lower() in SECONDS for unit in units):
        return names, line + 1
    pairs = itertools.zip_longest(names, units, fillvalue="")
    return [f"{name} ({unit})" if unit else name for name, unit in pairs], line + 2


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """The cells of each line. A header may be written as a comment."""
    lines = [line.lstrip("#%") for line in lines]
    if separator == " ":
        return [[cell.strip('"') for cell in _SPACED_CELL.findall(line)] for line in lines]
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _joined(rows: Iterable[Iterable[str | None]], separator: str) -> str:
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _count(cells: Iterable[str]) -> int:
    """How many of the cells are numbers."""
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
