"""Ways to move about in a template's space of schedules."""

import math
import random
from collections.abc import Iterator
from itertools import combinations, product
from typing import TypeAlias

from ..schedules import Knobs, Template

Point: TypeAlias = tuple[int, ...]  # For each knob, the place of its value.


class Space:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.values = template.space()
        self.shape = [len(values) for values in self.values.values()]
        self.size = math.prod(self.shape)  # Invalid schedules included.
        self._valid: dict[Point, bool] = {}

    def knobs(self, point: Point) -> Knobs:
        return {name: self.values[name][k] for name, k in zip(self.values, point, strict=True)}

    def point(self, knobs: Knobs) -> Point:
        return tuple(values.index(knobs[name]) for name, values in self.values.items())

    def plain(self, point: Point) -> Point:
        """The one point that stands for all that give the same code."""
        unused = self.template.unused(self.knobs(point))
        return tuple(0 if name in unused else k for name, k in zip(self.values, point, strict=True))

    def valid(self, point: Point) -> bool:
        if point not in self._valid:
            self._valid[point] = self.template.valid(self.knobs(point))
        return self._valid[point]

    def everything(self) -> Iterator[Point]:
        """Valid or not."""
        return product(*map(range, self.shape))

    def anywhere(self, chance: random.Random) -> Point:
        return tuple(map(chance.randrange, self.shape))

    def neighbours(self, point: Point) -> tuple[list[Point], list[Point]]:
        """The valid points a short move of one knob away, and those where two knobs trade.

        A trade keeps the product of the two within a quarter, as a tile of another shape does.
        """
        steps = (
            _moved(point, {axis: k})
            for axis, count in enumerate(self.shape)
            for k in range(count)
            if k != point[axis] and (count <= 8 or abs(k - point[axis]) <= 2)
        )
        values = list(self.values.values())
        trades = (
            _moved(point, {a: i, b: j})
            for a, b in combinations(range(len(point)), 2)
            if (area := values[a][point[a]] * values[b][point[b]]) > 0
            for i, j in product(range(self.shape[a]), range(self.shape[b]))
            if i != point[a]
            and j != point[b]
            and 0.75 <= values[a][i] * values[b][j] / area <= 1.25
        )
        return list(filter(self.valid, steps)), list(filter(self.valid, trades))

    def mutated(self, point: Point, chance: random.Random) -> Point:
        """Moves one or two knobs, most often by one place. The result may be invalid."""
        free = [axis for axis, count in enumerate(self.shape) if count > 1]
        moves = {}
        for axis in chance.sample(free, min(len(free), chance.choice((1, 2)))):
            others = [k for k in range(self.shape[axis]) if k != point[axis]]
            (moves[axis],) = chance.choices(others, [1 / abs(k - point[axis]) for k in others])
        return _moved(point, moves)


def _moved(point: Point, moves: dict[int, int]) -> Point:
    return tuple(moves.get(axis, k) for axis, k in enumerate(point))
