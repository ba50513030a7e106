"""The way of a model: the stages, in order."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from roulade_runtime.files import temporary_folder
from roulade_runtime.methods import MAIN
from roulade_runtime.model import Model
from roulade_runtime.report import GroupReport, KernelReport, LoopReport, Report, TaskReport

from . import backend
from .cache import Builds
from .codegen import Target
from .controlflow import (
    absorb_peeled,
    find_scans,
    hoist,
    merge_matmuls,
    resolve_subscripts,
    roll,
    sink_matmuls,
    split_loops,
    split_matmuls,
    stack_writes,
)
from .inplace import agree_on_growth, write_in_place
from .ir import Graph, Loop, Program
from .ir.conditions import conditions_of
from .ir.copying import copy_program
from .ir.printer import show
from .ir.verify import verify
from .linker import Compiled, Universal
from .ops.generator import thread_generator
from .partition import Kernel, LoopGroup, Task, fuse_attention, partition
from .partition.storage import stored_weights
from .scheduler import Choice
from .schedules import Knobs, Template, group_templates, specialized
from .schedules.cpu.wavefront import Hoisting
from .simplify import (
    Weights,
    check_patterns,
    choose_layouts,
    eliminate_common_subexpressions,
    halve_exact_weights,
    keep_quantized,
    merge_concats,
    narrow_matmuls,
    remove_dead,
    share_constants,
    shrink_weights,
    widen_quantized,
)

_T = TypeVar("_T")
Programs = Program | Mapping[str, Program]  # A plain call, or a library's methods by name.

PASSES: list[Callable[[Graph], None]] = [
    remove_dead,
    roll,
    resolve_subscripts,
    stack_writes,
    remove_dead,
    absorb_peeled,
    eliminate_common_subexpressions,
    split_matmuls,
    sink_matmuls,
    hoist,
    merge_concats,
    remove_dead,
    split_loops,
    eliminate_common_subexpressions,
    narrow_matmuls,
    remove_dead,
    merge_matmuls,
]
# These come after `write_in_place`, which settles the layout of what grows.
LAST_PASSES: list[Callable[[Graph], None]] = [
    choose_layouts,
    eliminate_common_subexpressions,
    remove_dead,
]


def lower(programs: Programs, weights: Weights = None, target: Target | None = None) -> list[Task]:
    """Turns each program, in place, into calls of kernels. Returns their tasks, each once.

    Without a `target`, they are for any CPU. For a GPU, more loops become one kernel.
    """
    methods, numbers = backend.methods_of(programs), count(1)
    _optimize(methods, weights, target, numbers)
    return _partition(methods, weights, target, next(numbers))


def lower_levels(
    methods: Mapping[str, Program], weights: Weights, targets: Sequence[Target]
) -> list[tuple[Mapping[str, Program], list[Task]]]:
    """As `lower`, for each level. The first has the programs themselves, and the others copies."""
    _optimize(methods, weights, targets[0], numbers := count(1))
    copies = [{name: copy_program(x) for name, x in methods.items()} for _ in targets[1:]]
    levels, number = zip([methods, *copies], targets, strict=True), next(numbers)
    return [(own, _partition(own, weights, target, number)) for own, target in levels]


def _optimize(
    methods: Mapping[str, Program], weights: Weights, target: Target | None, numbers: Iterator[int]
) -> None:
    """The stages that are the same for all CPUs."""
    _checkpoint("0-imported", methods)
    for program in methods.values():
        program.conditions = conditions_of(program)

    def run(stage: Callable[[_T], None], on: Iterable[_T]) -> None:
        for each in on:
            stage(each)
        _checkpoint(f"{next(numbers)}-{stage.__name__}", methods)

    graphs = [program.graph for program in methods.values()]
    check_patterns(graphs, weights, target.device if target else None)
    run(thread_generator, methods.values())
    run(widen_quantized if target and target.device else keep_quantized, graphs)
    for stage in PASSES:
        run(stage, graphs)
    if len(methods) > 1:
        agree_on_growth(list(methods.values()))
    run(write_in_place, methods.values())
    for stage in LAST_PASSES:
        run(stage, graphs)
    if weights:
        shrink_weights(graphs, weights)
    for graph in graphs:
        find_scans(graph, target)
    _checkpoint(f"{next(numbers)}-find_scans", methods)
    if len(methods) > 1:
        share_constants(graphs)


def _partition(
    methods: Mapping[str, Program], weights: Weights, target: Target | None, number: int
) -> list[Task]:
    if target and not weights:
        halve_exact_weights(methods.values(), target)
    for program in () if target and target.device else methods.values():
        fuse_attention(program.graph)
    tasks = partition(*methods.values())
    _checkpoint(f"{number}-partition", methods)
    return tasks


def build(
    programs: Programs,
    choices: Mapping[Task, Choice],
    target: Target,
    executor: tuple[str, str],
    builds: Builds,
    provenance: Mapping[str, Any] | None = None,
) -> Model:
    """`executor` is what `backend.choose_executor` gave."""
    level = ScheduledModel(backend.methods_of(programs), choices, target)
    return build_levels([level], executor, builds, provenance)


class ScheduledModel(NamedTuple):
    """A model for one target, which may be one of a library's levels."""

    methods: Mapping[str, Program]
    choices: Mapping[Task, Choice]
    target: Target


def build_levels(
    levels: Sequence[ScheduledModel],
    executor: tuple[str, str],
    builds: Builds,
    provenance: Mapping[str, Any] | None = None,
) -> Model:
    """They come from the best down. Each architecture among them has a library of its own."""
    slices = [
        _library(list(own), executor, builds, provenance)
        for _, own in groupby(levels, lambda level: level.target.architecture)
    ]
    classes = {
        f"{name}/{key}": kind
        for name, program in levels[0].methods.items()
        for key, kind in program.signature.classes.items()
    }
    library = Universal(slices) if len(slices) > 1 else slices[0]
    return Model(library, classes, levels[0].target.threads)


def _library(
    levels: Sequence[ScheduledModel],
    executor: tuple[str, str],
    builds: Builds,
    provenance: Mapping[str, Any] | None,
) -> Compiled:
    own, reports = zip(*(_specialize(*level, executor) for level in levels), strict=True)
    report = reports[0].to_json()
    if len(levels) > 1:
        names = [level.target.level for level in levels]
        report, *others = (replace(x, levels=names).to_json() for x in reports)
        report["lower_levels"] = dict(zip(names[1:], others, strict=True))
    with temporary_folder() as folder:
        about = {"report": report, "provenance": provenance}
        return backend.build(folder, own, executor[0], about, builds)


def _specialize(
    methods: Mapping[str, Program],
    choices: Mapping[Task, Choice],
    target: Target,
    executor: tuple[str, str],
) -> tuple[backend.Level, Report]:
    groups = {task.key: choice for task, choice in choices.items() if isinstance(task, LoopGroup)}
    choices = {task: choice for task, choice in choices.items() if not isinstance(task, LoopGroup)}
    schedules = {
        template.task: (template, knobs)
        for task, choice in choices.items()
        for template, knobs in specialized(task, choice.knobs, target)
    }
    for task, (template, knobs) in schedules.items():
        _dump(f"{task.key}-{task.digest}", partial(_listing, template, knobs))
    for plan in group_templates(choices, target):
        choices[plan.task] = groups.get(plan.task.key) or Choice(plan.default())
        schedules[plan.task] = plan, choices[plan.task].knobs
    return backend.Level(methods, schedules, target), report_of(methods, choices, executor)


def report_of(
    programs: Programs, choices: Mapping[Task, Choice], executor: tuple[str, str]
) -> Report:
    methods = backend.methods_of(programs)
    report = Report(*executor, [], [], [], [], [])
    if (step := methods.get(MAIN)) and step.time:
        report = replace(
            report, stream=step.time.name, lookahead=step.lookahead, time_axes=step.time_axes
        )
    for name, program in methods.items():
        where = f"{name}: " if name else ""
        report.notes.extend(where + note for note in program.graph.notes)
        report.conditions.extend(where + condition for condition in program.conditions)
    report.weights.extend(stored_weights(program.graph for program in methods.values()))
    for task, c in choices.items():
        if isinstance(task, LoopGroup):
            report.groups.append(_group_report(task, c))
            continue
        facts = task.name, task.key, task.weight, task.flops
        report.tasks.append(TaskReport(*facts, c.latency, c.trials, c.source, c.search))
    for node in (node for program in methods.values() for node in program.graph.walk()):
        if isinstance(node.op, Kernel):
            report.kernels.append(KernelReport(node.op.task.name, node.op.task.key, node.origin))
        loop = node.op.loop if isinstance(node.op, Kernel) else node.op
        if isinstance(loop, Loop):
            trips = None if loop.conditional else loop.trips
            report.loops.append(
                LoopReport(trips if isinstance(trips, int | None) else str(trips), node.origin)
            )
    return report


def _group_report(group: LoopGroup, choice: Choice) -> GroupReport:
    knobs, facts = choice.knobs, (group.name, group.key, len(group.stages))
    sharing = knobs["threads"], knobs["teams"], knobs["steps"]
    hoisting = Hoisting(knobs["hoisting"]).name.lower()
    return GroupReport(*facts, *sharing, hoisting, choice.trials, choice.source)


def _checkpoint(stage: str, methods: Mapping[str, Program]) -> None:
    for name, program in methods.items():
        _dump(f"{name}-{stage}" if name else stage, partial(show, program.graph))
        verify(program.graph)


def _listing(template: Template, knobs: Knobs) -> str:
    return f"{show(template.task.graph)}\n\n{knobs}\n\n{template.build(knobs, 'kernel')}"


def _dump(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("ROULADE_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.txt").write_text(text(), encoding="utf-8")
