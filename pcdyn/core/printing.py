"""Values as short text."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from pcdyn.core.faults import is_traced

_MAX_SHOWN = 6


def brief(value: Any) -> str:
    """Small arrays in full, large ones by shape, and a function by name."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if eqx.is_array(value) and value.size <= _MAX_SHOWN and not is_traced(value):
        numbers = np.asarray(value)
        text = np.array2string(numbers, separator=", ", formatter={"float_kind": "{:g}".format})
        return " ".join(text.split())
    return eqx.tree_pformat(value)


def aligned(rows: Sequence[Sequence[str]], gap: int = 3, left: int | None = None) -> str:
    """Rows of cells as lines with straight columns. Any after the first `left` are set right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if left is None or n < left else '>'}{x}" for n, x in enumerate(widths)]
    return "\n".join((" " * gap).join(map(format, row, forms)).rstrip() for row in rows)
