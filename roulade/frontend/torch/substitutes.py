"""Functions that export cannot trace, or not with symbolic sizes, written so that it can."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import packing


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's own fixes the length."""
    options = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
    size, step, margin, gap = ((first, x if isinstance(x, int) else x[0]) for x, first in options)
    return F.max_pool2d(input.unsqueeze(-2), size, step, margin, gap, ceil_mode).squeeze(-2)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's own asserts too small a bound on the result's length if `input` broadcasts."""
    input, mask = torch.broadcast_tensors(input, mask)
    return input.reshape(-1)[mask.reshape(-1)]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: packing.pack,
    torch._pad_packed_sequence: packing.unpack,
    **dict.fromkeys((torch.max_pool1d, F.max_pool1d), _max_pool1d),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
}


class Substitutes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))
