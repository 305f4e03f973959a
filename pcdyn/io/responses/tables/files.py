"""From a file of delimited text, or a workbook, to a `Table` with a row for each sample."""

import io
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from pcdyn.core.errors import option_error
from pcdyn.io.reading import require_table_size
from pcdyn.io.responses.tables.cells import SPACES, is_data_row, join_rows, split_lines
from pcdyn.io.responses.tables.table import (
    BYTE_ORDER_MARK,
    Table,
    TableLayout,
    encoding_of,
    find_layout,
)
from pcdyn.io.responses.tables.workbook import is_workbook, sheet_rows


def read_table(
    path: Path,
    sheet: str | None = None,
    find_text_columns: Callable[[list[str]], Iterable[int]] | None = None,
    may_be_empty: bool = False,
) -> Table:
    """Read delimited text, or a sheet of an xlsx workbook.

    Args:
        path: The file.
        sheet: The name of a workbook's sheet.
        find_text_columns: From the columns' names to those in which 007 is not the number 7.
        may_be_empty: Whether it may have times without any finite value beside them.
    """
    text = _read_text(path, sheet)
    layout = find_layout(text, may_be_empty)
    row_word = "line"

    first_channel_line = _start_of_channels_in_rows(layout)
    if first_channel_line is not None:
        text = _transposed(text.split("\n")[first_channel_line:], layout.separator)
        layout = find_layout(text)
        row_word = "column"

    body = text.split("\n", layout.start)[-1]
    text_columns = () if find_text_columns is None else find_text_columns(layout.names)
    table = layout.parse(body, layout.start, text_columns)
    return replace(table, row_word=row_word)


def _read_text(path: Path, sheet: str | None) -> str:
    """A file's text with plain line ends. A sheet becomes text too, so that one parser serves."""
    require_table_size(size=path.stat().st_size)
    data = path.read_bytes()
    if is_workbook(data):
        return join_rows(sheet_rows(data, sheet), "\t")
    if sheet is not None:
        raise option_error("Only an xlsx workbook has sheets. Leave out sheet=.")
    return io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read().lstrip(BYTE_ORDER_MARK)


def _start_of_channels_in_rows(layout: TableLayout) -> int | None:
    """The line with the times, if the table has a row for each channel. Otherwise None."""
    labels = {line: row[0].lower() for line, row in enumerate(layout.rows) if is_data_row(row[1:])}

    # The rows are channels only if every row of numbers starts with a name of its own.
    names = {label for label in labels.values() if label[:1].isalpha()}
    if len(labels) < 2 or len(names) != len(labels):
        return None

    for line, label in labels.items():
        if label.startswith("time"):
            return line
    is_wide = len(labels) < layout.width
    if is_wide and not layout.header:
        return min(labels)
    return None


def _transposed(lines: list[str], separator: str) -> str:
    columns = itertools.zip_longest(*split_lines(lines, separator))
    # Rows of unequal length leave empty cells, which spaces could not show.
    return join_rows(columns, "\t" if separator == SPACES else separator)
