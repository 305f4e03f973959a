"""Rearranging a figure's panels into one column, for a narrow screen."""

import copy

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine

# In inches.
_FIGURE_WIDTH = 3.8
_PANEL_WIDTH = 2.6  # About what the labels leave of that.
_MIN_PANEL_HEIGHT = 1.0
_MAX_PANEL_HEIGHT = 1.9
_LABELS_HEIGHT = 0.8  # For a panel's title, ticks and axis label.


def can_stack(figure: Figure) -> bool:
    """Whether a constrained layout places all of a figure, and nothing was placed by hand."""
    if not isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine):
        return False
    if not figure.axes or figure.subfigs:
        return False
    # A colour bar has no cell of the grid, but the layout keeps it beside its panel.
    return all(ax.get_subplotspec() or ax.get_label() == "<colorbar>" for ax in figure.axes)


def stacked(original: Figure) -> Figure:
    """A copy of a figure that `can_stack`, with its panels in one column."""
    figure = copy.deepcopy(original)
    if figure.canvas.manager is not None:  # The copy of a pyplot figure is in pyplot's list too.
        import matplotlib.pyplot as plt

        plt.close(figure)

    panels = _panels(figure)
    heights = [_stacked_height(axes[0], figure) for axes in panels]
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    for row, axes in enumerate(panels):
        for ax in axes:
            ax.set_subplotspec(grid[row])
        _restore_shared_labels(axes[0])
    figure.set_size_inches(_FIGURE_WIDTH, sum(heights) + _LABELS_HEIGHT * len(heights))

    # The layout takes a colour bar's distance from its panel for a margin. So start all axes in
    # one place, from which it moves them apart.
    shortest = min(heights) / figure.get_figheight()
    for ax in figure.axes:
        ax.set_position((0.2, 0, 0.6, shortest))
        ax.set_in_layout(True)  # Setting a position takes axes out of the layout.
    return figure


def _panels(figure: Figure) -> list[list[Axes]]:
    """The axes in each cell of the grid. A cell has several where they are twins.

    Panels that are named by letters, as in `subplot_mosaic`, come in the order of those.
    """
    by_cell: dict[SubplotSpec, list[Axes]] = {}
    for ax in sorted(figure.axes, key=_panel_letter):
        cell = ax.get_subplotspec()
        if cell is not None:
            by_cell.setdefault(cell, []).append(ax)
    return list(by_cell.values())


def _panel_letter(ax: Axes) -> str:
    """The letter that names a panel, or "" if it has none."""
    label = str(ax.get_label())
    return label if len(label) == 1 else ""


def _stacked_height(ax: Axes, figure: Figure) -> float:
    """A panel's height in the column, in inches."""
    width, height = ax.get_position().size * figure.get_size_inches()
    if ax.get_aspect() == "auto":
        return np.clip(height, _MIN_PANEL_HEIGHT, _MAX_PANEL_HEIGHT)
    # An image keeps its shape, and gets at most a square to fit in.
    return min(_PANEL_WIDTH * height / width, _PANEL_WIDTH)


def _restore_shared_labels(ax: Axes) -> None:
    """Give a panel the labels that it left to the panels with which it shares an axis."""
    # The greatest of their labels is one that is not empty, if any is.
    sharing_x = ax.get_shared_x_axes().get_siblings(ax)
    if len(sharing_x) > 1:
        ax.set_xlabel(ax.get_xlabel() or max(other.get_xlabel() for other in sharing_x))
        ax.tick_params(labelbottom=True)

    sharing_y = ax.get_shared_y_axes().get_siblings(ax)
    if len(sharing_y) > 1:
        ax.set_ylabel(ax.get_ylabel() or max(other.get_ylabel() for other in sharing_y))
        ax.tick_params(labelleft=True)
