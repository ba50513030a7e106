"""Watches each call of PyTorch's: what it writes, what may share memory, and what is constant.

A tensor that comes out of a branch or a trip is a new one here, where in Python it *is* one of
several others. That shows only if one of them is written in place. The rest are then stale, and
any use of them is refused.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..dtypes import is_supported
from . import markers
from .constants import READERS, Call, Constant, Unknown, evaluate
from .refusals import Refusal
from .subscripts import SUBSCRIPTS
from .symbols import SYMBOLIC

_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim", "_version")}
_QUESTIONS |= {torch.sym_not, torch.sym_min, torch.sym_max, torch.sym_int, torch.sym_float}
_VIEWS_OR_COPIES = {Tensor.contiguous, Tensor.reshape, Tensor.reshape_as, Tensor.flatten}
_VIEWS_OR_COPIES |= {Tensor.ravel, torch.reshape, torch.flatten, torch.ravel}
_CASTS = {Tensor.to, Tensor.type, Tensor.float}
_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "set_"}
_RESHAPING |= {"resize_", "resize_as_", "as_strided_", "__set__"}
_IN_SLICE = object()  # Stands for a tensor in a slice, which would not be replaced by its value.
STALE = "a tensor is used that may be the same as one that was written in place: clone one of them"


@dataclass(eq=False)
class Origin:
    sources: set["Origin"] = field(default_factory=set)  # What it may be, in Python.

    def reach(self) -> set["Origin"]:
        found, pending = {self}, [self]
        while pending:
            fresh = pending.pop().sources - found
            found |= fresh
            pending += fresh
        return found


@dataclass(eq=False, kw_only=True)
class Storage(Origin):
    owner: Tensor  # The tensor that the others are views of.
    born: int  # 0 for an input or a weight.
    version: int = 0  # Ours, which goes back when a probe is undone.
    writes: int = 0  # PyTorch's count, when it was last looked at.


@dataclass(eq=False)
class Accesses:
    """What a loop or a branch does to the storages that are older than it."""

    start: int
    read: set[Storage] = field(default_factory=set)
    written: dict[Storage, int] = field(default_factory=dict)  # With the version before.
    varies: bool = False  # Whether an input affects any of them.


class Memory(TorchFunctionMode):
    def __init__(self, weights: Mapping[Tensor, Tensor]) -> None:
        """`weights` has the fake that stands for each constant."""
        super().__init__()
        self.clock = count(1)
        self.calls = 0  # Of PyTorch's, so far.
        self.watching: list[Accesses] = []
        self.stale: set[Storage] = set()
        self._storages: dict[int, Storage] = {}
        self._merged: list[Storage] = []
        self._constants = {(id(x), 0): Constant(x, real=real) for real, x in weights.items()}

    def storage(self, x: Tensor, is_new: bool = False) -> Storage:
        with torch._C.DisableTorchFunction():
            owner = x if x._base is None else x._base
            key = owner.untyped_storage()._cdata if torch._C._has_storage(owner) else id(owner)
        if key not in self._storages:
            born = next(self.clock) if is_new and owner is x else 0
            self._storages[key] = Storage(owner=owner, born=born, writes=_writes(owner))
        return self._storages[key]

    def link(self, x: Tensor, sources: Iterable[Tensor | Origin]) -> Tensor:
        """Notes that in Python `x`, or a part of it, may be any of `sources`."""
        storage = self.storage(x)
        storage.sources |= {s if isinstance(s, Origin) else self.storage(s) for s in sources}
        self._merged.append(storage)
        return x

    def is_constant(self, x: Tensor) -> bool:
        return self._read(x, None) is not None

    def may_be_one(self, a: Tensor, b: Tensor) -> bool:
        first, second = self.storage(a), self.storage(b)
        return first is not second and not first.reach().isdisjoint(second.reach())

    def check_fresh(self, tensors: Iterable[Tensor]) -> None:
        if self.stale and not self.stale.isdisjoint(map(self.storage, tensors)):
            raise Refusal(STALE)

    def catch_up(self, x: Tensor) -> bool:
        """Whether the tensor has been written since the last look. Scripted code writes unseen."""
        storage = self.storage(x)
        if is_written := _writes(x) > storage.writes:
            storage.writes = _writes(x)
            self.note_write(x)
        return is_written

    def note_write(self, x: Tensor) -> None:
        storage = self.storage(x)
        for accesses in self._since(storage):
            accesses.written.setdefault(storage, storage.version)
        storage.version = next(self.clock)
        if self.watching and (small := getattr(x, "constant", None)) is not None:
            x.fake_mode.fake_tensor_converter.invalidate_constant_aliases(small)  # type: ignore[attr-defined]
        if self._merged:
            reach = storage.reach()
            sharing = [other for other in self._merged if not reach.isdisjoint(other.reach())]
            self.stale |= {s for s in (*reach, *sharing) if isinstance(s, Storage)} - {storage}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in _QUESTIONS:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            raise Refusal("writes cannot be seen in inference mode: use torch.no_grad()")
        leaves = list(_leaves([args, kwargs]))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        constants = {id(x): self._read(x, func) for x in tensors}
        self.calls += 1
        call = None
        if all(constants.values()) and func not in markers.ALL and all(map(_is_fixed, leaves)):
            call = Call(func, tree_map_only(Tensor, lambda x: constants[id(x)], (args, kwargs)))
        if call and func in READERS:
            with suppress(Unknown):
                return evaluate(call)
        if call and func in _CASTS and not is_supported(args[0].dtype):
            with suppress(Unknown):  # A constant of float8, say, is fine once it is widened.
                return evaluate(call).clone()
        counts = list(map(_writes, tensors))
        result = SUBSCRIPTS.get(func, func)(*args, **kwargs)
        if func in _VIEWS_OR_COPIES and tensors and self.storage(tensors[0]).sources:
            # Which it is in Python depends on strides that a merged tensor does not keep.
            copy = result.clone()
            self.storage(copy, is_new=True)
            return self.link(copy, tensors[:1])
        written = [x for x, old in zip(tensors, counts, strict=True) if _writes(x) != old]
        self._note_results(call, list({id(x): x for x in written}.values()), result)
        return result

    def _read(self, x: Tensor, func: Any) -> Constant | None:
        self.catch_up(x)
        storage = self.storage(x)
        if storage in self.stale:
            raise Refusal(STALE)
        constant = self._constants.get((id(x), storage.version))
        if not constant and type(x) in (Tensor, torch.nn.Parameter) and not storage.version:
            constant = Constant(x, real=x)
        for accesses in self._since(storage):
            accesses.read.add(storage)
            accesses.varies |= not constant
            if getattr(func, "__name__", "") in _RESHAPING:
                raise Refusal("it changes the shape or the data of an older tensor in place")
        return constant

    def _note_results(self, call: Call | None, written: list[Tensor], result: Any) -> None:
        if call:
            by_tensor = {id(x.traced): x for x in call.operands()}
            call.written = [by_tensor[id(x)] for x in written]
        for x in written:
            self.storage(x).writes = _writes(x)
            self.note_write(x)
        # Each would be written through a copy of its own.
        is_known = call and len(written) == len(set(map(self.storage, written)))
        for place, x in enumerate([*written, *tree_leaves(result)]):
            if isinstance(x, Tensor):
                key = id(x), self.storage(x, is_new=True).version
                if is_known:
                    self._constants.setdefault(key, Constant(x, call, place))

    def _since(self, storage: Storage) -> list[Accesses]:
        return [accesses for accesses in self.watching if storage.born < accesses.start]


def _writes(x: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if x.is_inference() else x._version


def _leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | tuple | dict):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from _leaves(part)
    elif isinstance(nest, slice):
        bounds = nest.start, nest.stop, nest.step
        yield from (_IN_SLICE if isinstance(x, Tensor) else x for x in bounds)
    else:
        yield nest


def _is_fixed(leaf: Any) -> bool:
    varies = leaf is _IN_SLICE or isinstance(leaf, (*SYMBOLIC, torch.Generator))
    return not varies and not callable(leaf)
