"""The values of tensors that no input affects, so that a test on them is decided while tracing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# What takes a tensor's value into Python.
READERS = {
    *(Tensor.item, Tensor.tolist, Tensor.is_nonzero, torch.is_nonzero, torch.equal, Tensor.equal),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__),
    *(torch.allclose, Tensor.allclose),
}


class Unknown(Exception):
    pass


@dataclass(eq=False)
class Call:
    """A call of PyTorch's, with a `Constant` for each tensor. It is made only if it is needed."""

    function: Callable[..., Any]
    arguments: Any
    written: list["Constant"] = field(default_factory=list)
    results: list[Any] | None = None  # The new values of `written`, and then what it returned.

    def operands(self) -> list["Constant"]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Constant)]

    def run(self) -> Any:
        copies = {x: x.value.clone() for x in self.written}
        args, kwargs = tree_map_only(Constant, lambda x: copies.get(x, x.value), self.arguments)
        result = self.function(*args, **kwargs)
        self.results = [*copies.values(), *tree_leaves(result)]
        return result


@dataclass(eq=False)
class Constant:
    traced: Tensor
    call: Call | None = None
    place: int = 0
    real: Tensor | None = None  # Of a weight, which no call made.

    @property
    def value(self) -> Any:
        return self.call.results[self.place] if self.call and self.call.results else self.real


def evaluate(call: Call) -> Any:
    """Raises `Unknown` if the call's result is random, or PyTorch cannot compute it."""
    pending = [call]
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.random.fork_rng([]):
        seed = torch.get_rng_state()
        while pending:
            operands = pending[-1].operands()
            if waiting := [x.call for x in operands if x.call and x.call.results is None]:
                pending.append(waiting[0])
                continue
            try:
                result = (last := pending.pop()).run()
            except Exception as error:
                raise Unknown from error
            if not torch.equal(seed, torch.get_rng_state()):
                last.results = None
                raise Unknown
    return result
