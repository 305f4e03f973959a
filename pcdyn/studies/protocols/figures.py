"""What the studies' figures share."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn.plot import GREY, per_seed
from pcdyn.studies import Run


def panels(layout: str, height: float, **options: Any) -> tuple[Figure, dict[str, Axes]]:
    """A figure as wide as a page, with axes laid out as in `Figure.subplot_mosaic`."""
    figure = Figure(figsize=(9.0, height))
    return figure, figure.subplot_mosaic(layout, **options)


def entitle(axes: dict[str, Axes], *titles: str) -> None:
    """Give panels a, b, c and so on their letters and titles."""
    for letter, title in zip(ascii_lowercase, titles, strict=False):
        axes[letter].set_title(rf"$\bf{{{letter}}}$  {title}")


def dots(
    ax: Axes, runs: Sequence[Run], keys: dict[str, str], *colours: str, **properties: Any
) -> None:
    """The values of every run for each key, under that key's label. The rest goes to `ax.set`."""
    values = {label: [run[key] for run in runs] for label, key in keys.items()}
    per_seed(values, ax, colours=colours)
    ax.set(**properties)


def mark_level(ax: Axes, level: float, label: str) -> None:
    """A labelled, dashed line to compare values with."""
    ax.axhline(level, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    ax.annotate(
        label,
        (0, level),
        xycoords=("axes fraction", "data"),
        xytext=(3, 2),
        textcoords="offset points",
        color=GREY,
        fontsize=8,
    )
    ax.update_datalim([(0, 1.1 * level)], updatex=False)
    ax.autoscale(axis="y")
