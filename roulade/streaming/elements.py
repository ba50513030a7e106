"""What is known of a tensor's element at a symbolic index, without any data.

An integer or a bool that follows from positions is a `Size`. That shows a lookup to be a window,
and a mask to be a band.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from ..ir import Expr, Index, Node, Value
from ..ir import sizes as sz
from ..ir.indexing import broadcast_index, with_axis
from ..ir.ranges import is_within
from ..ops.arithmetic import function_on_sizes
from ..ops.concatenation import Concat
from ..ops.elementwise import FUNCTIONS, Cast, Elementwise, Iota
from ..ops.lookups import Bounded, Gather
from ..ops.terms import is_float
from ..ops.views import Copy, View
from .clock import table

# A score that is moved down by this much has no weight in a softmax, since `exp` gives 0.
MASKING = -1e4
_LARGEST_TABLE = 1 << 24


class Float(Enum):
    DATA = auto()  # Taken to be finite, and far above `MASKING`.
    MASKED = auto()  # Finite, and near or below `MASKING`.
    EITHER = auto()


Element: TypeAlias = int | Expr | float | Float | None  # None is an integer that is not known.


def reader() -> Callable[[Value, Index], Element]:
    """A function from a tensor and an index to the element, which remembers its answers."""

    @cache
    def read(x: Value, index: Index) -> Element:
        if x.data is not None:
            found = _constant(x.data, index)
        else:
            found = compute(x.node, index) if x.node else None
        return Float.DATA if found is None and is_float(x.dtype) else found

    def compute(node: Node, index: Index) -> Element:
        match node.op:
            case Iota(start=start):
                return start + index[0]
            case View() as view:
                return read(node.inputs[0], view.at(index))
            case Copy():
                return read(node.inputs[0], index)
            case Bounded(extent=extent):
                place = read(node.inputs[0], index)
                if isinstance(place, int | Expr) and is_within(place, extent):
                    return place
            case Gather(axis=axis):
                x, places = node.inputs
                place = read(places, broadcast_index(index, places.shape))
                if isinstance(place, int | Expr):
                    return read(x, with_axis(broadcast_index(index, x.shape), axis, place))
            case Concat(axis=axis):
                ends = accumulate(x.shape[axis] for x in node.inputs)
                for x, end in zip(node.inputs, ends, strict=True):
                    place = index[axis] - end + x.shape[axis]
                    if sz.at_most(0, place) and sz.at_most(index[axis] + 1, end):
                        return read(x, with_axis(index, axis, place))
            case Cast(dtype=dtype):
                return _cast(read(node.inputs[0], index), node.inputs[0].dtype, dtype)
            case Elementwise(function=name) if _is_followed(name, node.inputs[-1].dtype):
                operands = [read(x, broadcast_index(index, x.shape)) for x in node.inputs]
                return _apply(name, node.inputs[-1].dtype, *operands)
        return None

    return read


def is_masked(x: Element) -> bool:
    return x is Float.MASKED or (isinstance(x, float) and x <= MASKING)


def _constant(data: np.ndarray, index: Index) -> Element:
    """The one value of all the elements that the index can reach, if they are alike."""
    if data.size == 0:
        return None
    found = data if not any(data.strides) or data.size == 1 else _reached(data, index)
    if found is None or found.size == 0:
        return None
    if not any(found.strides) or (found == found.flat[0]).all():
        return (float if is_float(str(data.dtype)) else int)(found.flat[0])
    return Float.EITHER if data.dtype.kind == "f" and (found <= MASKING).any() else None


def _reached(data: np.ndarray, index: Index) -> np.ndarray | None:
    """No symbol can be over the longest axis and stay in bounds, where they are only added."""
    symbols = sorted(sz.symbols(*index), key=str)
    terms = (term for i in index for term in sz.terms(i).items() if term[0])
    if not all(len(m) == 1 and isinstance(m[0], sz.Symbol) and c > 0 for m, c in terms):
        return data
    limit = max(data.shape) - min(0, *(sz.terms(i).get((), 0) for i in index))
    ends = [(max(s.interval[0], -math.inf), min(s.interval[1], limit) + 1) for s in symbols]
    if any(low < 0 for low, _ in ends) or math.prod(b - a for a, b in ends) > _LARGEST_TABLE:
        return data
    grids = np.ix_(*(np.arange(int(low), int(high)) for low, high in ends))
    places = np.array([table(i, dict(zip(symbols, grids, strict=True))).ravel() for i in index])
    return data[*places[:, ((places >= 0) & (data.shape > places.T).T).all(0)]]


def _cast(x: Element, old: str, new: str) -> Element:
    if isinstance(x, float):
        with np.errstate(all="ignore"):
            cast = np.array(x).astype(new)
        return float(cast) if is_float(new) else int(cast)
    if is_float(old):
        return x if is_float(new) else None
    if x is None or isinstance(x, Float):
        return None
    if is_float(new):
        return float(x) if isinstance(x, int) else None
    if new == "bool":
        return 1 - function_on_sizes("equal", "int64")(x, 0)  # type: ignore[operator]
    return x if old == "bool" or new in ("int32", "int64") else None


def _is_followed(name: str, dtype: str) -> bool:
    return FUNCTIONS[name].fold is not None and dtype in (
        *("bool", "int32", "int64", "float16", "float32", "float64"),
    )


def _apply(name: str, dtype: str, *operands: Any) -> Element:
    if name == "where":
        condition, yes, no = operands
        if isinstance(condition, int) or yes == no:
            return yes if condition else no
        if is_float(dtype):
            if is_masked(yes) and is_masked(no):
                return Float.MASKED
            return Float.EITHER if any(map(_may_be_masked, (yes, no))) else Float.DATA
    if not is_float(dtype):
        if name in ("and", "or", "xor") and all(map(_is_bit, operands)):
            dtype = "bool"
        decisive = (
            {"and": 0, "minimum": 0, "or": 1, "maximum": 1}
            if dtype == "bool"
            else {"mul": 0, "and": 0}
        )
        if name in decisive and decisive[name] in operands:
            return decisive[name]
        return function_on_sizes(name, dtype)(*operands)  # type: ignore[return-value]
    if all(isinstance(x, float) for x in operands):
        with np.errstate(all="ignore"):
            value = FUNCTIONS[name].fold(*(np.array(x, dtype) for x in operands))  # type: ignore[misc]
        return int(value) if FUNCTIONS[name].gives_bool else float(value)
    return None if FUNCTIONS[name].gives_bool else _on_data(name, *operands)


def _is_bit(x: Element) -> bool:
    return isinstance(x, int | Expr) and sz.at_most(0, x) and sz.at_most(x, 1)


def _on_data(name: str, a: Element, b: Element = None) -> Element:
    """Of floats, of which some are not known."""
    if name == "exp" and is_masked(a):
        return 0.0
    if (name == "mul" and 0.0 in (a, b)) or (name == "div" and a == 0.0):
        return 0.0
    if name == "add" and is_masked(b):
        a, b = b, a
    if name in ("add", "sub") and is_masked(a):
        if a == -math.inf or b == -math.inf:
            return -math.inf if name == "add" or b != -math.inf else Float.EITHER
        return Float.MASKED if name == "add" or not _may_be_masked(b) else Float.EITHER
    if name in ("mul", "div") and a is Float.MASKED and b == 1.0:
        return a
    return Float.EITHER if _may_be_masked(a) or _may_be_masked(b) else Float.DATA


def _may_be_masked(x: Element) -> bool:
    return is_masked(x) or x is Float.EITHER
