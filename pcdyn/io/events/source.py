"""What the decoder of a format hands to the reader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError

CHUNK = 1 << 18
"""About how many events are in memory at once."""

Columns = dict[str, np.ndarray]
"""Unchecked events: "t", "x", "y" and "p", and "c" if the file says which camera saw each."""

Sensor = tuple[int, int]
"""A sensor's (height, width) in pixels."""

# The names that files give to each of the columns.
_FIELD_NAMES = {
    "t": ("t", "ts", "time", "times", "timestamp", "timestamps"),
    "x": ("x", "xs"),
    "y": ("y", "ys"),
    "p": ("p", "ps", "on", "pol", "polarity", "polarities"),
    "c": ("c", "camera"),
}
_REQUIRED_COLUMNS = {"t", "x", "y", "p"}


class Source(NamedTuple):
    """An opened recording.

    Attributes:
        format: The format's name.
        chunks: Starts a pass over the events.
        sensor: The (height, width) that the file states, if any.
        time_unit: The unit that the file or its format states, if any.
    """

    format: str
    chunks: Callable[[], Iterator[Columns]]
    sensor: Sensor | None = None
    time_unit: str | None = None


def find_fields(names: Iterable[str]) -> dict[str, str] | None:
    """Which of `names` stands for each key of `Columns`. None if any but "c" is missing."""
    fields = {}
    for name in names:
        for key, known_names in _FIELD_NAMES.items():
            if name.lower() in known_names:
                fields[key] = name
    return fields if fields.keys() >= _REQUIRED_COLUMNS else None


def require_fields(names: Sequence[str]) -> dict[str, str]:
    """As `find_fields`, but an error if one is missing."""
    fields = find_fields(names)
    if fields is None:
        raise InputError(
            f"Events need fields named t, x, y and p, but found {list(names[:8])}. Name them so."
        )
    return fields
