"""The running totals of a reduction, in a `dtype` that may be wider than its own.

Widening each element would take longer than reading it. So a few are first summed in their own
dtype, which rounds no more than a short sum does, and each `pause` adds those to the totals.
"""

from collections.abc import Callable

from ...codegen import Builder
from ...codegen.statements import Memory, Variable
from ...ir import Node
from ...ops.reductions import COMBINE, Reduce, identity
from ...ops.terms import Term, literal
from .loops import Lanes


class Running:
    """Each lane has a row of its own."""

    def __init__(self, code: Builder, node: Node, dtype: str) -> None:
        assert isinstance(node.op, Reduce)
        self.code, self.function = code, node.op.function
        self.total = self.recent = self._cleared(Variable(code, dtype, code.width))
        if dtype != node.output.dtype:
            self.recent = self._cleared(Variable(code, node.output.dtype, code.width))
        self.pause = None if self.recent is self.total else self._carry

    def add(self, element: Term) -> None:
        self.recent.set(COMBINE[self.function](self.recent.get(), element))

    def result(self) -> Term:
        return self.total.get()

    def _carry(self) -> None:
        self.total.set(self.total.get() + self.recent.get().to(self.total.dtype))
        self._cleared(self.recent)

    def _cleared(self, total: Variable) -> Variable:
        total.set(literal(self.code, identity(self.function, total.dtype), total.dtype))
        return total


class Totals:
    """The lanes lie along one row."""

    def __init__(self, code: Builder, node: Node, dtype: str, width: int) -> None:
        assert isinstance(node.op, Reduce)
        self.code, self.function, self.width = code, node.op.function, width
        self.combine = COMBINE[self.function]
        self.totals = self.recent = self._cleared(code.stack(dtype, width))
        if dtype != node.output.dtype:
            self.recent = self._cleared(code.stack(node.output.dtype, width))
        self.pause = None if self.recent is self.totals else self._carry

    def add(self, at: Lanes, element: Term) -> None:
        term = element if at.fresh is None else at.fresh.pick(element, self._nothing(self.recent))
        self.code.store(
            self.recent, at.lane, self.combine(self.code.load(self.recent, at.lane), term)
        )

    def result(self) -> Term:
        return across_lanes(self.code, self.totals, self.width, self.combine)

    def _carry(self) -> None:
        code = self.code
        with code.vector(self.width) as (_, lane):
            recent = code.load(self.recent, lane).to(self.totals.dtype)
            code.store(self.totals, lane, code.load(self.totals, lane) + recent)
        self._cleared(self.recent)

    def _cleared(self, memory: Memory) -> Memory:
        with self.code.vector(self.width) as (_, lane):
            self.code.store(memory, lane, self._nothing(memory))
        return memory

    def _nothing(self, memory: Memory) -> Term:
        return literal(self.code, identity(self.function, memory.dtype), memory.dtype)


def across_lanes(
    code: Builder, totals: Memory, width: int, combine: Callable[[Term, Term], Term]
) -> Term:
    """Combines so many elements into one, half with half, and overwrites them as it goes."""
    while width > 1:
        half, width = width // 2, width - width // 2
        with code.vector(half) as (_, lane):
            pair = code.load(totals, lane), code.load(totals, width + lane)
            code.store(totals, lane, combine(*pair))
    return code.load(totals, 0)
