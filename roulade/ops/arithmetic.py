"""Evaluates a model's arithmetic on shapes and counters while its graph is built.

Converters compute these like any other tensors. This module then reads the primitives that they
emitted, and works out each element of a small tensor as a `Size`. Where the tensor serves only as
a shape, nothing reads those primitives, and they go as dead code.

An integer that depends on data stands as a placeholder symbol, so that the known elements beside
it stay known and `(i + 1) - i` is 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..ir import Expr, Node, Size, Symbol, Value
from ..ir import sizes as sz
from ..ir.control import is_index, size_symbols
from .concatenation import Concat, stack
from .elementwise import Cast, Elementwise, Iota, as_value
from .lookups import Gather, Scatter
from .primitive import constant, static
from .reductions import STEPS, Reduce
from .terms import is_float
from .views import Copy, View, reshape

# The most elements of a tensor that is evaluated, and the longest text of one element.
_COUNT_LIMIT = 64
_TEXT_LIMIT = 2000
# Sizes are taken to fit the wide integers. In the others, that has to be shown.
_WIDE = ("int32", "int64")
_INTEGERS = (*_WIDE, "int8", "int16", "uint8", "uint16", "uint32", "uint64")
_MANY_TRIPS = {"int32": 1 << 20, "int64": 1 << 32}  # A wide type must hold out for so many.
_REALS = ("float32", "float64")
_FOLLOWED = (Iota, View, Copy, Concat, Gather, Scatter, Cast, Elementwise, Reduce)


class Ratio(NamedTuple):
    """A float, as a fraction with a positive denominator."""

    top: Size
    bottom: Size = 1

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it without rounding, for a size of any likely length."""
        simple = isinstance(self.bottom, int) and self.bottom.bit_count() == 1
        return simple and sz.at_most(self.bottom, 256) and not self.is_huge

    @property
    def is_huge(self) -> bool:
        """Whether it is beyond the whole numbers that a float32 has all of."""
        return sz.at_most(2**24 * self.bottom, self.top) or sz.at_most(
            self.top, -(2**24) * self.bottom
        )


Element: TypeAlias = Size | Ratio | None  # A bool is 0 or 1. None is not known.


def is_small(x: Value) -> bool:
    return not sz.symbols(*x.shape) and math.prod(static(x.shape)) <= _COUNT_LIMIT


def less(a: Size, b: Size) -> Size:
    return sz.minimum(sz.maximum(b - a, 0), 1)


def equal(a: Size, b: Size) -> Size:
    return 1 - less(a, b) - less(b, a)


def pick(condition: Size, yes: Size, no: Size) -> Size:
    return no + condition * (yes - no)


def _quotient(a: Size, b: Size) -> Size | None:
    """Rounded towards zero."""
    if not sz.at_most(1, b):
        return _quotient(-a, -b) if sz.at_most(b, -1) else None
    return a if b == 1 else sz.maximum(a, 0) // b - sz.maximum(-a, 0) // b


def _rest(a: Size, b: Size) -> Size | None:
    if sz.at_most(0, a) and sz.at_most(1, b):
        return a % b
    quotient = _quotient(a, b)
    return None if quotient is None else a - quotient * b


def _sum(a: Ratio, b: Ratio) -> Ratio | None:
    if a.is_huge or b.is_huge:
        return None
    if (a.is_exact and b.is_exact) or 1 in (a.bottom, b.bottom):
        return Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom)
    return None


def _product(a: Ratio, b: Ratio) -> Ratio | None:
    return Ratio(a.top * b.top, a.bottom * b.bottom) if a.is_exact and b.is_exact else None


def _ratio(a: Ratio, b: Ratio) -> Ratio | None:
    if a.is_exact and b.is_exact and sz.at_most(1, b.top):
        return Ratio(a.top * b.bottom, a.bottom * b.top)
    return None


def _on_whole(function: Callable[..., Size], result: Callable[[Size], Element]) -> Any:
    def apply(*operands: Ratio) -> Element:
        whole = all(x.bottom == 1 for x in operands)
        return result(function(*(x.top for x in operands))) if whole else None

    return apply


_COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "equal": equal,
    "less": less,
    "less_equal": lambda a, b: less(a, b + 1),
}
_EXTREMES = {"maximum": sz.maximum, "minimum": sz.minimum}
_ON_INTEGERS: dict[str, Callable[..., Element]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **_COMPARISONS,
    **_EXTREMES,
    "div": _quotient,
    "fmod": _rest,
    "abs": lambda a: sz.maximum(a, -a),
    "where": pick,
}
_ON_BOOLS: dict[str, Callable[..., Element]] = {
    **_EXTREMES,
    "and": sz.minimum,
    "or": sz.maximum,
    "xor": lambda a, b: 1 - equal(a, b),
    "not": lambda a: 1 - a,
    "equal": equal,
    "where": pick,
}
_ON_REALS: dict[str, Callable[..., Element]] = {
    **{name: _on_whole(function, lambda x: x) for name, function in _COMPARISONS.items()},
    **{name: _on_whole(function, Ratio) for name, function in _EXTREMES.items()},
    "add": _sum,
    "sub": lambda a, b: _sum(a, Ratio(-b.top, b.bottom)),
    "neg": lambda a: Ratio(-a.top, a.bottom),
    "mul": _product,
    "div": _ratio,
    "floor": lambda a: Ratio(a.top // a.bottom),
    "ceil": lambda a: Ratio(sz.ceildiv(a.top, a.bottom)),
}
_FUNCTIONS = {
    "bool": _ON_BOOLS,
    **dict.fromkeys(_INTEGERS, _ON_INTEGERS),
    **dict.fromkeys(_REALS, _ON_REALS),
}


class Arithmetic:
    """A narrow integer that may wrap counts as data, unless it mentions a symbol in `unwrapped`.

    Then it is taken not to wrap, and `assumed` gets the sizes that must be at least 0 for that.
    """

    def __init__(self) -> None:
        self.unwrapped: set[Symbol] = set()
        self.assumed: list[Size] = []
        self.sources: dict[Symbol, tuple[Value, int]] = {}  # The element behind each placeholder.
        self._tables: dict[Value, np.ndarray] = {}

    def tensor(self, sizes: Sequence[Size]) -> Value:
        """Sizes as a vector of int64."""
        if all(isinstance(size, int) for size in sizes):
            return constant(sizes, "int64")
        x = stack([as_value(size, "int64") for size in sizes], 0)
        self._tables[x] = _objects(sizes, x.shape)
        return x

    def elements(self, x: Value) -> list[Size]:
        """The elements of a small tensor of integers or bools, placeholders among them."""
        pending = [x]
        while pending:
            value = pending[-1]
            needed = [v for v in _operands(value) if v not in self._tables and v.data is None]
            if needed:
                pending += needed
            elif pending.pop().data is None and value not in self._tables:
                self._tables[value] = self._evaluate(value)
        return list(self._table(x).flat)

    def is_known(self, size: Size) -> bool:
        return self.sources.keys().isdisjoint(sz.symbols(size))

    def known(self, x: Value) -> list[Size] | None:
        """The elements of integers or bools, if they follow from constants and sizes."""
        if not is_small(x) or is_float(x.dtype):
            return None
        found = self.elements(x)
        return found if all(map(self.is_known, found)) else None

    def folded(self, x: Value, operands: Sequence[Any]) -> Value:
        """`x`, or a constant if the sizes that it comes from cancel or are left behind."""
        followed = any(isinstance(v, Value) and v in self._tables for v in operands)
        if not followed or x.data is not None or not is_small(x):
            return x
        found = self.elements(x)
        if all(element is None for element in found):
            del self._tables[x]
        if not all(isinstance(element, int) for element in found):
            return x
        return reshape(constant(found, x.dtype), x.shape)

    def _table(self, x: Value) -> np.ndarray:
        if x.data is None:
            return self._tables[x]
        read = _simple_ratio if is_float(x.dtype) else int
        return _objects([read(number) for number in x.data.flat], x.shape)

    def _evaluate(self, x: Value) -> np.ndarray:
        table = None
        if x.node and (_operands(x) or isinstance(x.op, Iota)):
            table = _interpret(x.node, [self._table(operand) for operand in x.node.inputs])
        found = [None] * math.prod(static(x.shape)) if table is None else list(table.flat)
        return _objects([self._settled(x, *pair) for pair in enumerate(found)], x.shape)

    def _settled(self, x: Value, place: int, element: Element) -> Element:
        parts = element if isinstance(element, Ratio) else [element]
        if any(isinstance(part, Expr) and len(part.key) > _TEXT_LIMIT for part in parts):
            element = None
        if is_float(x.dtype):
            return element
        low, high = (0, 1) if x.dtype == "bool" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        if isinstance(element, int):
            return (element - low) % (high - low + 1) + low
        if isinstance(element, Expr) and self._fits(x, element, low, high):
            return element
        symbol = Symbol(f"~{len(self.sources)}", low, high)
        self.sources[symbol] = x, place
        return symbol.size

    def _fits(self, x: Value, element: Expr, low: int, high: int) -> bool:
        narrows_data = isinstance(x.op, Cast) and x.dtype == "int32" and not self.is_known(element)
        if x.dtype == "bool" or not (
            x.dtype not in _WIDE or narrows_data or races(element, x.dtype)
        ):
            return True
        doubts = [guard for guard in (element - low, high - element) if not sz.at_most(0, guard)]
        if doubts and (narrows_data or self.unwrapped.isdisjoint(element.symbols)):
            return False
        self.assumed += doubts
        return True


def races(size: Size, dtype: str) -> bool:
    """Whether it grows so fast with a loop's index, as a hash does, that it may soon wrap."""
    if dtype not in _WIDE or not any(map(is_index, sz.symbols(size))):
        return False
    late = {
        symbol: int(min(symbol.interval[1], _MANY_TRIPS[dtype])) if is_index(symbol) else 1
        for symbol in sz.symbols(size)
    }
    return abs(sz.evaluate(size, late)) > np.iinfo(dtype).max


def known_size(x: Value) -> Size | None:
    """The one element of a tensor of integers or bools, if it follows from constants and sizes."""
    found = Arithmetic().known(x) if x.count == 1 else None
    return found[0] if found else None


def _operands(x: Value) -> list[Value]:
    """What `x` is evaluated from. Nothing, if it counts as data."""
    if x.node and isinstance(x.op, _FOLLOWED) and all(map(is_small, x.node.inputs)):
        return x.node.inputs
    return []


def _interpret(node: Node, tables: list[np.ndarray]) -> np.ndarray | None:
    op, shape = node.op, node.output.shape
    match op:
        case Iota(count=int(count)):
            return _objects([op.start + k for k in range(count)], shape)
        case View() if not size_symbols(node):
            places = np.arange(tables[0].size).reshape(tables[0].shape)
            return tables[0].ravel()[op.fold(node, places).ravel()]
        case Copy() | Concat():
            return op.fold(node, *tables)
        case Gather() | Scatter(combine="replace") if all(type(i) is int for i in tables[1].flat):
            return op.fold(node, tables[0], tables[1].astype(int), *tables[2:])
        case Cast():
            return _objects(
                [_cast(e, node.inputs[0].dtype, op.dtype) for e in tables[0].flat], shape
            )
        case Elementwise():
            function = function_on_sizes(op.function, node.inputs[-1].dtype)
            columns = (table.flat for table in np.broadcast_arrays(*tables))
            return _objects(list(map(function, *columns)), shape)
        case Reduce():
            step = function_on_sizes(STEPS[op.function], node.output.dtype)
            return _objects(
                [reduce(step, r) for r in tables[0].reshape(math.prod(static(shape)), -1)], shape
            )
    return None


def function_on_sizes(name: str, dtype: str) -> Callable[..., Element]:
    function = _FUNCTIONS.get(dtype, {}).get(name)
    return lambda *operands: None if function is None or None in operands else function(*operands)


def _cast(element: Element, old: str, new: str) -> Element:
    if element is None or old not in _FUNCTIONS or new not in _FUNCTIONS:
        return None
    if new == "bool":
        return 1 - equal(element.top if isinstance(element, Ratio) else element, 0)
    if isinstance(element, Ratio):
        return element if new in _REALS else _quotient(*element)
    if new in _INTEGERS:
        return element
    return (
        _simple_ratio(np.dtype(new).type(element)) if isinstance(element, int) else Ratio(element)
    )


def _simple_ratio(number: float) -> Ratio | None:
    """A constant, if multiplying a size by it does not round."""
    if not abs(float(number)) < 2**31:
        return None
    ratio = Ratio(*float(number).as_integer_ratio())
    return ratio if ratio.bottom == 1 or (ratio.is_exact and abs(float(number)) < 16) else None


def _objects(elements: Sequence[Element], shape: Any) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)
