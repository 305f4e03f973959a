"""The cells of an xlsx workbook, as text."""

import io
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from pcdyn.core.errors import option_error, unknown
from pcdyn.io.reading import require_table_size

_HEAD_ROWS, _MAX_ROWS = 500, 1_048_576


def sheet_rows(
    data: bytes, name: str | None, is_data: Callable[[list[str]], bool]
) -> Iterator[list[str]]:
    """The rows of the sheet with this name, or else of the only one that has data."""
    import openpyxl

    require_table_size(size=sum(x.file_size for x in zipfile.ZipFile(io.BytesIO(data)).infolist()))
    with warnings.catch_warnings(action="ignore"):  # About styles and charts, which we never use.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if name is None:
            found = [x for x in sheets if any(map(is_data, _rows(sheets[x], _HEAD_ROWS)))]
            if len(found) > 1:
                raise option_error(
                    "Several sheets hold numbers: {}. Choose one with sheet=.", found
                )
            name = (found or list(sheets))[0]
        if name not in sheets:
            raise unknown("sheet", name, sheets)
        yield from _rows(sheets[name], _MAX_ROWS)


def _rows(sheet: Any, most: int) -> Iterator[list[str]]:
    """Row by row, because pandas would first fill a rectangle out to any stray cell."""
    sheet.reset_dimensions()
    for line, row in enumerate(itertools.islice(sheet.values, most), 1):
        require_table_size(rows=line, columns=len(row))
        yield ["" if cell is None else " ".join(str(cell).split()) for cell in row]
