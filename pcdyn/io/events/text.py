"""Events as text or CSV, one to a line."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.io.events.source import CHUNK, Columns, Source, find_fields
from pcdyn.io.reading import SECONDS
from pcdyn.io.table import Layout, encoding_of, find_layout

_HEAD_BYTES = 1 << 16
_LONGEST_LINE = 10_000
# Without a header: the Event-Camera Dataset's order, then Prophesee's, then tonic's.
_ORDERS = ("txyp", "xypt", "xytp")


def _inspect(path: Path) -> tuple[str, str, Layout]:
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


def _stated_sensor(layout: Layout) -> tuple[int, int] | None:
    """The size in a first line "width height"."""
    first = layout.rows[layout.start]
    sized = len(first) == 2 and all(map(str.isdecimal, first))
    return (int(first[1]), int(first[0])) if sized else None


def _unnamed_columns(head: str, layout: Layout) -> dict[str, int]:
    """The first of the usual orders that the first lines fit, if any."""
    if layout.width != 4 or layout.header:
        return {}
    start = layout.start + bool(_stated_sensor(layout))
    lines = head.split("\n")[start : max(start + 1, len(layout.rows) - 1)]  # The last may be cut.
    table = layout.parse("\n".join(lines), start)
    for order in _ORDERS:
        t, x, y, p = (table.numbers(order.index(key)) for key in "txyp")
        advances = 2 * np.nanmax(np.fmax.accumulate(t) - t) <= np.nanmax(t) - np.nanmin(t)
        if advances and np.nansum(np.r_[x, y, p] % 1) == 0 and np.nanmax(abs(p)) <= 1:
            return {key: order.index(key) for key in "txyp"}
    return {}


def _parse(layout: Layout, lines: str, skipped: int, columns: dict[str, int]) -> Iterator[Columns]:
    table = layout.parse(lines, skipped)
    if len(table.cells):
        events = {key: table.numbers(column) for key, column in columns.items()}
        if (partial := np.isnan(sum(events.values()))).any():
            raise InputError(
                f"Line {table.cells.index[partial][0]} lacks a value. "
                "If the file is truncated, copy it again. Otherwise complete or remove that line."
            )
        yield events
