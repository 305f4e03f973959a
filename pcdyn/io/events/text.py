"""Events as text or CSV, one to a line."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.source import CHUNK, Columns, Sensor, Source, find_fields
from pcdyn.io.reading import SECONDS, shorten
from pcdyn.io.responses.tables.table import Table, TableLayout, encoding_of, find_layout

_HEAD_SIZE = 1 << 16  # The bytes or characters from which a file's encoding and layout are judged.
_MAX_LINE_LENGTH = 10_000
_USUAL_LINE_LENGTH = 16  # This only sets how many characters are read for a chunk of events.
_BYTE_ORDER_MARK = "\ufeff"

# Without a header: the Event-Camera Dataset's order, then Prophesee's, then tonic's.
_USUAL_ORDERS = ("txyp", "xypt", "xytp")
_NUMBER = re.compile(r"[-+\d.,eE]+")
_NAME_OF_TIME = re.compile(r"t(ime|\b|_)", re.IGNORECASE)
# faery writes the sensor's size into the header, as in "t,x@640,y@480,on".
_NAME_WITH_SIZE = re.compile(r"\w@(\d+)")


class _Head(NamedTuple):
    """The start of a file as text, and the encoding and the layout that it shows."""

    encoding: str
    text: str
    layout: TableLayout


class _Schema(NamedTuple):
    """What a file's columns mean.

    Attributes:
        columns: The index of the table's column for each key of `Columns`.
        start: How many lines come before the first event.
        sensor: The (height, width) that the file states, if any.
        time_unit: The unit that the header names, if any.
    """

    columns: dict[str, int]
    start: int
    sensor: Sensor | None
    time_unit: str | None


def holds_events(path: Path) -> bool:
    """Whether a table has the columns of events, and not those of a recorded response."""
    return _find_schema(_read_head(path)) is not None


def open_text(path: Path) -> Source:
    """Columns t, x, y and p: named in a header, or in an order that their values make plain."""
    head = _read_head(path)
    schema = _find_schema(head)
    if schema is None:
        raise InputError(
            "Cannot tell which columns are the time, x, y and polarity of events. "
            "Add a first line that names them, such as t,x,y,p."
        )
    return Source("text", lambda: _read_chunks(path, head, schema), schema.sensor, schema.time_unit)


def _read_head(path: Path) -> _Head:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(_HEAD_SIZE))
    with path.open(encoding=encoding, errors="replace") as file:
        text = file.read(_HEAD_SIZE).lstrip(_BYTE_ORDER_MARK)
    return _Head(encoding, text, find_layout(text))


def _find_schema(head: _Head) -> _Schema | None:
    return _schema_from_header(head.layout) or _schema_from_values(head)


def _schema_from_header(layout: TableLayout) -> _Schema | None:
    """The columns that a header names, if it names them all.

    A name's first word tells the column, and a later one may give the unit, as in "Time (ms)".
    """
    words_of_names = [re.split(r"[\W_]+", name.lower()) for name in layout.header]
    first_words = [words[0] for words in words_of_names]
    fields = find_fields(first_words)
    if fields is None:
        return None
    columns = {key: first_words.index(name) for key, name in fields.items()}

    words_after_time = words_of_names[columns["t"]][1:]
    time_unit = next((word for word in words_after_time if word in SECONDS), None)

    height = _NAME_WITH_SIZE.fullmatch(layout.header[columns["y"]])
    width = _NAME_WITH_SIZE.fullmatch(layout.header[columns["x"]])
    sensor = (int(height[1]), int(width[1])) if height and width else None
    return _Schema(columns, layout.start, sensor, time_unit)


def _schema_from_values(head: _Head) -> _Schema | None:
    """For four columns with no header, the first of the usual orders that their values fit."""
    layout = head.layout
    filled = _filled_columns(layout)
    stray_word = _stray_word(layout.header)
    has_real_header = bool(layout.header) and stray_word is None
    if len(filled) != 4 or has_real_header:
        return None

    sensor = _sensor_in_first_line(layout)
    start = layout.start if sensor is None else layout.start + 1
    # The head may end within a line, so its last is left out, unless there is no other.
    stop = max(start + 1, len(layout.rows) - 1)
    lines = head.text.split("\n")[start:stop]
    table = layout.parse("\n".join(lines), start)

    for order in _USUAL_ORDERS:
        columns = dict(zip(order, filled, strict=True))
        if not _looks_like_events(table, columns):
            continue
        if stray_word is not None:
            raise InputError(
                f"Line {layout.start}: {shorten(stray_word)!r} is not a plain finite number. "
                "Correct or remove that line."
            )
        return _Schema(columns, start, sensor, time_unit=None)
    return None


def _filled_columns(layout: TableLayout) -> list[int]:
    """The indices of the columns that have a value in any of the first rows of data."""
    filled = set()
    for row in layout.rows[layout.start :]:
        filled.update(index for index, cell in enumerate(row) if cell)
    return sorted(filled)


def _stray_word(header: list[str]) -> str | None:
    """The one word among numbers that made a damaged first event pass for a header, if any.

    "time,1,2,3" is a real header, of a response whose channels are numbered.
    """
    words = [cell for cell in header if cell and not _NUMBER.fullmatch(cell)]
    if len(words) == 1 and not _NAME_OF_TIME.match(words[0]):
        return words[0]
    return None


def _sensor_in_first_line(layout: TableLayout) -> Sensor | None:
    """The (height, width), if the data start with a line "width height"."""
    cells = [cell for cell in layout.rows[layout.start] if cell]
    if len(cells) != 2 or not all(cell.isdecimal() for cell in cells):
        return None
    width, height = cells
    return int(height), int(width)


def _looks_like_events(table: Table, columns: dict[str, int]) -> bool:
    """Whether, with its columns read so, the table has times, pixels and polarities."""
    t, x, y, polarity = (table.numbers(columns[key]) for key in "txyp")

    # Events may be a little out of order, so time may go back by up to half its range.
    largest_step_back = np.nanmax(np.fmax.accumulate(t) - t)
    time_advances = 2 * largest_step_back <= np.nanmax(t) - np.nanmin(t)
    if not time_advances:
        return False

    fractions = np.concatenate([x, y, polarity]) % 1
    return bool(np.nansum(fractions) == 0 and np.nanmax(abs(polarity)) <= 1)


def _read_chunks(path: Path, head: _Head, schema: _Schema) -> Iterator[Columns]:
    with path.open(encoding=head.encoding, errors="replace") as file:
        for _ in itertools.islice(file, schema.start):
            pass
        lines_before = schema.start

        while text := file.read(_USUAL_LINE_LENGTH * CHUNK):
            text += file.readline(_MAX_LINE_LENGTH)  # The rest of the last line.
            table = head.layout.parse(text.lstrip(_BYTE_ORDER_MARK), lines_before)
            if len(table.cells) > 0:
                yield _as_columns(table, schema.columns)
            lines_before += text.count("\n")


def _as_columns(table: Table, indices: dict[str, int]) -> Columns:
    """The events in a table, of which every line must have all its values."""
    columns = {}
    for key, index in indices.items():
        is_empty = index not in table.cells  # A table leaves out the columns that have no values.
        columns[key] = np.full(len(table.cells), np.nan) if is_empty else table.numbers(index)

    for key, values in columns.items():
        is_missing = np.isnan(values)
        if is_missing.any():
            line = table.cells.index[is_missing.argmax()]
            raise InputError(
                f"Line {line} lacks a value for {key}. If the file is truncated, copy it "
                "again. Otherwise complete or remove that line."
            )
    return columns
