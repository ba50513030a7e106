"""`compile` and `tune`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from . import pipeline
from .backend import choose_executor
from .checking.inputs import typical
from .checking.plan import Plan
from .checking.provenance import Provenance
from .checking.self_check import difference
from .codegen import Target, make_target
from .codegen.linking import compiler
from .errors import InputError, warn
from .frontend import open_model, open_original
from .frontend.original import Original
from .frontend.source import Call, Source
from .frontend.te.custom import custom_op as custom_op
from .frontend.te.source import TeSource
from .frontend.te.source import from_te as from_te
from .partition import Task
from .runtime.cache import Builds
from .runtime.model import Model
from .scheduler import Choice, Inference, Tuning, choose_schedules
from .schedules.packings import share_packings
from .simplify import STORAGES
from .stages import Stages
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
    weights: str | None = None,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    check: bool = True,
) -> Model | Variants:
    """Compiles a PyTorch or ONNX model to a native library. See docs/interface.md."""
    if executor not in ("auto", "graph", "vm"):
        raise InputError(f'executor must be "auto", "graph" or "vm", got {executor!r}')
    if weights not in (None, *STORAGES):
        raise InputError(f"weights must be None or one of {STORAGES}, got {weights!r}")
    if not isinstance(check, bool):
        raise InputError(f"check must be True or False, got {check!r}")
    options = {"dynamic_shapes": dynamic_shapes, "shapes": shapes, "constants": constants}
    recipe = _Recipe(
        model,
        example_of(args, kwargs),
        _sizes(sizes),
        options,
        target,
        threads,
        executor,
        _tuning(tune),
        weights,
        cache_dir,
        check,
    )
    stage = Stages()
    source = recipe.open(stage)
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
    threads: int | None
    executor: str
    tuning: Tuning | None
    weights: str | None
    cache_dir: str | os.PathLike[str] | None
    check: bool

    def open(self, stage: Stages | None = None) -> Source:
        # These fail now, not after tuning or at the first call.
        compiler(make_target(self.target, self.threads))
        Builds(self.cache_dir)
        with (stage or Stages())("reading the model"):
            return open_model(self.model, self.example, self.sizes, **self.options)

    def build(self, source: Source, call: Call | None, stage: Stages | None = None) -> Model:
        machine, stage = make_target(self.target, self.threads), stage or Stages()
        with stage("tracing the model"):
            program = source.convert(call)
            plan, original = (
                Plan(program, self.weights),
                _original(source, call or self.example, self.options["constants"]),
            )
            provenance = Provenance.of_original(original, plan.precision).to_json()
        with stage("optimizing the graph"):
            tasks = pipeline.lower(program, self.weights, machine)
            share_packings([program.graph], machine)
            executor = choose_executor(program, self.executor)
        builds = Builds(self.cache_dir)
        lowered = _Lowered(plan, original, tasks, machine, executor, builds, provenance)
        choices = choose_schedules(tasks, machine, self.tuning, self.cache_dir, lowered.inferences)
        with stage(f"building {len(tasks)} kernel(s)"):
            model = lowered.build(choices)
        if self.check and original is not None:
            with stage(f"checking the library against {original.engine}"):
                found = difference(original, model, plan)
            if found:
                warn(
                    f"the compiled model differs from {original.engine} {found}. "
                    "roulade.verify(model, compiled, args) looks for the part that is to blame."
                )
        return model


def _original(source: Source, call: Call | None, constants: Any = None) -> Original | None:
    return (
        None if isinstance(source, TeSource) else open_original(source.model, call, constants or {})
    )


@dataclass
class _Lowered:
    """A model that lacks only its schedules."""

    plan: Plan
    original: Original | None
    tasks: list[Task]
    machine: Target
    executor: tuple[str, str]
    builds: Builds
    provenance: Mapping[str, Any] | None = None

    def build(self, choices: Mapping[Task, Choice]) -> Model:
        by_key = {task.key: choice for task, choice in choices.items()}
        own = {task: by_key[task.key] for task in self.tasks}
        return pipeline.build(
            self.plan.program, own, self.machine, self.executor, self.builds, self.provenance
        )

    def inferences(self, choices: Mapping[Task, Choice]) -> list[Inference]:
        """A call to time, unless it could take any time on inputs that are not the user's own."""
        example = self.original.example if self.original else None
        if self.plan.is_unbounded and example is None:
            return []
        model = self.build(choices)
        feeds = typical(model.description, example)
        if self.plan.is_unbounded and example:
            feeds = {name: example[name].copy() for name in feeds}
        return [Inference(model, feeds)]


def tune(
    models: Iterable[tuple[Any, Any]],
    tuning: bool | Tuning = True,
    *,
    target: Any = "cpu",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Tunes pairs of a model and its example inputs on one budget, and stores the records."""
    machine, budget, tasks = make_target(target, threads), _tuning(tuning), dict[str, Any]()
    compiler(machine)
    lowered = list[_Lowered]()
    for model, args in models:
        source = open_model(model, example := example_of(args, None), {})
        if source.missing:
            raise InputError(f"a model cannot be tuned without {source.missing}")
        plan = Plan(source.convert(None), None)
        own = pipeline.lower(plan.program, target=machine)
        executor = choose_executor(plan.program, "auto")
        lowered.append(
            _Lowered(plan, _original(source, example), own, machine, executor, Builds(cache_dir))
        )
        for task in own:
            if tasks.setdefault(task.key, task) is not task:
                tasks[task.key].weight += task.weight

    def inferences(choices: Mapping[Task, Choice]) -> list[Inference]:
        return [inference for each in lowered for inference in each.inferences(choices)]

    choose_schedules(list(tasks.values()), machine, budget, cache_dir, inferences)


def example_of(args: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict, got a {type(kwargs).__name__}")
    if args is None:
        return None if kwargs is None else Call((), kwargs)
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple, as in (x,), got a {type(args).__name__}")
    return Call(tuple(args), kwargs or {})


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
