"""Recurrent layers, one loop for each layer and direction, and single cells."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.fx import Node

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Value
from ....ops.recurrent import Cell, quantized_layer
from ..registry import converts, operator_name
from ..substitutes.recurrent_layers import MODES, RECURRENT
from .quantized import coarse


@converts(RECURRENT)
def layers(
    mode: str,
    x: Value,
    state: Sequence[Value],
    weights: Sequence[Value],
    lengths: Value | None,
    steps: int,
    bias: bool,
    count: int,
    dropout: float,
    bidirectional: bool,
) -> list[Value]:
    if dropout and count > 1:
        raise UnsupportedError(
            "the model is in training mode, with dropout between its recurrent layers. "
            "Roulade compiles for inference: call model.eval() first"
        )
    if any(part.rank != 3 for part in state):
        raise ModelError(f"the state {list(state)} does not fit the input {x.type}")
    directions = 2 if bidirectional else 1
    state = [
        ops.with_shape(part, (count * directions, x.shape[1], part.shape[2])) for part in state
    ]
    each = len(weights) // (count * directions)
    last = []
    for layer in range(count):
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            own = list(weights[place * each : (place + 1) * each])
            projection = own.pop() if len(own) > (4 if bias else 2) else None
            first = [ops.select(part, 0, place) for part in state]
            matrices, given = ops.Weights(*own[:4]), x  # type: ignore[arg-type]
            if steps:
                matrices, given = quantized_layer(matrices, x, partial(coarse, steps=steps))
            step = _cell(mode, matrices, projection)
            y, after = ops.recur(step, given, first, direction == 1, lengths)
            outputs.append(y)
            last.append(after)
        x = ops.concat(outputs, -1)
    return [x, *(ops.stack(parts, 0) for parts in zip(*last, strict=True))]


@converts(*(f"{mode}.input" for mode in MODES))
def aten_layers(
    x: Value,
    state: Any,
    weights: Sequence[Value],
    bias: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    node: Node,
) -> list[Value]:
    mode = operator_name(node.target).split(".")[1]
    x, state = ops.swap_axes(x, 0, int(batch_first)), state if mode == "lstm" else [state]
    y, *last = layers(mode, x, state, weights, None, 0, bias, count, dropout * train, bidirectional)
    return [ops.swap_axes(y, 0, int(batch_first)), *last]


@converts(*(f"{mode}_cell" for mode in MODES))
def cell(
    x: Value, state: Any, w_ih: Value, w_hh: Value, b_ih: Any, b_hh: Any, *, node: Node
) -> Value | list[Value]:
    mode = operator_name(node.target).removeprefix("aten.").removesuffix("_cell")
    step = _cell(mode, ops.Weights(w_ih, w_hh, b_ih, b_hh))
    return step(x, state) if mode == "lstm" else step(x, [state])[0]


def _cell(mode: str, weights: ops.Weights, projection: Value | None = None) -> Cell:
    if mode == "lstm":
        return ops.lstm_cell(weights, projection=projection)
    if mode == "gru":
        return ops.gru_cell(weights)
    return ops.rnn_cell(weights, ops.tanh if mode == "rnn_tanh" else ops.relu)
