"""A hierarchy's response over time."""

from collections.abc import Sequence
from typing import Any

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
        layer: The layer's name, or in a system its path, such as "brain.u". By default, the first
            in alphabetical order.
    """
    layers = _recorded_layers(run)
    if not layers or run.ts.ndim != 1:
        raise InputError("Give one run of a hierarchy that recorded a state, velocity or error.")
    layer = layer or layers[0]
    if layer not in layers:
        raise unknown("layer", layer, layers)

    quantities = [name for name in QUANTITIES if _paths_under(run, f"{layer}.{name}")]
    if axes is None:
        axes = _column_of_axes(len(quantities))
    if np.shape(np.asarray(axes, dtype=object)) != (len(quantities),):
        raise InputError(f"Give a list of {len(quantities)} axes, for the {', '.join(quantities)}.")

    input_paths = _paths_under(run, "input")
    if "input" in layers:  # Then "input.state" and the like belong to a layer of that name.
        input_paths = [path for path in input_paths if path == "input"]

    for ax, quantity in zip(axes, quantities, strict=True):
        paths = _paths_under(run, f"{layer}.{quantity}")
        ax.axhline(0, color=GREY, linewidth=0.5)
        if quantity == "state" and input_paths:
            _draw_lines(ax, run, input_paths, "input", color=GREY, linewidth=1)
        if twin is not None:
            _draw_lines(
                ax, twin, paths, "massless twin", color=INK, linewidth=1, linestyle="--", zorder=3
            )

        line_count = sum(run[path][0].size for path in paths)
        if line_count == 1:
            _draw_lines(ax, run, paths, layer, color=BLUE)
        else:
            _draw_lines(ax, run, paths, layer)  # Each takes the next colour of the axes.
        ax.set_ylabel(f"{quantity.capitalize()}\n(model units)")
        ax.margins(x=0, y=0.08)

    axes[0].legend(loc="upper right")
    axes[-1].set_xlabel("Time (model units)")
    return axes


def _recorded_layers(run: Result) -> list[str]:
    """The names of the layers with a recorded state, velocity or error, in alphabetical order."""
    layers = set()
    for path in run.recordings:
        # In a system, the names of parts come before the layer's.
        names = path.split(".")
        places = [place for place, name in enumerate(names) if place and name in QUANTITIES]
        if places:
            layers.add(".".join(names[: places[0]]))
    return sorted(layers)


def _paths_under(run: Result, path: str) -> list[str]:
    """The recorded paths that are `path` or lie under it.

    A layer that predicts several levels has an error for each, such as "u.error.a", and a model
    with several inputs has "input.a" and so on.
    """
    return [known for known in run.recordings if known == path or known.startswith(f"{path}.")]


def _column_of_axes(count: int) -> list[Axes]:
    """The axes of a new pyplot figure, one above the other, which share their x axis."""
    import matplotlib.pyplot as plt  # Not at the top: reports draw without a window system.

    _, grid = plt.subplots(count, sharex=True, squeeze=False, layout="constrained")
    return list(grid[:, 0])


def _draw_lines(ax: Axes, run: Result, paths: list[str], label: str, **style: Any) -> None:
    """A line for each unit of these recordings, with one entry in the legend for all of them."""
    columns = [np.reshape(run[path], (len(run.ts), -1)) for path in paths]
    lines = ax.plot(np.asarray(run.ts), np.hstack(columns), **style)
    lines[0].set_label(label)
