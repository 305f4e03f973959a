"""Where the boxes and arrows of a graph go: in rows, after Sugiyama, Tagawa and Toda (1981).

`arrange` takes these steps:

1. Rank the nodes, so that arrows point downwards unless they close a cycle.
2. Put the nodes in the even rows. Give each link a box of its own in every row that it passes (a
   dummy node), so that it crosses no node. The first of these, in an odd row, holds its label.
3. Order and space the boxes of each row, which sets their x.
4. Stack the rows, which sets their y, and fold a tall graph into columns.
5. Route each link through its boxes.

All lengths are in points, and rows count from the bottom up.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

Point = tuple[float, float]

GAP = 12.0
"""The least space between two boxes."""

_WIDTH_PER_LINK = 2 * GAP  # What a link needs on the side of a node, or to turn in a loop.
_STUB = GAP / 3  # How far a link runs vertically outside a row, before it may slant.
_COLUMN_GAP = 3 * GAP
_RISE_PER_SIDESTEP = 1 / 8  # A wide fan of links needs more height to be told apart.

_MAX_COLUMN_HEIGHT = 650.0  # Nine inches, which fits on a page.
_FOLDED_ASPECT = 1.5  # Folding stops when the graph is about this many times as wide as high.

_SWEEPS = 20
_ONE_WAY_SWEEPS = 11


class Size(NamedTuple):
    width: float
    height: float


class Link(NamedTuple):
    """An arrow as the layout sees it: the names of its two nodes, and the size of its label."""

    source: str
    target: str
    label_size: Size


@dataclass(eq=False)
class Box:
    """The place of a node, or of a link in one of the rows that it passes.

    Attributes:
        width: Its width, which is 0 where a link merely passes.
        height: Its height, likewise.
        row: Its row, from the bottom up.
        x: The position of its centre.
        y: Likewise.
        column: Its column, from the left, in a graph that is folded.
        row_height: The height of the tallest box in its row.
        neighbours: The boxes that links join it to, in the rows just above and below.
    """

    width: float
    height: float
    row: int
    x: float = 0.0
    y: float = 0.0
    column: int = 0
    row_height: float = 0.0
    neighbours: list["Box"] = field(default_factory=list, repr=False)

    @property
    def left(self) -> float:
        return self.x - self.width / 2

    @property
    def right(self) -> float:
        return self.x + self.width / 2

    @property
    def bottom(self) -> float:
        return self.y - self.height / 2

    @property
    def top(self) -> float:
        return self.y + self.height / 2

    @property
    def is_node(self) -> bool:
        """Whether this is a node. Odd rows have none, and in even rows a link has no width."""
        return self.row % 2 == 0 and self.width > 0


class Route(NamedTuple):
    """The corners of a link's line from its source to its target, and the box of its label."""

    corners: list[Point]
    label: Box


def arrange(nodes: Mapping[str, Size], links: Sequence[Link]) -> tuple[dict[str, Box], list[Route]]:
    """Each node's box by its name, and a route for each link in turn."""
    ranks = _rank_nodes(list(nodes), links)
    boxes = {name: Box(size.width, size.height, 2 * ranks[name]) for name, size in nodes.items()}
    chains = [_join(boxes[link.source], boxes[link.target], link.label_size) for link in links]
    for box in boxes.values():
        _widen_for_links(box)

    dummies = [box for chain in chains for box in chain[1:-1]]
    rows = _group_by_row([*boxes.values(), *dummies])
    _place_within_rows(rows)
    gutters = _stack_rows(rows)

    routes = [Route(_corners(chain, gutters), label=chain[1]) for chain in chains]
    return boxes, routes


def _rank_nodes(names: list[str], links: Sequence[Link]) -> dict[str, int]:
    """Each node's level from 0 up: one above its highest target (longest-path layering).

    The search is depth first, and ignores a link that closes a cycle. It visits later names first,
    so in a cycle those go higher.
    """
    targets = defaultdict(list)
    for link in sorted(links, key=lambda link: -names.index(link.target)):
        targets[link.source].append(link.target)

    ranks: dict[str, int] = {}

    def rank_of(name: str) -> int:
        if name not in ranks:
            ranks[name] = -1  # A link that leads back here meanwhile raises no node.
            ranks[name] = 1 + max(map(rank_of, targets[name]), default=-1)
        return ranks[name]

    for name in reversed(names):
        rank_of(name)

    # That leaves every input at the bottom. Raise each to just under the lowest of its sources.
    for name in names:
        sources = {link.source for link in links if link.target == name} - {name}
        if ranks[name] == 0 and sources:
            ranks[name] = min(ranks[source] for source in sources) - 1
    return ranks


def _join(source: Box, target: Box, label_size: Size) -> list[Box]:
    """Make the chain of boxes that a link visits, one in each row, and make them neighbours.

    The chain holds the source, the label, any further dummy nodes and the target. A link from a
    node to itself turns at its label, in the row above.
    """
    direction = 1 if target.row >= source.row else -1
    label = Box(label_size.width, label_size.height, source.row + direction)
    if source is target:
        label.width = max(label.width, _WIDTH_PER_LINK)
    further_rows = range(label.row + direction, target.row, direction)
    chain = [source, label, *(Box(0, 0, row) for row in further_rows), target]

    for first, second in itertools.pairwise(chain):
        first.neighbours.append(second)
        second.neighbours.append(first)
    return chain


def _widen_for_links(node: Box) -> None:
    """Make a node wide enough for the links that meet its top, and for those at its bottom."""
    links_by_side = Counter(neighbour.row for neighbour in node.neighbours)
    most_links = max(links_by_side.values(), default=0)
    node.width = max(node.width, _WIDTH_PER_LINK * most_links)


def _group_by_row(boxes: list[Box]) -> list[list[Box]]:
    """The boxes of each row that has any, from the bottom up."""
    rows = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    return [rows[number] for number in sorted(rows)]


def _place_within_rows(rows: list[list[Box]]) -> None:
    """Order each row and set each box's x, by the barycentre heuristic.

    Sweeps go up and down the rows in turn, and move each box towards the mean x of its neighbours.
    The first sweeps look only at the row that they come from, which finds an order with few
    crossings. The rest look both ways, which straightens the links.
    """
    for sweep in range(_SWEEPS):
        direction = 1 if sweep % 2 == 0 else -1
        for row in rows[::direction]:
            wanted = {}
            for box in row:
                guides = box.neighbours
                if sweep < _ONE_WAY_SWEEPS:
                    guides = [other for other in guides if other.row == box.row - direction]
                wanted[box] = float(np.mean([other.x for other in guides])) if guides else box.x
            _place_without_overlap(row, wanted)


def _place_without_overlap(row: list[Box], wanted: dict[Box, float]) -> None:
    """Sort a row by each box's wanted x, and put the boxes as near to those as they can be."""
    row.sort(key=lambda box: wanted[box])
    widths = np.array([box.width + GAP for box in row])
    packed = np.cumsum(widths) - widths / 2  # The centres, with no space to spare.

    # Boxes stay apart as long as each is shifted from there at least as far as the one to its left.
    # The nearest shifts that never decrease, by least squares, are an isotonic regression.
    wanted_shifts = np.array([wanted[box] for box in row]) - packed
    shifts = isotonic_regression(wanted_shifts).x
    for box, x in zip(row, packed + shifts, strict=True):
        box.x = x


def _stack_rows(rows: list[list[Box]]) -> list[float]:
    """Set each box's y, and fold a tall graph into columns of about equal height.

    Returns the x of each gutter between two columns, along which a link runs from one to the next.
    """
    heights = [max(box.height for box in row) for row in rows]
    gaps = [_gap_above(row) for row in rows]
    total_height = sum(heights) + sum(gaps)

    left = min(box.left for row in rows for box in row)
    right = max(box.right for row in rows for box in row)
    column_width = right - left + _COLUMN_GAP
    column_count = _count_columns(total_height, column_width)

    column = 0
    y = 0.0
    stacked_height = 0.0  # In all columns so far.
    for row, height, gap in zip(rows, heights, gaps, strict=True):
        for box in row:
            box.x = box.x - left + column * column_width
            box.y = y + height / 2
            box.column = column
            box.row_height = height
        y += height + gap
        stacked_height += height + gap

        # A gutter has room for one link, so fold only where a single link joins the two parts.
        is_single_link = len(row) == 1 and row[0].row % 2 == 1
        is_column_full = stacked_height > (column + 1) * total_height / column_count
        if is_column_full and is_single_link and row is not rows[-1]:
            column += 1
            y = 0.0
    return [(index + 1) * column_width - _COLUMN_GAP / 2 for index in range(column)]


def _gap_above(row: list[Box]) -> float:
    """The space above a row, which grows with the furthest that a link moves sideways in it."""
    widest_sidestep = 0.0
    for box in row:
        for neighbour in box.neighbours:
            if neighbour.row > box.row:
                widest_sidestep = max(widest_sidestep, abs(neighbour.x - box.x))
    return GAP + widest_sidestep * _RISE_PER_SIDESTEP


def _count_columns(total_height: float, column_width: float) -> int:
    """How many columns make a graph short enough, without making it too wide."""
    for_height = math.ceil(total_height / _MAX_COLUMN_HEIGHT)
    # With n columns, the graph is n * column_width wide and total_height / n high.
    for_aspect = round(math.sqrt(_FOLDED_ASPECT * total_height / column_width))
    return max(1, min(for_height, for_aspect))


def _corners(chain: list[Box], gutters: list[float]) -> list[Point]:
    """The corners of a link's line. It is vertical within each row, and slants between rows."""
    if chain[0] is chain[-1]:
        return _loop_corners(node=chain[0], label=chain[1])

    corners = []
    for start, end in itertools.pairwise(chain):
        corners += _corners_between(start, end, gutters)
    return corners


def _corners_between(start: Box, end: Box, gutters: list[float]) -> list[Point]:
    """The corners of a line from a box to its neighbour in the next row up or down."""
    direction = end.row - start.row  # 1 for up, and -1 for down.
    start_x = _port(start, towards=end)
    end_x = _port(end, towards=start)
    leaves_box = start.y + direction * start.height / 2
    leaves_row = start.y + direction * start.row_height / 2
    enters_row = end.y - direction * end.row_height / 2
    enters_box = end.y - direction * end.height / 2

    corners = [(start_x, leaves_box), (start_x, leaves_row)]
    if start.column != end.column:
        gutter_x = gutters[min(start.column, end.column)]
        enters_gutter = leaves_row + direction * GAP
        leaves_gutter = enters_row - direction * GAP
        corners += [
            (start_x, enters_gutter),
            (gutter_x, enters_gutter),
            (gutter_x, leaves_gutter),
            (end_x, leaves_gutter),
        ]
    corners += [(end_x, enters_row - direction * _STUB), (end_x, enters_box)]
    return corners


def _loop_corners(node: Box, label: Box) -> list[Point]:
    """The corners of a link from a node to itself: up on the left, and down on the right."""
    x = _port(node, towards=label)
    above_row = node.y + node.row_height / 2 + _STUB
    return [
        (x - GAP / 2, node.top),
        (x - GAP / 2, above_row),
        (label.x - GAP, label.bottom),
        (label.x + GAP, label.bottom),
        (x + GAP / 2, above_row),
        (x + GAP / 2, node.top),
    ]


def _port(box: Box, towards: Box) -> float:
    """The x at which the link to a neighbour meets a box.

    A node's links are spread evenly along its side, in the order of their neighbours so that they
    do not cross. Any other box belongs to one link, which passes through its middle.
    """
    if not box.is_node:
        return box.x

    # A loop's label is listed twice among the neighbours, but has one port.
    distinct = dict.fromkeys(box.neighbours)
    on_this_side = [other for other in distinct if other.row == towards.row]
    on_this_side.sort(key=lambda other: other.x)
    share_of_width = (on_this_side.index(towards) + 1) / (len(on_this_side) + 1)
    return box.x + box.width * (share_of_width - 0.5)
