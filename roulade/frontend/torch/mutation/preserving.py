"""Runs a model eagerly, and puts it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .heap import Heap
from .storages import is_ordinary, storage_of, written_by


class _CopyOnWrite(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.intact = {storage_of(x) for x in tensors}
        self.saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in written_by(func, args, kwargs):
            if x.layout == torch.strided and storage_of(x) in self.intact:
                self.intact.remove(storage_of(x))
                self.saved.append((storage := x.untyped_storage(), storage.clone()))
        return func(*args, **(kwargs or {}))


@contextmanager
def preserving(*roots: Any) -> Iterator[None]:
    """Whatever runs within this context, all that `roots` reach is afterwards as it was."""
    heap = Heap({f"root {k}" if k else "": root for k, root in enumerate(roots)})
    tensors = list({id(x): x for x in heap.traced.values() if is_ordinary(x)}.values())
    before, watch = [x.data for x in tensors], _CopyOnWrite(tensors)
    try:
        heap.restore(heap.spare_iterators())
        with watch:
            yield
    finally:
        heap.restore()
        with _disable_current_modes():
            for storage, saved in watch.saved:
                if storage.nbytes() != saved.nbytes():
                    storage.resize_(saved.nbytes())
                storage.copy_(saved)
            for x, data in zip(tensors, before, strict=True):
                if _geometry(x) != _geometry(data):
                    x.data = data


def _geometry(x: Tensor) -> Any:
    return storage_of(x), x.dtype, x.shape, x.stride(), x.storage_offset()
