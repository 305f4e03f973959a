"""What the decoder of a format hands to the reader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError

CHUNK = 1 << 18
"""About how many events are in memory at once."""

_FIELDS = {
    "t": ("t", "ts", "time", "times", "timestamp", "timestamps"),
    "x": ("x", "xs"),
    "y": ("y", "ys"),
    "p": ("p", "ps", "on", "pol", "polarity", "polarities"),
    "c": ("c", "camera"),
}

Columns = dict[str, np.ndarray]
"""Unchecked events: "t", "x", "y" and "p", and "c" if the file says which camera saw each."""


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
    sensor: tuple[int, int] | None = None
    time_unit: str | None = None


def find_fields(names: Iterable[str]) -> dict[str, str] | None:
    """Which of `names` stands for each of "t", "x", "y", "p" and "c". None if one is missing."""
    found = {key: name for name in names for key in _FIELDS if name.lower() in _FIELDS[key]}
    return found if set("txyp") <= set(found) else None


def require_fields(names: Sequence[str]) -> dict[str, str]:
    """As `find_fields`, but an error if one is missing."""
    if (found := find_fields(names)) is None:
        raise InputError(
            f"Events need fields named t, x, y and p, but found {list(names[:8])}. Name them so."
        )
    return found
