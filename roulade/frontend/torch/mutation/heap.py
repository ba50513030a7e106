"""A snapshot of all that a model can reach, by paths such as `encoder.frames[0]`.

The walk follows attributes, containers and closures. Of a class or a Python module it follows only
the names that occur in code which it has reached, and so stays out of what `forward` cannot run.
"""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import _lru_cache_wrapper, lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .holders import Fields, Holder, Name, Namespace, Wrapped, holders_of
from .iterators import is_iterator, position, spare

TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
ATOMS = {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
# Code whose own variables are not the model's, and objects whose insides are not.
_OURS = "roulade", "roulade_runtime"
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "_pytest", *_OURS}
_LIBRARIES -= {"__main__"}
_MACHINERY = (
    *("logging", "threading", "multiprocessing", "concurrent", "asyncio", "_io", "re", "typing"),
    *("enum", "pathlib", "inspect", "_weakrefset", "contextlib", "sympy", "torch.fx", *_OURS),
)
# Run without being named.
_IMPLICIT = (
    *("forward", "__call__", "__init__", "__post_init__", "__getattr__", "__setattr__"),
    *("__getitem__", "__setitem__", "__iter__", "__next__", "__enter__", "__exit__"),
)


class Heap:
    """`roots` gives the paths that all others start from. One of them may be ""."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: list[Holder] = []
        self.traced: dict[str, Any] = {}  # Tensors and symbolic numbers, under each of their paths.
        self.values: dict[str, Any] = {}  # All else: equal if a model cannot tell them apart.
        self.parents: dict[str, Holder] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self._paths: dict[Holder, dict[Any, str]] = {}
        self._tuples: dict[int, Fields] = {}
        self._iterators: dict[str, Any] = {}
        self._caches: list[tuple[Any, int]] = []
        _Walk(self).run(roots)

    def restore(self, replaced: Mapping[str, Any] | None = None) -> None:
        """Puts everything back, but for the paths in `replaced`. Leaves tensors' elements alone."""
        tuples: dict[int, Any] = {}

        def wanted(holder: Holder) -> dict[Any, Any]:
            if not replaced or holder not in self._paths:
                return holder.contents
            paths = self._paths[holder]
            return {k: item(x, paths[k]) if k in paths else x for k, x in holder.contents.items()}

        def item(x: Any, path: str) -> Any:
            if id(x) not in self._tuples:
                return (replaced or {}).get(path, x)
            if id(x) not in tuples:
                contents = wanted(fields := self._tuples[id(x)])
                tuples[id(x)] = (
                    x if same_contents(contents, fields.contents) else fields.rebuilt(contents)
                )
            return tuples[id(x)]

        for holder in self.holders:
            if not same_contents(contents := wanted(holder), holder.read()):
                holder.write(contents)
        for function, misses in self._caches:  # What it has learned since may be a fake tensor.
            if function.cache_info().misses != misses:
                function.cache_clear()

    def can_replace(self, path: str) -> bool:
        return not isinstance(self.parents.get(path), Wrapped | None)

    def spare_iterators(self) -> dict[str, Any]:
        """Iterators and random generators cannot be wound back, so a call is given copies."""
        spares = {id(x): spare(x, path) for path, x in self._iterators.items()}
        return {path: spares[id(x)] for path, x in self._iterators.items()}


class _Walk:
    """Breadth first, so that an object is known by its shortest path. Code comes after data."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.first_paths: dict[int, str] = {}
        self.taken = Counter[str]()
        self.data: deque[tuple[Any, str]] = deque()
        self.code: deque[Callable[[], None]] = deque()
        self.names = set(_IMPLICIT)
        self.waiting: dict[str, list[tuple[Any, str]]] = defaultdict(list)
        self.followed: set[tuple[int, str]] = set()

    def run(self, roots: Mapping[str, Any]) -> None:
        for path, root in roots.items():
            self._meet(root, path)
        while self.data or self.code:
            self._open(*self.data.popleft()) if self.data else self.code.popleft()()

    def _meet(self, x: Any, path: str) -> None:
        heap, kind = self.heap, type(x)
        if issubclass(kind, TRACED):
            heap.traced[path] = x
        elif kind in ATOMS or issubclass(kind, np.generic) or (kind is tuple and not x):
            heap.values[path] = _atom(x)
        elif is_iterator(kind):
            heap._iterators[path], heap.values[path] = x, position(x)
        elif id(x) in self.first_paths:
            heap.values[path] = self.first_paths[id(x)]
        else:
            self.first_paths[id(x)] = path
            self.data.append((x, path))

    def _open(self, x: Any, path: str) -> None:
        heap, kind = self.heap, type(x)
        if issubclass(kind, type | ModuleType):
            heap.values[path] = id(x)
            self.code.append(lambda: self._namespace(x))
            return
        holders = [] if is_machinery(kind) else list(holders_of(x, path))
        heap.values[path] = kind, _identity(x, holders)
        if issubclass(kind, torch.nn.Module):
            heap.modules[path] = x
        elif kind is np.ndarray:
            heap.arrays[path] = x
        for holder in holders:
            if holder.owner is x or self.first_paths.setdefault(id(holder.owner), path) == path:
                self._hold(holder)
        if kind is FunctionType:
            self._function(x, path)
        elif kind is _lru_cache_wrapper:
            heap._caches.append((x, x.cache_info().misses))
        if holders:
            self.code.append(lambda: self._namespace(kind))

    def _hold(self, holder: Holder) -> None:
        heap = self.heap
        heap.holders.append(holder)
        if isinstance(holder, Fields):
            heap._tuples[id(holder.owner)] = holder
        if len(holder.contents) > 1000 and set(map(type, holder.contents.values())) <= ATOMS:
            heap.values[self._unused(f"{holder.path}[...]")] = tuple(holder.contents.items())
            return
        paths = heap._paths[holder] = {}
        for key, x in holder.contents.items():
            if (path := holder.path_of(key)) is not None:
                path = paths[key] = self._unused(path)
                self._meet(x, path)
                heap.parents[path] = holder

    def _unused(self, path: str) -> str:
        """Two closures, say, may each have a variable of one name."""
        self.taken[path] += 1
        return path if self.taken[path] == 1 else f"{path}#{self.taken[path]}"

    def _function(self, function: FunctionType, path: str) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if self.first_paths.setdefault(id(cell), path) == path:
                self._hold(next(holders_of(cell, name)))
        table = function.__globals__
        if is_library(table.get("__name__", "__main__")):
            return
        is_installed = "site-packages" in function.__code__.co_filename
        for name in names_in(function.__code__):
            # A package keeps its models' state with them, and not in the packages that it imports.
            if not (is_installed and _is_imported(table.get(name), table.get("__name__", ""))):
                self.code.append(partial(self._follow, table, "", name))
            self.names.add(name)
            self.code += (partial(self._follow, *x, name) for x in self.waiting.pop(name, ()))

    def _namespace(self, x: Any) -> None:
        is_module = isinstance(x, ModuleType)
        for space in [x] if is_module else x.__mro__:
            home = vars(space).get("__name__" if is_module else "__module__")
            if is_library(home) or (id(space), "") in self.followed:
                continue
            self.followed.add((id(space), ""))
            owner, prefix = (vars(space), home) if is_module else (space, space.__name__)
            self.heap.holders.append(Namespace(owner, prefix, self.names))
            for name in list(vars(space)):
                if name in self.names:
                    self._follow(owner, prefix, name)
                else:
                    self.waiting[name].append((owner, prefix))

    def _follow(self, owner: Any, prefix: str, name: str) -> None:
        if (id(owner), name) not in self.followed and name not in ("__dict__", "__builtins__"):
            self.followed.add((id(owner), name))
            self._hold(Name(owner, prefix, name))


@lru_cache(maxsize=1 << 12)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for x in code.co_consts if isinstance(x, CodeType) for name in names_in(x))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _is_imported(x: Any, module: str) -> bool:
    if not isinstance(x, type | FunctionType | ModuleType):
        return False
    home = x.__name__ if isinstance(x, ModuleType) else x.__module__
    return str(home).rpartition(".")[0] != module.rpartition(".")[0]


def is_library(module: Any) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] in _LIBRARIES


def is_machinery(kind: type) -> bool:
    module = str(kind.__module__)
    if module in ("threading", "_thread") and "local" in kind.__name__:
        return False
    if issubclass(kind, torch.nn.Module):
        return False
    return module.startswith("torch._") or any(f"{module}.".startswith(f"{m}.") for m in _MACHINERY)


def _atom(x: Any) -> Any:
    return type(x), x if x == x else "nan"


def _identity(x: Any, holders: list[Holder]) -> Any:
    """What sets an object apart from others of its type, besides what it holds."""
    if isinstance(x, FunctionType):
        return x.__code__
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, None if holders else id(x)
    if holders:
        return tuple(len(holder.contents) for holder in holders if holder.ordered)
    return x if isinstance(x, slice | frozenset | np.dtype | PurePath) else id(x)


def same_contents(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return len(a) == len(b) and all(
        (j is k or j == k) and (x is y or (type(x) is type(y) is bytes and x == y))
        for (j, x), (k, y) in zip(a.items(), b.items(), strict=True)
    )
