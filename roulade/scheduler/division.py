"""Which of a task's searches gets its next round: a pure function of what each has done.

A search's gain is what it adds to the task's best, which may be the other's. One that starts far
behind adds nothing for some rounds, so it is judged by where its own curve leads.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_HOPE = 0.1  # The logarithm of the gain that a first round is expected to bring.
_WINDOW = 2  # The latest rounds, whose trend is expected to last as long again.


@dataclass
class Effort:
    """One search's rounds on one task."""

    promise: float = 1.0  # The share of the best speed that it is expected to start at.
    speedups: list[float] = field(default_factory=list)  # Of its own best, after each round.
    seconds: float = 0.0  # Of all those rounds.
    closed: bool = False  # It has nothing left to try.

    def add(self, speedup: float, seconds: float) -> None:
        self.speedups.append(max([speedup, *self.speedups[-1:]]))
        self.seconds += seconds


def next_search(efforts: Mapping[str, Effort], best: float) -> str | None:
    """The one that promises the most gain per second. `best` is the task's speedup so far."""
    paces = [x.seconds / len(x.speedups) for x in efforts.values() if x.speedups]

    def rate(name: str) -> float:
        effort = efforts[name]
        rounds = len(effort.speedups)
        seconds = effort.seconds / rounds if rounds else min(paces, default=1.0)
        return _gain(effort, best) / max(seconds, 1e-3)

    return max((name for name in efforts if not efforts[name].closed), key=rate, default=None)


def _gain(effort: Effort, best: float) -> float:
    """The logarithm of what one more round should add to the best."""
    own = effort.speedups
    if not own:
        return _HOPE * effort.promise**2
    start = min(1.0, own[0])  # A first round gains by as much as it beats the default.
    trend = own[-1] / ([start, *own][-1 - min(_WINDOW, len(own))] or 1.0)
    # Where the trend leads, as a share of the task's best. Above 1 it is a gain. Below, what is
    # left is the hope of a lucky round, which fades with the distance and with each round.
    reach = own[-1] * max(1.0, trend) / max(best, own[-1])
    return math.log(max(1.0, reach)) / _WINDOW + _HOPE * min(1.0, reach) ** 2 / (1 + len(own))
