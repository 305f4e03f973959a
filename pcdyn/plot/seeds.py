"""Values that were measured once for each seed."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from pcdyn.core.errors import InputError
from pcdyn.plot.style import COLOURS, GREY, INK, axes_or_new

# Conditions lie 1 apart on the x axis. These are distances to either side of one.
_DOTS_HALF_WIDTH = 0.16
_BAR_HALF_WIDTH = 0.26


def per_seed(
    values: Mapping[str, Sequence[float | None]],
    ax: Axes | None = None,
    *,
    colours: Sequence[str] = COLOURS,
    label: str = "Value",
) -> Axes:
    """A dot for each seed in each condition, with lines that join a seed, and a bar at the mean.

    Args:
        values: Each condition's values, with the seeds in one order. None leaves a gap.
        ax: Where to draw.
        colours: One for each condition, in turn.
        label: What the values are, with their unit.
    """
    if len({len(column) for column in values.values()}) != 1:
        raise InputError("Give every condition one value for each seed, with None for a gap.")
    ax = axes_or_new(ax)
    table = np.ma.masked_invalid(np.array(list(values.values()), dtype=float))
    conditions, seeds = table.shape

    # Each seed has its own offset, the same in every condition, so that equal values both show.
    middles = np.arange(conditions)
    offsets = np.linspace(-_DOTS_HALF_WIDTH, _DOTS_HALF_WIDTH, seeds + 2)[1:-1]
    x = middles[:, None] + offsets

    ax.plot(x, table, color=GREY, linewidth=0.5, alpha=0.4, zorder=1)
    for index in range(conditions):
        colour = colours[index % len(colours)]
        ax.scatter(x[index], table[index], s=16, color=colour, alpha=0.85, linewidths=0, zorder=2)
    means = table.mean(axis=1)
    ax.hlines(means, middles - _BAR_HALF_WIDTH, middles + _BAR_HALF_WIDTH, color=INK, zorder=1.5)

    ax.set_xticks(middles, list(values))
    ax.set(xlim=(-0.5, conditions - 0.5), ylabel=label)
    return ax
