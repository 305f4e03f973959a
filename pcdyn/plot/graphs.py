"""A model's wiring, as boxes and arrows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import to_rgba
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Circle, FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from pcdyn.core.errors import InputError
from pcdyn.plot.diagrams import diagram_of
from pcdyn.plot.layout import GAP, Point, arrange
from pcdyn.plot.style import GREY, INK, axes_or_new
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.circuit import Circuit

_MAX_NODES, _MAX_EDGES = 200, 400
_NAME: Any = {"size": 10, "weight": "bold"}
_DETAIL: Any = {"size": 8}
_LINE, _PAD, _HEAD = 11.0, 5.0, 6.0  # In points, as all lengths here are.


def graph(model: Hierarchy | Circuit, ax: Axes | None = None) -> Axes:
    """A hierarchy's layers and what each predicts, or a circuit's populations and projections.

    Layers with mass are blue. Each box gives its size, prior, error neurons, temperature and what
    adapts, and each arrow its delay. A long chain is folded into columns.

    Neurons are blue and modulators green. Each projection gives its synapses, delays and
    plasticity, and ends in a dot if its sign is -1. One whose synapses lie within a slice of a
    population names the smallest such slice.

    Args:
        model: A hierarchy or a circuit of up to 200 boxes and 400 arrows.
        ax: Where to draw. The text shrinks or grows to fit. By default, a figure of the right size.
    """
    nodes, edges, key = diagram_of(model)
    if len(nodes) > _MAX_NODES or len(edges) > _MAX_EDGES:
        raise InputError(
            f"A graph can show {_MAX_NODES} boxes and {_MAX_EDGES} arrows, but this model has "
            f"{len(nodes)} and {len(edges)}. Draw a model of some of its parts, or print it."
        )
    sizes = {
        name: (
            max([_width(name, _NAME), *(_width(line, _DETAIL) for line in node.lines)]) + 3 * _PAD,
            _LINE * (1 + len(node.lines)) + 2 * _PAD,
        )
        for name, node in nodes.items()
    }
    labelled = [
        (a, b, (_width(text, _DETAIL), _LINE * len(text.splitlines()))) for a, b, text, _ in edges
    ]
    boxes, routes = arrange(sizes, labelled)

    is_new, ax = ax is None, axes_or_new(ax)
    for name, (lines, colour) in nodes.items():
        box = boxes[name]
        corner = box.x - box.width / 2, box.y - box.height / 2
        shape = "square,pad=0" if colour is None else f"round,pad=0,rounding_size={_PAD}"
        look: Any = {"fc": to_rgba(colour or "none", 0.15), "ec": colour or INK, "lw": 0.9}
        ax.add_patch(FancyBboxPatch(corner, box.width, box.height, boxstyle=shape, **look))
        for index, line in enumerate([name, *lines]):
            y = box.y + _LINE * (len(lines) / 2 - index)
            ax.add_artist(_Label(box.x, y, line, **(_DETAIL if index else _NAME)))
    for edge, (corners, place) in zip(edges, routes, strict=True):
        _arrow(ax, corners, edge.inhibits)
        if edge.label:
            backing = {"facecolor": "white", "edgecolor": "none", "boxstyle": "square,pad=0.1"}
            ax.add_artist(
                _Label(place.x, place.y, edge.label, bbox=backing, va="center", **_DETAIL)
            )
            extent = np.outer((-0.5, 0.5), (place.width, place.height))
            ax.update_datalim(np.add((place.x, place.y), extent))

    middle, bottom = sum(ax.dataLim.intervalx) / 2, ax.dataLim.y0 - GAP
    ax.add_artist(_Label(middle, bottom, key, color=GREY, **_DETAIL))
    ax.update_datalim([(middle + side * _width(key, _DETAIL), bottom) for side in (-0.5, 0.5)])
    limits = ax.dataLim.padded(GAP)
    ax.set(xlim=limits.intervalx, ylim=limits.intervaly, aspect="equal")
    ax.set_axis_off()
    if is_new:
        ax.figure.set_size_inches(*np.divide(limits.size, 72) + 0.1)  # pyright: ignore[reportAttributeAccessIssue]
    return ax


class _Label(Text):
    """Literal text whose size is in data units, so that it stays inside its box."""

    def __init__(self, x: float, y: float, text: str, size: float, **style: Any) -> None:
        style = {"color": INK, "ha": "center", "va": "center_baseline", "size": size} | style
        super().__init__(x, y, text, parse_math=False, usetex=False, in_layout=False, **style)
        self.full_size = size

    def draw(self, renderer: RendererBase) -> None:
        pixels = np.ptp(self.get_transform().transform([(0, 0), (0, self.full_size)])[:, 1])
        self.get_fontproperties().set_size(pixels / renderer.points_to_pixels(1.0))
        super().draw(renderer)


def _width(text: str, font: dict[str, Any]) -> float:
    measure = text_to_path.get_text_width_height_descent
    return max(measure(line, FontProperties(**font), False)[0] for line in text.split("\n"))


def _arrow(ax: Axes, corners: list[Point], inhibits: bool) -> None:
    """A line with rounded corners. It ends upright, as `arrange` has it."""
    points = np.array(corners)
    points = points[np.append(True, np.diff(points, axis=0).any(axis=1))]
    steps = np.diff(points, axis=0)
    cuts = steps * np.minimum(0.5, GAP / np.linalg.norm(steps, axis=1, keepdims=True))
    bends = np.stack([points[1:-1] - cuts[:-1], points[1:-1], points[1:-1] + cuts[1:]], axis=1)
    codes = [Path.MOVETO, *[Path.LINETO, Path.CURVE3, Path.CURVE3] * len(bends), Path.LINETO]
    path = Path(np.vstack([points[0], *bends, points[-1]]), codes)
    ax.add_patch(PathPatch(path, fill=False, edgecolor=INK, linewidth=0.8))
    back = -_HEAD * np.sign(steps[-1, 1])
    head = points[-1] + np.array([(0, 0), (-_HEAD / 2.5, back), (_HEAD / 2.5, back)])
    dot = Circle(tuple(points[-1] + (0, back / 2)), _HEAD / 2)
    ax.add_patch(dot if inhibits else Polygon(head)).set(facecolor=INK, linewidth=0)
