"""Holds a run of tuning to the model as a whole.

Alone, a kernel finds its operands elsewhere than in the model, and leaves its results where it
likes. So latencies come from a profile of the untuned model, and the schedules that won alone must
win again together.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..errors import RouladeError
from ..schedules import Knobs
from .inference import Inference
from .measuring import MARGIN, PairedTimes
from .progress import total_gain, total_latency
from .records import Store
from .task_tuner import TaskTuner
from .tuning import Budget
from .workload import Workload

# Builds the models with the best schedules in a store, or else with their kernels' defaults. It
# takes other knobs for some groups of loops, by key. It gives nothing if they cannot be timed here.
Rebuild: TypeAlias = Callable[[Store | None, Mapping[str, Knobs]], Sequence[Inference]]

_PROFILE_SECONDS = 0.3
_SHARE = 0.05  # Of the budget, at most, for each of the profile and the confirmation.
_PAIRS = 3, 21  # The fewest and the most.
_KERNEL_SECONDS = 0.25  # To build one.
_TOLERANCE = 1.1  # An estimate within this factor stands.

log = logging.getLogger("roulade.tuning")


class WholeModel:
    def __init__(
        self, rebuild: Rebuild, tuners: Sequence[TaskTuner], store: Store, budget: Budget
    ) -> None:
        self._rebuild, self._tuners, self._store, self._budget = rebuild, tuners, store, budget
        self._histories = [tuner.history for tuner in tuners]
        self._seconds = min(_PROFILE_SECONDS, _SHARE * budget.seconds / 2)
        start = time.monotonic()
        self._untuned = self._built(None) if budget.left else None
        # The build cache may have had this library, but has no other.
        self._building = max(time.monotonic() - start, _KERNEL_SECONDS * (2 + len(tuners)))

    @property
    def trial_seconds(self) -> float | None:
        """About what it takes to build the model and time it against another, if that can be."""
        if self._untuned is None:
            return None
        return self._building + _PAIRS[1] / 2 * self._untuned.pair_seconds

    @property
    def reserve(self) -> float:
        """The seconds to keep for `confirm`."""
        return self._pairs * self._untuned.pair_seconds if self._untuned else 0.0

    def calibrate(self) -> None:
        """Gives each task that runs its share of the untuned model's latency, less what it won."""
        if self._untuned is None:
            return
        kernels = self._untuned.kernels(self._seconds)
        profiled = sum(seconds * runs for seconds, runs in kernels.values())
        scale = self._untuned.latency(self._seconds) / profiled if profiled else 1.0
        found = {
            tuner: kernels[tuner.task.key][0] * scale / tuner.history.speedups[-1]
            for tuner in self._tuners
            if kernels.get(tuner.task.key, (0,))[0]
        }
        estimate = sum(tuner.history.total for tuner in found)
        measured = sum(tuner.history.weight * latency for tuner, latency in found.items())
        if not (all(tuner.history.latency for tuner in found) and _close(estimate, measured)):
            for tuner, latency in found.items():
                tuner.calibrate(latency)

    def confirm(self) -> str:
        """Drops the schedules that make the model slower. Returns what there is to say."""
        changed = [tuner for tuner in self._tuners if tuner.history.speedups[-1] > 1]
        if self._untuned is None or not changed or self._budget.interrupted:
            return ""
        dropped = 0
        for last_chance in False, True:
            if (tuned := self._built(self._store)) is None:
                return ""
            result = tuned.against(self._untuned, self._pairs)
            if not is_slower(result):
                self._correct(result.speedup)
                break
            harmful = changed if last_chance else self._slower(tuned, changed) or changed
            for tuner in harmful:
                tuner.revert(result.speedup)
            dropped, changed = dropped + len(harmful), [t for t in changed if t not in harmful]
            if not changed:
                return f"the model as a whole was slower, so {dropped} schedule(s) are dropped"
        without = f", without {dropped} schedule(s) that made it slower" * bool(dropped)
        return f"as a whole the model is {result.speedup:.2f}x as fast as untuned{without}"

    @property
    def _pairs(self) -> int:
        assert self._untuned
        affordable = min(_SHARE * self._budget.seconds / self._untuned.pair_seconds, _PAIRS[1])
        return max(_PAIRS[0], int(affordable))

    def _built(self, store: Store | None) -> Workload | None:
        with self._budget.paused():
            try:
                inferences = self._rebuild(store, {})
                return Workload(inferences) if inferences else None
            except RouladeError as error:
                log.warning("tuning each kernel alone, as the model cannot be timed: %s", error)
                return None

    def _slower(self, tuned: Workload, tuners: Sequence[TaskTuner]) -> list[TaskTuner]:
        """Those whose kernels take longer in the tuned model."""
        assert self._untuned
        old, new = (side.kernels(self._seconds) for side in (self._untuned, tuned))
        return [t for t in tuners if new.get(t.task.key, (0,)) > old.get(t.task.key, (0,))]

    def _correct(self, speedup: float) -> None:
        """Scales the estimate to the gain of the whole, if the tasks' gains promised another."""
        promised = total_gain(self._histories)
        if total_latency(self._histories) and not _close(promised, speedup):
            for tuner in self._tuners:
                if tuner.history.latency:
                    tuner.calibrate(tuner.history.latency * promised / speedup)


def is_slower(result: PairedTimes) -> bool:
    """By the margin, and in two pairs of three. A doubt is enough to stay with the defaults."""
    lost = sum(ratio < 1 for ratio in result.ratios)
    return result.speedup * MARGIN < 1 and 3 * lost >= 2 * len(result.ratios)


def _close(a: float, b: float) -> bool:
    return max(a, b) <= _TOLERANCE * min(a, b)
