"""Proposes the schedules that a task's next round measures."""

import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest

from ..schedules import Knobs, Template
from .evolution import CostModel, Evolution
from .space import Point, Space

_TINY = 16  # Schedules. So few are all measured, with no model to choose among them.
_BORROWED = 2  # The most in one round.
_DRAWS = 2000  # The most random points that are drawn in search of a valid one.
_LISTED = 20_000  # The largest space that is gone through to its end.


class Search:
    def __init__(self, template: Template, costs: CostModel, seed: int) -> None:
        self._space, self._costs = Space(template), costs
        self._chance = random.Random(f"{seed} {template.task.key}")
        self._evolution: Evolution | None = None
        self._seen: set[Point] = set()
        self._unlearnt: dict[Point, float | None] = {}

    def observe(self, knobs: Knobs, speedup: float | None) -> None:
        """`speedup` is over the default, and None for a failure."""
        self._seen.add(point := self._space.plain(self._space.point(knobs)))
        self._unlearnt[point] = speedup

    def train(self) -> None:
        """Tells the shared cost model what has been observed."""
        if self._space.size > _TINY and self._unlearnt:
            self._evolution = self._evolution or Evolution(self._space, self._costs, self._chance)
            self._evolution.learn(self._unlearnt)
            self._unlearnt = {}

    def propose(self, count: int, best: Knobs, borrowed: Iterable[Knobs]) -> list[Knobs]:
        """Up to `count` valid schedules that have not been observed."""
        space, chosen = self._space, dict[Point, None]()

        def fresh(points: Iterable[Point]) -> Iterator[Point]:
            plain = map(space.plain, points)
            return (p for p in plain if p not in self._seen and p not in chosen and space.valid(p))

        sources: list[Iterable[Point]] = [
            islice(fresh(map(space.point, borrowed)), _BORROWED),
            map(space.point, space.template.seeds()),
        ]
        if self._evolution is not None:
            steps, trades = (list(fresh(near)) for near in space.neighbours(space.point(best)))
            for near in steps, trades:
                self._chance.shuffle(near)  # The model's ties are many at first.
            steps, trades = self._evolution.ranked(steps), self._evolution.ranked(trades)
            evolved = fresh(self._evolution.evolve(len(self._seen) + 2 * count))
            # A model that is sure of itself is never corrected, so one in six ignores it.
            stepping, unranked = fresh(steps), fresh(self._chance.sample(steps, len(steps)))
            interleaved = zip_longest(stepping, evolved, fresh(trades), stepping, evolved, unranked)
            sources.append(point for group in interleaved for point in group if point is not None)
            sources.append(space.anywhere(self._chance) for _ in range(_DRAWS))
        if space.size <= _LISTED:
            sources.append(space.everything())
        for point in islice(fresh(chain(*sources)), count):
            chosen[point] = None
        return [space.knobs(point) for point in chosen]
