"""The cells of an xlsx workbook, as text."""

import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from pcdyn.core.errors import option_error, unknown
from pcdyn.io.reading import require_table_size
from pcdyn.io.responses.tables.cells import Row, is_data_row
from pcdyn.io.responses.tables.table import HEAD_LINES

_ZIP_MEMBER_SIGNATURE = b"PK\x03\x04"
_MAX_EXCEL_ROWS = 1_048_576


def is_workbook(data: bytes) -> bool:
    """Whether a file's bytes start as those of a zip archive do, which an xlsx file is."""
    return data.startswith(_ZIP_MEMBER_SIGNATURE)


def sheet_rows(data: bytes, name: str | None) -> Iterator[Row]:
    """The rows of the sheet with this name, or else of the only one that has data."""
    import openpyxl

    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    require_table_size(size=sum(member.file_size for member in members))

    with warnings.catch_warnings(action="ignore"):  # About styles and charts, which are not used.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if name is None:
            name = _default_sheet(sheets)
        if name not in sheets:
            raise unknown("sheet", name, sheets)
        yield from _rows(sheets[name], _MAX_EXCEL_ROWS)


def _default_sheet(sheets: dict[str, Any]) -> str:
    """The name of the only sheet with data. If none has any, that of the first."""
    with_data = [name for name, sheet in sheets.items() if _has_data(sheet)]
    if len(with_data) > 1:
        raise option_error("Several sheets hold numbers: {}. Choose one with sheet=.", with_data)
    candidates = with_data or list(sheets)
    return candidates[0]


def _has_data(sheet: Any) -> bool:
    return any(is_data_row(row) for row in _rows(sheet, HEAD_LINES))


def _rows(sheet: Any, max_rows: int) -> Iterator[Row]:
    """A sheet's rows, one by one. pandas would first fill a rectangle out to any stray cell."""
    sheet.reset_dimensions()  # Otherwise openpyxl trusts the size that the file declares.
    for number, values in enumerate(itertools.islice(sheet.values, max_rows), 1):
        require_table_size(rows=number, columns=len(values))
        yield [_on_one_line(value) for value in values]


def _on_one_line(value: object) -> str:
    return "" if value is None else " ".join(str(value).split())
