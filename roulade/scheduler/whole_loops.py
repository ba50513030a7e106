"""The last stage of tuning: groups of loops, each as one task.

What a group's schedule gains lies between its kernels, in which core's cache holds what and in who
waits for whom. So a trial builds the model, with its best kernels, and times it as its user would.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roulade_runtime.report import printable

from ..errors import RouladeError
from ..schedules import Knobs, Wavefront
from .bench import Bench
from .confirming import Rebuild
from .inference import Inference
from .measuring import MARGIN, PairedTimes, is_crowded
from .operands import first_difference
from .policy import History
from .records import Record, Store, best_of, family_of, new_record
from .task_tuner import TaskTuner
from .workers import Failure
from .workload import Workload

_LEAST_SHARE = 0.1  # Of the model's latency. The gain of a smaller group is lost in its noise.
_TRIALS_EACH = 8  # What time is kept for.
_TRIAL_SHARE = 8  # Groups get one trial for so many that the kernels may have.
_QUICK_PAIRS, _FULL_PAIRS = 3, 18
_SPINNING_SECONDS = 0.1  # After a call, OpenMP's threads keep their cores for less than this.
_RETRY = 0.9  # A schedule that an earlier run found within this of the best is tried again.

log = logging.getLogger("roulade.tuning")


class _Built(NamedTuple):
    workload: Workload
    outputs: list[np.ndarray]  # Of its first call.


class GroupTuner:
    """One group: the incumbent, and the schedules that are yet to challenge it."""

    def __init__(self, template: Wavefront, store: Store, tuners: Sequence[TaskTuner]) -> None:
        self.template, self._store, group = template, store, template.group
        keys = {task.key for task in group.runs}
        self.kernels = [tuner for tuner in tuners if tuner.task.key in keys]
        self.history = History(group.name, group.key, family_of(group), 0, group.flops)
        records, self.best = store.of(template), template.default()
        if best := best_of(records):
            self.best, self.history.speedups = best.knobs, [best.speedup or 1.0]
        limit = _RETRY * self.history.speedups[-1]
        losers = [r.knobs for r in records if r.speedup and r.speedup < limit]
        self._tried = [self.best, *(x for x in losers if x != template.default())]

    @property
    def seconds(self) -> float:
        """Of its kernels in one inference."""
        return sum(tuner.history.total for tuner in self.kernels)

    def challengers(self) -> list[Knobs]:
        return [x for x in self.template.challengers(self.best) if x not in self._tried]

    def note(self, knobs: Knobs, result: PairedTimes | Failure) -> Record:
        """Stores a trial's outcome."""
        history, template = self.history, self.template
        self._tried.append(knobs)
        history.trials += 1
        if isinstance(result, Failure):
            history.failures += 1
            log.warning("a schedule of %s failed: %s", history.name, printable(str(result)))
            records = [new_record(template, knobs, error=str(result))]
        else:
            records = self._records(knobs, result)
        self._store.add(template.group, records)
        return records[-1]

    def _records(self, knobs: Knobs, result: PairedTimes) -> list[Record]:
        """Only the best is confirmed. The challenger's record comes last."""
        history, default = self.history, self.template.default()
        latency, before = float(np.median(result.incumbent)), history.speedups[-1]
        if result.won and knobs == default:
            before = 1 / result.speedup
        old = new_record(self.template, self.best, latency=latency, speedup=before)
        new = replace(
            old, knobs=knobs, latency=latency / result.speedup, speedup=before * result.speedup
        )
        best = new if result.won else old
        assert best.speedup
        self.best, history.latency = best.knobs, best.latency
        history.speedups.append(best.speedup)
        return [replace(record, confirmed=record is best) for record in (old, new)]

    def credit(self, saved: float) -> None:
        """Takes the seconds that a winner saves off the latencies of the group's kernels."""
        factor = max(1 - saved / self.seconds, 1 / (2 * self.template.target.threads))
        for tuner in self.kernels:
            if tuner.history.latency:
                tuner.calibrate(tuner.history.latency * factor)


class WholeLoops:
    def __init__(
        self,
        templates: Sequence[Wavefront],
        rebuild: Rebuild,
        tuners: Sequence[TaskTuner],
        store: Store,
        bench: Bench,
        trial_seconds: float,
    ) -> None:
        """The tuners have their latencies. `trial_seconds` is a guess, until one has been made."""
        self._rebuild, self._tuners, self._store, self._bench = rebuild, tuners, store, bench
        self._trial_seconds, self._trials = trial_seconds, bench.budget.trials / _TRIAL_SHARE
        groups = (GroupTuner(template, store, tuners) for template in templates)
        least = _LEAST_SHARE * self._total
        self.groups = [group for group in groups if group.seconds > least]
        self.groups.sort(key=lambda group: -group.seconds)

    @property
    def _total(self) -> float:
        return sum(tuner.history.total for tuner in self._tuners)

    @property
    def reserve(self) -> float:
        """The seconds to keep for `tune`."""
        if self._trial_seconds > self._bench.budget.seconds / 4:
            return 0.0
        wanted = sum(min(len(group.challengers()), _TRIALS_EACH) for group in self.groups)
        return min(wanted, self._trials) * self._trial_seconds

    def tune(self, show: Callable[[History, Record], None]) -> None:
        """The groups take turns, a trial at a time. `show` gets each trial."""
        budget, incumbent = self._bench.budget, None
        while self._trials >= 1 and budget.left > self._trial_seconds / 2:
            waiting = [group for group in self.groups if group.challengers()]
            if not waiting:
                return
            if incumbent is None:
                with budget.paused():
                    incumbent = self._built({})
            if isinstance(incumbent, Failure):
                log.warning("not tuning loops as a whole: %s", printable(str(incumbent)))
                return
            group, start = min(waiting, key=lambda x: x.history.trials), budget.elapsed
            with self._bench.doing("whole loops"):
                incumbent, record = self._try(group, group.challengers()[0], incumbent)
            self._trials, self._trial_seconds = self._trials - 1, budget.elapsed - start
            if record is None:
                log.warning("other programs are using the cores: not tuning loops as a whole")
                return
            show(group.history, record)

    def _try(
        self, group: GroupTuner, knobs: Knobs, incumbent: _Built
    ) -> tuple[_Built, Record | None]:
        """Gives the better of the two, and a record unless the timing says nothing."""
        built = self._built({group.history.key: knobs})
        if isinstance(built, Failure):
            return incumbent, group.note(knobs, built)
        if wrong := first_difference(incumbent.outputs, built.outputs):
            return incumbent, group.note(knobs, Failure(wrong))
        result = built.workload.against(incumbent.workload, _QUICK_PAIRS)
        if result.speedup >= MARGIN:
            result = built.workload.against(incumbent.workload, _FULL_PAIRS)
        if self._is_crowded(group):
            return incumbent, None
        if result.won:
            group.credit(self._total * (1 - 1 / result.speedup))
        return built if result.won else incumbent, group.note(knobs, result)

    def _is_crowded(self, group: GroupTuner) -> bool:
        threads = group.template.target.threads
        time.sleep(_SPINNING_SECONDS)
        return threads > 1 and self._bench.pool.map(is_crowded, [threads]) == [True]

    def _built(self, changes: Mapping[str, Knobs]) -> _Built | Failure:
        try:
            inferences = self._rebuild(self._store, changes)
            outputs = [x for inference in inferences for x in _first_outputs(inference)]
            return _Built(Workload(inferences), outputs)
        except RouladeError as error:
            return Failure(str(error))


def _first_outputs(inference: Inference) -> list[np.ndarray]:
    inference.model.seed(0)
    return [np.array(x) for x in inference.model.run(inference.feeds).values()]
