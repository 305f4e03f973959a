"""Values as short text."""

from typing import Any

import equinox as eqx
import numpy as np

from pcdyn.core.faults import is_traced

_MOST_SHOWN = 6


def brief(value: Any) -> str:
    """Small arrays in full, large ones by shape, and a function by name."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if eqx.is_array(value) and value.size <= _MOST_SHOWN and not is_traced(value):
        numbers = np.asarray(value)
        text = np.array2string(numbers, separator=", ", formatter={"float_kind": "{:g}".format})
        return " ".join(text.split())
    return eqx.tree_pformat(value)
