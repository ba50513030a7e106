"""The language in which a primitive says how to compute one element, or a vector of them.

Terms are built from TIR's node constructors and never from its operators, which rewrite `x * 0` to
`0` and would lose a NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from tvm import tirx

from ..ir import Index, Size, Value

TermLike: TypeAlias = "Term | float"

_TREE_LIMIT = 12


class Scope(Protocol):
    """The place in a kernel at which an element is being computed."""

    is_device: bool = False  # A GPU has no vectors, and a fast library of its own.
    has_float16: bool = True  # WebAssembly has none, and LLVM would call a function for each lane.

    def keep(self, term: Term) -> Term:
        """Computes a term here, once, however often it is used."""

    def read(self, value: Value, index: Index) -> Term:
        """An element of an operand."""

    def integer(self, size: Size) -> Term:
        """A size or an index, as an int64."""

    def as_index(self, term: Term, extent: Size) -> Size:
        """An int64 that lies in `range(extent)`, as an index."""

    def choose(self, condition: Term, yes: Callable[[], Term], no: Callable[[], Term]) -> Term:
        """Computes only the side that the condition picks."""

    def split(self, i: Size, at: Size, low: Callable[[], Term], high: Callable[[], Term]) -> Term:
        """`choose` on `i < at`, which a schedule may resolve by cutting its loop there."""

    def repeat(
        self, count: Size, first: Sequence[Term], step: Callable[..., Sequence[Term]]
    ) -> list[Term]:
        """Carries terms through each `step(i, terms, stop)`. `stop()` makes a trip the last."""

    def call(self, function: str, dtype: str, *arguments: Term) -> Term:
        """Calls a C function."""


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def bits(dtype: str) -> int:
    return np.dtype(dtype).itemsize * 8


def literal(scope: Scope, number: Any, dtype: str) -> Term:
    if is_float(dtype):
        with np.errstate(over="ignore"):
            expr = tirx.FloatImm(dtype, float(np.dtype(dtype).type(number)))
    elif number >= 2**63:  # An IntImm holds an int64.
        expr = tirx.Cast(dtype, tirx.IntImm("int64", int(number) - 2**64))
    else:
        expr = tirx.IntImm(dtype, int(number))
    return Term(scope, expr, dtype)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


@dataclass(frozen=True, eq=False)
class Term:
    scope: Scope
    expr: Any
    dtype: str
    lanes: int = 1  # A term that is the same in every lane of a vector stays a scalar.
    nodes: int = 1  # The size of `expr` as a tree, which is how TVM walks it.

    def like(self, other: TermLike) -> Term:
        return other if isinstance(other, Term) else literal(self.scope, other, self.dtype)

    def spread(self, lanes: int) -> Any:
        """The expression, in this many lanes."""
        return self.expr if self.lanes == lanes else tirx.Broadcast(self.expr, lanes)

    def apply(self, build: Callable[..., Any], *others: TermLike, dtype: str = "") -> Term:
        terms = [self, *map(self.like, others)]
        lanes, nodes = max(x.lanes for x in terms), 1 + sum(x.nodes for x in terms)
        expr = build(*(term.spread(lanes) for term in terms))
        result = Term(self.scope, expr, dtype or self.dtype, lanes, nodes)
        return self.scope.keep(result) if nodes > _TREE_LIMIT else result

    def intrinsic(self, name: str, *others: TermLike) -> Term:
        """An LLVM intrinsic whose operands and result are of one type."""
        return self.apply(
            lambda *xs: tirx.call_llvm_pure_intrin(xs[0].ty, f"llvm.{name}", *xs), *others
        )

    def to(self, dtype: str) -> Term:
        """C's conversion, with its undefined cases."""
        if dtype == self.dtype:
            return self
        if self.dtype == "float16" and not self.scope.has_float16:
            return _from_float16(self).to(dtype)
        if (self.dtype, dtype) == ("float32", "float16") and not self.scope.has_float16:
            return _to_float16(self)
        return self.apply(lambda x: tirx.Cast(vector_type(dtype, self.lanes), x), dtype=dtype)

    def view(self, dtype: str) -> Term:
        wanted = vector_type(dtype, self.lanes)
        return self.apply(lambda x: tirx.reinterpret(wanted, x), dtype=dtype)

    def fma(self, factor: TermLike, addend: TermLike) -> Term:
        """`self * factor + addend`, in one instruction where there is one."""
        if not is_float(self.dtype):
            return self * factor + addend
        return self.intrinsic("fmuladd", factor, addend)

    def pick(self, yes: TermLike, no: TermLike) -> Term:
        """`yes if self else no`, with both computed."""
        typed = yes if isinstance(yes, Term) else no
        assert isinstance(typed, Term)
        return self.apply(tirx.Select, typed.like(yes), typed.like(no), dtype=typed.dtype)

    def across_lanes(self, reduction: str) -> Term:
        """By LLVM's name for the reduction."""
        if self.lanes == 1:
            return self
        expr = tirx.call_llvm_pure_intrin(self.dtype, f"llvm.vector.reduce.{reduction}", self.expr)
        return Term(self.scope, expr, self.dtype, 1, self.nodes + 1)

    def in_any_lane(self) -> Term:
        return self.across_lanes("or")

    def equals(self, other: TermLike) -> Term:
        if self.dtype == "bool":  # TVM compares bools as if they were floats.
            return self.to("uint8").equals(self.like(other).to("uint8"))
        return self._compared(tirx.EQ, other)

    def _compared(self, node: Any, other: TermLike) -> Term:
        """LLVM crashes on a comparison of float16 vectors for WebAssembly."""
        a, b = (x.to("float32") if x.dtype == "float16" else x for x in (self, self.like(other)))
        return a.apply(node, b, dtype="bool")

    def _wrapping(self, node: Any, other: TermLike) -> Term:
        """TVM promises LLVM that wide integers do not overflow, and in a model they may.

        They cannot at twice the width, which LLVM takes back once it sees the result cut.
        """
        if is_float(self.dtype) or bits(self.dtype) < 32:
            return self.apply(node, other)
        width = bits(self.dtype)
        a, b = (x.to(f"int{width}").to(f"int{2 * width}") for x in (self, self.like(other)))
        return a.apply(node, b).to(self.dtype)

    def __add__(self, other: TermLike) -> Term:
        return self._wrapping(tirx.Add, other)

    def __sub__(self, other: TermLike) -> Term:
        return self._wrapping(tirx.Sub, other)

    def __mul__(self, other: TermLike) -> Term:
        return self._wrapping(tirx.Mul, other)

    def __truediv__(self, other: TermLike) -> Term:
        return self.apply(tirx.Div, other)

    def __neg__(self) -> Term:
        return self * -1 if is_float(self.dtype) else self.like(0) - self

    def __lt__(self, other: TermLike) -> Term:
        return self._compared(tirx.LT, other)

    def __le__(self, other: TermLike) -> Term:
        return self._compared(tirx.LE, other)

    def __gt__(self, other: TermLike) -> Term:
        return self.like(other) < self

    def __ge__(self, other: TermLike) -> Term:
        return self.like(other) <= self

    def __and__(self, other: TermLike) -> Term:
        return self.apply(tirx.And if self.dtype == "bool" else tirx.BitwiseAnd, other)

    def __or__(self, other: TermLike) -> Term:
        return self.apply(tirx.Or if self.dtype == "bool" else tirx.BitwiseOr, other)

    def __xor__(self, other: TermLike) -> Term:
        return ~self.equals(other) if self.dtype == "bool" else self.apply(tirx.BitwiseXor, other)

    def __invert__(self) -> Term:
        return self.apply(tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)

    def __lshift__(self, other: TermLike) -> Term:
        return self.apply(tirx.LShift, other)

    def __rshift__(self, other: TermLike) -> Term:
        return self.apply(tirx.RShift, other)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value at compile time")


_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.


def _from_float16(x: Term) -> Term:
    """No step meets a denormal float32, which would take a hundred cycles."""
    whole = x.scope.keep(x.view("uint16").to("int32"))
    size = x.scope.keep(whole & 0x7FFF)
    # An infinity or a NaN gets the highest exponent.
    usual = (size << 13) + (size > 0x7BFF).pick(2 * _REBIAS, size.like(_REBIAS))
    denormal = (size.to("float32") * 2.0**-24).view("int32")
    return ((size < 0x400).pick(denormal, usual) | (whole ^ size) << 16).view("float32")


def _to_float16(x: Term) -> Term:
    """To the nearest, and ties to even."""
    whole = x.scope.keep(x.view("int32"))
    size = x.scope.keep(whole & 0x7FFFFFFF)
    usual = (size + (0xFFF - _REBIAS) + (size >> 13 & 1)) >> 13
    # The last bit of 0.5 is worth 2^-24, so adding it rounds as a denormal float16 does.
    denormal = (size.view("float32") + 0.5).view("int32") & 0xFFFF
    beyond = (size > 0x7F800000).pick(0x7E00, size.like(0x7C00))
    finite = (size < _REBIAS + (1 << 23)).pick(denormal, usual)
    rounded = (size < _REBIAS + (31 << 23)).pick(finite, beyond)
    return (rounded | whole >> 16 & 0x8000).to("uint16").view("float16")
