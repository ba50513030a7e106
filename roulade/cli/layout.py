"""Places the boxes of a graph in rows, with its edges running downwards between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

_ROW_GAP, _GAP, _LANE = 34, 18, 2


@dataclass(eq=False)
class Box:
    svg: str  # With its top left corner at the origin.
    width: float
    height: float
    sources: list["Box"] = field(default_factory=list)
    x: float = 0  # Of its middle.
    y: float = 0  # Of its top.


def arrange(boxes: Sequence[Box]) -> Box:
    """The boxes, each after its sources, as one."""
    rows, edges = _rows(boxes)
    above = defaultdict[Box, list[Box]](list)
    for source, box in edges:
        above[box].append(source)
    bottoms, y = dict[Box, float](), 0.0
    for row in rows:
        _spread(row, {box: fmean(x.x for x in above[box]) for box in row if above[box]})
        tallest = max(box.height for box in row)
        for box in row:
            box.y, bottoms[box] = y, y + tallest
        y += tallest + _ROW_GAP
    placed = [box for row in rows for box in row]
    left = min((box.x - box.width / 2 for box in placed), default=0)
    for box in placed:
        box.x -= left
    parts = [_edge(source, box, bottoms[source], above[box]) for source, box in edges]
    parts += (
        f'<g transform="translate({box.x - box.width / 2:.0f} {box.y:.0f})">{box.svg}</g>'
        for box in boxes
    )
    width = max((box.x + box.width / 2 for box in placed), default=0)
    return Box("\n".join(parts), width, max(y - _ROW_GAP, 0))


def _rows(boxes: Sequence[Box]) -> tuple[list[list[Box]], list[tuple[Box, Box]]]:
    """An edge crosses a row in an empty box, which all edges from one source share."""
    depth: dict[Box, int] = {}
    readers = defaultdict[Box, list[Box]](list)
    for box in boxes:
        depth[box] = 1 + max((depth[source] for source in box.sources), default=-1)
        for source in box.sources:
            readers[source].append(box)
    for box in reversed(boxes):  # As late as can be, which keeps edges short.
        depth[box] = min((depth[reader] - 1 for reader in readers[box]), default=depth[box])
    rows, edges = defaultdict[int, list[Box]](list), list[tuple[Box, Box]]()
    for box in boxes:
        rows[depth[box]].append(box)
        lane = [box]
        for reader in readers[box]:
            while len(lane) < depth[reader] - depth[box]:
                rows[depth[box] + len(lane)].append(crossing := Box("", _LANE, 0))
                edges.append((lane[-1], crossing))
                lane.append(crossing)
            edges.append((lane[depth[reader] - depth[box] - 1], reader))
    return [rows[number] for number in sorted(rows)], edges


def _spread(row: list[Box], wanted: dict[Box, float]) -> None:
    """Orders a row by where the boxes' sources are, and centres it."""
    row.sort(key=lambda box: wanted.get(box, float("inf")))
    x = -(sum(box.width + _GAP for box in row) - _GAP) / 2
    for box in row:
        box.x = x + box.width / 2
        x += box.width + _GAP


def _edge(source: Box, box: Box, bottom: float, all_sources: list[Box]) -> str:
    place = sum(other.x < source.x for other in all_sources) + 1
    x = box.x + box.width * (place / (len(all_sources) + 1) - 0.5)
    middle, head = (bottom + box.y) / 2, ' class="arrow"' if box.svg else ""
    start = f"M{source.x:.0f} {source.y + source.height:.0f}V{bottom:.0f}"
    curve = f"C{source.x:.0f} {middle:.0f} {x:.0f} {middle - 6:.0f} {x:.0f} {box.y - 7:.0f}v7"
    return f'<path{head} d="{start}{curve}"/>'
