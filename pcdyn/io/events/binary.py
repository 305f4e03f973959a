"""What the decoders of cameras' binary formats share. All but N-MNIST's use the faery library."""

from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.events.source import Columns, Sensor

UNSTATED_SIZE = (65535, 65535)
"""The size that faery is told to assume if a file states none. No real sensor has it."""


def import_faery() -> Any:
    """The faery module, which is an optional dependency."""
    return import_extra("faery", "events")


def columns_of(events: np.ndarray, polarity_field: str = "on") -> Columns:
    """The columns of one of faery's structured arrays."""
    return {"t": events["t"], "x": events["x"], "y": events["y"], "p": events[polarity_field]}


def sensor_of(dimensions: tuple[int, int] | None) -> Sensor | None:
    """faery's (width, height) as (height, width), or None if the file states no size."""
    if dimensions is None or dimensions == UNSTATED_SIZE:
        return None
    width, height = dimensions
    return height, width


def require_whole_events(bytes_left_over: int) -> None:
    """Refuse a file that ends within an event.

    faery drops a partial event without a word, so a cut file would pass for a whole one.
    """
    if bytes_left_over:
        raise InputError("The file is truncated: it ends within an event. Copy it again.")
