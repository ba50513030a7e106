"""Fake-tensor propagation: runs a graph without data, to see what each node shares and writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from ..errors import UnsupportedError
from .recurrent import whole_layers

GRADIENTS = "all that needs gradients (for inference, call the model under torch.no_grad())"


class FakeTensorPropagation(Interpreter):
    """Dynamo guards on grad mode, strides and all else that is seen here, so it holds for good."""

    module: GraphModule

    def __init__(self, module: GraphModule, args: Sequence[Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.writes: dict[Node, set[int]] = {}  # The storages.
        self.obstacles: dict[Node, str] = {}  # What is never compiled, whatever the operator.
        gradients, mode = torch.is_grad_enabled(), FakeTensorMode(shape_env=ShapeEnv())
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            fakes = [_fake(x, mode) if isinstance(x, Tensor) else x for x in args]
            with mode, enable_python_dispatcher(), whole_layers():
                self.run(*fakes)

    def storages(self, node: Node) -> list[int]:
        return list(map(_storage, tensors_in(self.env[node])))

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and isinstance(self.fetch_attr(str(n.target)), Tensor):
            raise UnsupportedError(f"Dynamo froze {n.target!r}, whose changes would be missed")
        operands = tensors_in([self.env[x] for x in n.all_input_nodes])
        if not operands and not tensors_in(n.meta.get("example_value")):
            return super().run_node(n)  # A size, or a change of mode.
        versions, gradients = [x._version for x in operands], torch.is_grad_enabled()
        # What is made in inference mode does not count its writes.
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            result = super().run_node(n)
        written = [x for x, old in zip(operands, versions, strict=True) if x._version != old]
        self.writes[n] = set(map(_storage, written))
        if n.op.startswith("call") and (found := _obstacle(operands, tensors_in(result) + written)):
            self.obstacles[n] = found
        return result


def tensors_in(nest: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]


def _fake(x: Tensor, mode: FakeTensorMode) -> Tensor:
    if not x.is_inference() or x.layout != torch.strided:
        return mode.from_tensor(x, static_shapes=True)
    with mode:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _storage(x: Tensor) -> int:
    is_plain = x.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return x.untyped_storage()._cdata if is_plain else id(x)


def _obstacle(operands: list[Tensor], results: list[Tensor]) -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "all under torch.func or forward-mode differentiation"
    if any(x.requires_grad and (x.grad_fn or torch.is_grad_enabled()) for x in results):
        return GRADIENTS
    if torch.is_autocast_enabled("cpu"):
        return "all under torch.autocast"
    for x in operands + results:
        if not x.is_cpu:
            return f"all on the device {x.device}"
        if type(x) is not FakeTensor or x.layout != torch.strided or x.is_nested:
            return "all on sparse tensors, nested tensors and subclasses of Tensor"
    return None
