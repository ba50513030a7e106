"""Stand-ins for weights that export cannot trace: sparse, made in inference mode, or on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ....errors import within
from ..sparse import dense
from .heap import Heap
from .storages import is_ordinary, storage_of


def made_plain(heap: Heap) -> dict[str, Tensor]:
    """By path. Those that shared memory still do, and on the CPU none is copied."""
    storages: dict[int, Any] = {}
    plain: dict[int, Tensor] = {}
    for path, x in heap.traced.items():
        if not isinstance(x, Tensor) or id(x) in plain or is_lazy(x):
            continue
        if x.layout != torch.strided and heap.parents[path].path in heap.modules:
            with within(repr(path)):
                new = torch.from_numpy(dense(x)).to(x.dtype)
        elif is_ordinary(x) and (x.is_inference() or not (x.is_cpu or x.is_meta)):
            if storage_of(x) not in storages:
                storages[storage_of(x)] = x.untyped_storage().cpu()
            new = torch.empty(0, dtype=x.dtype, device="cpu")
            new.set_(storages[storage_of(x)], x.storage_offset(), x.shape, x.stride())
        else:
            continue
        plain[id(x)] = nn.Parameter(new, False) if isinstance(x, nn.Parameter) else new
    return {path: plain[id(x)] for path, x in heap.traced.items() if id(x) in plain}
