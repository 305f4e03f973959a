"""Grids of axes, for plots that have a panel for each of several things."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError

_MARGIN_INCHES = 0.7  # For the labels of the outer axes.


def grid_or_new(
    axes: Any, heights: Sequence[float], widths: Sequence[float], **options: Any
) -> np.ndarray:
    """The given axes as [rows, columns], or those of a new pyplot figure.

    Args:
        axes: The user's, or None.
        heights: Of each row, in inches.
        widths: Of each column.
        **options: For `subplots`.
    """
    shape = len(heights), len(widths)
    if axes is not None:
        grid = np.asarray(axes, dtype=object)
        if grid.squeeze().shape != np.empty(shape).squeeze().shape:
            raise InputError(f"Give axes in {shape[0]} rows and {shape[1]} columns.")
        return grid.reshape(shape)
    import matplotlib.pyplot as plt  # Not at the top: reports draw without a window system.

    size = sum(widths) + _MARGIN_INCHES, sum(heights) + _MARGIN_INCHES
    options |= {"figsize": size, "height_ratios": heights, "layout": "constrained"}
    return plt.subplots(*shape, squeeze=False, **options)[1]
