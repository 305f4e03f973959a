"""What the studies' figures share: lettered panels, a dot for each seed, and reference marks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn.plot import GREY, per_seed
from pcdyn.studies import Run

PAGE_WIDTH_INCHES = 9.0
NARROW_WIDTH_INCHES = 6.4


class Condition(NamedTuple):
    """One of the conditions that a study compares.

    Attributes:
        label: Its name in a figure.
        suffix: What its keys in a run end with, as "_without" does in "decoding_without".
        colour: Its colour in a figure.
    """

    label: str
    suffix: str
    colour: str


def make_panels(
    layout: str,
    *,
    height: float,
    width: float = PAGE_WIDTH_INCHES,
    width_ratios: Sequence[float] | None = None,
) -> tuple[Figure, dict[str, Axes]]:
    """A figure of this size in inches, and its axes by letter.

    The layout is that of `Figure.subplot_mosaic`: "ab;cd" makes two rows of two panels.
    """
    figure = Figure(figsize=(width, height))
    return figure, figure.subplot_mosaic(layout, width_ratios=width_ratios)


def set_title(ax: Axes, letter: str, title: str) -> None:
    """Give a panel its title, after its letter in bold."""
    ax.set_title(rf"$\bf{{{letter}}}$  {title}")


def set_titles(axes: Mapping[str, Axes], **titles: str) -> None:
    """Give several panels their titles, as in ``set_titles(axes, a="Spikes", b="Tuning")``."""
    for letter, title in titles.items():
        set_title(axes[letter], letter, title)


def plot_seeds(
    ax: Axes, runs: Sequence[Run], keys: Mapping[str, str], colours: Sequence[str]
) -> None:
    """A column of dots for each label in `keys`: the value of that label's key in each run."""
    values = {}
    for label, key in keys.items():
        values[label] = [run[key] for run in runs]
    per_seed(values, ax, colours=colours)


def plot_conditions(
    ax: Axes, runs: Sequence[Run], key: str, conditions: Sequence[Condition]
) -> None:
    """A column of dots for each condition: the value of `key` with that condition's suffix."""
    keys = {condition.label: key + condition.suffix for condition in conditions}
    plot_seeds(ax, runs, keys, colours=[condition.colour for condition in conditions])


def mean_detail(runs: Sequence[Run], key: str) -> np.ndarray:
    """The mean over seeds of an array under the runs' "details"."""
    return np.mean([run["details"][key] for run in runs], axis=0)


def mark_level(ax: Axes, level: float, label: str = "") -> None:
    """A dashed horizontal line to compare values with, and its label just above it."""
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

    # The axis must reach the line, with room for the label, even if all the data lie below it.
    ax.update_datalim([(0, 1.1 * level)], updatex=False)
    ax.autoscale(axis="y")


def shade_span(ax: Axes, start: float, end: float, label: str | None = None) -> None:
    """Shade the part of the x axis over which something is measured."""
    ax.axvspan(start, end, color=GREY, alpha=0.12, linewidth=0, label=label)
