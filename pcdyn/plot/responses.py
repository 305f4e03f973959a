"""A hierarchy's response over time."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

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
    paths = (path.split(".") for path in run.recordings)
    layers = sorted({name for name, *rest in paths if rest and rest[0] in QUANTITIES})
    if not layers or run.ts.ndim != 1:
        raise InputError("Give one run of a hierarchy that recorded a state, velocity or error.")
    if (layer := layer or layers[0]) not in layers:
        raise unknown("layer", layer, layers)
    shown = [name for name in QUANTITIES if _under(run, f"{layer}.{name}")]
    if axes is None:
        import matplotlib.pyplot as plt  # Not at the top: reports draw without a window system.

        _, grid = plt.subplots(len(shown), sharex=True, squeeze=False, layout="constrained")
        axes = list(grid[:, 0])
    if np.shape(np.asarray(axes, dtype=object)) != (len(shown),):
        raise InputError(f"Give a list of {len(shown)} axes, for the {', '.join(shown)}.")

    inputs = [x for x in _under(run, "input") if x == "input" or "input" not in layers]
    for ax, name in zip(axes, shown, strict=True):
        paths = _under(run, f"{layer}.{name}")
        ax.axhline(0, color=GREY, linewidth=0.5)
        if name == "state" and inputs:
            _trace(ax, run, inputs, "input", {"color": GREY, "linewidth": 1})
        if twin is not None:
            style = {"color": INK, "linewidth": 1, "linestyle": "--", "zorder": 3}
            _trace(ax, twin, paths, "massless twin", style)
        is_single = sum(run[path][0].size for path in paths) == 1
        _trace(ax, run, paths, layer, {"color": BLUE} if is_single else {})
        ax.set_ylabel(f"{name.capitalize()}\n(model units)")
        ax.margins(x=0, y=0.08)
    axes[0].legend(loc="upper right")
    axes[-1].set_xlabel("Time (model units)")
    return axes


def _under(run: Result, path: str) -> list[str]:
    """A recording, or its parts where a graph has one for each level or input."""
    return [x for x in run.recordings if f"{x}.".startswith(f"{path}.")]


def _trace(ax: Axes, run: Result, paths: list[str], label: str, style: Mapping) -> None:
    values = np.hstack([np.reshape(run[path], (len(run.ts), -1)) for path in paths])
    ax.plot(np.asarray(run.ts), values, **style)[0].set_label(label)
