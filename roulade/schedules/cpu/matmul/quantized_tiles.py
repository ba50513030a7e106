"""The loops of a matmul with a quantised weight. See quantized.py."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeAlias, cast

import numpy as np
from tvm import tirx

from ....codegen.statements import Memory, Variable
from ....ir import Size
from ....ir.indexing import unflatten
from ....ir.sizes import ceildiv, maximum, minimum
from ....ops.blocks import WORD, Blocks
from ....ops.terms import Term, literal
from ..loops import LINE, aligned_stack
from .dots import Dots
from .panels import Panels, Unit

_LEAST = int(np.float32(1e-33).view("int32"))  # 127 over this is still finite.
_WHOLE = 1 << 23  # From here on, the last bit of a float32 counts 1.
_NIBBLES = 0x0F0F0F0F
_DECODED_BYTES = 20 << 10  # Of a panel at a time. They stay in the nearest cache.
MANY_ROWS = 24  # From here on it pays to decode a weight once for all rows.

Loader: TypeAlias = Callable[[int, Size], Term]  # Of a strip of a panel, its nth vector.


class Packing(Protocol):
    dots: Dots
    blocks: Blocks
    strips: int
    strip_bytes: int
    row_bytes: int
    length: int


class Strips(Panels):
    """A result of fewer columns than a vector has is still summed in whole vectors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.packing = cast(Packing, self.matmul)
        self.dots, self.full = self.packing.dots, self.packing.dots.lanes
        self.height = self.knobs["rows"] * self.knobs["block"]

    def make_room(self) -> None:
        """In a tile, for a block of rows."""
        raise NotImplementedError

    def stage(self, batch: Size, row: Size, place: Size) -> None:
        raise NotImplementedError

    def accumulate(self, unit: Unit, place: Size, rows: int) -> None:
        """Fills the tile for some rows, the first of which was staged at `place`."""
        raise NotImplementedError

    def write(self) -> None:
        matmul, code = self.matmul, self.code
        rows, blocks = self.knobs["rows"], ceildiv(matmul.m, self.height)
        with self.units((matmul.batch, blocks, self.knobs["pieces"])) as (batch, block, piece):
            # The blocks share the groups of rows evenly, so that no thread waits for another.
            first, end = (
                rows * code.name(ceildiv(matmul.m, rows) * n // maximum(blocks, 1), 0, matmul.m)
                for n in (block, block + 1)
            )
            count = code.name(minimum(end, matmul.m) - first, 1, self.height)
            self.make_room()
            with code.loop(count) as r:
                self.stage(batch, first + r, r)
            begin, panels = self.panel_share(piece)
            with code.loop(panels) as p:
                at = begin + p + self.backwards * (panels - 1 - 2 * p)
                self.by_rows(batch, code.name(at, 0, self.panels - 1), first, count)

    def by_rows(self, batch: Size, panel: Size, first: Size, count: Size) -> None:
        """Whole groups of rows, then the rest: in one group if it is known, else in halves."""
        code, rows, m = self.code, self.knobs["rows"], self.matmul.m
        with code.loop(ceildiv(count, rows)) as i:
            left = code.name(minimum(rows, count - i * rows), 1, rows)
            tile = self.stack(rows * self.vectors * self.full)
            unit = Unit(batch, panel, first + i * rows, left, tile)
            if self.knobs["fetch_maps"]:
                self.prefetch_epilogue(unit, 0, left)

            def add(start: Size, size: int) -> None:
                corner = start * self.vectors * self.full
                self.accumulate(unit._replace(corner=corner), i * rows + start, size)

            def rest() -> None:
                if isinstance(m, int):
                    add(0, m % rows)
                    return
                for size in (1 << bit for bit in range((rows - 1).bit_length())):
                    tail = left % (2 * size)
                    code.if_at_most(size, tail, partial(add, left - tail, size))

            with code.outlined():
                if m % rows == 0:
                    add(0, rows)
                else:
                    code.if_at_most(rows, left, partial(add, 0, rows), rest)
            if self.lanes < self.full:
                with code.loop(left * self.vectors) as j:
                    self.store(tile, j * self.lanes, self.load(tile, j * self.full))
            self.finish(unit)

    def copy_row(self, batch: Size, row: Size, room: Memory, start: Size, width: int) -> None:
        """In vectors along each run of k. The last one moves back to end at the end."""
        matmul, code = self.matmul, self.code
        index, run = self.row_index(batch, row), matmul.task.typical(matmul.run)
        width = min(width, 1 << run.bit_length() - 1)
        with code.loop(matmul.k // run) as i, code.loop(-(-run // width)) as j:
            first = minimum(j * width, run - width)
            with code.lanes(first, width, 0, run - 1) as (k, _):
                x = code.read(matmul.node.inputs[0], index + unflatten(i * run + k, matmul.k_shape))
                flips = x.dtype == "uint8" and self.dots.is_signed
                code.store(room, start + i * run + k, x ^ 128 if flips else x)

    def strips(self, unit: Unit, dtype: str, skipped: int = 0) -> Loader:
        """What loads a strip's nth vector of `dtype`, after `skipped` bytes for each lane."""
        packing, code, each = self.packing, self.code, self.knobs["vectors"]
        memory = code.retyped(code.memory[self.matmul.node.inputs[1]], dtype)
        itemsize = np.dtype(dtype).itemsize
        stride = packing.strip_bytes // itemsize
        first = unit.batch * self.matmul.task.parts * packing.strips
        own = [unit.panel * each + v for v in range(each)]
        if packing.strips % each:
            own = [code.name(minimum(v, packing.strips - 1), 0, packing.strips - 1) for v in own]
        ahead = (1 - 2 * self.backwards) * each * stride
        fetches = self.knobs["fetch_weights"]

        def load(v: int, n: Size) -> Term:
            strip = first + v // each * packing.strips + own[v % each]
            at = strip * stride + (skipped // itemsize + n) * self.full
            at += skipped % itemsize * self.full // itemsize
            if fetches:  # The same place in the panel that comes next.
                code.prefetch(memory, at + ahead)
            with self.vector(self.full) as (_, lane):
                return code.keep(code.load(memory, at + lane))

        return load

    def variables(self, dtype: str, firsts: Sequence[Sequence[Term]]) -> list[list[Variable]]:
        made = [[Variable(self.code, dtype, self.full) for _ in row] for row in firsts]
        for row, values in zip(made, firsts, strict=True):
            for variable, value in zip(row, values, strict=True):
                variable.set(value)
        return made

    def place(self, unit: Unit, row: int, v: int) -> Size:
        return unit.corner + (row * self.vectors + v) * self.full


class ByteTiles(Strips):
    def make_room(self) -> None:
        self.rows = aligned_stack(self.code, "uint8", self.height * self.packing.row_bytes)

    def stage(self, batch: Size, row: Size, place: Size) -> None:
        start, k = place * self.packing.row_bytes, self.packing.length
        for extra in range(-k % WORD):
            self.code.store(self.rows, start + k + extra, literal(self.code, 0, "uint8"))
        self.copy_row(batch, row, self.rows, start, min(LINE, WORD * self.full))

    def accumulate(self, unit: Unit, place: Size, rows: int) -> None:
        code, words, weights = (
            self.code,
            -(-self.packing.length // WORD),
            self.strips(unit, "int32"),
        )
        firsts = [
            weights(v, words) if self.dots.is_signed else self.zero for v in range(self.vectors)
        ]
        totals = self.variables("int32", [firsts] * rows)
        staged, stride = code.retyped(self.rows, "int32"), self.packing.row_bytes // WORD
        with code.loop(words) as j:
            held = [weights(v, j) for v in range(self.vectors)]
            for r, row in enumerate(totals):
                x = code.keep(code.load(staged, (place + r) * stride + j))
                for total, weight in zip(row, held, strict=True):
                    total.set(self.dots.add(total.get(), x, weight))
        for r, row in enumerate(totals):
            for v, total in enumerate(row):
                self.store(unit.tile, self.place(unit, r, v), total.get(), self.full)


class BlockTiles(Strips):
    """Each block is summed from zero in registers, and added to the tile times its scale."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.blocks = self.packing.blocks
        self.count = -(-self.packing.length // self.blocks.size)
        self.padded = self.count * self.blocks.size

    def add_block(
        self,
        codes: Loader,
        zeros: list[Term],
        block: Size,
        places: list[Size],
    ) -> Callable[[int, int, Term], tuple[Term, Term]]:
        """Sums a block. Returns what gives, for a row, a vector and its scale, two factors."""
        raise NotImplementedError

    def copy_padded(self, batch: Size, row: Size, room: Memory, start: Size) -> None:
        with self.code.loop(self.padded - self.packing.length) as j:
            self.code.store(room, start + self.packing.length + j, self.zero)
        self.copy_row(batch, row, room, start, self.full)

    def fields(self, unit: Unit) -> tuple[Loader, Loader, Loader | None]:
        """What loads a panel's codes, scales and zero points."""
        blocks = self.blocks
        skipped = self.count * blocks.words * WORD
        codes, scales = self.strips(unit, "int32"), self.strips(unit, blocks.scale, skipped)
        skipped += self.count * np.dtype(blocks.scale).itemsize
        return codes, scales, self.strips(unit, blocks.zero, skipped) if blocks.zero else None

    def accumulate(self, unit: Unit, place: Size, rows: int) -> None:
        code, vectors, (codes, scales, zeros) = self.code, range(self.vectors), self.fields(unit)
        with code.loop(rows * self.vectors) as i:
            self.store(unit.tile, unit.corner + i * self.full, self.zero, self.full)
        with code.loop(self.count) as block:
            own = [code.keep(zeros(v, block).to("float32")) for v in vectors] if zeros else []
            factors = self.add_block(codes, own, block, [place + r for r in range(rows)])
            for v in vectors:
                scale = code.keep(scales(v, block).to("float32"))
                for r in range(rows):
                    (total, factor), at = factors(r, v, scale), self.place(unit, r, v)
                    before = self.load(unit.tile, at, self.full)
                    self.store(unit.tile, at, total.fma(factor, before), self.full)


class FloatTiles(BlockTiles):
    def make_room(self) -> None:
        self.rows = self.stack(self.height * self.padded)

    def stage(self, batch: Size, row: Size, place: Size) -> None:
        self.copy_padded(batch, row, self.rows, place * self.padded)

    def centring(self, zero: Term | None) -> Callable[[Term, Size], Term]:
        """What gives the nth code of a word, less the zero point."""
        code, blocks = self.code, self.blocks
        # A code becomes the last bits of a float, which takes one operation fewer than converting.
        is_whole, exponent = blocks.zero != "float32", int(np.float32(_WHOLE).view("int32"))
        zero = self.zero.like(blocks.middle) if zero is None else zero
        offset = code.keep(zero + _WHOLE) if is_whole else zero

        def centred(word: Term, k: Size) -> Term:
            shift = code.integer(k % WORD * 8 + k // WORD * blocks.bits).to("int32")
            x = word >> shift & (1 << blocks.bits) - 1
            return ((x | exponent).view("float32") if is_whole else x.to("float32")) - offset

        return centred

    def add_block(
        self,
        codes: Loader,
        zeros: list[Term],
        block: Size,
        places: list[Size],
    ) -> Callable[[int, int, Term], tuple[Term, Term]]:
        code, blocks = self.code, self.blocks
        each = blocks.size // blocks.words
        centres = [self.centring(zeros[v] if zeros else None) for v in range(self.vectors)]
        totals = self.variables("float32", [[self.zero] * self.vectors] * len(places))
        with code.loop(blocks.words) as j:
            words = [codes(v, block * blocks.words + j) for v in range(self.vectors)]
            with code.loop(1 if len(places) == 1 else each) as step:
                # Many rows have work enough in one step. Unrolled, their sums would spill.
                for k in range(each) if len(places) == 1 else [step]:
                    held = [code.keep(f(word, k)) for f, word in zip(centres, words, strict=True)]
                    for place, row in zip(places, totals, strict=True):
                        at = place * self.padded + block * blocks.size + j * each + k
                        x = code.keep(code.load(self.rows, at))
                        for total, weight in zip(row, held, strict=True):
                            total.set(x.fma(weight, total.get()))
        return lambda r, v, scale: (totals[r][v].get(), scale)


class DecodedTiles(FloatTiles):
    """For many rows: a few blocks of a panel are decoded to floats, and all rows then meet those.

    Decoding takes the ports that multiply, so for each group of rows it would cost a quarter.
    """

    def by_rows(self, batch: Size, panel: Size, first: Size, count: Size) -> None:
        ways = (partial(f, batch, panel, first, count) for f in (self._decoded, super().by_rows))
        self.code.if_at_most(MANY_ROWS, self.matmul.m, *ways)

    def _decoded(self, batch: Size, panel: Size, first: Size, count: Size) -> None:
        code, rows, size = self.code, self.knobs["rows"], self.blocks.size
        most = max(1, min(self.count, _DECODED_BYTES // (size * self.width * 4)))
        unit = Unit(batch, panel, first, count, self.stack(self.height * self.width))
        room, stretches = self.stack(most * size * self.width), -(-self.count // most)
        self.clear(unit.tile, ceildiv(count, rows) * rows * self.vectors)
        with code.loop(stretches) as stretch:
            blocks = code.name(minimum(most, self.count - stretch * most), 1, most)
            with code.outlined(), code.loop(blocks) as b:
                self._decode(unit, stretch * most + b, room, b * size * self.width)
            with code.loop(ceildiv(count, rows)) as i:
                if self.knobs["fetch_maps"]:
                    left = code.name(minimum(rows, count - i * rows), 1, rows)
                    fetch = partial(self.prefetch_epilogue, unit, i * rows, left)
                    code.if_at_most(stretches - 1, stretch, fetch)
                with code.outlined():
                    self._add_group(unit, i * rows, room, stretch * most * size, blocks * size)
        self.finish(unit)

    def _decode(self, unit: Unit, block: Size, room: Memory, corner: Size) -> None:
        code, blocks, (codes, scales, zeros) = self.code, self.blocks, self.fields(unit)
        each = blocks.size // blocks.words
        for v in range(self.vectors):
            centred = self.centring(zeros(v, block).to("float32") if zeros else None)
            scale = code.keep(scales(v, block).to("float32"))
            with code.loop(blocks.words) as j:
                word = codes(v, block * blocks.words + j)
                for k in range(each):
                    at = corner + (j * each + k) * self.width + v * self.lanes
                    self.store(room, at, centred(word, k) * scale)

    def _add_group(self, unit: Unit, first: Size, room: Memory, start: Size, length: Size) -> None:
        """A last group is filled up with repeats of its last row."""
        code, rows = self.code, self.knobs["rows"]
        places = [first + r for r in range(rows)]
        if self.matmul.m % rows != 0:
            places = [code.name(minimum(x, unit.rows - 1), 0, self.height - 1) for x in places]
        totals = self.totals(rows * self.vectors)
        with code.loop(length) as k:
            inputs = [partial(code.load, self.rows, x * self.padded + start + k) for x in places]
            line = (k * self.width + v * self.lanes for v in range(self.vectors))
            self.add_outer(totals, inputs, self.loads(room, line))
        for n, total in enumerate(totals):
            at = first * self.width + n * self.lanes
            self.store(unit.tile, at, self.load(unit.tile, at) + total.get())


class RoundedTiles(BlockTiles):
    """Each block of a row is rounded to int8. One with an infinity or a NaN gives NaN."""

    def make_room(self) -> None:
        self.rows = aligned_stack(self.code, "int8", self.height * self.padded)
        self.floats, self.steps = self.stack(self.padded), self.stack(self.height * self.count)
        # Minus the sum of a block's integers: in int32 times the zero point, if all have the same.
        dtype = "float32" if self.blocks.zero else "int32"
        self.offsets = aligned_stack(self.code, dtype, self.height * self.count)

    def stage(self, batch: Size, row: Size, place: Size) -> None:
        code, size = self.code, self.blocks.size
        self.copy_padded(batch, row, self.floats, 0)
        with code.loop(self.count) as block:
            x = self.load(self.floats, block * size, size)
            bits = self._across("smax", x.view("int32") & 0x7FFFFFFF).apply(tirx.Max, _LEAST)
            largest, at = code.keep(bits.view("float32")), place * self.count + block
            scaled = code.keep(x * code.keep(largest.like(127) / largest))
            # The last bits of this sum are the nearest integer, and a NaN's are harmless.
            whole = code.keep((scaled + 1.5 * _WHOLE).view("int32") << 24 >> 24)
            self.store(self.rows, at * size, whole.to("int8"), size)
            code.store(self.steps, at, largest / 127 + (largest - largest))
            total = self._across("add", whole) * (-1 if self.blocks.zero else -self.blocks.middle)
            code.store(self.offsets, at, total.to(self.offsets.dtype))

    def _across(self, function: str, x: Term) -> Term:
        expr = tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{function}", x.expr)
        return self.code.keep(Term(self.code, expr, "int32", nodes=2))

    def add_block(
        self,
        codes: Loader,
        zeros: list[Term],
        block: Size,
        places: list[Size],
    ) -> Callable[[int, int, Term], tuple[Term, Term]]:
        code, words = self.code, self.blocks.words
        at = [place * self.count + block for place in places]
        firsts = [literal(code, 0, "int32") if zeros else code.load(self.offsets, i) for i in at]
        totals = self.variables("int32", [[code.keep(x)] * self.vectors for x in firsts])
        staged = code.retyped(self.rows, "int32")
        with code.loop(words) as j:
            both = [codes(v, block * words + j) for v in range(self.vectors)]
            for half in range(2):
                held = [code.keep(word >> 4 * half & _NIBBLES) for word in both]
                for i, row in zip(at, totals, strict=True):
                    x = code.keep(code.load(staged, (i * words + j) * 2 + half))
                    for total, weight in zip(row, held, strict=True):
                        total.set(self.dots.add_small(total.get(), weight, x))

        def factors(r: int, v: int, scale: Term) -> tuple[Term, Term]:
            total = totals[r][v].get().to("float32")
            if zeros:
                total = zeros[v].fma(code.load(self.offsets, at[r]), total)
            return total, scale * code.load(self.steps, at[r])

        return factors
