"""What a converter can learn about a tensor's elements while compiling, and at what price.

From the cheapest to the dearest: the elements follow from constants and sizes; they are measured
at run time; or the program is made to fit one call, and others get their own.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from ... import ops
from ...errors import ModelError, UnsupportedError
from ...ir import Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.control import is_index, size_symbols
from ...ops.arithmetic import Arithmetic, is_small
from ...ops.primitive import Kind, Primitive


class CallNeeded(Exception):  # Not an error: the import starts again with these fixed.
    """The program depends on the values, the sizes or the ranks of some inputs."""

    def __init__(
        self, inputs: Sequence[str] = (), symbols: Sequence[Symbol] = (), shapes: Sequence[str] = ()
    ) -> None:
        self.inputs, self.symbols = sorted(inputs), sorted(symbols, key=str)
        wanted = [f"the value of the input {name!r} (see constants=)" for name in self.inputs]
        wanted += [f"the size {symbol.name!r} (see shapes=)" for symbol in self.symbols]
        wanted += [f"the shape of the input {name!r} (see shapes=)" for name in shapes]
        super().__init__(" and ".join(wanted))


@dataclass
class PartialEvaluator:
    inputs: Mapping[Value, str]  # The graph's inputs, with their names.
    sizes: Mapping[Symbol, int | None]  # Their symbolic sizes, as the call at hand has them.
    decisions: dict[Size, int] = field(default_factory=dict)  # What the program takes for granted.
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    measured: ChainMap[Size, Size] = field(default_factory=ChainMap)
    loops: int = 0  # How many loops the node being converted lies in.
    whole_windows: bool = False  # Whether a slice of fixed width in a loop is never cut short.
    measured_windows: int = 0  # How many such slices were measured instead.


_current: ContextVar[PartialEvaluator] = ContextVar("evaluator")
current = _current.get


@contextmanager
def evaluating(evaluator: PartialEvaluator) -> Iterator[None]:
    token = _current.set(evaluator)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def in_body() -> Iterator[None]:
    """What is measured within this context is not visible after it."""
    maps = current().measured.maps
    maps.insert(0, {})
    try:
        yield
    finally:
        del maps[0]


@contextmanager
def in_loop() -> Iterator[None]:
    current().loops += 1
    try:
        yield
    finally:
        current().loops -= 1


def tensor_of(sizes: Sequence[Size]) -> Value:
    return current().arithmetic.tensor(sizes)


def known_sizes(x: Value) -> list[Size] | None:
    """The elements of a tensor of integers or bools, if they follow from constants and sizes."""
    return current().arithmetic.known(x)


def known_size(x: Value) -> Size | None:
    found = known_sizes(x)
    return found[0] if found and len(found) == 1 else None


def measured(x: Value) -> Size:
    """An integer scalar, at least 0, as a size."""
    evaluator = current()
    (size,) = evaluator.arithmetic.elements(x)
    if evaluator.arithmetic.is_known(size):
        return size
    if size not in evaluator.measured:
        evaluator.measured[size] = ops.data_dim(x)
    return evaluator.measured[size]


def shape_of(x: Value, signed: bool = False) -> list[Size]:
    """The elements of a tensor that serves as a shape. Only `signed` data may be negative."""
    x = ops.ravel(ops.cast(x, "int64"))
    if x.data is not None:
        return x.data.tolist()
    if not is_small(x):
        return array_of(x).tolist()
    if (found := known_sizes(x)) is not None:
        return found
    if (needed := _sources(x, as_shape=True)) and needed.inputs:
        raise CallNeeded(needed.inputs)

    def size(element: Value) -> Size:
        if not signed or known_size(element) is not None:
            return measured(element)
        return measured(ops.maximum(element, 0)) - measured(ops.maximum(-element, 0))

    return [size(ops.select(x, 0, k)) for k in range(len(current().arithmetic.elements(x)))]


def array_of(x: Value) -> np.ndarray:
    """The elements of a tensor without which nothing can be compiled, such as a list of axes."""
    if (data := ops.known(x)) is not None:
        return data
    if needed := _sources(x, as_shape=False):
        raise needed
    raise UnsupportedError(f"a {x.type} that must be known while compiling depends on data")


def integers_of(x: Value) -> list[int]:
    if ops.is_float(x.dtype):
        raise ModelError(f"expected integers, got {x.type}")
    return [int(number) for number in array_of(x).flat]


def can_decide(size: Size) -> bool:
    return sz.symbols(size) <= current().sizes.keys()


def decide(size: Size, question: str) -> int:
    """A size's value in the call at hand. The program then serves the calls that agree on it."""
    if isinstance(size, int):
        return size
    if not can_decide(size):
        raise UnsupportedError(f"{question} depends on data")
    values = {symbol: n for symbol, n in current().sizes.items() if n is not None}
    if not size.symbols <= values.keys():
        raise CallNeeded(symbols=list(size.symbols))
    value = current().decisions[size] = sz.evaluate(size, values)
    example = ", ".join(sorted(f"{symbol} = {values[symbol]}" for symbol in size.symbols))
    ops.require_equal(size, value, f"{question} must be as it was when compiling, for {example}")
    return value


def _sources(x: Value, as_shape: bool) -> CallNeeded | None:
    """The small inputs and the sizes that `x` follows from, or None if it follows from data.

    An input counts as a shape only if it holds integers, and they are not summed up on the way.
    """
    evaluator, seen, pending = current(), {x}, [x]
    names: list[str] = []
    symbols: set[Symbol] = set()
    while pending:
        value = pending.pop()
        if value.data is not None:
            continue
        if value in evaluator.inputs:
            if value.rank > 1 or (as_shape and np.dtype(value.dtype).kind != "i"):
                return None
            names.append(evaluator.inputs[value])
            continue
        if value.node is None or not isinstance(value.op, Primitive):
            return None
        if as_shape and (value.op.kind not in (Kind.FREE, Kind.ELEMENTWISE) or not is_small(value)):
            return None
        symbols |= size_symbols(value.node)
        pending += set(value.node.inputs) - seen
        seen.update(value.node.inputs)
    if any(map(is_index, symbols)):
        return None
    if names:
        return CallNeeded(names)
    return (
        CallNeeded(symbols=list(symbols)) if symbols and symbols <= evaluator.sizes.keys() else None
    )
