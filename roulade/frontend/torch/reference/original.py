"""A module, a function or an exported program, as eager PyTorch runs it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from roulade_runtime.model import Model

from ....errors import InputError, RouladeError
from ...original import ARGUMENT, Differing, Fact, Feeds, Jitter, Results, Run, run_each
from ...source import Call
from .. import exported
from ..nesting import Arguments, parameters_of
from .eager import Jittering, array_of, eagerly, flattened
from .facts import module_facts, modules_of, program_facts

_CALLS_KEPT = 8  # Of a submodule, to try it on.


class TorchOriginal:
    engine = "PyTorch"
    may_crash, may_hide_state = False, True

    def __init__(self, model: Any, call: Call | None) -> None:
        self.model = exported.load(model) if isinstance(model, Path) else model
        if not callable(self.model) and not isinstance(self.model, ExportedProgram):
            raise InputError(f"expected a model as compile takes it, got a {type(model).__name__}")
        self.call = call
        self.constants: Feeds = {}
        self.state: Mapping[str, Any] = {}

    @cached_property
    def example(self) -> Feeds | None:
        call, parameters = self.call, self._template[0]
        if call is None and isinstance(self.model, ExportedProgram) and self.model.example_inputs:
            call = Call(*self.model.example_inputs)
        if call is None:
            return None
        return _feeds_of(Arguments(parameters, call))

    def run(self, calls: Iterable[Feeds], jitter: Jitter | None = None, seed: int = 0) -> Run:
        call = partial(self._call, self._function, None)
        with (
            eagerly(self._function, self.call, seed=seed),
            Jittering(jitter) if jitter else nullcontext(),
        ):
            return run_each(call, calls)

    def second_opinion(self, calls: list[Feeds]) -> Run:
        return Run()

    def run_library(self, model: Model, calls: Iterable[Feeds]) -> Run:
        return run_each(partial(self._call, model, "cpu"), calls)

    def facts(self) -> Iterator[Fact]:
        if isinstance(self.model, ExportedProgram):
            yield from (fact for _, fact in program_facts(self.model))
        else:
            for path, module in modules_of(self.model).items():
                yield from module_facts(path, module)

    def first_changed(self, calls: list[Feeds], is_new: Callable[[Fact], bool]) -> str | None:
        if isinstance(self.model, ExportedProgram):
            paths = [path for path, fact in program_facts(self.model) if is_new(fact)]
            return next(filter(None, paths), "" if paths else None)
        modules = modules_of(self.model)
        new = {path: set(filter(is_new, module_facts(path, x))) for path, x in modules.items()}
        with eagerly(self.model, self.call):
            finished = self._record(self.model, modules, calls)
            # What a call changes is state, which may just be further on than when compiling.
            new = {path: new[path] & set(module_facts(path, x)) for path, x in modules.items()}
        # A module that is never called, as a parametrization, counts for the one around it.
        changed = {_nearest(path, finished) for path, facts in new.items() if facts}
        return next((path for path in [*finished, ""] if path in changed), None)

    def first_miscompiled(self, calls: list[Feeds], differing: Differing) -> str | None:
        is_exported = isinstance(self.model, ExportedProgram)
        with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own internals.
            root = torch.export.unflatten(self.model) if is_exported else self.model
        modules = modules_of(root)
        with eagerly(root, self.call):
            finished = self._record(root, modules, calls)

        def differs(path: str) -> bool:
            first, *_ = own = finished[path]
            feeds = list(map(_feeds_of, own))
            shapes = [[(name, x.shape) for name, x in each.items()] for each in feeds]
            alike = [each for each, shape in zip(feeds, shapes, strict=True) if shape == shapes[0]]
            return bool(differing(modules[path], *first.rebuild(first.tensors), alike))

        def descend(outer: str) -> str:
            inner = (x for x in finished if x and _nearest(x.rpartition(".")[0], finished) == outer)
            found = next((path for path in inner if finished[path] and differs(path)), None)
            return outer if found is None else descend(found)

        return descend("") or None

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return self.model.module() if isinstance(self.model, ExportedProgram) else self.model

    @cached_property
    def _template(self) -> tuple[Any, Arguments]:
        """The model's parameters, and a call that shows how tensors are nested in them."""
        if isinstance(self.model, ExportedProgram):
            parameters, call = exported.template(self.model)
        elif self.call is None:
            raise InputError("a module or a function needs example arguments")
        else:
            parameters = parameters_of(getattr(self.model, "_orig_mod", self.model))
            call = self.call
        return parameters, Arguments(parameters, call)

    def _call(self, function: Callable[..., Any], device: str | None, feeds: Feeds) -> Results:
        """On copies of the feeds. Those that it changes are among its results."""
        template = self._template[1]
        if set(feeds) != set(template.names):
            raise InputError(f"the model takes {template.names}, but the library {list(feeds)}")
        tensors = [
            torch.from_numpy(np.array(feeds[name], order="C")).to(device or _device_of(like))
            for name, like in zip(template.names, template.tensors, strict=True)
        ]
        for k, like in enumerate(template.tensors):
            if getattr(like, "dtype", None) == torch.bfloat16:
                tensors[k] = tensors[k].bfloat16()
        args, kwargs = template.rebuild(tensors)
        results = flattened(function(*args, **kwargs), "output", lambda x: array_of(x).copy())
        for name, item in (*zip(template.by_place, args, strict=True), *kwargs.items()):
            for path, x in flattened(item, name, array_of).items():
                both = isinstance(x, np.ndarray) and path in feeds
                is_same = both and np.array_equal(x, feeds[path], equal_nan=True)
                results[ARGUMENT + path] = feeds[path] if is_same else x
        return results

    def _record(
        self, root: Any, modules: dict[str, nn.Module], calls: list[Feeds]
    ) -> dict[str, list[Arguments]]:
        """The arguments of each submodule, in the order in which their first calls end."""
        seen: dict[str, list[Arguments]] = {path: [] for path in modules}
        finished: dict[str, list[Arguments]] = {}

        def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            if len(seen[path]) < _CALLS_KEPT:
                with suppress(RouladeError):  # It could not be compiled by itself.
                    given = Arguments(parameters_of(module), Call(args, kwargs))
                    given.tensors = [
                        x.clone() if isinstance(x, Tensor) else x for x in given.tensors
                    ]
                    seen[path].append(given)

        def after(path: str, *_: Any) -> None:
            finished.setdefault(path, seen[path])

        with ExitStack() as hooks:
            for path, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    register = partial(module.register_forward_pre_hook, with_kwargs=True)
                    hooks.enter_context(register(partial(before, path), prepend=True))
                    hooks.enter_context(module.register_forward_hook(partial(after, path)))
            run_each(partial(self._call, root, None), calls)
        return finished


def in_turn(functions: Mapping[str, Callable[..., Any]]) -> Callable[..., Results]:
    """One function that calls each of these, with a pair of its args and kwargs."""

    def each_once(**calls: Any) -> Results:
        results: Results = {}
        for name, (args, kwargs) in calls.items():
            result = functions[name](*args, **kwargs)
            results |= flattened(result, name, lambda x: array_of(x).copy())
        return results

    return each_once


def _feeds_of(given: Arguments) -> Feeds:
    return dict(zip(given.names, map(array_of, given.tensors), strict=True))


def _nearest(path: str, known: dict[str, Any]) -> str:
    while path and path not in known:
        path = path.rpartition(".")[0]
    return path


def _device_of(x: Any) -> torch.device | str:
    return x.device if isinstance(x, Tensor) and not x.is_meta else "cpu"
