"""Fitted curves, and estimates with their intervals."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from pcdyn.core.errors import InputError
from pcdyn.plot.style import BLUE, COLOURS, GREEN, GREY, INK, ORANGE, axes_or_new

# Each is thinner than the one under it, so that all show where they coincide.
_LINES = [(BLUE, 3.0, "-"), (ORANGE, 1.7, (0, (4, 2))), (GREEN, 1.0, "-")]
_LINES += [(colour, 1.4, ":") for colour in COLOURS[3:]]


def fits(result: Any, ax: Axes | None = None, *, residuals: bool = False) -> Axes:
    """A response with each model's fit.

    Args:
        result: From `compare`.
        ax: Where to draw.
        residuals: Draw the data minus each fit instead.
    """
    ax = axes_or_new(ax)
    if not residuals:
        _lines(ax, result.time, result.response, "data", color=GREY, linewidth=0.7)
    for (name, fit), (colour, width, dashes) in zip(result.fits.items(), cycle(_LINES)):
        rows, style = fit.fitted, {"linewidth": width, "linestyle": dashes}
        if residuals:
            rows, style = result.response - rows, {"linewidth": min(width, 2) / 2}
        _lines(ax, result.time, rows, name, color=colour, **style)
    return ax


def _lines(ax: Axes, time: np.ndarray, rows: np.ndarray, label: str, **style: Any) -> None:
    """A line for each row. A long one is cut down to the extremes of 2,000 stretches."""
    for index, row in enumerate(rows):
        shown = np.flatnonzero(np.isfinite(row))
        if len(shown) > 8000:
            stretches = np.array_split(shown, 2000)
            shown = np.unique([s[[0, row[s].argmin(), row[s].argmax(), -1]] for s in stretches])
        ax.plot(time[shown], row[shown], label="" if index else label, **style)


def forest(
    estimates: Mapping[str, tuple[float, float, float]],
    ax: Axes | None = None,
    *,
    pooled: tuple[float, float, float] | None = None,
) -> Axes:
    """Positive estimates on a log axis, a row each. An arrow marks an end that is off the axis.

    Args:
        estimates: By name, (estimate, low, high).
        ax: Where to draw.
        pooled: The same for a last row, whose interval is shaded behind the others.
    """
    table = np.array([*estimates.values(), *([pooled] if pooled else [])], float)
    if table.ndim != 2 or table.shape[1] != 3 or (table < 0).any():
        raise InputError("Give each name an estimate and its interval's ends, none below 0.")
    ax, shown = axes_or_new(ax), table[(table > 0) & (table < np.inf)]
    middle = np.median(shown) if shown.size else 1.0
    shown = np.append(shown, middle).clip(middle / 100, middle * 100)
    left, right = shown.min() / 1.5, shown.max() * 1.5
    for row, (value, low, high) in enumerate(table):
        colour, marker = (INK, "D") if row == len(estimates) else (BLUE, "o")
        ax.plot(np.clip([low, high], left, right), [row, row], color=colour)
        ax.plot(value, row, marker, color=colour, markersize=5)
        for end, arrow in [(left, "<")] * int(low < left) + [(right, ">")] * int(high > right):
            ax.plot(end, row, arrow, color=colour, markersize=5, clip_on=False)
    if pooled:
        ax.axvspan(*np.clip(pooled[1:], left, right), color=INK, alpha=0.08, linewidth=0)
    ax.set(xscale="log", xlim=(left, right), ylim=(len(table) - 0.4, -0.6))
    ax.set_yticks(range(len(table)), [*estimates, "pooled"][: len(table)], parse_math=False)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < 150 * left else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    return ax
