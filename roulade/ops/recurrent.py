"""Recurrent cells, and the loop that drives one over a sequence.

A cell is written as its equations read. Moving its input's matmul out of the loop, and fusing the
rest into one kernel, is left to passes that know nothing about cells.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ..ir import Value
from .contraction import linear
from .elementwise import arange, cast, sigmoid, tanh, where
from .loops import scan
from .views import narrow, reshape, split

Activation: TypeAlias = Callable[[Value], Value]
# From a step's input and state to the next state, whose first value is the step's output.
Cell: TypeAlias = Callable[[Value, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Weights:
    """Matrices of [gates * hidden, features], and biases of [gates * hidden].

    Without `input`, a cell is given what is already multiplied. `rounding` is what a quantised
    layer does to the state before it multiplies that.
    """

    input: Value | None
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    rounding: Activation | None = None

    def of_input(self, x: Value, bias: Value | None) -> Value:
        if self.input is None:
            return x if bias is None else x + bias
        return linear(x, self.input, bias)

    def rounded(self, h: Value) -> Value:
        return self.rounding(h) if self.rounding else h

    def gates(self, x: Value, h: Value) -> Value:
        biases = [bias for bias in (self.input_bias, self.hidden_bias) if bias is not None]
        bias = sum(biases[1:], biases[0]) if biases else None
        return self.of_input(x, bias) + linear(self.rounded(h), self.hidden)


def quantized_layer(weights: Weights, x: Value, rounding: Activation) -> tuple[Weights, Value]:
    """The whole input is rounded with one scale, and so is multiplied ahead of the loop."""
    given = weights.of_input(rounding(x), None)
    return replace(weights, input=None, rounding=rounding), given


def rnn_cell(weights: Weights, activation: Activation = tanh) -> Cell:
    return lambda x, state: [activation(weights.gates(x, state[0]))]


def lstm_cell(
    weights: Weights,
    order: str = "ifgo",
    projection: Value | None = None,
    peepholes: dict[str, Value] | None = None,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    coupled: bool = False,
) -> Cell:
    """The state is (h, c). `order` names the gates as the weights hold them.

    The activations are those of the gates, of the candidate and of the output. A coupled cell
    forgets as much as it takes in.
    """
    gate, candidate, output = activations

    def cell(x: Value, state: Sequence[Value]) -> list[Value]:
        h, c = state
        parts = dict(zip(order, split(weights.gates(x, h), -1, 4), strict=True))

        def opening(name: str, c: Value) -> Value:
            return gate(parts[name] + peepholes[name] * c if peepholes else parts[name])

        i = opening("i", c)
        c = (1 - i if coupled else opening("f", c)) * c + i * candidate(parts["g"])
        h = opening("o", c) * output(c)
        return [h if projection is None else linear(h, projection), c]

    return cell


def gru_cell(
    weights: Weights,
    order: str = "rzn",
    linear_before_reset: bool = True,
    activations: Sequence[Activation] = (sigmoid, tanh),
) -> Cell:
    """`order` names the gates as the weights hold them, the candidate "n" last."""
    gate, candidate = activations

    def cell(x: Value, state: Sequence[Value]) -> list[Value]:
        (h,), width = state, weights.hidden.shape[1]

        def from_state(h: Value, first: int, gates: int) -> list[Value]:
            def rows(v: Value) -> Value:
                return narrow(v, 0, first * width, gates * width)

            bias = None if weights.hidden_bias is None else rows(weights.hidden_bias)
            return split(linear(weights.rounded(h), rows(weights.hidden), bias), -1, gates)

        given = split(weights.of_input(x, weights.input_bias), -1, 3)
        kept = from_state(h, 0, 3 if linear_before_reset else 2)
        r, z = (gate(given[order.index(name)] + kept[order.index(name)]) for name in "rz")
        n = candidate(
            given[2] + (r * kept[2] if linear_before_reset else from_state(r * h, 2, 1)[0])
        )
        return [(1 - z) * n + z * h]

    return cell


def recur(
    cell: Cell,
    x: Value,
    state: Sequence[Value],
    reverse: bool = False,
    lengths: Value | None = None,
) -> tuple[Value, list[Value]]:
    """Runs a cell over [time, batch, features]. Gives every step's output, and the last state.

    Past its length, a row of the batch keeps its state and gives zeros.
    """
    trips, scan_inputs = x.shape[0], [x]
    if lengths is not None:
        scan_inputs.append(
            reshape(arange(trips), (trips, 1, 1))
            < reshape(cast(lengths, "int64"), (lengths.count, 1))
        )

    def step(old: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        new = cell(rows[0], old)
        if lengths is None:
            return new, new[:1]
        active = rows[1]
        return [where(active, a, b) for a, b in zip(new, old, strict=True)], [
            where(active, new[0], 0)
        ]

    last, (outputs,) = scan(step, state, scan_inputs, trips, reverse)
    return outputs, last
