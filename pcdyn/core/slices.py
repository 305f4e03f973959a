"""Slices of populations by name, such as "cells[:800]"."""

import re

from pcdyn.core.errors import InputError

# A name and then [start:stop]. Either may be negative or left out. 18 digits fit in an int64.
_SLICE = re.compile(r"[^[]*\[(-?\d{1,18})?:(-?\d{1,18})?\]")


def population_of(name: str) -> str:
    """The name without its slice."""
    return name.partition("[")[0].strip()


def units_of(name: str, size: int) -> range | None:
    """The flat indices that a name's slice picks from `size` units, if it has one."""
    if "[" not in name:
        return None
    match = _SLICE.fullmatch(name.replace(" ", ""))
    if match is None:
        raise InputError(f'Write a slice as "cells[100:800]", without a step, and not as {name!r}.')

    start, stop = (None if end is None else int(end) for end in match.groups())
    units = range(size)[start:stop]
    # Python would clip such a slice without a word.
    reaches_beyond = any(end is not None and abs(end) > size for end in (start, stop))
    if not units or reaches_beyond:
        raise InputError(f"{name!r} is empty, or reaches beyond the population's {size:,} units.")
    return units
