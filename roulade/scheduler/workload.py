"""Times built models, as their users call them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

from roulade_runtime.model import Model

from ..errors import RouladeError
from .inference import Inference
from .measuring import PairedTimes

_SAMPLE_SECONDS = 0.02
_T = TypeVar("_T")


class Workload:
    """One call of each of some models. Making it raises `RouladeError` if one refuses its feeds."""

    def __init__(self, inferences: Sequence[Inference]) -> None:
        self._inferences = inferences
        self._time(1)
        self.seconds = self._time(1)  # Roughly.

    def latency(self, seconds: float) -> float:
        """Takes about so many `seconds` to find."""
        calls = self._calls_in(_SAMPLE_SECONDS)
        return median(self._time(calls) for _ in range(max(1, self._calls_in(seconds) // calls)))

    def kernels(self, seconds: float) -> dict[str, tuple[float, int]]:
        """For the key of each task that runs: the seconds of one run, and the number of runs."""
        samples, runs = defaultdict[str, list[float]](list), Counter[str]()
        end = time.monotonic() + seconds
        while not samples or time.monotonic() < end:
            totals, runs = defaultdict[str, float](float), Counter()
            for each in self._inferences:
                for kernel in _from_any_state(each, lambda model, x: model.profile_feeds(x)):
                    totals[kernel.task] += kernel.seconds
                    runs[kernel.task] += kernel.calls
            for key, total in totals.items():
                samples[key] += [total / runs[key]] if runs[key] else []
        return {key: (median(samples[key]), count) for key, count in runs.items() if count}

    def against(self, incumbent: "Workload", pairs: int) -> PairedTimes:
        """The two take turns, from the same state."""
        for each in (*self._inferences, *incumbent._inferences):
            each.model.reset()
        calls = incumbent._calls_in(_SAMPLE_SECONDS)
        samples: dict[Workload, list[float]] = {incumbent: [], self: []}
        for pair in range(pairs):
            for side in (incumbent, self) if pair % 2 else (self, incumbent):
                side._time(1)  # Its weights come back into the cache.
                samples[side].append(side._time(calls))
        return PairedTimes(samples[incumbent], samples[self])

    @property
    def pair_seconds(self) -> float:
        """What one pair of `against` takes."""
        return 2 * (self.seconds + max(self.seconds, _SAMPLE_SECONDS))

    def _calls_in(self, seconds: float) -> int:
        return max(1, int(seconds / self.seconds))

    def _time(self, calls: int) -> float:
        total = 0.0
        for each in self._inferences:
            total += median(_from_any_state(each, _timed) for _ in range(calls))
        return total


def _timed(model: Model, feeds: Mapping[str, Any]) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def _from_any_state(inference: Inference, call: Callable[[Model, Mapping[str, Any]], _T]) -> _T:
    """A cache of fixed length is full after so many calls."""
    try:
        return call(inference.model, inference.feeds)
    except RouladeError:
        inference.model.reset()
        for earlier in inference.before:
            earlier.model.run(earlier.feeds)
        return call(inference.model, inference.feeds)
