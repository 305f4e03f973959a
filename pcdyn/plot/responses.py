"""A hierarchy's response over time."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.result import Result
from pcdyn.plot.style import BLUE, GREY, INK

QUANTITIES = ("state", "velocity", "error")


def response(
    run: Result,
    twin: Result | None = None,
    axes: Sequence[Axes] | None = None,
    *,
    layer: str | None = None,
) -> Sequence[Axes]:
    """A layer's state, velocity and error, one above the other.

    Args:
        run: A hierarchy's run. What it did not record is left out.
        twin: The run of its massless twin, which is drawn dashed.
        axes: Where to draw, one for each quantity.
        layer: The layer's name. By default, the first in alphabetical order.
    """
    paths = (path.rpartition(".") for path in run.recordings)
    layers = sorted({name for name, _, quantity in paths if name and quantity in QUANTITIES})
    if not layers or run.ts.ndim != 1:
        raise InputError("Give one run of a hierarchy that recorded a state, velocity or error.")
    if (layer := layer or layers[0]) not in layers:
        raise unknown("layer", layer, layers)
    shown = [name for name in QUANTITIES if f"{layer}.{name}" in run]
    if axes is None:
        import matplotlib.pyplot as plt  # Not at the top: reports draw without a window system.

        _, grid = plt.subplots(len(shown), sharex=True, squeeze=False, layout="constrained")
        axes = list(grid[:, 0])
    if np.shape(np.asarray(axes, dtype=object)) != (len(shown),):
        raise InputError(f"Give a list of {len(shown)} axes, for the {', '.join(shown)}.")

    for ax, name in zip(axes, shown, strict=True):
        path = f"{layer}.{name}"
        ax.axhline(0, color=GREY, linewidth=0.5)
        if name == "state" and "input" in run:
            _trace(ax, run.ts, run["input"], "input", {"color": GREY, "linewidth": 1})
        if twin is not None:
            style = {"color": INK, "linewidth": 1, "linestyle": "--", "zorder": 3}
            _trace(ax, twin.ts, twin[path], "massless twin", style)
        _trace(ax, run.ts, run[path], layer, {"color": BLUE} if run[path][0].size == 1 else {})
        ax.set_ylabel(name.capitalize())
        ax.margins(x=0, y=0.08)
    axes[0].legend(loc="upper right")
    axes[-1].set_xlabel("Time")
    return axes


def _trace(ax: Axes, ts: ArrayLike, values: ArrayLike, label: str, style: Mapping) -> None:
    values = np.asarray(values)
    lines = ax.plot(np.asarray(ts), values.reshape(len(values), -1), **style)
    lines[0].set_label(label)
