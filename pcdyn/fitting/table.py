"""Estimates as plain text."""

import textwrap


def with_interval(value: float, low: float, high: float) -> str:
    """A value and its interval, such as "1.34 [1.1, ∞]"."""
    return f"{value:.4g} [{low:.4g}, {high:.4g}]".replace("inf", "∞")


def paragraph(text: str) -> str:
    """Text wrapped for a terminal."""
    return textwrap.fill(text, 90)
