"""Fields by depth, and their spectra."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.plot.style import axes_or_new, sample_edges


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
    even = np.linspace(0, 1, values.shape[1])
    depths = even if contacts is None else as_doubles(contacts, "contacts", "any")
    limit = float(limit or np.nanmax(np.abs(values)) or 1.0)
    times = np.convolve(sample_edges(dt, len(values)), [0.5, 0.5], "valid")
    mesh = ax.pcolormesh(
        times, depths, values.T, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True
    )
    ax.yaxis.set_inverted(True)
    ax.set(
        xlabel="Time (ms)", ylabel=f"Depth ({'relative' if contacts is None else 'model units'})"
    )
    if label is not None:
        ax.figure.colorbar(mesh, ax=ax, label=label)
    return ax


def spectrum(frequencies: ArrayLike, power: ArrayLike, ax: Axes | None = None, **line: Any) -> Axes:
    """What `analysis.power_spectrum` returns, on logarithmic axes. `line` goes to `Axes.plot`."""
    ax = axes_or_new(ax)
    frequencies = as_doubles(frequencies, "frequencies")
    power = as_doubles(power, "power", "any", gaps=True)
    ax.loglog(frequencies[frequencies > 0], power[frequencies > 0], **line)
    ax.set(xlabel="Frequency (Hz)", ylabel="Power (signal² / Hz)")
    return ax
