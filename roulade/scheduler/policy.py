"""Which task gets the next round: a pure function of the tasks' histories.

The gradient policy is Ansor's (Zheng et al., OSDI 2020), with three changes. Gain is counted per
second of tuning and not per round. No task is expected to beat the machine's limit. And the hope
of matching a similar task fades with each round that does not bring it nearer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from roulade_runtime.report import duration

_BACKWARD = 0.2  # The share of the estimate that comes from the latest rounds.
_WINDOW = 3  # Those rounds.
_HOPE = 0.5  # The share of the way to the limit that a first round is expected to go.
_SIMILAR = 2.0  # A task should come within this factor of the best FLOP/s in its family.
_LEAST_ROOM = 0.05  # The share of its latency that even a task at the limit might lose.
_UNTRIED_ROOM = 0.4  # The same before its first round, since the limit is only a measurement.
_PAST_LIMIT = 1.25  # A task this far past its limit, such as a lookup, does less than it counts.
PATIENCE = 8  # Rounds without a gain.


@dataclass
class History:
    """All that is known of one task's tuning."""

    name: str
    key: str
    family: str  # Equal for similar tasks.
    weight: int
    flops: int
    latency: float | None = None  # Of the best schedule.
    floor: float = 0.0  # The latency at the machine's limit.
    # Of the best schedule over the default: at the start, and after each round.
    speedups: list[float] = field(default_factory=lambda: [1.0])
    earlier_rounds: int = 0  # Of other runs.
    trial_seconds: float = 0.25  # What a trial is expected to cost.
    trials: int = 0
    failures: int = 0
    seconds: float = 0.0  # Of all its rounds.
    closed: str | None = None  # Why it can have no more rounds.

    @property
    def rounds(self) -> int:
        return len(self.speedups) - 1

    @property
    def stale_rounds(self) -> int:
        return self.rounds - self.speedups.index(self.speedups[-1])

    @property
    def total(self) -> float:
        """Its part of one inference, in seconds."""
        return self.weight * (self.latency or 0.0)

    @property
    def efficiency(self) -> float | None:
        """Its speed as a share of the machine's limit, if that is known."""
        share = self.floor / self.latency if self.latency else 0.0
        return share if 0 < share <= _PAST_LIMIT else None


class Pick(NamedTuple):
    task: int  # A place among the histories.
    reason: str


def choose(histories: Sequence[History], policy: str, early_stop: bool) -> Pick | None:
    """The task for the next round, or None if every one is finished."""
    live = [k for k, history in enumerate(histories) if not finished(history, early_stop)]
    if not live:
        return None
    if policy == "round-robin":
        return Pick(min(live, key=lambda k: histories[k].rounds), "its turn")
    speeds: dict[str, float] = {}
    for history in histories:
        speed = history.flops / history.latency if history.latency else 0.0
        speeds[history.family] = max(speed, speeds.get(history.family, 0.0))
    gains = {k: expected_gain(histories[k], speeds[histories[k].family]) for k in live}
    best = max(live, key=lambda k: gains[k][0] / histories[k].trial_seconds)
    gain, why = gains[best]
    cost = histories[best].trial_seconds
    return Pick(best, f"{why}: expected to gain {duration(gain)}, at {cost:.2f} s a trial")


def finished(history: History, early_stop: bool) -> str | None:
    """Why a task gets no more rounds, if it does not."""
    if history.closed or history.latency is None:
        return history.closed or "not measured"
    # The limit is a measurement too, and could be low. It orders the tasks, and stops none.
    stale = early_stop and history.stale_rounds >= PATIENCE
    return f"no gain in {PATIENCE} rounds" if stale else None


def expected_gain(history: History, family_speed: float) -> tuple[float, str]:
    """The seconds that one more round should take off an inference, and the main reason why."""
    latency, speedups = history.latency or 0.0, history.speedups
    least = _LEAST_ROOM if history.rounds + history.earlier_rounds else _UNTRIED_ROOM
    room = latency * max(least, 1 - (history.efficiency or 0.0))
    before = speedups[max(0, history.rounds - _WINDOW)]
    backward = _BACKWARD * latency * (speedups[-1] / before - 1) / _WINDOW
    untried = _HOPE * room / (1 + history.rounds + history.earlier_rounds)
    behind = latency - _SIMILAR * history.flops / family_speed if history.flops else 0.0
    similar = min(room, behind) / (1 + history.stale_rounds + history.earlier_rounds)
    forward = (1 - _BACKWARD) * max(untried, similar)
    if backward > forward:
        why = "it is improving"
    else:
        why = "a similar task is faster" if similar > untried else "it has room to improve"
    return history.weight * (backward + forward), why
