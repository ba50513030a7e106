"""Operators on each element by itself. Operands broadcast, and must have one dtype.

A Python number or a size takes the dtype of the tensor beside it. Promoting types is the frontends'
job, since their rules differ. float16 is computed in float32 and rounded after each operator.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..ir import Expr, Index, Node, Size, Type, Value, emit
from ..ir.graph import OPERATORS
from ..ir.indexing import broadcast_index
from . import scalar
from .elementary import ELEMENTARY
from .primitive import Kind, Primitive, constant
from .terms import Scope, Term, is_float
from .threefry import threefry
from .views import base_of, broadcast_shapes, broadcast_to, full, reshape, view


class Function(NamedTuple):
    element: Callable[..., Term]
    fold: Callable[..., Any] | None
    accepts: str = "f"  # Kinds of dtype, in NumPy's letters.
    flops: int = 1
    gives_bool: bool = False


def _intrinsic(name: str) -> Callable[..., Term]:
    return lambda x, *others: x.intrinsic(name, *others)


def _by_kind(name: str, on_integers: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda a, b: (ELEMENTARY[name] if is_float(a.dtype) else on_integers)(a, b)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b if b.all() else None


def _fmod(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    return np.fmod(a, b) if a.dtype.kind == "f" or b.all() else None


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    return a**b if a.dtype.kind == "f" or (b >= 0).all() else None


_FOLDS = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "expm1")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
}

FUNCTIONS = {
    "add": Function(operator.add, np.add, "iuf"),
    "sub": Function(operator.sub, np.subtract, "iuf"),
    "mul": Function(operator.mul, np.multiply, "iuf"),
    "div": Function(scalar.divide, _divide, "iuf", 4),
    "fmod": Function(_by_kind("fmod", scalar.integer_remainder), _fmod, "iuf", 30),
    "pow": Function(_by_kind("pow", scalar.integer_power), _power, "iuf", 100),
    "neg": Function(operator.neg, np.negative, "iuf"),
    "abs": Function(scalar.absolute, np.abs, "iuf"),
    "maximum": Function(scalar.maximum, np.maximum, "biuf"),
    "minimum": Function(scalar.minimum, np.minimum, "biuf"),
    "equal": Function(Term.equals, np.equal, "biuf", gives_bool=True),
    "less": Function(operator.lt, np.less, "iuf", gives_bool=True),
    "less_equal": Function(operator.le, np.less_equal, "iuf", gives_bool=True),
    "and": Function(operator.and_, np.bitwise_and, "biu"),
    "or": Function(operator.or_, np.bitwise_or, "biu"),
    "xor": Function(operator.xor, np.bitwise_xor, "biu"),
    "not": Function(operator.invert, np.invert, "biu"),
    "shift_left": Function(scalar.shift_left, np.left_shift, "iu"),
    "shift_right": Function(scalar.shift_right, np.right_shift, "iu"),
    "where": Function(Term.pick, np.where, "biuf"),
    "sqrt": Function(_intrinsic("sqrt"), np.sqrt, flops=4),
    "floor": Function(_intrinsic("floor"), np.floor),
    "ceil": Function(_intrinsic("ceil"), np.ceil),
    "trunc": Function(_intrinsic("trunc"), np.trunc),
    "round": Function(_intrinsic("roundeven"), np.rint),
    "copysign": Function(_intrinsic("copysign"), np.copysign),
    "exp": Function(ELEMENTARY["exp"], np.exp, flops=20),
    "tanh": Function(ELEMENTARY["tanh"], np.tanh, flops=20),
    "erf": Function(ELEMENTARY["erf"], np.vectorize(math.erf, otypes="d"), flops=24),
    "erfc": Function(ELEMENTARY["erfc"], np.vectorize(math.erfc, otypes="d"), flops=40),
    "sigmoid": Function(
        ELEMENTARY["sigmoid"], lambda x: 1 / (1 + np.exp(-x.astype("d"))), flops=26
    ),
    "threefry": Function(threefry, None, "u", flops=120),
    "lgamma": Function(ELEMENTARY["lgamma"], None, flops=70),
    **{name: Function(ELEMENTARY[name], fold, flops=36) for name, fold in _FOLDS.items()},
}


@dataclass(frozen=True)
class Pointwise(Primitive):
    """Its operands have the result's rank, and each extent is the result's or 1."""

    def compute(self, *terms: Term) -> Term:
        raise NotImplementedError

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        return self.compute(*(scope.read(x, broadcast_index(index, x.shape)) for x in node.inputs))

    def lift(self, operands: list[Value]) -> Value:
        return emit(self, operands)[0]


@dataclass(frozen=True)
class Elementwise(Pointwise):
    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, node: Node) -> list[Type]:
        dtype = "bool" if FUNCTIONS[self.function].gives_bool else node.inputs[-1].dtype
        return [Type(broadcast_shapes(*(x.shape for x in node.inputs)), dtype)]

    def compute(self, *terms: Term) -> Term:
        wide = (x.to("float32") if x.dtype == "float16" else x for x in terms)
        result = FUNCTIONS[self.function].element(*wide)
        return result if result.dtype == "bool" else result.to(terms[-1].dtype)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray | None:
        fold = FUNCTIONS[self.function].fold
        return fold(*arrays) if fold else None

    def flops(self, node: Node) -> Size:
        return node.output.count * FUNCTIONS[self.function].flops

    def may_fail(self, node: Node) -> bool:
        if self.function not in ("div", "fmod") or is_float(node.output.dtype):
            return False
        divisor = base_of(node.inputs[1]).data
        return divisor is None or not divisor.all()


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: str

    def infer(self, node: Node) -> list[Type]:
        return [Type(node.inputs[0].shape, self.dtype)]

    def compute(self, *terms: Term) -> Term:
        return scalar.cast(terms[0], self.dtype)

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].astype(self.dtype)


@dataclass(frozen=True)
class Iota(Primitive):
    """`count` integers from `start` up."""

    count: Size
    start: Size = 0
    kind = Kind.FREE

    def infer(self, node: Node) -> list[Type]:
        return [Type((self.count,), "int64")]

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        return scope.integer(self.start + index[0])

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        assert isinstance(self.count, int) and isinstance(self.start, int)
        return np.arange(self.count) + self.start


def cast(x: Value, dtype: str) -> Value:
    constant(0, dtype)  # Refuses a dtype that is not supported.
    return x if x.dtype == dtype else emit(Cast(dtype), [x])[0]


def arange(count: Size, start: Size = 0, dtype: str = "int64") -> Value:
    return cast(emit(Iota(count, start), [])[0], dtype)


def positions(shape: Sequence[Size], axis: int) -> Value:
    """Each element's index along `axis`, in a shape that broadcasts against `shape`."""
    axis %= len(shape)
    return reshape(arange(shape[axis]), (n if k == axis else 1 for k, n in enumerate(shape)))


def as_value(x: Value | Size | float, dtype: str) -> Value:
    """A number or a size as a scalar of `dtype`. A tensor stays as it is."""
    if isinstance(x, Value):
        return x
    if isinstance(x, Expr):
        return reshape(arange(1, x, dtype), ())
    assert is_float(dtype) or x == int(x), f"{x} would be truncated to {dtype}"
    return constant(x, dtype) if is_float(dtype) else constant(np.asarray(x).astype(dtype))


def align(*operands: Value) -> list[Value]:
    """Gives operands one rank, and extents that are equal or 1."""
    shape = broadcast_shapes(*(x.shape for x in operands))

    def aligned(x: Value) -> Value:
        own = (1,) * (len(shape) - x.rank) + x.shape
        return broadcast_to(x, (1 if n == 1 else m for n, m in zip(own, shape, strict=True)))

    return [aligned(x) for x in operands]


def apply(function: str, *operands: Value | Size | float) -> Value:
    """One of `FUNCTIONS`, by name."""
    first = 1 if function == "where" else 0
    dtypes = {x.dtype for x in operands[first:] if isinstance(x, Value)}
    if len(dtypes) != 1:
        raise ModelError(f"{function} needs operands of one dtype, got {sorted(dtypes)}")
    (dtype,) = dtypes
    if np.dtype(dtype).kind not in FUNCTIONS[function].accepts:
        raise ModelError(f"{function} is not defined on {dtype}")
    values = align(*(as_value(x, dtype) for x in operands))
    bases = [base_of(x) for x in values]
    if all(x.data is not None and x.count == 1 for x in bases) and bases != values:
        # Filled tensors give a filled tensor, whatever their size.
        fill = emit(Elementwise(function), [reshape(x, ()) for x in bases])[0]
        return view(fill, broadcast_shapes(*(x.shape for x in values)), lambda *_: ())
    return emit(Elementwise(function), values)[0]


def where(condition: Value, yes: Value | Size | float, no: Value | Size | float) -> Value:
    if condition.dtype != "bool":
        raise ModelError(f"a condition must be bool, got {condition.dtype}")
    return apply("where", condition, yes, no)


def power(x: Value, exponent: Value | float) -> Value:
    """Small whole exponents become products, which vectorise."""
    data = base_of(exponent).data if isinstance(exponent, Value) else np.asarray(exponent)
    if data is not None and data.size == 1 and data.item() in (1, 2, 3, 4):
        if isinstance(exponent, Value):
            x = broadcast_to(x, broadcast_shapes(x.shape, exponent.shape))
        wide = cast(x, "float32") if x.dtype == "float16" else x
        return cast(math.prod([wide] * (int(data.item()) - 1), start=wide), x.dtype)
    return apply("pow", x, exponent)


def remainder(a: Value, b: Value | float) -> Value:
    """Python's `%`: the result has the sign of `b`."""
    b = as_value(b, a.dtype)
    rest = fmod(a, b)
    return where(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Value, b: Value | float) -> Value:
    """Python's `//`."""
    b = as_value(b, a.dtype)
    rest = fmod(a, b)
    borrow = cast(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), a.dtype)
    if not is_float(a.dtype):
        return a / b - borrow
    return where(equal(b, 0), a / b, apply("round", (a - rest) / b - borrow))


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def clamp(x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


equal, fmod = partial(apply, "equal"), partial(apply, "fmod")
maximum, minimum = partial(apply, "maximum"), partial(apply, "minimum")
absolute, sqrt, floor = partial(apply, "abs"), partial(apply, "sqrt"), partial(apply, "floor")
exp, log, erf = partial(apply, "exp"), partial(apply, "log"), partial(apply, "erf")
tanh, sigmoid = partial(apply, "tanh"), partial(apply, "sigmoid")

OPERATORS.update({name: partial(apply, name) for name in FUNCTIONS}, full=full)


# For `sizes.fold`, to work a size out on tensors.
ON_VALUES: dict[str, Callable[..., Value]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": floor_divide,
    "%": remainder,
    "min": minimum,
    "max": maximum,
}
