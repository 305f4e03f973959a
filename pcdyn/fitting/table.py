"""Estimates as plain text."""

import textwrap
from collections.abc import Sequence


def with_interval(value: float, low: float, high: float) -> str:
    """A value and its interval, such as "1.34 [1.1, ∞]"."""
    return f"{value:.4g} [{low:.4g}, {high:.4g}]".replace("inf", "∞")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines with straight columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def paragraph(text: str) -> str:
    """Text wrapped for a terminal."""
    return textwrap.fill(text, 90)
