"""A model as it stands between two calls: its Python values, its constants and its variables."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .heap import Heap
from .holders import Attributes
from .storages import is_ordinary, storage_of
from .variables import Variable, group

Axes = Mapping[str, frozenset[int]]  # By a tensor's path.


@dataclass(eq=False)
class State:
    """A tensor is a constant until a call is seen to change it. Then the call is traced again."""

    heap: Heap
    constants: dict[str, Tensor]  # By path.
    variables: list[Variable] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # Of the traced call that led here.
    growing: Axes = field(default_factory=dict)  # Extents that are to vary from call to call.
    ignored: tuple[str, ...] = ()  # Paths that never settle, and have not changed the graph.

    def members(self) -> dict[str, Variable]:
        return {path: variable for variable in self.variables for path in variable.members}

    def let_grow(self, axes: Axes) -> None:
        self.growing = axes
        for variable in self.variables:
            variable.let_grow(axes)

    def promote(self, written: Collection[int], after: Mapping[str, Any]) -> bool:
        """Makes variables of the constants that a call wrote to, by storage, or put others for.

        `after` has what each path then held. Gives whether there were any.
        """
        ousted = {p for p, x in self.constants.items() if _is_successor(after.get(p), x)}
        shifted = {self.heap.parents.get(path) for path in ousted}
        moving = ousted | {
            p
            for p in self.constants
            if (h := self.heap.parents.get(p)) in shifted and h and h.ordered
        }
        storages = {*written, *(storage_of(self.constants[path]) for path in ousted)}
        by_storage = defaultdict[int, dict[str, Tensor]](dict)
        for path, x in self.constants.items():
            if is_ordinary(x) and storage_of(x) in storages and self.heap.can_replace(path):
                by_storage[storage_of(x)][path] = x
        # One tensor of zeros often starts several states. They go their own ways, so each is a
        # variable from the start, unless a write could show that they are one.
        may_part = not any(storage_of(self.constants[path]) in written for path in moving)
        for storage, tensors in by_storage.items():
            if storage not in written and may_part and tensors.keys() <= moving:
                found = [v for path, x in tensors.items() for v in group({path: x})]
                for variable in found:
                    variable.entangled = len(found) > 1
            else:
                found = group(tensors)
            self.variables += found
            self.constants = {p: x for p, x in self.constants.items() if p not in tensors}
        self.let_grow(self.growing)
        return bool(by_storage)

    def source(self, variable: Variable) -> Variable | Tensor | None:
        """What gives another state's variable its value, when a call has left this one."""
        path = variable.path
        if (own := self.members().get(path)) is not None:
            return None if not variable.accepts(own) else own if own.data is None else own.data
        if path in self.constants:
            return variable.accepts_constant(self.constants[path])
        return variable.accepts_number(self.heap.values.get(path))

    def differences(self, after: "State") -> list[str]:
        """The paths at which `after` is not such as this. If none, one trace serves both."""
        mine, theirs = self.members(), after.members()
        found = dict.fromkeys(self._differences(after, mine, theirs))
        paths = (self._place(path, after) for path in found if not _is_under(path, self.ignored))
        return [path for path in dict.fromkeys(paths) if not _is_under(path, self.ignored)]

    def _differences(
        self, after: "State", mine: dict[str, Variable], theirs: dict[str, Variable]
    ) -> Iterator[str]:
        values, others = self.heap.values, after.heap.values
        yield from (p for p, x in values.items() if p not in others or others[p] != x)
        yield from (p for p in others if p not in values and p not in mine)
        yield from (p for p, x in self.constants.items() if after.constants.get(p) is not x)
        yield from (p for p in after.heap.traced if p not in self.heap.traced)
        for path, variable in mine.items():
            if path in theirs:
                same = self._layout(variable) == self._layout(theirs[path])
                yield from [] if same and variable.accepts(theirs[path]) else [path]
            elif path in after.constants:
                yield from [path] * (variable.accepts_constant(after.constants[path]) is None)
            elif variable.accepts_number(others.get(path)) is None:
                yield path

    def _layout(self, variable: Variable) -> Any:
        return {p: m.view for p, m in variable.members.items() if not _is_under(p, self.ignored)}

    def _place(self, path: str, after: "State") -> str:
        """An item that comes or goes is a change to its container."""
        for heap, other in (self.heap, after.heap), (after.heap, self.heap):
            while path in heap.parents and path not in other.parents:
                parent = heap.parents[path]
                if parent.path not in heap.parents or (
                    isinstance(parent, Attributes) and parent.path in other.parents
                ):
                    break
                path = parent.path
        return path

    def resized(self, after: "State") -> set[tuple[str, int]]:
        """The axes of variables whose extents a call has changed."""
        theirs = after.members()
        return {
            (path, axis)
            for path, variable in self.members().items()
            if path in theirs and len(variable.shape) == len(theirs[path].shape)
            for axis, pair in enumerate(zip(variable.shape, theirs[path].shape, strict=True))
            if pair[0] != pair[1] and axis not in variable.varying
        }


def axes_by_path(pairs: Collection[tuple[str, int]]) -> Axes:
    return {path: frozenset(k for p, k in pairs if p == path) for path, _ in pairs}


def _is_successor(new: Any, old: Tensor) -> bool:
    """Whether the next call may treat `new` as this one did `old`."""
    if new is old or not isinstance(new, torch.Tensor) or not is_ordinary(old):
        return False
    return (new.dtype, new.ndim) == (old.dtype, old.ndim)


def _is_under(path: str, roots: Iterable[str]) -> bool:
    return any(path == root or path.startswith((f"{root}.", f"{root}[")) for root in roots)
