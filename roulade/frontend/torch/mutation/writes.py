"""Sees which memory a traced call writes to, and keeps those writes from the user's tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from .storages import is_ordinary, is_real, storage_of, written_by

aten = torch.ops.aten
_LIFTS = aten.lift_fresh.default, aten.lift_fresh_copy.default  # Of a tensor made in the call.
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class Writes(TorchFunctionMode):
    """Tensors are told apart by their storages, so a write through any view is seen."""

    def __init__(
        self,
        lifted: Mapping[Tensor, Tensor],
        inputs: Collection[Tensor],
        stale: Collection[int],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        """`lifted` gives the fake that export has put for each real weight. `stale` are the real
        storages that variables stand for, which the call must not get at in another way.
        `arrays` are the model's own, by path.
        """
        super().__init__()
        self.inputs, self.stale = {id(x) for x in inputs}, stale
        self.owners = {storage_of(fake): x for x, fake in lifted.items() if is_ordinary(x)}
        self.fakes: dict[int, Tensor] = {}  # That were written. Holding them keeps keys apart.
        self.real: dict[int, Tensor] = {}  # That would have been.
        self.missed: list[Tensor] = []  # Stale ones that were read.
        self.sees_strides, self._arrays = False, arrays
        self._views: list[Any] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        mode: Any = detect_fake_mode()
        self._dispatch, self._as_fake, mode.dispatch = mode.dispatch, mode.from_tensor, self._watch
        try:
            with self:
                yield
        finally:
            del mode.dispatch

    def _watch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.stale:
            operands = filter(is_real, tree_leaves((args, kwargs)))
            self.missed += (x for x in operands if storage_of(x) in self.stale)
        if targets := [x for x in written_by(func, args, kwargs) if is_ordinary(x)]:
            for x in targets:
                self._note(x)
            # A fake mode runs `real.add_(1)` for real, to fold the constant.
            real = {id(x) for x in targets if is_real(x)}
            args, kwargs = tree_map(
                lambda x: self._as_fake(x) if id(x) in real else x, (args, kwargs)
            )
        result = self._dispatch(func, types, args, kwargs or {})
        if (
            args
            and is_real(args[0])
            and (self.array_of(args[0]) if func in _LIFTS else getattr(func, "is_view", False))
        ):
            self._views.append(result)
            self.owners |= {storage_of(x): args[0] for x in tree_leaves(result)}
        return result

    def array_of(self, x: Tensor) -> str | None:
        """The path of the array whose memory it has."""
        bounds = ((path, *byte_bounds(array)) for path, array in self._arrays.items())
        return next((path for path, low, high in bounds if low <= x.data_ptr() < high), None)

    def _note(self, x: Tensor) -> None:
        if (owner := x if is_real(x) else self.owners.get(storage_of(x))) is not None:
            self.real[storage_of(owner)] = owner
        else:
            self.fakes[storage_of(x)] = x.untyped_storage()  # type: ignore[assignment]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if func == _GET_DATA:  # Tracing would lose sight of PyTorch's own.
                return args[0].detach()
            if func == _SET_DATA:
                return self._assign(*args)
            self.sees_strides |= func is Tensor.stride
        return func(*args, **(kwargs or {}))

    def _assign(self, x: Tensor, new: Tensor) -> None:
        """`x.data = new`, after which the object `x` is another name for `new`."""
        if is_real(x) or (storage_of(x) in self.owners and x._base is None):
            self._note(x)
        elif id(x) in self.inputs:
            x.copy_(new)
        else:
            alias, mode = new.view_as(new).detach(), get_proxy_mode()
            self._views.append(x.untyped_storage())
            with _disable_current_modes(), torch._C._DisableTorchDispatch():
                x.data = alias
            tracker = mode.tracer.tensor_tracker  # type: ignore[union-attr]
            tracker[x] = tracker[alias]
