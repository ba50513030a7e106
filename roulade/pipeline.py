"""The way of a model: the stages, in order."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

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
from .ir.printer import show
from .ir.verify import verify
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
    methods = backend.methods_of(programs)
    _checkpoint("0-imported", methods)
    for program in methods.values():
        program.conditions = conditions_of(program)
    numbers = count(1)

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
    if target and not weights:
        halve_exact_weights(methods.values(), target)
    for graph in () if target and target.device else graphs:
        fuse_attention(graph)
    tasks = partition(*methods.values())
    _checkpoint(f"{next(numbers)}-partition", methods)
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
    methods = backend.methods_of(programs)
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
    report = report_of(methods, choices, executor).to_json()
    with temporary_folder() as folder:
        about = {"report": report, "provenance": provenance}
        library = backend.build(folder, methods, schedules, target, executor[0], about, builds)
    classes = {
        f"{name}/{key}": kind
        for name, program in methods.items()
        for key, kind in program.signature.classes.items()
    }
    return Model(library, classes, target.threads)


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
