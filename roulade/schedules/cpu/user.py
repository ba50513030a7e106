"""The template for a custom operator with a schedule: the loops are the user's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from tvm import ir, tirx

from roulade_runtime.faults import Fault

from ...codegen import Builder
from ...codegen.statements import Divergent, Memory, stored_as
from ...ir import Index, Node, Shape, Size
from ...ir import sizes as sz
from ...ir.indexing import flatten
from ...ops import scalar
from ...ops.custom import Scheduled, argument
from ...ops.expressions import (
    Allocate,
    Block,
    Choice,
    Expression,
    For,
    Integer,
    Load,
    Store,
    Tree,
    When,
    axis,
    implied,
)
from ...ops.formulas import Evaluation
from ...ops.terms import Term
from ..template import Knobs, Template
from .loops import LINE

_SCRATCH_BYTES = 1 << 20  # A larger temporary, or one of symbolic size, is allocated on each use.
_WIDEST = 64  # A longer vectorised loop runs in chunks.
_UNROLLED = 256  # The most copies of one statement.


class User(Template):
    @cached_property
    def op(self) -> Scheduled:
        assert isinstance(self.task.anchor.op, Scheduled)
        return self.task.anchor.op

    def choices(self) -> dict[str, list[int]]:
        return {"threads": [self.target.threads], **self.op.loops.space}

    def guess(self) -> Knobs:
        return {"threads": self.target.threads, **self.op.loops.default}

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and self.op.loops.allows(knobs)

    def write(self, code: Builder, knobs: Knobs) -> None:
        writer = _Writer(code, self.task.anchor, self.op, self.target.lanes("float32"))
        sizes = {argument(k): size for k, size in enumerate(self.op.arguments)}
        start = Evaluation(code, writer.shapes, writer.read, sizes, trusted=self.op.is_regular)
        writer.run(self.op.loops.statements(knobs), start, 1)


class _Writer:
    def __init__(self, code: Builder, node: Node, op: Scheduled, lanes: int) -> None:
        self.code, self.inputs, self.op, self.lanes = code, node.inputs, op, lanes
        self.shapes = dict(enumerate([*(x.shape for x in node.inputs), *op.shapes]))
        self.held: dict[int, tuple[Memory, Size, str]] = {  # With an offset, and the dtype meant.
            len(node.inputs) + k: (code.memory[node.output], op.offsets[k], dtype)
            for k, dtype in enumerate(op.dtypes)
        }
        self.in_parallel = False

    def read(self, place: int, index: Index) -> Term:
        if place < len(self.inputs):
            return self.code.read(self.inputs[place], index)
        memory, offset, dtype = self.held[place]
        element = self.code.load(memory, offset + flatten(index, self.shapes[place]))
        return self.op.convert(element, dtype)

    def run(self, tree: Tree, at: Evaluation, copies: int) -> None:
        match tree:
            case Block(parts):
                for part in parts:
                    self.run(part, at, copies)
            case Store(target, value):
                self._store(target, self.code.keep(at.term(value)), at)
            case When(condition, yes, no):
                self.code.branch(
                    at.term(condition),
                    lambda: self.run(yes, at.knowing(implied(condition, True)), copies),
                    lambda: self.run(no, at.knowing(implied(condition, False)), copies),
                )
            case Allocate(dtype, place, extents, body):
                shape = tuple(at.at(extent.size) for extent in extents)
                self._allocate(place, shape, dtype, lambda: self.run(body, at, copies))
            case For(kind, extent, body):
                self._loop(kind, extent, body, at, copies)

    def _store(self, target: Load, term: Term, at: Evaluation) -> None:
        (memory, offset, _), shape = self.held[target.place], self.shapes[target.place]

        def store(index: Index) -> Term:
            stored = self.op.convert(term, memory.dtype)
            self.code.store(memory, offset + flatten(index, shape), stored)
            return term

        at.access(target, store)

    def _loop(self, kind: str, extent: Expression, body: Tree, at: Evaluation, copies: int) -> None:
        code, count = self.code, at.count(extent)
        symbol = axis(len(at.indices) - len(self.op.arguments))

        def inside(i: Size) -> Evaluation:
            return replace(at, indices={**at.indices, symbol: i})

        if not isinstance(extent, Integer):

            def step(i: Size, _: object, stop: Callable[[], None]) -> list[Term]:
                self.run(body, replace(inside(i), stops=(*at.stops, stop)), copies)
                return []

            code.repeat(count, [], step)
        elif code.integer(count).lanes > 1:
            raise Divergent
        elif kind == "UNROLLED" and isinstance(count, int) and copies * count <= _UNROLLED:
            for i in range(count):
                self.run(body, inside(i), copies * count)
        elif kind == "VECTORIZED" and code.width == 1 and sz.at_most(0, count) and count != 0:
            self._vectors(count, body, inside, copies)
        else:
            outer = self.in_parallel
            parallel = kind == "PARALLEL" and not outer and code.width == 1 and not at.stops
            self.in_parallel = outer or parallel
            try:
                with code.loop(count, parallel) as index:
                    self.run(body, inside(index), copies)
            finally:
                self.in_parallel = outer

    def _vectors(
        self, count: Size, body: Tree, inside: Callable[[Size], Evaluation], copies: int
    ) -> None:
        """A vector runs where the guards in the body hold for all its lanes, and else scalars."""
        code = self.code
        width = count if isinstance(count, int) and count <= _WIDEST else self.lanes
        tests = (part.condition for part in body.walk() if isinstance(part, When | Choice))
        guards = {size for test in tests for size in implied(test, True) or implied(test, False)}

        def scalars(start: Size, length: Size) -> None:
            with code.loop(length) as i:
                self.run(body, inside(code.name(start + i, 0, count - 1)), copies)

        def vector(start: Size) -> None:
            first, last = inside(start), inside(start + width - 1)
            symbol = list(first.indices)[-1]
            linear = sorted(
                (
                    size
                    for size in guards
                    if sz.stride(size, symbol) and sz.symbols(size) <= first.indices.keys()
                ),
                key=sz.key,
            )
            guard: Size = 0
            for size in linear:
                guard = sz.minimum(guard, sz.minimum(first.at(size), last.at(size)))

            def whole() -> None:
                with code.lanes(start, width, 0, count - 1) as (j, _):
                    self.run(body, inside(j).knowing(linear), copies)

            with suppress(Divergent), code.scoped():
                code.if_at_most(0, guard, whole, lambda: scalars(start, width))
                return
            scalars(start, width)

        with code.loop(count // width) as chunk:
            vector(chunk * width)
        if count % width != 0:
            scalars(count // width * width, count % width)

    def _allocate(self, place: int, shape: Shape, dtype: str, body: Callable[[], None]) -> None:
        code, count = self.code, sz.product(shape)
        if code.width > 1:
            raise Divergent
        self.shapes[place], nbytes = shape, sz.maximum(count, 1) * np.dtype(dtype).itemsize
        if isinstance(count, int) and sz.at_most(nbytes, _SCRATCH_BYTES):
            self.held[place] = code.stack(dtype, max(count, 1)), 0, dtype
            body()
            return
        size, kind = code.integer(nbytes), ir.PointerType(ir.PrimType(stored_as(dtype)))
        pointer = tirx.Var("heap", kind)
        lines = code.integer(sz.ceildiv(nbytes, LINE) * LINE)
        code.add(tirx.Bind(pointer, tirx.call_extern(kind, "roulade_allocate", lines.expr)))
        buffer = tirx.decl_buffer((1 << 30,), stored_as(dtype), "temporary", layout=None)
        code.add(tirx.DeclBuffer(buffer, data=pointer))
        self.held[place] = Memory(buffer, dtype), 0, dtype
        failed = Term(code, tirx.isnullptr(pointer), "bool")
        code.branch(failed, lambda: scalar.fail(size, Fault.MEMORY, size, size), body)
        code.add(tirx.Evaluate(tirx.call_extern("void", "roulade_release", pointer)))
