"""A figure as an image in a page, whose text can be read on a screen of any width."""

import base64
import copy
import io
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine

_DPI = 180
_MIN_DPI = 78  # CSS pixels an inch, at which a tick label of 8 points is 8.7 pixels high.
_PHONE, _MARGINS = 390, 24  # CSS pixels. The margins are base.html's.
_STACKED = 3.8  # Inches.


@dataclass(frozen=True)
class Image:
    """A figure as the source of an image tag, so that the page needs no other file.

    Attributes:
        uri: The figure as it is.
        least: The width in CSS pixels below which its text is too small.
        stacked: Its panels in one column, if it is too wide for a phone and can be rearranged.
    """

    uri: str
    least: int
    stacked: str | None

    @classmethod
    def of(cls, figure: Figure) -> "Image":
        uri, least = _uri(figure), round(figure.get_figwidth() * _MIN_DPI)
        if least + _MARGINS <= _PHONE or not _is_grid(figure):
            return cls(uri, least, None)
        return cls(uri, least, _uri(_stacked(figure)))

    def picture(self, tag: str) -> str:
        """Its image tag, in an element that stacks it on a narrow screen, or else scrolls."""
        if self.least + _MARGINS <= _PHONE:
            return tag
        if self.stacked is None:
            return f'<div class="scrolls"><div style="min-width: {self.least}px">{tag}</div></div>'
        narrow = f"(max-width: {self.least + _MARGINS}px)"
        return f'<picture><source media="{narrow}" srcset="{self.stacked} 1.6x">{tag}</picture>'


def _uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DPI, bbox_inches="tight", pad_inches=0.03)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _is_grid(figure: Figure) -> bool:
    """Whether a layout places all of it, and nothing was placed by hand."""
    placed = (x.get_subplotspec() or x.get_label() == "<colorbar>" for x in figure.axes)
    has_layout = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine)
    return has_layout and bool(figure.axes) and all(placed) and not figure.subfigs


def _panels(figure: Figure) -> dict[SubplotSpec, list[Axes]]:
    """The axes in each cell of the grid. Panels that are named by letters are in their order."""
    panels = {}
    for ax in sorted(figure.axes, key=lambda ax: (x := str(ax.get_label())) * (len(x) == 1)):
        if (cell := ax.get_subplotspec()) is not None:
            panels.setdefault(cell, []).append(ax)
    return panels


def _stacked(original: Figure) -> Figure:
    figure = copy.deepcopy(original)
    if figure.canvas.manager is not None:  # The copy of a pyplot figure is in pyplot's list too.
        import matplotlib.pyplot as plt

        plt.close(figure)
    panels, heights = _panels(figure), []
    for first, *_ in panels.values():
        width, height = first.get_position().size * figure.get_size_inches()
        is_free = first.get_aspect() == "auto"
        heights.append(np.clip(height, 1, 1.9) if is_free else min(2.6 * height / width, 2.6))
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    for row, (first, *twins) in enumerate(panels.values()):
        for ax in (first, *twins):
            ax.set_subplotspec(grid[row])
        _label_alone(first)
    figure.set_size_inches(_STACKED, sum(heights) + 0.8 * len(heights))
    # The layout takes a colour bar's distance from its panel for a margin, so start all as one.
    for ax in figure.axes:
        ax.set_position((0.2, 0, 0.6, min(heights) / figure.get_figheight()))
        ax.set_in_layout(True)
    return figure


def _label_alone(ax: Axes) -> None:
    """Give a panel the labels that it left to the panels with which it shares an axis."""
    if len(others := ax.get_shared_x_axes().get_siblings(ax)) > 1:
        ax.set_xlabel(ax.get_xlabel() or max(x.get_xlabel() for x in others))
        ax.tick_params(labelbottom=True)
    if len(others := ax.get_shared_y_axes().get_siblings(ax)) > 1:
        ax.set_ylabel(ax.get_ylabel() or max(x.get_ylabel() for x in others))
        ax.tick_params(labelleft=True)
