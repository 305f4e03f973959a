"""Posterior draws: each parameter alone, and each pair."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from pcdyn.core.errors import InputError
from pcdyn.core.paths import select
from pcdyn.plot.grids import grid_or_new
from pcdyn.plot.style import BLUE, ORANGE

_MAX_NUMBERS = 12  # With more, the panels are too small to read and take long to draw.
_MAX_DOTS = 2000
_BINS = 30
_PANEL_INCHES = 1.35
_MAX_LINE = 16  # So many characters fit under a panel.
_LONE_PANEL_INCHES = 3.0
# Positive draws get a log axis if their central 95 % span this factor, and are more even on one.
_MIN_FACTOR_FOR_LOG = 3.0
_MAX_FACTOR_FOR_FINE_TICKS = 50  # A wider log axis has ticks only at powers of ten.


class _Marginal(NamedTuple):
    """One number's draws from all chains. The estimate is NaN if it is not known."""

    name: str
    draws: np.ndarray
    estimate: float
    is_log: bool

    @property
    def label(self) -> str:
        """Its name, on two lines if one would be wider than a panel."""
        return self.name if len(self.name) <= _MAX_LINE else self.name.replace("[", "\n[", 1)

    @property
    def edges(self) -> np.ndarray:
        """Those of its histogram's bins."""
        if self.is_log:
            return np.exp(np.histogram_bin_edges(np.log(self.draws), _BINS))
        return np.histogram_bin_edges(self.draws, _BINS)


def posterior(draws: Any, paths: str | Iterable[str] = "*", axes: Any = None) -> np.ndarray:
    """A histogram of each number, and under those a scatter plot of each pair.

    The estimate is marked in orange, and a histogram's central 95 % is shaded. A positive parameter
    whose draws span a wide range gets a log axis.

    Args:
        draws: From `Fit.sample`. Its `sel` chooses among a parameter's labels or entries.
        paths: Which parameters, with `*` as a wildcard.
        axes: Where to draw, with a row and a column for each number.
    """
    if not {"chain", "draw"} <= set(getattr(draws, "dims", ())) or not hasattr(draws, "data_vars"):
        raise InputError("Give the Dataset that a fit's sample() returns.")
    chosen = select(paths, list(draws.data_vars), "parameter")
    marginals = [one for path in chosen for one in _marginals(path, draws[path])]
    count = len(marginals)
    if not 0 < count <= _MAX_NUMBERS:
        raise InputError(
            f"There are {count} numbers to draw, and room for 1 to {_MAX_NUMBERS}. Choose some by "
            'path, as in paths=["*.mass"], or by label with draws.sel(...).'
        )

    sizes = [max(_PANEL_INCHES, _LONE_PANEL_INCHES / count)] * count
    grid = grid_or_new(axes, sizes, sizes, sharex="col")
    for (row, column), ax in np.ndenumerate(grid):
        if column > row:
            ax.set_axis_off()
            continue
        across, up = marginals[column], marginals[row]
        if row == column:
            _draw_histogram(ax, across)
        else:
            _draw_pair(ax, across, up)
            ax.set_yscale("log" if up.is_log else "linear")
            _label(ax.yaxis, up, is_shown=column == 0)
        ax.set_xscale("log" if across.is_log else "linear")
        _label(ax.xaxis, across, is_shown=row == count - 1)
        if count > 1:
            ax.tick_params(axis="x", labelrotation=45)
    return grid


def _marginals(path: str, array: Any) -> list[_Marginal]:
    array = array.transpose("chain", "draw", ...)
    shape = array.shape[2:]
    estimates = np.ravel(array.attrs.get("estimate", []))
    # The attribute outlives a selection of entries, and is handed on to a derived variable.
    if estimates.size != np.prod(shape) or array.attrs.get("path", path) != path:
        estimates = np.full(shape, np.nan)

    found = []
    selected = [str(x.values) for name, x in array.coords.items() if _is_selected(path, name, x)]
    for index in np.ndindex(shape):
        places = zip(array.dims[2:], index, strict=True)
        labels = selected + [str(array[dim].values[place]) for dim, place in places]
        name = f"{path}[{', '.join(labels)}]" if labels else path
        draws = array.values[:, :, *index].ravel()
        if np.isfinite(draws).all() and np.ptp(draws) > 0:  # Others have no histogram.
            estimate = estimates.reshape(shape)[index]
            if not draws.min() <= estimate <= draws.max():  # The draws were transformed.
                estimate = np.nan
            found.append(_Marginal(name, draws, estimate, _suits_log(draws)))
    return found


def _is_selected(path: str, name: str, coordinate: Any) -> bool:
    """Whether one entry was selected along this axis of this parameter."""
    return coordinate.ndim == 0 and name.startswith(f"{path}_")


def _suits_log(draws: np.ndarray) -> bool:
    if draws.min() <= 0:
        return False
    low, median, high = np.quantile(draws, [0.025, 0.5, 0.975])
    is_more_even = abs(median - np.sqrt(low * high)) < abs(median - (low + high) / 2)
    return bool(high > _MIN_FACTOR_FOR_LOG * low and is_more_even)


def _draw_histogram(ax: Axes, marginal: _Marginal) -> None:
    counts, edges = np.histogram(marginal.draws, marginal.edges)
    ax.stairs(counts, edges, fill=True, color=BLUE, alpha=0.8)
    low, high = np.quantile(marginal.draws, [0.025, 0.975])
    ax.axvspan(low, high, color=BLUE, alpha=0.12, linewidth=0)
    if np.isfinite(marginal.estimate):
        ax.axvline(marginal.estimate, color=ORANGE, linewidth=1.4)
    ax.set_title(marginal.label, fontsize="medium", parse_math=False)
    ax.set_yticks([])
    ax.spines[["left", "top", "right"]].set_visible(False)


def _draw_pair(ax: Axes, across: _Marginal, up: _Marginal) -> None:
    shown = slice(None, None, -(-len(across.draws) // _MAX_DOTS))
    dots = across.draws[shown], up.draws[shown]
    ax.scatter(*dots, s=4, color=BLUE, alpha=0.25, linewidths=0, rasterized=True)
    ax.plot(across.estimate, up.estimate, "o", color=ORANGE, markersize=5, markeredgecolor="white")


def _label(axis: Axis, marginal: _Marginal, is_shown: bool) -> None:
    if marginal.is_log:
        is_narrow = marginal.draws.max() < _MAX_FACTOR_FOR_FINE_TICKS * marginal.draws.min()
        axis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=4))
    else:
        axis.set_major_locator(MaxNLocator(3))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")
    axis.set_tick_params(label1On=is_shown, labelsize="small")
    if is_shown:
        axis.set_label_text(marginal.label, parse_math=False)
