"""Fields by depth, and their spectra."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.plot.style import axes_or_new, sample_bounds


def field(
    values: ArrayLike,
    dt: ArrayLike,
    ax: Axes | None = None,
    *,
    contacts: ArrayLike | None = None,
    limit: float | None = None,
    label: str | None = "Field (relative units)",
) -> Axes:
    """A field or its current source density, in colour over time and depth.

    Args:
        values: Samples, as [time, contacts].
        dt: Their times in ms (`run.ts`), or the time between samples from time 0.
        ax: Where to draw.
        contacts: The contacts' depths. By default, even from 0 to 1.
        limit: The magnitude at the ends of the colour scale. By default, the largest.
        label: The colour bar's label. None leaves the bar out.
    """
    values = as_doubles(values, "The field", "any", gaps=True)
    if values.ndim != 2:
        raise InputError(f"Give the field as [time, contacts], not in shape {values.shape}.")
    ax = axes_or_new(ax)

    if contacts is None:
        depths = np.linspace(0, 1, values.shape[1])
        depth_unit = "relative"
    else:
        depths = as_doubles(contacts, "contacts", "any")
        depth_unit = "model units"

    # The mesh centres each cell on its coordinates, so give it the middle of each sample.
    bounds = sample_bounds(dt, len(values))
    middles = (bounds[:-1] + bounds[1:]) / 2

    limit = float(limit or np.nanmax(np.abs(values)) or 1.0)
    mesh = ax.pcolormesh(
        middles, depths, values.T, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True
    )
    ax.yaxis.set_inverted(True)
    ax.set(xlabel="Time (ms)", ylabel=f"Depth ({depth_unit})")
    if label is not None:
        ax.figure.colorbar(mesh, ax=ax, label=label)
    return ax


def spectrum(frequencies: ArrayLike, power: ArrayLike, ax: Axes | None = None, **line: Any) -> Axes:
    """What `analysis.power_spectrum` returns, on logarithmic axes.

    Args:
        frequencies: In Hz. A frequency of 0 has no place on such an axis, and is left out.
        power: The power at each, in the signal's unit squared per Hz.
        ax: Where to draw.
        **line: Passed to `Axes.plot`.
    """
    ax = axes_or_new(ax)
    frequencies = as_doubles(frequencies, "frequencies")
    power = as_doubles(power, "power", "any", gaps=True)

    is_shown = frequencies > 0
    ax.loglog(frequencies[is_shown], power[is_shown], **line)
    ax.set(xlabel="Frequency (Hz)", ylabel="Power (signal² / Hz)")
    return ax
