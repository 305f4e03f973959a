"""Slices of populations by name, such as "cells[:800]"."""

import re

from pcdyn.core.errors import InputError


def population_of(name: str) -> str:
    """The name without its slice."""
    return name.partition("[")[0].strip()


def units_of(name: str, size: int) -> range | None:
    """The flat indices that a name's slice picks from `size` units, if it has one."""
    if "[" not in name:
        return None
    match = re.fullmatch(r"[^[]*\[(-?\d{1,18})?:(-?\d{1,18})?\]", name.replace(" ", ""))
    if match is None:
        raise InputError(f'Write a slice as "cells[100:800]", without a step, and not as {name!r}.')
    ends = [None if x is None else int(x) for x in match.groups()]
    if not (units := range(size)[slice(*ends)]) or any(abs(x or 0) > size for x in ends):
        raise InputError(f"{name!r} is empty, or reaches beyond the population's {size:,} units.")
    return units
