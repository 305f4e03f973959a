"""Where the boxes and arrows of a graph go: in rows, after Sugiyama, Tagawa and Toda (1981).

Nodes take the even rows. An edge has a place of its own in each row that it passes, so it crosses
no box, and the odd rows hold the labels. All lengths are in points.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import isotonic_regression

Size = tuple[float, float]
Point = tuple[float, float]
GAP = 12.0
_TALLEST = 650.0
_SWEEPS = 20


@dataclass(eq=False)
class Box:
    """A node, or an edge's place in a row, with its neighbours in the rows on either side."""

    width: float
    height: float
    row: int
    x: float = 0.0
    y: float = 0.0
    column: int = 0
    links: list["Box"] = field(default_factory=list, repr=False)


def arrange(
    nodes: Mapping[str, Size], edges: Sequence[tuple[str, str, Size]]
) -> tuple[dict[str, Box], list[tuple[list[Point], Box]]]:
    """Each node's box, and each edge's corners and label. Edges give the size of their labels."""
    ranks = _ranks(list(nodes), [(source, target) for source, target, _ in edges])
    boxes = {name: Box(*size, 2 * ranks[name]) for name, size in nodes.items()}
    chains = [_chain(boxes[source], boxes[target], label) for source, target, label in edges]
    for box in boxes.values():  # Room for the edges that meet its top, or its bottom.
        ends = max(Counter(x.row for x in box.links).values(), default=0)
        box.width = max(box.width, 2 * GAP * ends)
    rows: list[list[Box]] = [[] for _ in range(2 * max(ranks.values()) + 2)]
    for box in itertools.chain(boxes.values(), *(chain[1:-1] for chain in chains)):
        rows[box.row].append(box)
    rows = [row for row in rows if row]
    _spread(rows)
    reach, gutters = _stack(rows)
    return boxes, [(_corners(chain, reach, gutters), chain[1]) for chain in chains]


def _ranks(names: list[str], edges: list[tuple[str, str]]) -> dict[str, int]:
    """Each node is one above its highest target. In a cycle, later names go higher."""
    targets, ranks = defaultdict(list), {}
    for source, target in sorted(edges, key=lambda edge: -names.index(edge[1])):
        targets[source].append(target)

    def rank(name: str) -> int:
        if name not in ranks:
            ranks[name] = -1
            ranks[name] = 1 + max(map(rank, targets[name]), default=-1)
        return ranks[name]

    for name in reversed(names):
        rank(name)
    for name in (name for name in names if not ranks[name]):  # An input rises to meet its layers.
        ranks[name] = min((ranks[a] for a, b in edges if a != b == name), default=1) - 1
    return ranks


def _chain(source: Box, target: Box, label: Size) -> list[Box]:
    """The boxes that an edge visits. One from a node to itself turns in the row above."""
    step = 1 if target.row >= source.row else -1
    places = [Box(0, 0, row) for row in range(source.row + 2 * step, target.row, step)]
    width = max(label[0], 2 * GAP * (source is target))
    chain = [source, Box(width, label[1], source.row + step), *places, target]
    for first, second in itertools.pairwise(chain):
        first.links.append(second)
        second.links.append(first)
    return chain


def _spread(rows: list[list[Box]]) -> None:
    """Put each box as near to its neighbours as the others in its row allow."""
    for sweep in range(_SWEEPS):
        side = 1 if sweep % 2 else -1
        for row in rows[::-side]:
            # The first sweeps look one way, to find an order with few crossings.
            near = {
                box: [x.x for x in box.links if x.row == box.row + side or 2 * sweep > _SWEEPS]
                for box in row
            }
            wanted = {box: float(np.mean(xs or [box.x])) for box, xs in near.items()}
            row.sort(key=wanted.__getitem__)
            widths = np.array([box.width + GAP for box in row])
            packed = np.cumsum(widths) - widths / 2
            shifts = isotonic_regression([wanted[box] for box in row] - packed).x
            for box, x in zip(row, packed + shifts, strict=True):
                box.x = x


def _stack(rows: list[list[Box]]) -> tuple[dict[Box, float], list[float]]:
    """Set the rows above each other, and fold a tall graph where a single edge joins its parts.

    Returns half the height of each box's row, and the x to the right of each column.
    """
    heights = [max(box.height for box in row) for row in rows]
    # A wide fan of edges needs more height to be told apart.
    gaps = [
        GAP + max((abs(x.x - b.x) for b in row for x in b.links if x.row > b.row), default=0) / 8
        for row in rows
    ]
    left = min(box.x - box.width / 2 for row in rows for box in row)
    width = max(box.x + box.width / 2 for row in rows for box in row) - left + 3 * GAP
    total = sum(heights) + sum(gaps)
    count = max(1, min(math.ceil(total / _TALLEST), round(math.sqrt(1.5 * total / width))))
    reach, column, y, passed = {}, 0, 0.0, 0.0
    for row, height, gap in zip(rows, heights, gaps, strict=True):
        passed += height + gap
        is_bridge = row[0].row % 2 and len(row) == 1 and row is not rows[-1]
        for box in row:
            box.x, box.y, box.column = box.x - left + column * width, y + height / 2, column
            reach[box] = height / 2
        y += height + gap
        if is_bridge and passed > (column + 1) * total / count:
            column, y = column + 1, 0.0
    return reach, [(n + 1) * width - 1.5 * GAP for n in range(column)]


def _corners(chain: list[Box], reach: dict[Box, float], gutters: list[float]) -> list[Point]:
    """An edge's path, which is upright within each row."""
    if chain[0] is chain[-1]:
        node, turn = chain[:2]
        x, top, level = _port(node, turn), node.y + node.height / 2, node.y + reach[node] + GAP / 3
        half = [(x, top, GAP / 2), (x, level, GAP / 2), (turn.x, turn.y - turn.height / 2, GAP)]
        return [(x - side, y) for x, y, side in half] + [(x + side, y) for x, y, side in half[::-1]]
    corners: list[Point] = []
    for first, second in itertools.pairwise(chain):
        up = second.row - first.row
        (x0, x1), y0 = (_port(first, second), _port(second, first)), first.y + up * reach[first]
        y1 = second.y - up * reach[second]
        corners += [(x0, first.y + up * first.height / 2), (x0, y0)]
        if first.column != second.column:
            x, a, b = gutters[min(first.column, second.column)], y0 + up * GAP, y1 - up * GAP
            corners += [(x0, a), (x, a), (x, b), (x1, b)]
        corners += [(x1, y1 - up * GAP / 3), (x1, second.y - up * second.height / 2)]
    return corners


def _port(box: Box, other: Box) -> float:
    """Where the edge towards `other` meets a box. A node's edges are spread along its side."""
    if box.row % 2 or not box.width:
        return box.x
    alike = sorted({x: None for x in box.links if x.row == other.row}, key=lambda x: x.x)
    return box.x + box.width * ((alike.index(other) + 1) / (len(alike) + 1) - 0.5)
