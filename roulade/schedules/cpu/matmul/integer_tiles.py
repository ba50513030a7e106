"""The sums of a matmul in integers. See integers.py."""

from functools import partial, reduce

import numpy as np
from tvm import tirx

from ....codegen.statements import Memory, Variable
from ....ir import Size
from ....ir.indexing import unflatten
from ....ir.sizes import ceildiv, minimum
from ....ops.terms import Term, literal, vector_type
from ...segments import Span
from .dense_tiles import Tiles
from .dots import pairs_of
from .panels import Unit

KC = 256  # The sum of a block of k fits an int32 twice over.
_TOP = float(np.iinfo("int16").max)
_INFINITY = int(np.float32("inf").view("int32"))  # The bits of a NaN are more.
_LEAST = int(np.float32(1e-33).view("int32"))  # `_TOP` over this is still finite.


class IntegerTiles(Tiles):
    def _accumulate(
        self, unit: Unit, runs: Span, k_span: Span, copy: Memory | None, first: Size, rows: int
    ) -> None:
        code, (start, count) = self.code, k_span
        if self.knobs["fetch_maps"]:
            code.if_at_most(start, 0, partial(self.prefetch_epilogue, unit, first, rows))
        self.clear(unit.tile, rows * self.vectors, first * self.width)
        with code.loop(ceildiv(count, KC)) as i:
            block = start + i * KC, code.name(minimum(KC, count - i * KC), 1, KC)
            inputs = [self.stack(KC) for _ in range(rows)]
            largest = [self._stage(unit, first + r, block, x) for r, x in enumerate(inputs)]
            code.branch(
                reduce(_larger, largest) < _INFINITY,
                partial(self._in_integers, unit, first, block, inputs, largest),
                partial(self._in_floats, unit, first, block, inputs),
            )

    def _stage(self, unit: Unit, row: Size, block: Span, room: Memory) -> Term:
        """Copies a block of a row, and zeros up to a whole vector. Returns its largest's bits."""
        matmul, code, (start, count) = self.matmul, self.code, block
        index, whole = self.row_index(unit.batch, unit.first + row), count // self.lanes
        self.store(room, (count - 1) // self.lanes * self.lanes, self.zero)
        for lanes, done, trips in (
            (self.lanes, 0, whole),
            (1, whole * self.lanes, count % self.lanes),
        ):
            with code.loop(trips) as j:
                at = done + j * lanes
                with code.lanes(start + at, lanes, 0, matmul.k - 1) as (k, lane):
                    k_index = unflatten(k, matmul.k_shape)
                    code.store(room, at + lane, code.read(matmul.node.inputs[0], index + k_index))
        largest = Variable(code, "int32", self.lanes)
        largest.set(literal(code, _LEAST, "int32"))
        with code.loop(ceildiv(count, self.lanes)) as j:
            size = self.load(room, j * self.lanes).view("int32") & 0x7FFFFFFF
            largest.set(_larger(largest.get(), size))
        overall = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smax", largest.get().expr)
        return code.keep(Term(code, overall, "int32", nodes=2))

    def _in_integers(
        self, unit: Unit, first: Size, block: Span, inputs: list[Memory], largest: list[Term]
    ) -> None:
        code, (start, count) = self.code, block
        rounded, steps = [self.stack(KC // 2) for _ in inputs], []
        for source, room, bits in zip(inputs, rounded, largest, strict=True):
            size, halves = bits.view("float32"), code.retyped(room, "int16")
            scale = code.keep(size.like(_TOP) / size)
            steps.append(code.keep(size / _TOP))
            with code.loop(ceildiv(count, self.lanes)) as j:
                whole = (self.load(source, j * self.lanes) * scale).intrinsic("rint")
                self.store(halves, j * self.lanes, whole.to("int32").to("int16"))
        sums = [[Variable(code, "int32", self.lanes) for _ in range(self.vectors)] for _ in inputs]
        for total in (total for row in sums for total in row):
            total.set(literal(code, 0, "int32"))
        with code.loop(ceildiv(count, 2)) as j:
            pairs = [code.keep(code.load(room, j).view("int32")) for room in rounded]
            for v in range(self.vectors):
                weights = self._pairs(unit, start // 2 + j, v)
                for pair, row in zip(pairs, sums, strict=True):
                    row[v].set(row[v].get().apply(tirx.Add, self._times(weights, pair)))
        for r, (row, step) in enumerate(zip(sums, steps, strict=True)):
            for v, total in enumerate(row):
                self._add(unit, first + r, v, total.get(), step)

    def _in_floats(self, unit: Unit, first: Size, block: Span, inputs: list[Memory]) -> None:
        """Slowly, for a block with an infinity or a NaN. A factor of (1, 0) or (0, 1) unpacks."""
        code, (start, count) = self.code, block
        with code.loop(count) as j:
            one = code.keep(code.integer(1 + j % 2 * 0xFFFF).to("int32"))
            for v in range(self.vectors):
                weights = code.keep(self._times(self._pairs(unit, start // 2 + j // 2, v), one))
                for r, row in enumerate(inputs):
                    self._add(unit, first + r, v, weights, code.load(row, j))

    def _add(self, unit: Unit, row: Size, v: int, whole: Term, factor: Term) -> None:
        place = row * self.width + v * self.lanes
        self.store(unit.tile, place, whole.to("float32").fma(factor, self.load(unit.tile, place)))

    def _pairs(self, unit: Unit, pair: Size, v: int) -> Term:
        """Two weights of each column of a vector, as int16."""
        code, streams, pairs = self.code, self.knobs["streams"], ceildiv(self.matmul.k, 2)
        span = self.width // streams
        stream, offset = divmod(v * self.lanes, span)
        before = (unit.batch * self.panels + unit.panel) * streams + stream
        start = 2 * ((before * pairs + pair) * span + offset)
        with self.vector(2 * self.lanes) as (_, lane):
            weights = code.load(code.memory[self.matmul.node.inputs[1]], start + lane)
            return code.keep(weights.to("int16"))

    def _times(self, weights: Term, pair: Term) -> Term:
        """Each column's two weights times the two halves of an int32, and added."""
        halves = tirx.reinterpret(vector_type("int16", weights.lanes), pair.spread(self.lanes))
        name = f"llvm.{pairs_of(self.matmul.target, self.lanes)}"
        result = vector_type("int32", self.lanes)
        expr = tirx.call_llvm_pure_intrin(result, name, weights.expr, halves)
        return Term(self.code, expr, "int32", self.lanes, nodes=4)


def _larger(a: Term, b: Term) -> Term:
    return a.apply(tirx.Max, b)
