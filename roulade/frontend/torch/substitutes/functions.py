"""Functions that export cannot trace, or not with symbolic sizes, written so that it can."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..sparse import dense
from . import fused_layers, packing
from .attention import attention
from .recurrent_layers import MODES, from_aten

_GPUS = ("cuda", "mps", "xpu")  # A model is traced on the CPU, wherever it is.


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


def _where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch itself still takes a mask of bytes."""
    mask = condition.bool() if condition.dtype == torch.uint8 else condition
    return torch.where(mask, *args, **kwargs)


def _as_tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`pack_padded_sequence` calls this on `lengths.tolist()`."""
    if isinstance(data, list | tuple) and any(isinstance(x, torch.SymInt) for x in data):
        return torch.stack([torch.full((), x) for x in data]).to(*args, **kwargs)
    return torch.as_tensor(data, *args, **kwargs)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    """PyTorch's own fixes `length`, and whether the signal must be cut or padded to reach it."""
    options = n_fft, hop_length, win_length, window
    transform = partial(torch.istft, input, *options, normalized=normalized, onesided=onesided)
    if not any(isinstance(n, torch.SymInt) for n in (length, input.shape[-1])) or length is None:
        return transform(center=center, length=length, return_complex=return_complex)
    whole, start = transform(center=False, return_complex=return_complex), n_fft // 2 * center
    return F.pad(whole, (0, start + length)).narrow(-1, start, length)


def _squeeze(squeeze: Any, input: Tensor, dim: Any = None, axis: Any = None) -> Tensor:
    """PyTorch's own takes a symbolic extent not to be 1, and leaves no guard."""
    dim = axis if dim is None else dim
    named = range(input.ndim) if dim is None else dim if isinstance(dim, list | tuple) else [dim]
    for k in named if input.ndim else ():
        bool(input.shape[k] == 1)
    return squeeze(input) if dim is None else squeeze(input, dim)


def _on_cpu(x: Any) -> Any:
    names_gpu = isinstance(x, torch.device | str) and str(x).partition(":")[0] in _GPUS
    return torch.device("cpu") if names_gpu else x


def _layer(mode: str, x: Tensor, *rest: Any) -> Any:
    """`torch.lstm` and its like, called directly. The form for packed data stays as it is."""
    is_packed = not isinstance(rest[2], bool)
    return getattr(torch, mode)(x, *rest) if is_packed else from_aten(mode, x, *rest)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: packing.pack,
    torch._pad_packed_sequence: packing.unpack,
    torch.as_tensor: _as_tensor,
    torch.where: _where,
    F.scaled_dot_product_attention: attention,
    Tensor.cuda: lambda x, *args, **kwargs: x,
    Tensor.to: lambda x, *args, **kwargs: x.to(*map(_on_cpu, args), **kwargs),
    **{f: partial(_squeeze, f) for f in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)},
    **dict.fromkeys((torch.istft, Tensor.istft), _istft),
    torch._native_multi_head_attention: fused_layers.attention,
    torch._transformer_encoder_layer_fwd: fused_layers.encoder_layer,
    torch._C._sparse._sparse_mm: torch.mm,  # type: ignore[attr-defined]
    torch._C._sparse._sparse_addmm: torch.addmm,  # type: ignore[attr-defined]
    **{getattr(torch, mode): partial(_layer, mode) for mode in MODES},
    **dict.fromkeys((torch.max_pool1d, F.max_pool1d), _max_pool1d),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
}


class Substitutes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A function may close over a sparse weight, which has to be a dense constant in the graph.
        args, kwargs = map(_plain, args), {k: _plain(x) for k, x in (kwargs or {}).items()}
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return _FUNCTIONS.get(func, func)(*args, **kwargs)


def _plain(x: Any) -> Any:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout == torch.strided:
        return x
    with _disable_current_modes():
        return torch.from_numpy(dense(x)).to(x.dtype)
