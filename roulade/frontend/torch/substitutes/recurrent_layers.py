"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` whole while a model is traced.

PyTorch finds the shapes of these layers by running every step, which takes time in proportion to
the length and fixes it. So their `forward` is replaced, for the tracing thread alone, by a call of
one operator that has a shape rule. This also works in the bodies of `torch.cond` and its like.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..exporting.tracing import replacing
from .packing import packed_like, padded

torch.library.define(
    "roulade::recurrent",
    "(str mode, Tensor x, Tensor[] state, Tensor[] weights, Tensor? lengths, int steps,"
    " bool bias, int layers, float dropout, bool bidirectional) -> Tensor[]",
)
RECURRENT = torch.ops.roulade.recurrent.default
MODES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@torch.library.register_fake("roulade::recurrent")
def _shapes(mode: str, x: Tensor, state: list[Tensor], *options: Any) -> list[Tensor]:
    width = state[0].shape[-1] * (2 if options[-1] else 1)
    return [x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in state)]


@contextmanager
def whole_layers() -> Iterator[None]:
    with ExitStack() as stack:
        for layer in nn.LSTM, nn.GRU, nn.RNN:
            own = for_this_thread(layer.forward, _forward)
            stack.enter_context(replacing(layer, "forward", own))
        yield


def for_this_thread(original: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    tracer = threading.get_ident()

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() == tracer:
            return traced(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return forward


def _forward(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    return run_layer(layer, input, hx, weights, layer.bias)


def run_layer(
    layer: Any, given: Any, hx: Any, weights: list[Tensor], bias: bool, steps: int = 0
) -> Any:
    """A quantised layer rounds what it multiplies to so many `steps`."""
    is_packed, is_lstm = isinstance(given, PackedSequence), layer.mode == "LSTM"
    x, lengths = padded(given.data, given.batch_sizes) if is_packed else (given, None)
    if x.dim() not in (2, 3) or x.shape[-1] != layer.input_size:
        raise ValueError(
            f"{layer.mode} takes 2 or 3 axes, the last of {layer.input_size}; got {list(x.shape)}"
        )
    batched = x.dim() == 3
    swapped = batched and layer.batch_first and not is_packed
    x = x.transpose(0, 1) if swapped else x if batched else x.unsqueeze(1)
    torch._check(x.shape[0] > 0, lambda: "a recurrent layer takes 1 step or more")
    if hx is None:
        count = layer.num_layers * (2 if layer.bidirectional else 1)
        projected = getattr(layer, "proj_size", 0)
        widths = [projected or layer.hidden_size, layer.hidden_size][: 2 if is_lstm else 1]
        state = [x.new_zeros(count, x.shape[1], width) for width in widths]
    else:
        state = [part if batched else part.unsqueeze(1) for part in (hx if is_lstm else [hx])]
        state = _reordered(state, given.sorted_indices) if is_packed else state
        for part in state:
            torch._check(part.shape[1] == x.shape[1], lambda: "the state is of another batch")
    dropout = float(layer.dropout) if layer.training else 0.0
    options = steps, bias, layer.num_layers, dropout, layer.bidirectional
    y, *state = RECURRENT(layer.mode.lower(), x, state, weights, lengths, *options)
    if is_packed:
        y, state = packed_like(given, y), _reordered(state, given.unsorted_indices)
    elif swapped:
        y = y.transpose(0, 1)
    elif not batched:
        y, state = y.squeeze(1), [part.squeeze(1) for part in state]
    return y, tuple(state) if is_lstm else state[0]


def _reordered(state: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return state if order is None else [part.index_select(1, order) for part in state]


def from_aten(mode: str, x: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    bias, layers, dropout, train, bidirectional, batch_first = options
    x, state = x.transpose(0, 1) if batch_first else x, list(hx) if mode == "lstm" else [hx]
    y, *state = RECURRENT(
        mode, x, state, weights, None, 0, bias, layers, dropout * train, bidirectional
    )
    return y.transpose(0, 1) if batch_first else y, *state


# For a program that was exported elsewhere, and holds ATen's own operators.
DECOMPOSITIONS = {getattr(torch.ops.aten, mode).input: partial(from_aten, mode) for mode in MODES}
