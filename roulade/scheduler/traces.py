"""MetaSchedule on a task's own blocks: its rules, postprocessors, mutators and per-store features.

Few of the tilings that it samples fill the vectors and fit the registers, and a budget is seconds.
So the first population is drawn with such tiles, and evolution starts from what those measure.
"""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, cycle, islice, zip_longest
from typing import Any, NamedTuple

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from ..frontend.te.sampling import divisors
from ..schedules import Knobs
from ..schedules.traced import Declined, Trace, Traced, cycles, declining
from .evolution import Context, CostModel

_JOBS_PER_CORE = 16
_LONGEST_TILE = 512
_WIDEST_VECTOR = 64
_POPULATION = 16
_GENERATIONS = 2
_FIRST_DRAWS, _DRAWS = 6, 2  # For each trial: of the first round, and of the others.
_LEAST_TRIALS = 4  # A shorter round draws as many, so as to have a choice.
_HOPELESS = 1.6  # Times the least estimate so far.


class _Sample(NamedTuple):
    trace: Trace
    schedule: Any
    outline: str
    cycles: float


class TraceSearch:
    """Raises `Declined` for a task that it cannot search."""

    def __init__(self, template: Traced, costs: CostModel, seed: int) -> None:
        self._template, target = template, template.target
        self._chance = random.Random(f"{seed} {template.task.key}")
        self._seen: set[str] = set()  # Outlines.
        self._proposed: dict[int, Any] = {}  # Schedules, by their traces' digests.
        self._unlearnt: list[tuple[Any, float | None]] = []
        self._least, self._has_learnt = math.inf, False
        # Weights are packed and loops unrolled as the kernel is written, so TVM does neither.
        self._postprocs = [
            ms.postproc.DisallowDynamicLoop(),
            ms.postproc.RewriteParallelVectorizeUnroll(),
            ms.postproc.RewriteReductionBlock(),
        ]
        mutators = {
            ms.mutator.MutateTileSize(): 0.8,
            ms.mutator.MutateComputeLocation(): 0.15,
            ms.mutator.MutateParallel(_JOBS_PER_CORE): 0.05,
        }
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_measured_ratio=0.75,
            init_min_unmeasured=1,
            max_fail_count=3,
            genetic_num_iters=_GENERATIONS,
            genetic_mutate_prob=1.0,
            genetic_max_fail_count=3,
            eps_greedy=0.0,
        )
        module = template.module
        machine = tvm.target.Target(dict(target.tvm.export()) | {"num-cores": target.threads})

        def context(fuses: bool) -> Context:
            rules = _rules(template, fuses)
            generator = ms.space_generator.PostOrderApply(None, rules, self._postprocs, mutators)
            with declining():
                return Context(module, machine, generator, strategy, costs.of_traces, self._seed())

        try:
            self._context = context(fuses=bool(template.stages.reductions))
        except Declined:  # TVM cannot move every epilogue into a tile, as one of several columns.
            self._context = context(fuses=False)

    def observe(self, knobs: Knobs, speedup: float | None) -> None:
        """`speedup` is over the default, and None for a failure."""
        with suppress(Declined):  # One from the records may no longer apply.
            schedule = self._proposed.pop(knobs["trace"], None) or self._template.replay(knobs)
            self._seen.add(self._template.nest(knobs, schedule).outline)
            self._unlearnt.append((schedule, speedup))

    def train(self) -> None:
        if any(speedup for _, speedup in self._unlearnt):
            with declining():
                self._context.learn(*zip(*self._unlearnt, strict=True))
            self._unlearnt, self._has_learnt = [], True

    def propose(self, count: int) -> list[Knobs]:
        """Up to `count` traces that have not been observed."""
        draws = max(count, _LEAST_TRIALS) * (_DRAWS if self._has_learnt else _FIRST_DRAWS)
        drawn = self._hopeful(self._drawn() for _ in range(draws))
        drawn.sort(key=lambda sample: sample.cycles)
        samples: Iterator[_Sample | None] = iter(drawn)
        if self._has_learnt:
            with declining():
                evolved = iter(self._hopeful(self._context.evolve(len(self._seen) + 3 * count)))
                ranked = (drawn[k] for k in self._context.ranking([x.schedule for x in drawn]))
                samples = chain(*zip_longest(evolved, evolved, ranked))
        fresh = {x.outline: x for x in samples if x}
        chosen = list(islice(fresh.values(), count))
        self._proposed = {x.trace["trace"]: x.schedule for x in chosen}
        return [x.trace for x in chosen]

    def _hopeful(self, schedules: Any) -> list[_Sample]:
        template, samples = self._template, []
        for schedule in filter(None, schedules):
            trace = Trace(schedule.trace.as_json(), template.target.threads)
            with suppress(Declined):
                nest = template.nest(trace, schedule)
                estimate = cycles(nest, template.stages, template.target)
                samples.append(_Sample(trace, schedule, nest.outline, estimate))
        self._least = min([self._least, *(x.cycles for x in samples)])
        fresh = (x for x in samples if x.outline not in self._seen)
        return [x for x in fresh if x.cycles <= _HOPELESS * self._least]

    def _drawn(self) -> Any:
        """A schedule from one of the design spaces, or None if TVM refuses it."""
        design = self._chance.choice(self._context.designs).trace
        schedule = Schedule(self._template.module, seed=self._seed(), error_render_level="none")
        tiles = cycle(self._register_tile())

        def decide(instruction: Any, inputs: Any, attributes: Any, _: Any) -> Any:
            if instruction.kind.name != "SamplePerfectTile":
                return None
            extent, levels = int(schedule.get(inputs[0]).extent), int(attributes[0])
            fitting = [n for n in divisors(extent) if n <= _LONGEST_TILE]
            inner = next(tiles) if levels > 2 else self._chance.choice(fitting[-4:])
            inner = math.gcd(inner, extent)
            return [*self._factors(extent // inner, levels - 1), inner]

        with suppress(Declined), declining():
            design.apply_to_schedule(schedule, True, decide)
            schedule.enter_postproc()
            return schedule if all(x.apply(schedule) for x in self._postprocs) else None
        return None

    def _register_tile(self) -> list[int]:
        """For each axis of the main stage: a few vectors along the last, in several rows."""
        stage, target = self._template.stages.main, self._template.target
        extents, lanes = [x.stated for x in stage.axes], target.lanes(stage.element.value.dtype)
        tile, room = list[int](), target.registers * 3 // 4
        for extent in reversed(extents):
            fitting = [n for n in divisors(extent) if n <= (room if tile else 4 * lanes)]
            whole = [] if tile else [n for n in fitting if n % lanes == 0]
            tile.insert(0, self._chance.choice((whole or fitting)[-3:]))
            room //= -(-tile[0] // (1 if len(tile) > 1 else lanes))
        return tile

    def _factors(self, number: int, count: int) -> list[int]:
        factors = []
        for _ in range(count - 1):
            factors.append(self._chance.choice(divisors(number)))
            number //= factors[-1]
        return self._chance.sample([*factors, number], count)

    def _seed(self) -> int:
        return self._chance.randrange(1, 1 << 30)


def _rules(template: Traced, fuses: bool) -> list[Any]:
    """TVM's own for a CPU, but for `AutoInline`: what is left to inline is a choice."""
    rule, stages, threads = ms.schedule_rule, template.stages, template.target.threads
    names = set(map(stages.name, stages.reductions))
    if stages.operands:  # An elementwise stage has some only if it transposes.
        names.add(stages.name(stages.main))

    def is_tiled(schedule: Any, block: Any) -> bool:
        """By itself TVM tiles only what has reuse, and so never sums columns in vectors."""
        factored = any(x.kind.name == "RFactor" for x in schedule.trace.insts)
        return block.stmt.name_hint in names and not factored

    return [
        rule.AddRFactor(_JOBS_PER_CORE, _LONGEST_TILE),
        rule.MultiLevelTiling(
            "SSRSRS" if stages.reductions else "SSS",
            max_innermost_factor=_LONGEST_TILE,
            reuse_write=rule.ReuseType("may", [1, 2], "global") if fuses else None,
            filter_fn=is_tiled,
        ),
        rule.ParallelizeVectorizeUnroll(_JOBS_PER_CORE if threads > 1 else -1, _WIDEST_VECTOR),
        rule.RandomComputeLocation(),
    ]
