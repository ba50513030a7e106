"""`compile` and `tune`."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any

from . import pipeline
from .backend import choose_executor
from .codegen import make_target
from .codegen.linking import compiler
from .errors import InputError, RouladeError
from .frontend import open_model
from .frontend.source import Call, Source
from .frontend.te.custom import custom_op as custom_op
from .frontend.te.source import from_te as from_te
from .runtime.cache import Builds
from .runtime.model import Model
from .runtime.report import Profile, Report
from .scheduler import Tuning, choose_schedules
from .simplify import STORAGES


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
) -> "Model | Variants":
    """Compiles a PyTorch or ONNX model to a native library. See docs/interface.md."""
    machine, tuning = make_target(target, threads), _tuning(tune)
    if executor not in ("auto", "graph", "vm"):
        raise InputError(f'executor must be "auto", "graph" or "vm", got {executor!r}')
    if weights not in (None, *STORAGES):
        raise InputError(f"weights must be None or one of {STORAGES}, got {weights!r}")
    compiler(machine)  # Fails now, not after tuning.
    builds = Builds(cache_dir)
    options = {"dynamic_shapes": dynamic_shapes, "shapes": shapes, "constants": constants}
    source = open_model(model, _example(args, kwargs), _sizes(sizes), **options)

    def build(call: Call | None) -> Model:
        program = source.convert(call)
        tasks = pipeline.lower(program, weights)
        runs_on = choose_executor(program, executor)
        choices = choose_schedules(tasks, machine, tuning, cache_dir)
        return pipeline.build(program, choices, machine, runs_on, builds)

    return Variants(source, build) if source.varies else build(None)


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
    for model, args in models:
        source = open_model(model, _example(args, None), {})
        if source.missing:
            raise InputError(f"a model cannot be tuned without {source.missing}")
        for task in pipeline.lower(source.convert(None)):
            if tasks.setdefault(task.key, task) is not task:
                tasks[task.key].weight += task.weight
    choose_schedules(list(tasks.values()), machine, budget, cache_dir)


class Variants:
    """A model that is compiled when a call gives what was missing, and again when that changes.

    `report` and `export` are those of the latest call's library.
    """

    def __init__(self, source: Source, build: Callable[[Call | None], Model]) -> None:
        self._source, self._build, self.missing = source, build, source.missing
        self._models: dict[Hashable, Model] = {}
        self._compiling = threading.Lock()
        self._latest: Model | None = None
        if not source.missing:
            self._for(None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._for(Call(args, kwargs))(*args, **kwargs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of inputs by name, got a {type(feeds).__name__}")
        return self._for(Call((), feeds)).run(feeds)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self._for(Call(args, kwargs)).profile(*args, **kwargs)

    def reset(self) -> None:
        for model in list(self._models.values()):
            model.reset()

    def export(self, path: str | os.PathLike[str]) -> None:
        self.latest.export(path)

    @property
    def report(self) -> Report:
        return self.latest.report

    @property
    def latest(self) -> Model:
        if self._latest is None:
            raise RouladeError(
                f"nothing is compiled yet, for lack of {self.missing}: "
                "call the model once, or give that to compile()"
            )
        return self._latest

    def _for(self, call: Call | None) -> Model:
        variant = self._source.variant(call)
        if variant not in self._models:
            with self._compiling:
                if variant not in self._models:
                    self._models[variant] = self._build(call)
        model, latest = self._models[variant], self._latest
        if latest is not None and latest is not model:
            model.contexts.take_state(latest.contexts)
        self._latest = model
        return model


def _example(args: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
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
