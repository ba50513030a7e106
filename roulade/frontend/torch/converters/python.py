"""What an exported graph does in Python: indexing tuples, computing with sizes, and asserting."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .... import ops
from ....errors import UnsupportedError
from ....ir import Size, Value
from ..diagnostics.lines import users_line
from ..flow import markers
from ..registry import converts
from ..scalars import REAL_FUNCTIONS, Number, Operand, Scalar, as_tensor, calculate, check, dtype_of

_FUNCTIONS = {
    **{
        getattr(operator, name): name
        for name in (
            *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
            *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "not_"),
        )
    },
    **{getattr(math, name): name for name in ("floor", "ceil", "trunc", "pow")},
    **{getattr(torch, f"_sym_{name}"): name for name in REAL_FUNCTIONS},
    **{getattr(torch, f"sym_{name}"): name for name in ("max", "min", "float", "ite")},
    **{torch.sym_not: "not_", torch.sym_int: "trunc", round: "round", abs: "abs"},
}


@converts(*_FUNCTIONS)
def function(*operands: Scalar, node: Node) -> Scalar:
    name, operands = _FUNCTIONS[node.target], tuple(x for x in operands if x is not None)
    if name == "round" and len(operands) > 1:
        raise UnsupportedError("a number can be rounded only to an integer")
    return _exactly(name, operands, node)


def _exactly(name: str, operands: Sequence[Scalar], node: Node) -> Scalar:
    result = calculate(name, *operands)
    if _may_overflow(name, operands, result) and _has_loop(node):
        rough = calculate(name, *(Number(as_tensor(x, "float64")) for x in operands))
        message = f"an integer outgrows 64 bits\n  at {users_line(node)}"
        check(calculate("lt", calculate("abs", rough), 2.0**63), message)
    return result


@converts(operator.lshift, operator.rshift)
def shift(x: Scalar, bits: Scalar, *, node: Node) -> Scalar:
    check(calculate("ge", bits, 0), f"ValueError: negative shift count\n  at {users_line(node)}")
    name = "mul" if node.target is operator.lshift else "floordiv"
    return _exactly(name, (x, _exactly("pow", (2, bits), node)), node)


def _may_overflow(name: str, operands: Sequence[Scalar], result: Scalar) -> bool:
    """Python's integers have no limit. Adding a size at each trip would not reach ours."""
    if not isinstance(result, Number) or dtype_of(result) != "int64":
        return False
    if name in ("add", "sub"):
        return all(
            isinstance(x, Number) or (isinstance(x, int) and abs(x) > 2**24) for x in operands
        )
    return name in ("mul", "pow") and not any(isinstance(x, int) and abs(x) < 2 for x in operands)


def _has_loop(node: Node) -> bool:
    return bool(node.graph.find_nodes(op="call_function", target=markers.loop))


@converts(torch.sym_sum)
def sym_sum(*terms: Any) -> Scalar:
    total: Scalar = 0
    for term in terms[0] if isinstance(terms[0], Sequence) else terms:
        total = calculate("add", total, term)
    return total


@converts(operator.getitem)
def getitem(results: Sequence[Any], place: int) -> Any:
    if place >= len(results):
        raise UnsupportedError(f"result {place} of this operator serves training alone")
    return results[place]


@converts("sym_size.int")
def sym_size(x: Value, dim: int) -> Size:
    return x.shape[dim]


@converts("sym_numel")
def sym_numel(x: Value) -> Size:
    return x.count


@converts("item", "_local_scalar_dense")
def item(x: Value) -> Number:
    dtype = "float64" if ops.is_float(x.dtype) else "bool" if x.dtype == "bool" else "int64"
    return Number(ops.cast(ops.reshape(x, ()), dtype))


@converts("_assert_scalar", "_assert_async", "_assert_async.msg")
def assertion(condition: Operand, message: str = "an assertion in the model failed") -> None:
    check(condition, message)


@converts("sym_constrain_range")
def constrain_range(size: Scalar, *, min: int | None, max: int | None) -> None:
    for comparison, bound, words in ("ge", min, "least"), ("le", max, "most"):
        if bound is not None:
            check(calculate(comparison, size, bound), f"a size must be at {words} {bound}")
