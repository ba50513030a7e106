"""A run of tuning: measures the defaults, then gives rounds to tasks until the budget ends."""

import os
from collections.abc import Sequence

from ..schedules import Template, Wavefront
from .bench import Bench, open_bench
from .candidates import Candidate
from .confirming import Rebuild, WholeModel
from .evolution import CostModel
from .limits import Limits, footprint, require_device
from .logbook import Logbook
from .policy import History, Pick, choose
from .progress import Progress
from .records import Record, Store
from .task_tuner import ROUND_TRIALS, TaskTuner
from .tuning import Budget, Tuning
from .whole_loops import WholeLoops
from .workers import Worker


def tune(
    templates: Sequence[Template],
    tuning: Tuning,
    budget: Budget,
    cache_dir: str | os.PathLike[str] | None,
    rebuild: Rebuild,
    groups: Sequence[Wavefront],
) -> tuple[Store, dict[str, int]]:
    """Returns the records, and the trials that each task has had, by its key."""
    target, tasks = templates[0].target, [template.task for template in templates]
    logbook = Logbook(tuning, budget)
    with open_bench(target, budget, tuning.rpc) as bench:
        if target.device:
            require_device(bench)
        store = Store(cache_dir, target, bench.cpu)
        tuners = [
            TaskTuner(template, bench, store, footprint(template.task, tasks), tuning.seed)
            for template in templates
        ]
        histories = [tuner.history for tuner in tuners]
        with Progress(histories, tuning, budget) as progress:
            whole = WholeModel(rebuild, tuners, store, budget)
            whole.calibrate()
            seconds = whole.trial_seconds or 0.0  # None if the model cannot be timed.
            loops = WholeLoops(groups if seconds else (), rebuild, tuners, store, bench, seconds)
            run = _Run(tuners, bench, tuning, progress, logbook)
            with budget.holding_back(whole.reserve), budget.holding_back(loops.reserve):
                ending = run.until_done()
            ending = "; ".join(filter(None, (ending, whole.confirm())))
            loops.tune(run.show_group)
            progress.finish(ending)
        logbook.finish(histories, ending, bench.seconds)
    histories += (group.history for group in loops.groups)
    return store, {history.key: history.trials for history in histories}


class _Run:
    def __init__(
        self,
        tuners: Sequence[TaskTuner],
        bench: Bench,
        tuning: Tuning,
        progress: Progress,
        logbook: Logbook,
    ) -> None:
        self.tuners, self.bench, self.tuning = tuners, bench, tuning
        self.progress, self.logbook, self.budget = progress, logbook, bench.budget
        self.histories = [tuner.history for tuner in tuners]
        self.costs = CostModel([tuner.template for tuner in tuners], tuning.seed)

    def until_done(self) -> str:
        """Returns why it ended."""
        self._measure_defaults()
        for tuner in self.tuners:
            if self.budget.left:
                tuner.catch_up()
                self.progress.refresh()
        self.logbook.start(self.histories)
        if not self._ending() and not self.bench.target.device:  # A GPU's limits stay unknown.
            limits = Limits(self.bench)
            for tuner in self.tuners:
                tuner.history.floor = limits.floor(tuner.template, tuner.footprint)
        while not (ending := self._ending()):
            pick = choose(self.histories, self.tuning.policy, self.tuning.early_stop)
            if pick is None:
                return "no task has anything left to win"
            self._round(pick)
        return ending

    def show_group(self, history: History, record: Record) -> None:
        """A trial of a group of loops is a round. Its kernels have its weight in the total."""
        pick = Pick(len(self.histories), "loops as a whole")
        self.logbook.round([*self.histories, history], pick, [record], {})
        self.progress.round(history)

    def _ending(self) -> str | None:
        if self.budget.interrupted:
            return "interrupted, so keeping the best so far"
        if not self.bench.pool.workers:
            return "every RPC server is lost, so keeping the best so far"
        if self.budget.spent >= self.budget.trials:
            return "the trials are spent"
        return None if self.budget.left else "the time is up"

    def _measure_defaults(self) -> None:
        """Of the tasks that have no latency yet. The largest go first, in case time runs out."""
        waiting = [tuner for tuner in self.tuners if tuner.history.latency is None]
        waiting.sort(key=lambda x: -x.task.weight * (x.task.flops + 4 * x.task.nbytes))
        batch = max(2, len(self.bench.pool.workers), len(os.sched_getaffinity(0)))
        for first in range(0, len(waiting), batch):
            self._start(waiting[first : first + batch])
            self.progress.refresh()

    def _start(self, tuners: Sequence[TaskTuner]) -> None:
        built = self.bench.build([tuner.recipe(tuner.template.default()) for tuner in tuners])

        def sample(worker: Worker, default: Candidate) -> list[float]:
            return tuners[built.index(default)].sample_default(worker, default)

        results = self.bench.run(sample, built)
        for tuner, default, samples in zip(tuners, built, results, strict=True):
            tuner.start(default, samples)

    def _round(self, pick: Pick) -> None:
        tuner, budget = self.tuners[pick.task], self.budget
        history, start, before = tuner.history, budget.elapsed, dict(self.bench.seconds)
        affordable = max(1.0, budget.left / history.trial_seconds)
        size = max(ROUND_TRIALS, 2 * len(self.bench.pool.workers))
        records = tuner.run_round(
            int(min(size, affordable, budget.trials - budget.spent)), self.costs
        )
        budget.spent += len(records)
        history.seconds += budget.elapsed - start
        if records:
            seconds = {name: s - before.get(name, 0.0) for name, s in self.bench.seconds.items()}
            self.logbook.round(self.histories, pick, records, seconds)
            self.progress.round(history)
