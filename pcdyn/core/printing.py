"""Values as short text."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from pcdyn.core.faults import is_traced

_MAX_SHOWN = 6  # An array with more entries is shown by its shape.


def brief(value: Any) -> str:
    """Small arrays in full, large ones by shape, and a function by name."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if eqx.is_array(value) and value.size <= _MAX_SHOWN and not is_traced(value):
        numbers = np.asarray(value)
        text = np.array2string(numbers, separator=", ", formatter={"float_kind": "{:g}".format})
        return " ".join(text.split())  # On one line, however many axes it has.
    return eqx.tree_pformat(value)


def aligned(rows: Sequence[Sequence[str]], gap: int = 3, left: int | None = None) -> str:
    """Rows of cells as lines with straight columns.

    Args:
        rows: The text of each cell. All rows have as many.
        gap: The number of spaces between columns.
        left: How many columns are aligned left. The others are aligned right. By default, all.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, column: int) -> str:
        is_left = left is None or column < left
        return cell.ljust(widths[column]) if is_left else cell.rjust(widths[column])

    lines = []
    for row in rows:
        cells = [padded(cell, column) for column, cell in enumerate(row)]
        lines.append((" " * gap).join(cells).rstrip())
    return "\n".join(lines)
