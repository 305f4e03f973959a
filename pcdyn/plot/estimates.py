"""Fitted curves, and estimates with their intervals."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.typing import LineStyleType

from pcdyn.core.errors import InputError
from pcdyn.plot.style import BLUE, COLOURS, GREEN, GREY, INK, ORANGE, axes_or_new

_MAX_POINTS = 8000  # A longer line is cut down, since it has far more points than pixels.
_POINTS_PER_STRETCH = 4  # The first, the lowest, the highest and the last.

_MAX_FACTOR_FROM_MEDIAN = 100  # So that one wild interval does not squeeze all the others.
_MARGIN_FACTOR = 1.5
_MAX_RANGE_FOR_FINE_TICKS = 150  # A wider axis has ticks only at the powers of ten.


class _Stroke(NamedTuple):
    """How one model's fit is drawn."""

    colour: str
    width: float
    dashes: LineStyleType


# Each of the first three is thinner than the one under it, so that all show where they coincide.
# The rest are for a user's own rivals.
_STROKES = [
    _Stroke(BLUE, 3.0, "-"),
    _Stroke(ORANGE, 1.7, (0, (4, 2))),
    _Stroke(GREEN, 1.0, "-"),
    *(_Stroke(colour, 1.4, ":") for colour in COLOURS[3:]),
]


def fits(result: Any, ax: Axes | None = None, *, residuals: bool = False) -> Axes:
    """A response with each model's fit.

    Args:
        result: From `compare`.
        ax: Where to draw.
        residuals: Draw the data minus each fit instead.
    """
    ax = axes_or_new(ax)
    if not residuals:
        _draw_rows(ax, result.time, result.response, "data", _Stroke(GREY, 0.7, "-"))

    for (name, fit), stroke in zip(result.fits.items(), cycle(_STROKES)):
        if residuals:
            thin = _Stroke(stroke.colour, min(stroke.width, 2) / 2, "-")
            _draw_rows(ax, result.time, result.response - fit.fitted, name, thin)
        else:
            _draw_rows(ax, result.time, fit.fitted, name, stroke)
    return ax


def _draw_rows(ax: Axes, time: np.ndarray, rows: np.ndarray, label: str, stroke: _Stroke) -> None:
    """A line for each row, with one entry in the legend for all of them."""
    for index, row in enumerate(rows):
        shown = _samples_to_draw(row)
        ax.plot(
            time[shown],
            row[shown],
            label=label if index == 0 else "",
            color=stroke.colour,
            linewidth=stroke.width,
            linestyle=stroke.dashes,
        )


def _samples_to_draw(row: np.ndarray) -> np.ndarray:
    """The indices of a line's finite samples, or of enough of them to look the same.

    A long line is cut into stretches, and each keeps its two ends and its two extremes. Unlike
    taking every nth sample, this loses no peak. It is known as M4 aggregation.
    """
    finite = np.flatnonzero(np.isfinite(row))
    if len(finite) <= _MAX_POINTS:
        return finite

    kept = []
    for stretch in np.array_split(finite, _MAX_POINTS // _POINTS_PER_STRETCH):
        values = row[stretch]
        kept.append(stretch[[0, values.argmin(), values.argmax(), -1]])
    return np.unique(kept)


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
    names = list(estimates)
    rows = list(estimates.values())
    if pooled:
        names.append("pooled")
        rows.append(pooled)
    table = np.array(rows, float)
    if table.ndim != 2 or table.shape[1] != 3 or (table < 0).any():
        raise InputError("Give each name an estimate and its interval's ends, none below 0.")

    ax = axes_or_new(ax)
    left, right = _log_axis_limits(table)
    for row, (value, low, high) in enumerate(table):
        is_pooled = row == len(estimates)
        colour = INK if is_pooled else BLUE
        ax.plot(np.clip([low, high], left, right), [row, row], color=colour)
        ax.plot(value, row, "D" if is_pooled else "o", color=colour, markersize=5)
        if low < left:
            ax.plot(left, row, "<", color=colour, markersize=5, clip_on=False)
        if high > right:
            ax.plot(right, row, ">", color=colour, markersize=5, clip_on=False)
    if pooled:
        low, high = np.clip(pooled[1:], left, right)
        ax.axvspan(low, high, color=INK, alpha=0.08, linewidth=0)

    ax.set(xscale="log", xlim=(left, right))
    ax.set_ylim(len(table) - 0.4, -0.6)  # The first row is at the top.
    ax.set_yticks(range(len(table)), names, parse_math=False)
    ticks_in_a_decade = (1, 2, 5) if right < _MAX_RANGE_FOR_FINE_TICKS * left else (1,)
    ax.xaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    return ax


def _log_axis_limits(values: np.ndarray) -> tuple[float, float]:
    """The ends of a log axis that shows all values but 0, infinity and those far from the rest."""
    showable = values[(values > 0) & (values < np.inf)]
    if not showable.size:
        showable = np.ones(1)
    median = np.median(showable)
    shown = showable.clip(median / _MAX_FACTOR_FROM_MEDIAN, median * _MAX_FACTOR_FROM_MEDIAN)
    return shown.min() / _MARGIN_FACTOR, shown.max() * _MARGIN_FACTOR
