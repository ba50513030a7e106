"""Reads TVM's expressions as trees: see ops/expressions.py. Index arithmetic folds into sizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import ir, te, tirx

from ...errors import ModelError, UnsupportedError
from ...ir import DTYPES, Size
from ...ir import sizes as sz
from ...ops.elementwise import FUNCTIONS
from ...ops.expressions import (
    Apply,
    Choice,
    Expression,
    Holds,
    Integer,
    Literal,
    Load,
    Reduction,
    Total,
    axis,
)
from ...ops.terms import is_float

_NODES = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "FloorDiv", "FloorMod")},
    **{"And": "and", "Or": "or", "Not": "not", "Mod": "fmod", "Min": "minimum", "Max": "maximum"},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    **{"LShift": "shift_left", "RShift": "shift_right", "Select": "if", "Cast": "cast"},
    **{name: name for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}
_CALLS = {"if_then_else": "if", "fabs": "abs", "nearbyint": "round", "reinterpret": "bits"}
_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "minimum": sz.minimum,
    "maximum": sz.maximum,
    **dict.fromkeys(("floordiv", "div"), lambda a, b: a // b),
    **dict.fromkeys(("floormod", "fmod"), lambda a, b: a % b),
}
_INDICES = ("int32", "int64")


def key_of(thing: Any) -> Any:
    """TVM's objects overload `==`, and one tensor may be many objects."""
    if isinstance(thing, te.Tensor):
        return thing.op.__chandle__(), int(thing.value_index)
    return thing.__chandle__()


def dtype_of(thing: Any) -> str:
    dtype = str((thing.dtype if isinstance(thing, te.Tensor) else thing.ty).dtype)
    if dtype not in DTYPES:
        raise UnsupportedError(f"values of {dtype} are not supported")
    return dtype


def children(expr: Any) -> list[Any]:
    if isinstance(expr, ir.Call):
        return [x for x in expr.args if not isinstance(x, te.Tensor | ir.StringImm)]
    if isinstance(expr, ir.TensorLoad):
        return list(expr.indices)
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    return [getattr(expr, name) for name in "ab" if hasattr(expr, name)]


def postorder(roots: Iterable[Any], below: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Each of TVM's objects once, after all that is below it, however deep that is."""
    found, seen, pending = [], set(), [(x, False) for x in reversed(list(roots))]
    while pending:
        thing, is_done = pending.pop()
        if is_done:
            found.append(thing)
        elif key_of(thing) not in seen:
            seen.add(key_of(thing))
            pending += [(thing, True), *((x, False) for x in reversed(list(below(thing))))]
    return found


class Parser:
    """`sizes` gives the variables that are sizes, by key. Any other free one is an operand."""

    def __init__(self, sizes: dict[Any, Size]) -> None:
        self.sizes = sizes
        self.bound: dict[Any, Expression] = {}
        self.operands: list[Any] = []  # Tensors, buffers and variables, by place.
        self._places: dict[Any, int] = {}

    def place(self, operand: Any) -> int:
        if key_of(operand) not in self._places:
            self._places[key_of(operand)] = len(self.operands)
            self.operands.append(operand)
        return self._places[key_of(operand)]

    def bind_index(self, variable: Any, number: int, start: Any) -> None:
        dtype = dtype_of(variable)
        first = combine("cast", dtype, self.tree(start))
        self.bound[key_of(variable)] = combine(
            "add", dtype, first, Integer(dtype, axis(number).size)
        )

    def size(self, expr: Any) -> Size:
        tree = self.tree(expr)
        if not isinstance(tree, Integer):
            raise UnsupportedError(f"the extent {expr} is not a sum, product or quotient of sizes")
        return tree.size

    def body(self, op: Any, which: int) -> Expression:
        """One result of a `te.compute`."""
        expr = op.body[which]
        loops = list(expr.axis) if isinstance(expr, tirx.Reduce) else []
        for number, loop in enumerate([*op.axis, *loops]):
            self.bind_index(loop.var, number, loop.dom.min)
        if not isinstance(expr, tirx.Reduce):
            return self.tree(expr)
        reducer, condition = expr.combiner, self.tree(expr.condition)
        totals = [Total(dtype_of(x), k) for k, x in enumerate(reducer.lhs)]
        self.bound.update(zip(map(key_of, reducer.lhs), totals, strict=True))
        self.bound.update(zip(map(key_of, reducer.rhs), map(self.tree, expr.source), strict=True))
        lists: list[Iterable[Expression]] = [
            (self.tree(loop.dom.extent) for loop in loops),
            map(self.tree, expr.init or reducer.identity_element),
            (
                combine("if", total.dtype, condition, self.tree(result), total)
                for result, total in zip(reducer.result, totals, strict=True)
            ),
        ]
        return Reduction(dtype_of(expr), int(expr.value_index), *map(tuple, lists))

    def tree(self, root: Any) -> Expression:
        trees: dict[Any, Expression] = {}
        for expr in postorder([root], children):
            trees[key_of(expr)] = self._node(expr, [trees[key_of(x)] for x in children(expr)])
        return trees[key_of(root)]

    def _node(self, expr: Any, parts: Sequence[Expression]) -> Expression:
        kind = type(expr).__name__
        if isinstance(expr, ir.Call):
            kind = expr.op.name.rpartition(".")[2]
            if kind not in (*_CALLS, *FUNCTIONS, *_COMPOSITES, "tensor_load"):
                raise UnsupportedError(f"the function {expr.op.name} is not supported")
        elif kind not in (*_NODES, "Var", "IntImm", "FloatImm", "TensorLoad"):
            raise UnsupportedError(f"an expression of the kind {kind} is not supported")
        dtype = dtype_of(expr)
        if kind in ("IntImm", "FloatImm"):
            return literal(expr.value, dtype)
        if kind in ("tensor_load", "TensorLoad"):
            if any(is_float(index.dtype) for index in parts):
                raise ModelError("an index is a float")
            source = expr.source if kind == "TensorLoad" else expr.args[0]
            return Load(dtype, self.place(source), tuple(parts))
        if kind == "Var":
            if key_of(expr) in self.sizes:
                return Integer(dtype, self.sizes[key_of(expr)])
            return self.bound.get(key_of(expr)) or Load(dtype, self.place(expr))
        return combine(_NODES.get(kind) or _CALLS.get(kind, kind), dtype, *parts)


def literal(number: float, dtype: str) -> Expression:
    if dtype in _INDICES:
        return Integer(dtype, int(number))
    return Literal(dtype, repr(float(number) if is_float(dtype) else int(number)))


def combine(kind: str, dtype: str, *parts: Expression) -> Expression:
    """A tree, folded if its parts are sizes."""
    if kind in _COMPOSITES:
        return _COMPOSITES[kind](dtype, *parts)
    if kind == "if":
        condition, yes, no = parts
        if isinstance(condition, Literal):
            return yes if condition.number else no
        return Choice(dtype, condition, yes, no)
    if kind == "cast" and parts[0].dtype == dtype:
        return parts[0]
    sizes = [part.size for part in parts if isinstance(part, Integer)]
    if len(sizes) == len(parts):
        a, b = sizes[0], sizes[-1]
        if kind == "cast" and dtype in _INDICES:
            return Integer(dtype, a)
        if kind in ("less", "less_equal"):
            return Holds("bool", b - a - (kind == "less"))
        if kind == "equal":
            return _apply("and", "bool", Holds("bool", a - b), Holds("bool", b - a))
        if kind in _ON_SIZES and _rounds_alike(kind, a, b):
            return Integer(dtype, _ON_SIZES[kind](a, b))
    return _apply(kind, dtype, *parts)


def _apply(function: str, dtype: str, *operands: Expression) -> Expression:
    return Apply(dtype, function, operands)


def _rounds_alike(kind: str, a: Size, b: Size) -> bool:
    """Sizes round down, and only divide by what is positive."""
    if kind in ("div", "fmod") and not sz.at_most(0, a):
        return False
    return not kind.endswith(("div", "mod")) or sz.at_most(1, b)


def _power_of(base: float) -> Callable[[str, Expression], Expression]:
    return lambda t, x: _apply("pow", t, literal(base, t), x)


_COMPOSITES: dict[str, Callable[..., Expression]] = {
    "EQ": lambda t, a, b: combine("equal", t, a, b),
    "NE": lambda t, a, b: _apply("not", t, combine("equal", t, a, b)),
    "LT": lambda t, a, b: combine("less", t, a, b),
    "LE": lambda t, a, b: combine("less_equal", t, a, b),
    "GT": lambda t, a, b: combine("less", t, b, a),
    "GE": lambda t, a, b: combine("less_equal", t, b, a),
    "likely": lambda t, x: x,
    "isnan": lambda t, x: _apply("not", t, _apply("equal", t, x, x)),
    "isinf": lambda t, x: _apply("equal", t, _apply("abs", x.dtype, x), literal(math.inf, x.dtype)),
    "isfinite": lambda t, x: _apply(
        "less", t, _apply("abs", x.dtype, x), literal(math.inf, x.dtype)
    ),
    "rsqrt": lambda t, x: _apply("div", t, literal(1, t), _apply("sqrt", t, x)),
    "fma": lambda t, a, b, c: _apply("add", t, _apply("mul", t, a, b), c),
    "exp2": _power_of(2),
    "exp10": _power_of(10),
}
