"""What all plots share: the colours, the look of the figures, and the set-up of axes and data."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles, as_numbers
from pcdyn.core.errors import InputError

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00")
BLUE, ORANGE, GREEN, PINK = COLOURS[:4]
GREY = "#8A8A8A"
INK = "#222222"

MAX_LINES = 200
"""The most lines, one for each cell or synapse, that a plot draws."""

_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


def styled() -> AbstractContextManager[None]:
    """A context in which new figures look like those of pcdyn's reports."""
    return mpl.rc_context(_STYLE)


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new pyplot figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Not at the top: reports draw without a window system.

    return plt.subplots(layout="constrained")[1]


def sample_bounds(dt: ArrayLike | None, count: int) -> Float[np.ndarray, " count+1"]:
    """The times in ms at which each of `count` samples begins, and at which the last one ends.

    Args:
        dt: The time between samples from time 0, or each sample's time, which is its end.
        count: The number of samples.
    """
    times = as_doubles(dt, "dt", "ms")
    if times.shape not in ((), (count,)):
        raise InputError(f"Give one dt, or a time for each of the {count} samples.")
    if times.ndim == 0:
        return np.arange(count + 1) * times

    # The first sample's start is not given. Take it to be as long as the second, but not before 0.
    start = max(2 * times[0] - times[1], 0) if count > 1 else 0
    return np.append(start, times)


def as_columns(values: ArrayLike, name: str) -> np.ndarray:
    """An array of [rows, *units] as [rows, units], with a column for each cell or synapse.

    `name` says what the values are, in an error.
    """
    values = np.asarray(as_numbers(values, name, "any"))
    if values.ndim == 0 or not values.size:
        raise InputError(f'Give the {name} as an array of numbers, such as run["simple.spikes"].')
    return values.reshape(len(values), -1)
