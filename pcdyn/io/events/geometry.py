"""The `sensor` and `crop` options of `read_events`, which are given as tuples or as text."""

import re
from typing import LiteralString

import numpy as np

from pcdyn.core.errors import option_error
from pcdyn.io.events.checking import MAX_SIDE
from pcdyn.io.events.source import Sensor

Crop = tuple[int, int, int, int]
"""A window's (top, left, height, width) in pixels."""

_GEOMETRY = re.compile(r"(?P<width>\d+) ?[xX×] ?(?P<height>\d+)(?:\+(?P<left>\d+)\+(?P<top>\d+))?")


def as_sensor(given: Sensor | str) -> Sensor:
    """(height, width), from that or from "WIDTHxHEIGHT"."""
    forms = "WIDTHxHEIGHT, or (height, width) in Python"
    height, width = _as_pixels(given, count=2, option="sensor=", forms=forms)
    return height, width


def as_crop(given: Crop | str) -> Crop:
    """(top, left, height, width), from that or from "WIDTHxHEIGHT+LEFT+TOP"."""
    forms = "WIDTHxHEIGHT+LEFT+TOP, or (top, left, height, width) in Python"
    top, left, height, width = _as_pixels(given, count=4, option="crop=", forms=forms)
    return top, left, height, width


def require_within(crop: Crop, sensor: Sensor) -> None:
    """Refuse a crop that reaches outside the sensor."""
    top, left, height, width = crop
    sensor_height, sensor_width = sensor
    if top + height > sensor_height or left + width > sensor_width:
        raise option_error(
            "crop= reaches outside the {}x{} sensor. Shrink it.", sensor_width, sensor_height
        )


def _as_pixels(given: object, count: int, option: LiteralString, forms: str) -> list[int]:
    """`count` numbers of pixels, of which the last two are a height and a width.

    `option` and `forms` are for the error message.
    """
    numbers = _parse(given) if isinstance(given, str) else given
    if isinstance(numbers, tuple | list) and len(numbers) == count:
        are_in_range = all(isinstance(n, int | np.integer) and 0 <= n <= MAX_SIDE for n in numbers)
        if are_in_range and min(numbers[-2:]) > 0:
            return [int(n) for n in numbers]

    template = option + " must be {}, with sides from 1 to {}, but got {!r}."
    raise option_error(template, forms, MAX_SIDE, given)


def _parse(text: str) -> list[int]:
    """The numbers in "WIDTHxHEIGHT" or "WIDTHxHEIGHT+LEFT+TOP", in the order of the tuples.

    Any other text gives an empty list.
    """
    match = _GEOMETRY.fullmatch(text.strip())
    if match is None:
        return []
    parts = match.group("top", "left", "height", "width")
    return [int(part) for part in parts if part is not None]
