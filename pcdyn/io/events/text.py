"""Events as text or CSV, one to a line."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.source import CHUNK, Columns, Source, find_fields
from pcdyn.io.reading import SECONDS, shorten
from pcdyn.io.responses.tables.table import TableLayout, encoding_of, find_layout

_HEAD_BYTES = 1 << 16
_LONGEST_LINE = 10_000
# Without a header: the Event-Camera Dataset's order, then Prophesee's, then tonic's.
_ORDERS = ("txyp", "xypt", "xytp")


def _inspect(path: Path) -> tuple[str, str, TableLayout]:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(_HEAD_BYTES))
    with path.open(encoding=encoding, errors="replace") as file:
        head = file.read(_HEAD_BYTES).lstrip("\ufeff")
    return encoding, head, find_layout(head)


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.lower())


def holds_events(path: Path) -> bool:
    """Whether a table has the columns of events, and not those of a recorded response."""
    _, head, layout = _inspect(path)
    named = find_fields(_words(name)[0] for name in layout.header)
    return bool(named or _unnamed_columns(head, layout))


def open_text(path: Path) -> Source:
    """Columns t, x, y and p: named in a header, or in an order that their values make plain."""
    encoding, head, layout = _inspect(path)
    start, sensor, unit = layout.start, None, None
    names = [_words(name) for name in layout.header]
    if fields := find_fields(words[0] for words in names):
        columns = {key: [words[0] for words in names].index(name) for key, name in fields.items()}
        unit = next((word for word in names[columns["t"]][1:] if word in SECONDS), None)
        # faery writes the sensor's size into the header, as in "t,x@640,y@480,on".
        sizes = [re.fullmatch(r"\w@(\d+)", layout.header[columns[key]]) for key in "yx"]
        if sizes[0] and sizes[1]:
            sensor = int(sizes[0][1]), int(sizes[1][1])
    elif columns := _unnamed_columns(head, layout):
        if sensor := _stated_sensor(layout):
            start += 1
    else:
        raise InputError(
            "Cannot tell which columns are the time, x, y and polarity of events. "
            "Add a first line that names them, such as t,x,y,p."
        )

    def chunks() -> Iterator[Columns]:
        with path.open(encoding=encoding, errors="replace") as file:
            for _ in itertools.islice(file, start):
                pass
            line = start
            while lines := file.read(16 * CHUNK) + file.readline(_LONGEST_LINE):
                yield from _parse(layout, lines.lstrip("\ufeff"), line, columns)
                line += lines.count("\n")

    return Source("text", chunks, sensor, unit)


def _stated_sensor(layout: TableLayout) -> tuple[int, int] | None:
    """The size in a first line "width height"."""
    first = list(filter(None, layout.rows[layout.start]))
    sized = len(first) == 2 and all(map(str.isdecimal, first))
    return (int(first[1]), int(first[0])) if sized else None


def _unnamed_columns(head: str, layout: TableLayout) -> dict[str, int]:
    """The first of the usual orders that the first lines fit, if any."""
    words = [cell for cell in layout.header if cell and not re.fullmatch(r"[-+\d.,eE]+", cell)]
    # A first line with a word among numbers is a spoilt event, unless it is "time,1,2,3".
    spoilt = len(words) == 1 and not re.match(r"(?i)t(ime|\b|_)", words[0])
    filled = sorted({c for row in layout.rows[layout.start :] for c, x in enumerate(row) if x})
    if len(filled) != 4 or (layout.header and not spoilt):
        return {}
    start = layout.start + bool(_stated_sensor(layout))
    lines = head.split("\n")[start : max(start + 1, len(layout.rows) - 1)]  # The last may be cut.
    table = layout.parse("\n".join(lines), start)
    for order in _ORDERS:
        columns = dict(zip(order, filled, strict=True))
        t, x, y, p = (table.numbers(columns[key]) for key in "txyp")
        advances = 2 * np.nanmax(np.fmax.accumulate(t) - t) <= np.nanmax(t) - np.nanmin(t)
        if advances and np.nansum(np.r_[x, y, p] % 1) == 0 and np.nanmax(abs(p)) <= 1:
            if spoilt:
                raise InputError(
                    f"Line {layout.start}: {shorten(words[0])!r} is not a plain finite number. "
                    "Correct or remove that line."
                )
            return columns
    return {}


def _parse(
    layout: TableLayout, lines: str, skipped: int, columns: dict[str, int]
) -> Iterator[Columns]:
    table = layout.parse(lines, skipped)
    if len(table.cells):
        events = {key: table.numbers(c) for key, c in columns.items() if c in table.cells}
        for key in columns:
            if key not in events or np.isnan(events[key]).any():
                line = table.cells.index[np.isnan(events.get(key, np.nan)).argmax()]
                raise InputError(
                    f"Line {line} lacks a value for {key}. If the file is truncated, copy it "
                    "again. Otherwise complete or remove that line."
                )
        yield events
