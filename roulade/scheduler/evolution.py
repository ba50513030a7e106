"""TVM's MetaSchedule over a template's knobs: its evolutionary search, and its learned cost model.

MetaSchedule searches the traces of a schedule. Ours is of a stand-in function, and only samples one
categorical decision for each knob. The real kernel is written from the knobs, by the template.
"""

import logging
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from ..schedules import Knobs, Template
from .space import Point, Space

_POPULATION = 32
_GENERATIONS = 3
_SEED_LIMIT = (1 << 31) - 1

log = logging.getLogger("roulade.tuning.metaschedule")


class CostModel:
    """For all tasks, a model of knobs and one of traces. TVM could save them only as pickles."""

    def __init__(self, templates: Sequence[Template], seed: int) -> None:
        self.names = sorted({name for t in templates for name in _facts(t, t.default())})
        self.searches: dict[str, Evolution] = {}
        self.model = _trees(_Extractor(self.searches), seed)
        self.of_traces = _trees(ms.feature_extractor.PerStoreFeature(), seed)


def _trees(extractor: Any, seed: int) -> Any:
    return ms.cost_model.XGBModel(
        extractor=extractor,
        # More threads would still be spinning when the next candidate is timed.
        config=XGBConfig(max_depth=6, eta=0.3, seed=seed % _SEED_LIMIT, nthread=1),
        # A warm-up would draw on NumPy's global generator, which is the user's.
        num_warmup_samples=0,
        early_stopping_rounds=4,
    )


class Context:
    """MetaSchedule's state for one module: its design spaces, and what has been measured."""

    def __init__(
        self, module: Any, target: Any, generator: Any, strategy: Any, model: Any, seed: int
    ) -> None:
        # TuneContext's constructor would import TVM's tensor intrinsics, which takes a minute.
        create = tvm.get_global_func("s_tir.meta_schedule.TuneContext")
        name, seed = module["main"].attrs["task"], 1 + seed % (_SEED_LIMIT - 1)
        self._context = create(module, target, generator, strategy, name, 1, seed, _debug)
        tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(self._context)
        self.designs, self._model = self._context.generate_design_space(), model
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._context.mod)

    def learn(self, schedules: Sequence[Any], speedups: Iterable[float | None]) -> None:
        """A speedup is over the default, and None for a failure."""
        results = []
        for schedule, speedup in zip(schedules, speedups, strict=True):
            costs = [1 / speedup] if speedup else []
            results.append(ms.runner.RunnerResult(costs, None))
            if costs:
                record = ms.database.TuningRecord(schedule.trace, self._workload, costs)
                self._database.commit_tuning_record(record)
        self._model.update(self._context, _candidates(schedules), results)

    def evolve(self, count: int) -> list[Any]:
        """Up to `count` schedules, the most promising first. Some may have been measured."""
        self._context.pre_tuning(count, count, self.designs, self._database, self._model)
        try:
            return [x.sch for x in self._context.generate_measure_candidates() or []]
        finally:
            self._context.post_tuning()

    def ranking(self, schedules: Sequence[Any]) -> list[int]:
        """Their places, the most promising first."""
        if not schedules:
            return []
        scores = self._model.predict(self._context, _candidates(schedules))
        return list(np.argsort(-scores, kind="stable"))


def _candidates(schedules: Sequence[Any]) -> list[Any]:
    return [ms.MeasureCandidate(schedule, []) for schedule in schedules]


class Evolution:
    """The search for one task. It must learn of a schedule before it can propose any."""

    def __init__(self, space: Space, costs: CostModel, chance: random.Random) -> None:
        self._space, self._costs, template = space, costs, space.template
        self._default = self._row(template.default())
        self._features: dict[Point, Any] = {}
        name = template.task.key
        x = te.placeholder((1,))
        # Modules are told apart by structure, so this one carries its task's key.
        function = te.create_prim_func([x, te.compute((1,), lambda i: x[i])])
        self._module = tvm.IRModule({"main": function.with_attr("task", name)})
        generator = ms.space_generator.ScheduleFn(
            self._sample, [], [_Valid(space)], {_Mutator(space, chance): 1.0}
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_measured_ratio=0.25,
            init_min_unmeasured=_POPULATION // 4,
            max_fail_count=5,
            genetic_num_iters=_GENERATIONS,
            genetic_max_fail_count=4,
            eps_greedy=0.0,
        )
        search = generator, strategy, costs.model, chance.randrange(1, _SEED_LIMIT) - 1
        self._context = Context(self._module, template.target.tvm, *search)
        costs.searches[name] = self

    def learn(self, speedups: dict[Point, float | None]) -> None:
        self._context.learn(self._schedules(list(speedups)), speedups.values())

    def evolve(self, count: int) -> list[Point]:
        return [_point(schedule.trace) for schedule in self._context.evolve(count)]

    def ranked(self, points: list[Point]) -> list[Point]:
        """The most promising first."""
        return [points[k] for k in self._context.ranking(self._schedules(points))]

    def features(self, point: Point) -> Any:
        """Its facts, and how they differ from the default's, which carries over between tasks."""
        if point not in self._features:
            row = self._row(self._space.knobs(point))
            self._features[point] = tvm.runtime.tensor(np.hstack([row, row - self._default]))
        return self._features[point]

    def _row(self, knobs: Knobs) -> np.ndarray:
        facts = _facts(self._space.template, knobs)
        return np.arcsinh([[float(facts.get(name, math.nan)) for name in self._costs.names]])

    def _sample(self, schedule: Any, point: Point | None = None) -> None:
        root = schedule.get_sblock("root")
        for axis, count in enumerate(self._space.shape):
            decision = None if point is None else point[axis]
            place = schedule.sample_categorical(list(range(count)), [1 / count] * count, decision)
            schedule.annotate(root, f"knob{axis}", place)  # Or all would look the same.

    def _schedules(self, points: list[Point]) -> list[Any]:
        schedules = [Schedule(self._module, seed=1) for _ in points]
        for schedule, point in zip(schedules, points, strict=True):
            self._sample(schedule, point)
        return schedules


def _facts(template: Template, knobs: Knobs) -> dict[str, float]:
    named = {f"knob {name}": value for name, value in knobs.items()}
    return {**named, **template.features(knobs), "looped": template.task.looped}


def _decisions(trace: Any) -> list[Any]:
    decisions = trace.decisions
    return [instruction for instruction in trace.insts if instruction in decisions]


def _point(trace: Any) -> Point:
    decisions = trace.decisions
    return tuple(int(decisions[i]) for i in trace.insts if i in decisions)


def _debug(level: int, file: str, line: int, message: str) -> None:
    log.debug("%s", message)


@derived_object
class _Extractor(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, searches: dict[str, Evolution]) -> None:
        self.searches = searches

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        search = self.searches[str(context.task_name)]
        return [search.features(_point(candidate.sch.trace)) for candidate in candidates]


@derived_object
class _Valid(ms.postproc.PyPostproc):
    def __init__(self, space: Space) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, schedule: Any) -> bool:
        return self.space.valid(_point(schedule.trace))

    def clone(self) -> "_Valid":
        return _Valid(self.space)


@derived_object
class _Mutator(ms.mutator.PyMutator):
    def __init__(self, space: Space, chance: random.Random) -> None:
        self.space, self.chance = space, chance

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        old = _point(trace)
        new = self.space.mutated(old, self.chance)
        if not self.space.valid(new):
            return None
        for instruction, before, after in zip(_decisions(trace), old, new, strict=True):
            if before != after:
                trace = trace.with_decision(instruction, after, remove_postproc=True)
        return trace

    def clone(self) -> "_Mutator":
        return _Mutator(self.space, self.chance)
