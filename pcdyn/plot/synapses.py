"""Synaptic weights: their course over time, and the kernels that they form."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.plot.style import MAX_LINES, as_columns, axes_or_new


def weights(
    ts: ArrayLike, values: ArrayLike, ax: Axes | None = None, *, labels: Sequence[str] = ()
) -> Axes:
    """Weights over time: a line for each, or the median and the middle 90 % of more than 200.

    Args:
        ts: The sample times in ms, as in `Result.ts`. They are shown in seconds.
        values: The recorded weights, as [time, *synapses].
        ax: Where to draw.
        labels: A legend entry for each synapse.
    """
    seconds = as_doubles(ts, "ts", "ms") / 1000
    values = as_columns(values, "weights")
    ax = axes_or_new(ax)

    if values.shape[1] > MAX_LINES:
        low, median, high = np.percentile(values, [5, 50, 95], axis=1)
        (line,) = ax.plot(seconds, median, label="median")
        ax.fill_between(seconds, low, high, color=line.get_color(), alpha=0.2, label="5 to 95 %")
        ax.legend()
    else:
        lines = ax.plot(seconds, values, linewidth=1)
        if labels:
            ax.legend(lines, labels)
    ax.set(xlabel="Time (s)", ylabel="Weight (model units)")
    return ax


def kernels(
    values: ArrayLike,
    ax: Axes | None = None,
    *,
    columns: int | None = None,
    label: str | None = None,
) -> Axes:
    """A mosaic of receptive fields, with ON minus OFF from blue through white to red.

    Args:
        values: Kernels, as [features, y, x, 2] for ON and OFF, or [features, y, x] with signs.
        ax: Where to draw.
        columns: Kernels in a row. By default the mosaic is about square.
        label: The colour bar's label, with the weights' unit.
    """
    values = as_doubles(values, "kernels", "any")
    if values.ndim == 4 and values.shape[-1] == 2:
        values = values[..., 0] - values[..., 1]
        label = label or "ON − OFF weight (model units)"
    if values.ndim != 3 or not values.size:
        raise InputError(
            f"Give kernels as [features, y, x, 2] or [features, y, x], not in shape {values.shape}."
        )
    count, height, width = values.shape
    mosaic = _mosaic(values, columns or math.ceil(math.sqrt(count)))

    ax = axes_or_new(ax)
    limit = np.abs(values).max() or 1.0
    image = ax.imshow(mosaic, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=label or "Weight (model units)", shrink=0.8)
    ax.set(xlabel=f"x ({width} pixels a kernel)", ylabel=f"y ({height} pixels a kernel)")
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def _mosaic(tiles: Float[np.ndarray, "count y x"], columns: int) -> np.ndarray:
    """One image of all tiles in reading order. NaN, which is drawn blank, lies between them."""
    count, height, width = tiles.shape
    rows = math.ceil(count / columns)

    # Fill the last row with blank tiles, and give each tile a blank line below and to its right.
    blank_tiles = rows * columns - count
    padded = np.pad(tiles, [(0, blank_tiles), (0, 1), (0, 1)], constant_values=np.nan)

    grid = padded.reshape(rows, columns, height + 1, width + 1)
    image = grid.swapaxes(1, 2).reshape(rows * (height + 1), columns * (width + 1))
    return image[:-1, :-1]  # The outer border needs no blank line.
