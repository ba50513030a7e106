"""One task's tuning: the incumbent, which is the best schedule so far, and its challengers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

from roulade_runtime.report import printable

from ..schedules import Knobs, Template, Trace
from ..schedules.cpu.rows import Rows
from ..schedules.traced import Declined, Traced
from .bench import Bench
from .candidates import KERNEL, Candidate, Recipe
from .division import Effort, next_search
from .evolution import CostModel
from .measuring import MARGIN, PairedTimes, paired_timing, quick_timing, sample
from .operands import Operands
from .policy import History
from .records import METASCHEDULE, TEMPLATE, Record, Store, best_of, family_of, new_record
from .search import Search
from .stress import stress
from .traces import TraceSearch
from .transfer import borrowed, starting_points
from .workers import Failure, Worker

ROUND_TRIALS = 8

_PAIRED_TIMINGS = 2  # The most in one round.
_RETRY = 1.1  # A schedule that an earlier run found this much faster may be tried again.
_FAILURES_IN_A_ROW = 8
_PROPOSING_SECONDS = 0.05  # A trial's share of the search, which is much the same for all tasks.
# A template for one kind of task is hard to beat, so there MetaSchedule waits until it stalls.
_PROMISE = 0.6

log = logging.getLogger("roulade.tuning")


class TaskTuner:
    def __init__(
        self, template: Template, bench: Bench, store: Store, footprint: int, seed: int
    ) -> None:
        self.template, self.task, self.footprint = template, template.task, footprint
        self._bench, self._store, self._seed = bench, store, seed
        self._operands = Operands(self.task, bench.folder, seed)
        self._traced = Traced(template)
        self._expected = b""  # The default's outputs.
        self._incumbent: Candidate | None = None  # Not built until it is needed.
        self._searches: dict[str, Search | TraceSearch] = {}
        promise = 1.0 if type(template) is Rows else _PROMISE
        self._efforts = {TEMPLATE: Effort(), METASCHEDULE: Effort(promise)}
        self._failures_in_a_row = dict.fromkeys(self._efforts, 0)
        self._blank = new_record(template, template.default())
        store.migrate(template)
        task, records = self.task, store.of(template)
        self.history = History(task.name, task.key, family_of(task), task.weight, task.flops)
        self.history.earlier_rounds = len(records) // ROUND_TRIALS
        if best := best_of(records):
            self.history.latency, self.history.speedups = best.latency, [best.speedup or 1.0]
        if not task.weight:
            self.history.closed = "it never runs"

    def recipe(self, knobs: Knobs) -> Recipe:
        def make() -> tuple[Any, Candidate]:
            task, threads = self.task, self.template.target.threads
            sizes = [task.sizes[symbol] for symbol in task.symbols]
            conditions = sizes, threads, task.looped, self.footprint
            template = self._traced if isinstance(knobs, Trace) else self.template
            candidate = Candidate(knobs, self._operands.of(template, knobs), *conditions)
            return template.build(knobs, KERNEL), candidate

        return make

    def sample_default(self, worker: Worker, default: Candidate) -> list[float]:
        timeout = 5 + self.task.flops / 1e8 + self.task.nbytes / 1e7  # At a crawl.
        samples, self._expected = sample(worker, default, timeout)
        return samples

    def start(
        self, default: Candidate | Failure | None, samples: list[float] | Failure | None
    ) -> None:
        """Makes the default the incumbent, given what `sample_default` has found."""
        if isinstance(samples, Failure):  # Once more: it may have been the worker that failed.
            (default,) = self._bench.build([self.recipe(self._blank.default)])
            (samples,) = self._bench.run(self.sample_default, [default])
        if isinstance(samples, Failure):
            self._set_aside(f"its default schedule failed: {samples}")
        elif samples and isinstance(default, Candidate):
            self._incumbent = default
            self.history.trial_seconds = default.seconds + _PROPOSING_SECONDS
            self.history.latency, self.history.speedups = median(samples), [1.0]
            self._store.add(self.task, [self._incumbent_record()])

    def catch_up(self) -> None:
        """Measures what an earlier version has found: for another default, or for other code."""
        best, history = best_of(self._store.of(self.template)), self.history
        points = starting_points(self.template, self._store)
        if best is None or history.closed or not (points or best.default != self._blank.default):
            return
        if self._incumbent is None:
            self._take_up_best()
        if self._incumbent and points:
            self._try(points)
            del history.speedups[:-1]  # It was no round.

    def run_round(self, count: int, costs: CostModel) -> list[Record]:
        """One round of at most `count` trials, from one of the searches. Returns their records."""
        history, budget = self.history, self._bench.budget
        if self._incumbent is None:
            self._resume()
        if self._incumbent is None or history.closed:
            return []
        while name := next_search(self._efforts, history.speedups[-1]):
            start, effort = budget.elapsed, self._efforts[name]
            if proposals := self._proposals(name, count, costs):
                break
            effort.closed = True
        else:
            history.closed = "no schedule is left to try"
            return []
        records = self._try(proposals)
        effort.add(max((r.speedup or 0.0 for r in records), default=0.0), budget.elapsed - start)
        history.trials += len(records)
        history.failures += sum(record.error is not None for record in records)
        failures = self._failures_in_a_row
        for record in records:
            self._searches[name].observe(record.knobs, record.speedup)
            failures[name] = failures[name] + 1 if record.error else 0
        if failures[name] >= _FAILURES_IN_A_ROW:
            effort.closed = True
            if name == TEMPLATE:  # Its schedules all work, so it is the task or the machine.
                self._set_aside(f"{failures[name]} trials in a row failed: {records[-1].error}")
        return records

    def _proposals(self, name: str, count: int, costs: CostModel) -> list[Knobs]:
        assert self._incumbent
        try:
            with self._bench.doing("training"):
                search = self._search(name, costs)
                search.train()
            with self._bench.doing("proposing"):
                if isinstance(search, TraceSearch):
                    return search.propose(count)
                own = best_of([r for r in self._store.of(self.template) if r.search == name])
                best = own.knobs if own else self._blank.default
                return search.propose(count, best, borrowed(self.template, self._store))
        except Declined as declined:
            log.debug("%s", printable(f"MetaSchedule leaves {self.task.name}: {declined}"))
            return []

    def _search(self, name: str, costs: CostModel) -> Search | TraceSearch:
        """Starts it, with what earlier runs have measured."""
        if name not in self._searches:
            search = self._searches[name] = (
                Search(self.template, costs, self._seed)
                if name == TEMPLATE
                else TraceSearch(self._traced, costs, self._seed)
            )
            # A failure, or a gain that was not confirmed, may have been the machine's doing.
            limit = _RETRY * self.history.speedups[-1]
            for record in self._store.of(self.template):
                if record.search == name and record.speedup and record.speedup < limit:
                    search.observe(record.knobs, record.speedup)
        return self._searches[name]

    def calibrate(self, latency: float) -> None:
        """Takes the best schedule's latency from elsewhere, such as its place in the model."""
        self.history.latency = latency
        self._store.add(self.task, [replace(self.best, latency=latency)])

    def revert(self, speedup: float) -> None:
        """Goes back to the default. In the model, the best schedule had this `speedup` over it."""
        history, records = self.history, self._store.of(self.template)
        assert history.latency
        history.latency, history.speedups = history.latency * history.speedups[-1], [1.0]
        lost = partial(replace, confirmed=False, speedup=min(speedup, 1.0))
        self._store.add(self.task, [lost(record) for record in records if record.confirmed])
        self._store.add(self.task, [self._default_record()])
        self._incumbent = None

    @property
    def best(self) -> Record:
        return best_of(self._store.of(self.template)) or self._default_record()

    def _default_record(self) -> Record:
        return replace(self._blank, latency=self.history.latency, speedup=1.0, confirmed=True)

    def _resume(self) -> None:
        """Builds the incumbent. Its latency stands: a schedule does not gain by a new timing."""
        before = self.best
        self._take_up_best()
        if self._incumbent and before.latency and self._incumbent.knobs == before.knobs:
            self.calibrate(before.latency)

    def _take_up_best(self) -> None:
        """Takes up the best stored schedule, unless it proves wrong or slower than the default."""
        (default,) = self._bench.build([self.recipe(self._blank.default)])
        self.start(default, *self._bench.run(self.sample_default, [default]))
        while self._incumbent and (best := best_of(self._store.of(self.template))):
            if best.knobs == self._incumbent.knobs:
                return
            stored, result = self._recheck(best.knobs)
            if isinstance(result, Failure):  # Once more, before a record is given up.
                stored, result = self._recheck(best.knobs)
            if result is None:  # Out of time, so the record stands.
                self._incumbent = None
                self.history.latency, self.history.speedups = best.latency, [best.speedup or 1.0]
            elif isinstance(result, PairedTimes) and not result.lost:
                assert isinstance(stored, Candidate)
                self._incumbent, self.history.latency = stored, median(result.challenger)
                speedup = best.speedup if best.default == self._blank.default else result.speedup
                self.history.speedups = [max(1.0, speedup or 1.0)]
                self._store.add(self.task, [self._incumbent_record()])
                return
            else:
                why = result if isinstance(result, Failure) else "it is slower than the default"
                log.warning("dropping a stored schedule of %s: %s", printable(self.task.name), why)
                self._store.add(self.task, [self._record(best.knobs, result)])

    def _recheck(self, knobs: Knobs) -> tuple[object, PairedTimes | Failure | None]:
        (stored,) = self._bench.build([self.recipe(knobs)])
        (result,) = self._bench.run(self._quick_timing, [stored])
        if isinstance(result, PairedTimes):
            (result,) = self._bench.run(self._paired_timing, [stored])
        return stored, result

    def _try(self, proposals: Sequence[Knobs]) -> list[Record]:
        bench, history, old = self._bench, self.history, self._incumbent
        built = bench.build([self.recipe(knobs) for knobs in proposals])
        results = bench.run(self._quick_timing, built)
        timed = [
            (candidate, result)
            for candidate, result in zip(built, results, strict=True)
            if isinstance(candidate, Candidate) and isinstance(result, PairedTimes)
        ]
        pairs = zip(proposals, results, strict=True)
        records = [self._record(knobs, result) for knobs, result in pairs if result is not None]
        if records:
            history.speedups.append(history.speedups[-1])
            timed.sort(key=lambda pair: -pair[1].speedup)
            for candidate, result in timed[:_PAIRED_TIMINGS]:
                if result.speedup >= MARGIN and (again := self._challenge(candidate)):
                    records = [again if r.knobs == again.knobs else r for r in records]
            self._store.add(self.task, [*records, self._incumbent_record()])
        candidates = [candidate for candidate in built if isinstance(candidate, Candidate)]
        if candidates:
            history.trial_seconds = fmean(c.seconds for c in candidates) + _PROPOSING_SECONDS
        assert old and self._incumbent
        bench.discard(old.files.union(*(c.files for c in candidates)) - self._incumbent.files)
        return records

    def _challenge(self, candidate: Candidate) -> Record | None:
        """A paired timing, whose winner is the incumbent. Gives the challenger's record, if any."""
        (result,) = self._bench.run(self._timed_and_stressed, [candidate])
        if result is None:
            return None
        record = self._record(candidate.knobs, result)
        if isinstance(result, PairedTimes) and result.unfair and not self._bench.crowded:
            self._bench.crowded = True
            log.warning(
                "other programs are using the cores: not taking schedules with fewer threads"
            )
        if isinstance(result, Failure) or not result.won:
            return record
        assert record.speedup
        self._incumbent, self.history.latency = candidate, record.latency
        self.history.speedups[-1] = record.speedup
        return replace(record, confirmed=True)

    def _quick_timing(self, worker: Worker, candidate: Candidate) -> PairedTimes:
        assert self._incumbent and self.history.latency
        latency = self.history.latency
        return quick_timing(worker, self.task, self._incumbent, candidate, latency, self._expected)

    def _paired_timing(self, worker: Worker, candidate: Candidate) -> PairedTimes:
        assert self._incumbent and self.history.latency
        return paired_timing(worker, self._incumbent, candidate, self.history.latency)

    def _timed_and_stressed(self, worker: Worker, candidate: Candidate) -> PairedTimes:
        assert self._incumbent and self.history.latency
        result = self._paired_timing(worker, candidate)
        if result.won and not self.template.target.device:
            pair = self._incumbent, candidate
            stress(worker, self.template, self._operands, *pair, self.history.latency)
        return result

    def _record(self, knobs: Knobs, result: PairedTimes | Failure) -> Record:
        """Of a schedule that was compared with the incumbent."""
        record = partial(replace, self._blank, knobs=knobs)
        if isinstance(result, Failure):
            return record(error=str(result))
        assert self.history.latency
        latency, speedup = self.history.latency, self.history.speedups[-1]
        return record(latency=latency / result.speedup, speedup=speedup * result.speedup)

    def _incumbent_record(self) -> Record:
        assert self._incumbent
        speedup = self.history.speedups[-1]
        return replace(self._default_record(), knobs=self._incumbent.knobs, speedup=speedup)

    def _set_aside(self, reason: str) -> None:
        self.history.closed = reason
        log.warning("%s", printable(f"not tuning {self.task.name}: {reason}"))
