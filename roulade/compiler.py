"""`compile` and `tune`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from roulade_runtime.header import LEVEL_VERB
from roulade_runtime.methods import FLUSH, MAIN
from roulade_runtime.model import Model

from . import pipeline
from .backend import choose_executor
from .cache import Builds
from .checking.in_turn import difference_in_turn
from .checking.inputs import typical
from .checking.plan import Plan
from .checking.provenance import Provenance
from .checking.self_check import difference
from .codegen import Target, make_targets
from .errors import InputError, UnsupportedError, warn
from .frontend import open_model, open_original
from .frontend.methods import Converted, check_methods, convert_methods, is_traced
from .frontend.methods import Method as Method
from .frontend.original import Original
from .frontend.source import Call, Source, example_of
from .frontend.te.custom import custom_op as custom_op
from .frontend.te.source import TeSource
from .frontend.te.source import from_te as from_te
from .ir import Program
from .linker import compiler
from .linker.platforms import WASM
from .partition import Task, groups_of
from .scheduler import Choice, Inference, Tuning, budgets_for, choose_schedules
from .schedules.packings import share_packings
from .simplify import Weights, patterns_of
from .stages import Stages
from .streaming import streamed
from .variants import Libraries, Variants


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    target: Any = "cpu",
    executor: str = "auto",
    tune: bool | Tuning | None = None,
    weights: Weights = None,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    check: bool = True,
    state: Mapping[str, str] | None = None,
    methods: Mapping[str, Method] | None = None,
    stream: Any = None,
    system: str = "linux",
) -> Model | Variants:
    """Compiles a PyTorch or ONNX model to a native library. See docs/interface.md."""
    if executor not in ("auto", "graph", "vm"):
        raise InputError(f'executor must be "auto", "graph" or "vm", got {executor!r}')
    patterns_of(weights)
    if not isinstance(check, bool):
        raise InputError(f"check must be True or False, got {check!r}")
    options = {"dynamic_shapes": dynamic_shapes, "shapes": shapes, "constants": constants}
    options |= {"state": state, "stream": stream}
    recipe = _Recipe(
        model,
        example_of(args, kwargs),
        _sizes(sizes),
        options,
        target,
        system,
        threads,
        executor,
        _tuning(tune),
        weights,
        cache_dir,
        check,
    )
    stage = Stages()
    if stream is not None and (methods is not None or state is not None):
        raise InputError(
            "stream= derives the state and flush() itself: leave out methods= and state="
        )
    if methods is not None:
        return recipe.build_methods(methods, stage)
    source = recipe.open(stage)
    if stream is not None:  # One library serves all of a stream's calls.
        if source.missing:
            raise InputError(f"stream= needs {source.missing}")
        return recipe.build(source, None, stage)
    if source.varies:
        return Variants(Libraries(recipe, source, {}))
    compiled = recipe.build(source, None, stage)  # Tracing may find that calls need their own.
    return Variants(Libraries(recipe, source, {None: compiled})) if source.varies else compiled


@dataclass
class _Recipe:
    model: Any
    example: Call | None
    sizes: dict[str, int]
    options: dict[str, Any]  # For the frontend.
    target: Any
    system: str
    threads: int | None
    executor: str
    tuning: Tuning | None
    weights: Weights
    cache_dir: str | os.PathLike[str] | None
    check: bool

    def open(self, stage: Stages | None = None) -> Source:
        self._check_tools()
        with (stage or Stages())("reading the model"):
            return open_model(self.model, self.example, self.sizes, **self.options)

    def build(self, source: Source, call: Call | None, stage: Stages | None = None) -> Model:
        stage = stage or Stages()
        with stage("tracing the model"):
            program, constants = source.convert(call), self.options["constants"]
            part = _part_of(
                Converted(source, call or self.example, constants, program), self.weights
            )
        if program.time is None:
            return self._built({MAIN: part}, stage)
        with stage("deriving the stream"):
            step, flush = streamed(program)
        end = _Part(flush, part.plan, None, Provenance(), False)
        return self._built({MAIN: part._replace(program=step), FLUSH: end}, stage)

    def build_methods(self, methods: Mapping[str, Method], stage: Stages) -> Model:
        """With example inputs or options of its own, the model's plain call is a method too."""
        check_methods(methods)
        self._check_tools()
        own = {name: x for name, x in self.options.items() if x is not None and name != "state"}
        if self.example is not None or own:
            methods = {MAIN: Method(*(self.example or ()), **own), **methods}
        with stage("tracing the model"):
            found = convert_methods(self.model, methods, self.sizes, self.options["state"])
            parts = {name: _part_of(x, self.weights) for name, x in found.items()}
        return self._built(parts, stage)

    def _check_tools(self) -> None:
        """These fail now, not after tuning or at the first call."""
        machine = make_targets(self.target, self.threads, self.system)[-1]
        compiler(machine.platform)
        if machine.platform == WASM and self.executor == "vm":
            raise UnsupportedError('the VM does not run on wasm32: leave out executor="vm"')
        if machine.on_linux and (self.tuning or (self.check and not machine.on_linux.lacking)):
            compiler(machine.on_linux.platform)
        Builds(self.cache_dir)

    def _built(self, parts: Mapping[str, "_Part"], stage: Stages) -> Model:
        machines = make_targets(self.target, self.threads, self.system)
        if len(machines) > 1 and LEVEL_VERB in parts:
            raise InputError(f"with a list of targets, a method cannot be named {LEVEL_VERB!r}")
        with stage("optimizing the graph"):
            levels = _lower(parts, self.weights, machines, self.executor, Builds(self.cache_dir))
            for x in levels:
                share_packings([program.graph for program in x.programs.values()], x.machine)
        # Another system's library cannot run here. Its kernels are tuned and checked on Linux.
        twins = [replace(x, machine=x.machine.on_linux or x.machine) for x in levels]
        budgets, choices = budgets_for([x.machine for x in twins], self.tuning), []
        for machine, x, budget in zip(machines, twins, budgets, strict=True):
            planned = machine.for_schedules
            choices.append(choose_schedules(x.tasks, planned, budget, self.cache_dir, x.inferences))
        with stage(f"building {sum(len(x.tasks) for x in levels)} kernel(s)"):
            model = twin = _build(levels, choices)
        if self.check and machines[-1].on_linux and not twins[-1].machine.lacking:
            with stage("building them for Linux too, to check them"):
                first = int(machines[0].architecture != machines[-1].architecture)  # If universal.
                twin = _build(twins[first:], choices[first:])
        if self.check:
            _check(parts, twin, stage)
        return model


class _Part(NamedTuple):
    """One method."""

    program: Program
    plan: Plan  # Of a stream, that of the offline model.
    original: Original | None
    provenance: Provenance
    is_traced: bool  # Whether it shares with others what their Python code reaches.


def _part_of(method: Converted, weights: Any) -> _Part:
    source, plan, original = method.source, Plan(method.program, weights), None
    if not isinstance(source, TeSource):
        state = getattr(source, "state", {})
        original = open_original(source.model, method.example, method.constants or {}, state)
    provenance = Provenance.of_original(original, plan.precision)
    return _Part(method.program, plan, original, provenance, is_traced(source))


def _programs(parts: Mapping[str, _Part]) -> dict[str, Program]:
    return {name: part.program for name, part in parts.items()}


def _check(parts: Mapping[str, _Part], model: Model, stage: Stages) -> None:
    """Warns of the first difference."""
    for name, (_, plan, original, *_) in parts.items():
        if original is None:
            continue
        with stage(f"checking the library against {original.engine}"):
            found = difference(original, model.method(name), plan)
        if found:
            return warn(
                f"the compiled {f'method {name!r}' if name else 'model'} differs from "
                f"{original.engine} {found}. "
                "roulade.verify(model, compiled, args) looks for the part that is to blame."
            )
    traced = {name: (x.original, x.plan) for name, x in parts.items() if x.original and x.is_traced}
    if len(traced) > 1 and model.report.state:
        with stage("checking the methods in turn"):
            found = difference_in_turn(traced, model)
        if found:
            warn(f"the compiled model differs from PyTorch {found}.")


@dataclass
class _Lowered:
    """A model that lacks only its schedules, for one target or level."""

    parts: Mapping[str, _Part]
    programs: Mapping[str, Program]
    tasks: list[Task]
    machine: Target
    executor: tuple[str, str]
    builds: Builds

    def scheduled(self, choices: Mapping[Task, Choice]) -> pipeline.ScheduledModel:
        by_key = {task.key: choice for task, choice in choices.items()}
        tasks = *self.tasks, *groups_of(self.tasks)
        own = {task: by_key[task.key] for task in tasks if task.key in by_key}
        return pipeline.ScheduledModel(self.programs, own, self.machine)

    def inferences(self, choices: Mapping[Task, Choice]) -> list[Inference]:
        """Calls to time, unless one could take any time on inputs that are not the user's own."""
        examples = {k: x.original.example if x.original else None for k, x in self.parts.items()}
        unbounded = [name for name, part in self.parts.items() if part.plan.is_unbounded]
        if any(examples[name] is None for name in unbounded):
            return []
        model, found = _build([self], [choices]), list[Inference]()
        examples.pop(FLUSH, None)
        for name, example in examples.items():
            feeds = typical(model.method(name).description, example)
            if name in unbounded and example:
                feeds = {key: example[key].copy() for key in feeds}
            found.append(Inference(model.method(name), feeds, tuple(found)))
        return found


def _lower(
    parts: Mapping[str, _Part],
    weights: Weights,
    machines: Sequence[Target],
    executor: str,
    builds: Builds,
) -> list[_Lowered]:
    levels = pipeline.lower_levels(_programs(parts), weights, machines)
    chosen = choose_executor(_programs(parts), executor)
    return [_Lowered(parts, *x, m, chosen, builds) for x, m in zip(levels, machines, strict=True)]


def _build(levels: Sequence[_Lowered], choices: Sequence[Mapping[Task, Choice]]) -> Model:
    scheduled, best = list(map(_Lowered.scheduled, levels, choices)), levels[0]
    provenance = {name: part.provenance.to_json() for name, part in best.parts.items()}
    return pipeline.build_levels(scheduled, best.executor, best.builds, provenance)


def tune(
    models: Iterable[tuple[Any, Any]],
    tuning: bool | Tuning = True,
    *,
    target: Any = "cpu",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Tunes pairs of a model and its example inputs on one budget, and stores the records."""
    machines, whole = make_targets(target, threads), _tuning(tuning)
    compiler(machines[0].platform)
    lowered = list[list[_Lowered]]()
    for model, args in models:
        source = open_model(model, example := example_of(args, None), {})
        if source.missing:
            raise InputError(f"a model cannot be tuned without {source.missing}")
        parts = {MAIN: _part_of(Converted(source, example, None, source.convert(None)), None)}
        lowered.append(_lower(parts, None, machines, "auto", Builds(cache_dir)))
    for k, budget in enumerate(budgets_for(machines, whole)):
        _tune_together([levels[k] for levels in lowered], machines[k], budget, cache_dir)


def _tune_together(
    models: Sequence[_Lowered],
    machine: Target,
    budget: Tuning | None,
    cache_dir: str | os.PathLike[str] | None,
) -> None:
    tasks: dict[str, Task] = {}
    for task in (task for model in models for task in model.tasks):
        if tasks.setdefault(task.key, task) is not task:
            tasks[task.key].weight += task.weight
            tasks[task.key].groups += task.groups

    def inferences(choices: Mapping[Task, Choice]) -> list[Inference]:
        return [inference for each in models for inference in each.inferences(choices)]

    choose_schedules(list(tasks.values()), machine, budget, cache_dir, inferences)


def _sizes(sizes: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None) or not all(
        size > 0 if isinstance(size, Integral) else False for size in (sizes or {}).values()
    ):
        raise InputError(f"sizes must be a dict of positive integers, got {sizes!r}")
    return {name: int(size) for name, size in (sizes or {}).items()}


def _tuning(tune: bool | Tuning | None) -> Tuning | None:
    if not isinstance(tune, bool | Tuning | None):
        raise InputError(f"tune must be True or a Tuning, such as Tuning(seconds=60), got {tune!r}")
    return Tuning() if tune is True else tune or None
