"""Colours, and the look of pcdyn's own figures."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError

# Okabe and Ito's palette, which readers with any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00")
BLUE, ORANGE, GREEN, PINK = COLOURS[:4]
GREY, INK = "#8A8A8A", "#222222"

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


def sample_edges(dt: Any, count: int) -> Float[np.ndarray, " count+1"]:
    """Where each of `count` samples begins and ends, from their times or their spacing."""
    times = as_doubles(dt, "dt", "ms")
    if times.shape not in ((), (count,)):
        raise InputError(f"Give one dt, or a time for each of the {count} samples.")
    if not times.ndim:
        return np.arange(count + 1) * times
    return np.append(max(2 * times[0] - times[1], 0) if count > 1 else 0, times)
