"""Drawing a model's wiring, as boxes and arrows.

All lengths are in points, and one unit of the axes' data is one point.
"""

from typing import Literal, NamedTuple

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
from pcdyn.plot.diagrams import Arrow, Node, diagram_of
from pcdyn.plot.layout import GAP, Box, Link, Point, Size, arrange
from pcdyn.plot.style import GREY, INK, axes_or_new
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.circuit import Circuit
from pcdyn.systems.system import System

_MAX_NODES = 200
_MAX_ARROWS = 400

_LINE_HEIGHT = 11.0
_PADDING = 5.0  # Around the text in a box.
_HEAD_LENGTH = 6.0  # Of an arrow's head.
_POINTS_PER_INCH = 72
_FIGURE_MARGIN_INCHES = 0.1


class _Font(NamedTuple):
    size: float
    weight: Literal["bold"] | None = None


_NAME_FONT = _Font(10, "bold")
_DETAIL_FONT = _Font(8)


def graph(model: Hierarchy | System | Circuit, ax: Axes | None = None) -> Axes:
    """A hierarchy's layers, a system's parts or a circuit's populations, and what joins them.

    Layers with mass are blue. Each box gives its size, prior, error neurons, temperature and what
    adapts, and each arrow its delay. A long chain is folded into columns.

    A system has a box for each part, and an arrow for each `Output` with its delay and its gain.

    Neurons are blue and modulators green. Each projection gives its synapses, delays and
    plasticity, and ends in a dot if its sign is -1. One whose synapses lie within a slice of a
    population names the smallest such slice.

    Args:
        model: A hierarchy, a system or a circuit of up to 200 boxes and 400 arrows.
        ax: Where to draw. The text shrinks or grows to fit. By default, a figure of the right size.
    """
    nodes, arrows, legend = diagram_of(model)
    if len(nodes) > _MAX_NODES or len(arrows) > _MAX_ARROWS:
        raise InputError(
            f"A graph can show {_MAX_NODES} boxes and {_MAX_ARROWS} arrows, but this model has "
            f"{len(nodes)} and {len(arrows)}. Draw a model of some of its parts, or print it."
        )

    sizes = {name: _node_size(name, node) for name, node in nodes.items()}
    links = [Link(arrow.source, arrow.target, _label_size(arrow.label)) for arrow in arrows]
    boxes, routes = arrange(sizes, links)

    is_new_figure = ax is None
    ax = axes_or_new(ax)
    for name, node in nodes.items():
        _draw_node(ax, name, node, boxes[name])
    for arrow, route in zip(arrows, routes, strict=True):
        _draw_arrow(ax, arrow, route.corners)
        if arrow.label:
            _draw_label(ax, arrow.label, route.label)
    _draw_legend(ax, legend)

    limits = ax.dataLim.padded(GAP)
    ax.set(xlim=limits.intervalx, ylim=limits.intervaly, aspect="equal")
    ax.set_axis_off()
    if is_new_figure:
        width, height = np.divide(limits.size, _POINTS_PER_INCH) + _FIGURE_MARGIN_INCHES
        ax.figure.set_size_inches(width, height)  # pyright: ignore[reportAttributeAccessIssue]
    return ax


def _node_size(name: str, node: Node) -> Size:
    """The size of a box that holds a node's name and its details."""
    widths = [_text_width(name, _NAME_FONT)]
    widths += [_text_width(line, _DETAIL_FONT) for line in node.details]
    return Size(max(widths) + 3 * _PADDING, _LINE_HEIGHT * len(widths) + 2 * _PADDING)


def _label_size(label: str) -> Size:
    return Size(_text_width(label, _DETAIL_FONT), _LINE_HEIGHT * len(label.splitlines()))


def _text_width(text: str, font: _Font) -> float:
    """The width of the text's longest line."""
    properties = FontProperties(size=font.size, weight=font.weight)
    widths = []
    for line in text.split("\n"):
        width, _, _ = text_to_path.get_text_width_height_descent(line, properties, ismath=False)
        widths.append(width)
    return max(widths)


class _ScaledText(Text):
    """Centred, literal text whose size is in data units, so that it stays inside its box."""

    def __init__(self, x: float, y: float, text: str, font: _Font, colour: str = INK) -> None:
        super().__init__(
            x,
            y,
            text,
            color=colour,
            fontproperties=FontProperties(size=font.size, weight=font.weight),
            horizontalalignment="center",
            verticalalignment="center_baseline",
            parse_math=False,
            usetex=False,
            in_layout=False,
        )
        self.size_in_data = font.size

    def draw(self, renderer: RendererBase) -> None:
        # The scale of the axes is known only at this point, when the figure has been laid out.
        bottom, top = self.get_transform().transform([(0, 0), (0, self.size_in_data)])
        pixels = abs(top[1] - bottom[1])
        self.get_fontproperties().set_size(pixels / renderer.points_to_pixels(1.0))
        super().draw(renderer)


def _draw_node(ax: Axes, name: str, node: Node, box: Box) -> None:
    """A box with the node's name and details. It is tinted and rounded, or plain for an input."""
    shape = "square,pad=0" if node.colour is None else f"round,pad=0,rounding_size={_PADDING}"
    frame = FancyBboxPatch(
        (box.left, box.bottom),
        box.width,
        box.height,
        boxstyle=shape,
        facecolor=to_rgba(node.colour or "none", 0.15),
        edgecolor=node.colour or INK,
        linewidth=0.9,
    )
    ax.add_patch(frame)

    for index, line in enumerate([name, *node.details]):
        y = box.y + _LINE_HEIGHT * (len(node.details) / 2 - index)
        font = _NAME_FONT if index == 0 else _DETAIL_FONT
        ax.add_artist(_ScaledText(box.x, y, line, font))


def _draw_arrow(ax: Axes, arrow: Arrow, corners: list[Point]) -> None:
    """A line through the corners, which ends in a triangle, or in a dot if the arrow inhibits."""
    points = np.array(corners)
    # A repeated point would make a segment with no direction.
    has_moved = np.diff(points, axis=0).any(axis=1)
    points = points[np.append(True, has_moved)]
    ax.add_patch(PathPatch(_rounded_path(points), fill=False, edgecolor=INK, linewidth=0.8))

    # `arrange` makes the last segment vertical, so the head points straight up or down.
    tip = points[-1]
    to_base = -_HEAD_LENGTH * np.sign(tip[1] - points[-2, 1])
    if arrow.inhibits:
        head = Circle((tip[0], tip[1] + to_base / 2), radius=_HEAD_LENGTH / 2)
    else:
        half_width = _HEAD_LENGTH / 2.5
        head = Polygon(tip + np.array([(0, 0), (-half_width, to_base), (half_width, to_base)]))
    head.set(facecolor=INK, linewidth=0)
    ax.add_patch(head)


def _rounded_path(points: np.ndarray) -> Path:
    """Straight segments from point to point, with a quadratic Bézier curve at each corner."""
    segments = np.diff(points, axis=0)
    lengths = np.linalg.norm(segments, axis=1, keepdims=True)
    # A curve takes GAP from the segment on either side, but no more than half of a short one.
    cuts = segments * np.minimum(0.5, GAP / lengths)

    vertices = [points[0]]
    codes = [Path.MOVETO]
    for corner, cut_before, cut_after in zip(points[1:-1], cuts[:-1], cuts[1:], strict=True):
        vertices += [corner - cut_before, corner, corner + cut_after]
        codes += [Path.LINETO, Path.CURVE3, Path.CURVE3]
    vertices.append(points[-1])
    codes.append(Path.LINETO)
    return Path(np.array(vertices), codes)


def _draw_label(ax: Axes, label: str, box: Box) -> None:
    """An arrow's label, on a white ground that hides the line behind it."""
    text = _ScaledText(box.x, box.y, label, _DETAIL_FONT)
    text.set_verticalalignment("center")
    text.set_bbox({"facecolor": "white", "edgecolor": "none", "boxstyle": "square,pad=0.1"})
    ax.add_artist(text)
    # Unlike a patch, a text does not widen the limits of the data by itself.
    ax.update_datalim([(box.left, box.bottom), (box.right, box.top)])


def _draw_legend(ax: Axes, legend: str) -> None:
    """A line of text, centred under all that has been drawn."""
    x = (ax.dataLim.x0 + ax.dataLim.x1) / 2
    y = ax.dataLim.y0 - GAP
    ax.add_artist(_ScaledText(x, y, legend, _DETAIL_FONT, GREY))
    half_width = _text_width(legend, _DETAIL_FONT) / 2
    ax.update_datalim([(x - half_width, y), (x + half_width, y)])
