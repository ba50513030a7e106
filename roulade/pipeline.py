"""The way of a model: the stages, in order."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from . import backend
from .codegen import Target
from .controlflow import (
    absorb_peeled,
    hoist,
    merge_matmuls,
    resolve_subscripts,
    roll,
    sink_matmuls,
    split_matmuls,
    stack_writes,
)
from .inplace import write_in_place
from .ir import Graph, Loop, Program
from .ir.conditions import conditions_of
from .ir.printer import show
from .ir.verify import verify
from .ops.generator import thread_generator
from .partition import Kernel, Task, partition
from .runtime.cache import Builds
from .runtime.files import temporary_folder
from .runtime.library import Library
from .runtime.model import Model
from .runtime.report import KernelReport, LoopReport, Report, TaskReport
from .scheduler import Choice
from .schedules import Knobs, Template, specialized
from .simplify import (
    choose_layouts,
    eliminate_common_subexpressions,
    merge_concats,
    narrow_matmuls,
    remove_dead,
    shrink_weights,
)

_T = TypeVar("_T")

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


def lower(program: Program, weights: str | None = None) -> list[Task]:
    """Turns the program, in place, into calls of kernels. Returns their tasks."""
    _checkpoint("0-imported", program.graph)
    program.conditions = conditions_of(program)
    numbers = count(1)

    def run(stage: Callable[[_T], None], on: _T) -> None:
        stage(on)
        _checkpoint(f"{next(numbers)}-{stage.__name__}", program.graph)

    run(thread_generator, program)
    for stage in PASSES:
        run(stage, program.graph)
    run(write_in_place, program)
    for stage in LAST_PASSES:
        run(stage, program.graph)
    if weights:
        shrink_weights(program.graph, weights)
    tasks = partition(program)
    _checkpoint(f"{next(numbers)}-partition", program.graph)
    return tasks


def build(
    program: Program,
    choices: Mapping[Task, Choice],
    target: Target,
    executor: tuple[str, str],
    builds: Builds,
    provenance: Mapping[str, Any] | None = None,
) -> Model:
    """`executor` is what `backend.choose_executor` gave."""
    schedules = {
        template.task: (template, knobs)
        for task, choice in choices.items()
        for template, knobs in specialized(task, choice.knobs, target)
    }
    for task, (template, knobs) in schedules.items():
        _dump(f"{task.key}-{task.digest}", partial(_listing, template, knobs))
    report = report_of(program, choices, executor).to_json()
    with temporary_folder() as folder:
        about = {"report": report, "provenance": provenance}
        path = backend.build(folder, program, schedules, target, executor[0], about, builds)
        library = Library(path)
    library.description["report"] = report
    return Model(library, program.signature.classes, target.threads)


def report_of(
    program: Program, choices: Mapping[Task, Choice], executor: tuple[str, str]
) -> Report:
    report = Report(*executor, [], [], [], program.graph.notes, program.conditions)
    for task, c in choices.items():
        facts = task.name, task.key, task.weight, task.flops
        report.tasks.append(TaskReport(*facts, c.latency, c.trials, c.source, c.search))
    for node in program.graph.walk():
        if isinstance(node.op, Kernel):
            report.kernels.append(KernelReport(node.op.task.name, node.op.task.key, node.origin))
        elif isinstance(node.op, Loop):
            trips = None if node.op.conditional else node.op.trips
            report.loops.append(
                LoopReport(trips if isinstance(trips, int | None) else str(trips), node.origin)
            )
    return report


def _checkpoint(stage: str, graph: Graph) -> None:
    _dump(stage, lambda: show(graph))
    verify(graph)


def _listing(template: Template, knobs: Knobs) -> str:
    return f"{show(template.task.graph)}\n\n{knobs}\n\n{template.build(knobs, 'kernel')}"


def _dump(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("ROULADE_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.txt").write_text(text(), encoding="utf-8")
