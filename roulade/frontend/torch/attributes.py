"""What `forward` assigns to a module, which export neither treats as state nor fully undoes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...errors import UnsupportedError, within
from .nodes import user_path
from .sparse import dense

_REGISTERED = ("_parameters", "_buffers", "_modules", "_flat_weights")


@contextmanager
def restoring(root: nn.Module) -> Iterator[None]:
    """Undoes what `forward` does to attributes, and to the lists and dicts in them."""
    tables = [vars(module) for module in root.modules()]
    held = (item for table in tables for item in table.values() if isinstance(item, list | dict))
    saved: list[tuple[Any, Any]] = [(item, item.copy()) for item in (*tables, *held)]
    try:
        yield
    finally:
        for item, contents in saved:
            if isinstance(item, list):
                item[:] = contents
            else:
                for key in item.keys() - contents.keys():
                    del item[key]
                item.update(contents)


def make_plain(root: nn.Module) -> None:
    """Replaces sparse weights, and those made in inference mode, by ones that export can trace."""
    for path, module in root.named_modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for table in tables:
            for name, x in table.items():
                if (
                    isinstance(x, Tensor)
                    and not is_lazy(x)
                    and (x.layout != torch.strided or x.is_inference())
                ):
                    with within(repr(user_path(f"{path}.{name}"))):
                        plain = torch.from_numpy(dense(x))
                    table[name] = (
                        nn.Parameter(plain, False) if isinstance(x, nn.Parameter) else plain
                    )


def buffers_of(root: nn.Module) -> dict[str, Tensor]:
    return dict(root.named_buffers(remove_duplicate=False))


def write_back(root: nn.Module, before: dict[str, Tensor], results: list[Any]) -> list[Any]:
    """Turns `self.h = new` into a write to the buffer, which export misses in a submodule.

    Gives the results, copied if such a write could reach them.
    """
    after = buffers_of(root)
    changed = [name for name, old in before.items() if after.get(name) is not old]
    for name in changed:
        old, new = before[name], after.get(name)
        if new is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise UnsupportedError(
                f"the buffer {user_path(name)!r} must keep its dtype and shape, {old.dtype} and "
                f"{list(old.shape)}, to be state between calls: pass it in and return it instead"
            )
    if not changed:
        return results
    results = [x.clone() if isinstance(x, Tensor) else x for x in results]
    for name, new in [(name, after[name].clone()) for name in changed]:
        before[name].copy_(new)
    return results


def held_tensors(root: nn.Module, buffers: Collection[str]) -> dict[str, list[Tensor]]:
    """By attribute. A buffer that is not among `buffers` began as None, and counts too."""
    found = {
        user_path(f"{path}.{name}"): [x for x in tree_leaves(item) if isinstance(x, Tensor)]
        for path, module in root.named_modules()
        for name, item in vars(module).items()
        if name not in _REGISTERED and (isinstance(item, Tensor) or _is_filled(item))
    }
    found |= {user_path(k): [x] for k, x in buffers_of(root).items() if k not in buffers}
    return {name: tensors for name, tensors in found.items() if tensors}


def assigned(before: dict[str, list[Tensor]], after: dict[str, list[Tensor]]) -> list[str]:
    return [k for k in after if list(map(id, after[k])) != list(map(id, before.get(k, ())))]


def refuse_state(root: nn.Module, buffers: Collection[str], call: Callable[[], Any]) -> None:
    """Makes a second call. An attribute is state if that both reads it and changes it.

    A cache is only read, and a result that is kept for inspection is only changed.
    """
    before = held_tensors(root, buffers)
    versions = {name: [x._version for x in tensors] for name, tensors in before.items()}
    with _Reads() as reads:
        result = call()
    reads.note(result)
    changed = assigned(before, held_tensors(root, buffers))
    changed += [name for name in before if [x._version for x in before[name]] != versions[name]]
    if state := [k for k in before if k in changed and reads.seen & set(map(id, before[k]))]:
        raise UnsupportedError(
            f"the model keeps state between calls in {', '.join(map(repr, state))}: "
            "give each tensor its first value with register_buffer, or pass it in and return it"
        )


def _is_filled(item: Any) -> bool:
    return isinstance(item, list | tuple | dict) and len(item) > 0


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def note(self, nest: Any) -> None:
        self.seen.update(map(id, tree_leaves(nest)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))
