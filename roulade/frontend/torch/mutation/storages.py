"""The memory behind tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves


def storage_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def is_ordinary(x: Any) -> bool:
    """Whether it is a tensor with memory of its own to look at."""
    plain = isinstance(x, Tensor) and not is_lazy(x) and x.layout == torch.strided
    return plain and not x.is_nested and torch._C._has_storage(x)


def is_real(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and is_ordinary(x)


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The operands that an ATen operator writes to."""
    if not isinstance(operator, torch._ops.OpOverload):
        return []
    schema = operator._schema.arguments
    if operator._schema.is_mutable:
        names = [argument.name for argument in schema if argument.is_write]
    elif "batch_norm" in operator._schema.name:  # Its schema does not say so.
        names = ["running_mean", "running_var"]
    else:
        return []
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
    # One form says that it writes its statistics even when it is not training.
    if "batch_norm" in operator._schema.name and not given.get(
        "training", operator._schema.is_mutable
    ):
        return []
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]
