"""Runs a model in eager PyTorch, and leaves no trace of it."""

import random
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from roulade_runtime.signature import Tree

from ...original import Jitter, Results
from ..exporting.tracing import process_wide
from ..mutation.preserving import preserving
from ..mutation.storages import is_ordinary, written_by
from ..nesting import Leaves

_UNFILLED = torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty
_WEIGHTS_KEPT = 32
_WEIGHT_SIZES = range(1 << 10, 1 << 22)


@contextmanager
def eagerly(*roots: Any, seed: int = 0) -> Iterator[None]:
    """Afterwards the roots and the random generators are as they were."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with (
        process_wide,
        # Otherwise `torch.cond` and any part under `torch.compile` would compile, perhaps with us.
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng(devices),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        preserving(*roots),
        _AsTraced(),
    ):
        try:
            for generator in random, np.random:
                generator.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _AsTraced(TorchFunctionMode):
    """Fills new tensors that have no values with NaN, where any result counts as right.

    Under any mode, too, `nn.TransformerEncoder` computes padded positions as it does when traced.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNFILLED:
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result


class Jittering(TorchDispatchMode):
    """Gives every operator slightly different floats, which shows how much rounding can matter."""

    supports_higher_order_operators = True

    def __init__(self, jitter: Jitter) -> None:
        super().__init__()
        self.jitter = jitter
        # A loop reads the same weights at every step. Each is held, so its address stays its own.
        self.kept: OrderedDict[Hashable, tuple[Tensor, Tensor]] = OrderedDict()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = written_by(func, args, kwargs)

        def moved(x: Tensor) -> Tensor:
            is_read = is_ordinary(x) and not any(x is other for other in written)
            return self._moved(x) if is_read and x.is_floating_point() else x

        if not getattr(func, "is_view", False):
            args = tree_map_only(Tensor, moved, args)
        for key, (x, _) in list(self.kept.items()) if written else ():
            if any(_memory(x) == _memory(other) for other in filter(is_ordinary, written)):
                del self.kept[key]
        return func(*args, **(kwargs or {}))

    def _moved(self, x: Tensor) -> Tensor:
        key = x.data_ptr(), x.dtype, x.shape, x.stride()
        if key in self.kept:
            self.kept.move_to_end(key)
            return self.kept[key][1]
        values = torch.from_numpy(self.jitter(x.double().numpy(force=True)))
        moved = torch.empty_like(x).copy_(values)
        if x.numel() in _WEIGHT_SIZES:
            self.kept[key] = x, moved
            if len(self.kept) > _WEIGHTS_KEPT:
                self.kept.popitem(last=False)
        return moved


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def array_of(x: Any) -> np.ndarray:
    if not isinstance(x, Tensor):
        return np.asarray(x)
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def flattened(item: Any, path: str, read: Callable[[Any], Any]) -> Results:
    """What a nest holds, named as a library names it. `read` is applied to the tensors."""
    leaves = Leaves()
    tree = leaves.describe(item, path)

    def walk(tree: Tree, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(tree, int):
            yield path, read(leaves.tensors[tree])
        elif tree["kind"] == "literal":
            yield path, tree["value"]
        elif "items" in tree:
            keys = tree.get("keys", range(len(tree["items"])))
            children = *zip(keys, tree["items"], strict=True), *tree.get("attributes", {}).items()
            for key, child in children:
                yield from walk(child, f"{path}.{key}")

    has_names = path == "output" and isinstance(tree, dict) and "keys" in tree
    return {name.removeprefix("output." * has_names): x for name, x in walk(tree, path)}
