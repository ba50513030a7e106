"""The layers that `torch.ao.quantization.quantize_dynamic` makes, written so that export can trace.

They keep their weights in objects that only PyTorch's own kernels read. While a model is traced,
their `forward` unpacks the codes and dequantises them, and `simplify.quantized` finds those again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._export import non_strict_utils
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import _disable_current_modes

from ....errors import UnsupportedError
from ..exporting.tracing import replacing
from .recurrent_layers import RECURRENT, for_this_thread, run_layer

_PACKED = ("LinearPackedParamsBase", "CellParamsBase")

torch.library.define("roulade::coarse", "(Tensor x, int steps) -> Tensor")
COARSE = torch.ops.roulade.coarse.default
torch.library.register_fake("roulade::coarse")(lambda x, steps: x.new_empty(x.shape))


@contextmanager
def quantized_layers() -> Iterator[None]:
    forwards: dict[Any, Any] = {
        dynamic.Linear: _linear,
        FusedMovingAvgObsFakeQuantize: _fake_quantize,
        LinearReLU: lambda layer, x: _linear(layer, x).relu(),
        **dict.fromkeys((dynamic.LSTM, dynamic.GRU), _layer),
        **dict.fromkeys((dynamic.LSTMCell, dynamic.GRUCell, dynamic.RNNCell), _cell),
    }
    with ExitStack() as stack:
        gather = partial(_without_packed, non_strict_utils._gather_constant_attrs)
        stack.enter_context(replacing(non_strict_utils, "_gather_constant_attrs", gather))
        for layer, forward in forwards.items():
            own = for_this_thread(layer.forward, forward)
            stack.enter_context(replacing(layer, "forward", own))
        yield


def _without_packed(gather: Callable[[Any], Any], module: Any) -> Any:
    """Export would try to make fakes of the packed weights, which the trace never reads."""
    constants = gather(module)
    for x in list(constants):
        if isinstance(x, torch.ScriptObject) and x._type().name() in _PACKED:  # type: ignore[attr-defined]
            del constants[x]
    return constants


def _fake_quantize(layer: Any, X: Tensor) -> Tensor:
    """PyTorch's own operator writes to the layer's buffers, even when it observes nothing."""
    if layer.observer_enabled[0] == 1:
        raise UnsupportedError(
            "an observer is still on: call model.apply(torch.ao.quantization.disable_observer)"
        )
    if layer.fake_quant_enabled[0] != 1:
        return X
    scale, zero, observer = layer.scale, layer.zero_point, layer.activation_post_process
    limits = observer.quant_min, observer.quant_max
    if layer.is_per_channel:
        return torch.fake_quantize_per_channel_affine(X, scale, zero, layer.ch_axis, *limits)
    return torch.fake_quantize_per_tensor_affine(X, scale, zero, *limits)


def _state_of(packed: Any) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return packed.__getstate__()


def _unpacked(packed: Any, reduces: bool) -> tuple[Tensor, Tensor, int]:
    """The weight, the bias, and the steps to which the input is rounded: 0 beside float16."""
    weight, bias = _state_of(packed)[0]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        bias = torch.zeros(len(weight)) if bias is None else bias.detach()
        if not weight.is_quantized:
            return weight, bias, 0
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scale, zero = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        else:
            scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        codes, scale, zero = weight.int_repr(), scale.float()[:, None], zero.float()[:, None]
    # One bit fewer keeps x86's older instructions from saturating.
    steps = 127 if reduces and torch.backends.quantized.engine != "qnnpack" else 255
    return (codes.float() - zero) * scale, bias, steps


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight, bias, steps = _unpacked(layer._packed_params._packed_params, (layer.version or 0) >= 4)
    return F.linear(COARSE(x, steps) if steps else x, weight, bias)


def _matrices(packed: Any, reduces: bool) -> tuple[list[Tensor], int]:
    (w_ih, b_ih, steps), (w_hh, b_hh, _) = (_unpacked(x, reduces) for x in packed)
    return [w_ih, w_hh, b_ih, b_hh], steps


def _layer(layer: Any, input: Any, hx: Any = None) -> Any:
    if isinstance(input, PackedSequence):
        raise UnsupportedError(f"a quantised {layer.mode} cannot take a PackedSequence")
    weights, steps = [], 0
    for module in layer._all_weight_values:
        _, _, _, flags, packed = _state_of(module.param)[0]
        own, steps = _matrices(packed, any(flags))
        weights += own
    return run_layer(layer, input, hx, weights, True, steps)


def _cell(cell: Any, input: Tensor, hx: Any = None) -> Any:
    """As a layer of one step."""
    is_lstm = isinstance(cell, dynamic.LSTMCell)
    mode = "lstm" if is_lstm else "gru"
    mode = f"rnn_{cell.nonlinearity}" if isinstance(cell, dynamic.RNNCell) else mode
    weights, steps = _matrices((cell._packed_weight_ih, cell._packed_weight_hh), True)
    zeros = [input.new_zeros(input.shape[0], cell.hidden_size)] * (1 + is_lstm)
    state = [part[None] for part in (zeros if hx is None else hx if is_lstm else [hx])]
    _, *state = RECURRENT(mode, input[None], state, weights, None, steps, True, 1, 0.0, False)
    return (state[0][0], state[1][0]) if is_lstm else state[0][0]
