"""The templates for matmuls with quantised weights. See dense.py for the words.

A unit of work is a `block` of rows and one of `pieces` shares of the panels. Its rows are first
copied to a tile, whatever view they come through, in the form that the sums want. A weight is
packed in strips of one vector of columns, with a word of codes in each lane. That layout depends
on no knob, so all kernels that read a weight share one copy of it.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ....codegen import Builder, Target
from ....ir import Size
from ....ir.sizes import minimum
from ....ops.blocks import WORD
from ....ops.quantized import BlockMatmul
from ....partition import Task
from ...template import Knobs
from ..loops import LINE
from .dense import CACHE_BYTES, Matmul
from .dots import Dots
from .quantized_tiles import MANY_ROWS, ByteTiles, DecodedTiles, FloatTiles, RoundedTiles, Strips

_STAGED_BYTES = 1 << 18  # The most that a block of rows takes in its tile.
_WORTH_THREADS = 2e5  # Operations of floats, with a weight that stays in one core's cache.
_DECODING = 4  # Cycles for a vector of weights: shift, mask, subtract and scale.
_WORTH_BALANCE = 8e5  # Operations in a unit.


class Quantized(Matmul):
    tiles: type[Strips]
    decodes = False  # Whether each block of rows first decodes the weight to floats.

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self.dots = Dots(target)
        self.lanes = min(self.dots.lanes, task.typical(self.columns))
        self.strips = -(-task.typical(self.columns) // self.lanes)  # Of each part.
        self.length = task.typical(self.k)

    @property
    def row_bytes(self) -> int:
        """Of a row in its tile."""
        raise NotImplementedError

    def spare_registers(self, vectors: int) -> int:
        """What the sums need besides their own."""
        raise NotImplementedError

    def cycles_per_word(self, rows: int, vectors: int) -> float:
        """On a core that multiplies one vector a cycle, and does as much again on the side."""
        raise NotImplementedError

    def strip(self, weight: np.ndarray) -> list[np.ndarray]:
        """Packs one vector of columns."""
        raise NotImplementedError

    def choices(self) -> dict[str, list[int]]:
        own = {"pieces": self.panel_shares, "fetch_weights": [0, 1]}
        shared = ("threads", "rows", "vectors", "block", "fetch_maps", "balance")
        return {name: values for name, values in super().choices().items() if name in shared} | own

    def fits(self, knobs: Knobs) -> bool:
        rows, vectors = knobs["rows"], knobs["vectors"] * self.task.parts
        fits = rows * vectors + self.spare_registers(vectors) <= self.target.registers
        return (
            (fits or rows == knobs["vectors"] == 1)
            and (
                rows * knobs["block"] * self.row_bytes <= _STAGED_BYTES
                or rows == knobs["block"] == 1
            )
            and knobs["block"] // 2 * rows < max(1, self.task.typical(self.m))
            and knobs["pieces"] <= self.panels(knobs)
        )

    def guess(self) -> Knobs:
        space, (batch, m) = self.space(), map(self.task.typical, (self.batch, self.m))
        knobs = {name: values[0] for name, values in space.items()} | super(Matmul, self).guess()
        weight_bytes = self.task.typical(self.node.inputs[1].nbytes)
        stays = weight_bytes <= CACHE_BYTES // 2 and not self.task.cold
        if stays and self.task.flops / self.saving <= _WORTH_THREADS:
            knobs["threads"] = 1
        threads = knobs["threads"]

        def best(options: list[Knobs]) -> Knobs:
            """The first of those that take the fewest cycles, give or take."""
            valid = [knobs | option for option in options if self.valid(knobs | option)]
            cycles = [self.features(option)["cycles"] for option in valid]
            return next(o for o, c in zip(valid, cycles, strict=True) if c <= 1.02 * min(cycles))

        shares = [n for n in space["pieces"] if n in (1, threads)]
        tiles = [{"rows": r, "vectors": v} for r in space["rows"] for v in space["vectors"]]
        if self.decodes:  # Then what a tile costs depends on its block.
            tiles = [tile | {"block": b} for tile in tiles for b in space["block"] if b <= 16]
        knobs = best([tile | {"pieces": n} for tile in tiles for n in shares])
        # A block of rows meets each panel in turn, so it gets a quarter of the cache, or half.
        room = CACHE_BYTES // (2 if self.decodes else 4)
        fitting = max(1, min(16, room // (knobs["rows"] * self.row_bytes)))
        blocks = [n for n in space["block"][::-1] if n <= fitting]
        knobs = best([{"block": b, "pieces": n} for b in blocks for n in shares])
        units = batch * -(-m // (knobs["rows"] * knobs["block"])) * knobs["pieces"]
        is_worth = units >= 4 * threads and self.task.flops / units >= _WORTH_BALANCE
        cached = weight_bytes <= CACHE_BYTES * threads and self.task.looped and not self.task.cold
        return knobs | {
            "balance": int(threads > 1 and is_worth),
            "fetch_maps": 1,
            "fetch_weights": int(not cached and m < 8 * knobs["rows"]),
        }

    def features(self, knobs: Knobs) -> dict[str, float]:
        batch, m = map(self.task.typical, (self.batch, self.m))
        rows, vectors, pieces = knobs["rows"], knobs["vectors"] * self.task.parts, knobs["pieces"]
        height, panels = rows * knobs["block"], self.panels(knobs)
        units = max(1, batch * -(-m // height) * pieces)
        # A symbolic number of rows is finished in halves.
        rest = [m % rows] if isinstance(self.m, int) else [m % rows & 1 << bit for bit in range(5)]
        rest = [rows] * any(rest) if self.decodes else rest
        per_word = m // rows * self.cycles_per_word(rows, vectors)
        per_word += sum(self.cycles_per_word(n, vectors) for n in rest if n)
        # Each block of rows brings the weights from afar, and each piece copies the rows.
        per_word += -(-m // height) * vectors * (1 + self.decodes * WORD * _DECODING)
        staging = m * self.row_bytes / 16
        cycles = batch * pieces * (-(-panels // pieces) * per_word * self.length / WORD + staging)
        return super(Matmul, self).features(knobs) | {
            "cycles": cycles * -(-units // knobs["threads"]) / units,
            "accumulators": rows * vectors,
            "units": units,
            "block_bytes": height * self.row_bytes,
        }

    def layout(self, knobs: Knobs) -> tuple[int, ...]:
        parts = self.task.parts if self.columns % self.dots.lanes else 1
        return -1, parts, self.dots.lanes, len(self.batch_shape)

    @cached_property
    def strip_bytes(self) -> int:
        """An odd number of lines, so that the strips of a panel meet in no set of the cache."""
        weight = self.node.inputs[1]
        depth = self.task.typical(weight.count // self.batch // weight.shape[-1])
        parts = self.strip(np.zeros((depth, self.dots.lanes), weight.dtype))
        return (-(-sum(x.nbytes for x in parts) // LINE) | 1) * LINE

    def pack(self, knobs: Knobs, weight: np.ndarray) -> Iterator[np.ndarray]:
        """[batch, part, strip, its bytes]."""
        columns = self.task.typical(self.columns)
        lanes = np.minimum(np.arange(self.dots.lanes), columns - 1)
        starts = np.minimum(np.arange(self.strips) * self.lanes, columns - self.lanes)
        for matrix in weight.reshape(self.task.typical(self.batch), -1, weight.shape[-1]):
            for start in (np.arange(self.task.parts)[:, None] * columns + starts).flat:
                parts = self.strip(matrix[:, start + lanes])
                yield from parts
                yield np.zeros(self.strip_bytes - sum(x.nbytes for x in parts), "uint8")

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        return None

    def write(self, code: Builder, knobs: Knobs) -> None:
        self.tiles(self, code, knobs, self.lanes).write()


class Bytes(Quantized):
    """For `IntegerMatmul`."""

    tiles = ByteTiles

    @property
    def saving(self) -> float:
        return 4 if self.dots.is_native else 1

    @property
    def row_bytes(self) -> int:
        return -(-self.length // LINE) * LINE

    def spare_registers(self, vectors: int) -> int:
        return vectors + 1 if self.dots.is_native else 2 * vectors + 4

    def cycles_per_word(self, rows: int, vectors: int) -> float:
        return max(rows * vectors, 2 * vectors, 4) + 0.2 * (rows + 2 * vectors) + 0.5

    def strip(self, weight: np.ndarray) -> list[np.ndarray]:
        """[word, lane, byte]. If the rows are made signed, sums start at what that takes off."""
        whole = np.zeros((-(-len(weight) // WORD) * WORD, weight.shape[1]), "int8")
        whole[: len(weight)] = weight
        words = whole.reshape(-1, WORD, weight.shape[1]).transpose(0, 2, 1)
        return [words, 128 * weight.sum(0, "int32")] if self.dots.is_signed else [words]


class InBlocks(Quantized):
    """For `BlockMatmul`. Where the rows may be rounded, they are, if the CPU gains by that."""

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        assert isinstance(self.node.op, BlockMatmul)
        self.blocks = self.node.op.blocks
        self.rounds = self.node.op.rounds and self.dots.has_small
        is_full = self.lanes == self.dots.lanes
        self.decodes = not self.rounds and is_full and task.typical(self.m) >= MANY_ROWS
        self.tiles = RoundedTiles if self.rounds else DecodedTiles if self.decodes else FloatTiles

    @property
    def saving(self) -> float:
        return 4 if self.rounds else 1

    @property
    def row_bytes(self) -> int:
        return -(-self.length // self.blocks.size) * self.blocks.size * (1 if self.rounds else 4)

    def spare_registers(self, vectors: int) -> int:
        if self.decodes:
            return vectors + 1
        return 2 * vectors + (2 if self.rounds and self.dots.is_native else 4)

    def cycles_per_word(self, rows: int, vectors: int) -> float:
        if self.decodes:
            return WORD * (max(rows * vectors, rows + vectors, 8) + 0.2 * (rows + 2 * vectors))
        unpacking = vectors * (1.5 if self.rounds else 3)
        busy = max(rows * vectors, (rows * vectors + unpacking) / 2, 4)
        return (1 if self.rounds else WORD) * (busy + 0.2 * (rows + unpacking))

    def strip(self, weight: np.ndarray) -> list[np.ndarray]:
        """[block, word, lane] of codes, and then [block, lane] of scales and of zero points."""
        records = self.blocks.records(weight)
        return [np.moveaxis(records[name], 0, -1) for name in records.dtype.names or ()]

    def packed_position(self, knobs: Knobs, k: Size, column: Size) -> Size | None:
        """`k` counts the bytes of a column's records."""
        if self.task.parts > 1 or self.lanes < self.dots.lanes:
            return None
        record, place = self.blocks.record, self.packed_column(column)
        block, byte, lane = k // record.itemsize, k % record.itemsize, place % self.lanes
        count = -(-self.length // self.blocks.size)
        position, start = place // self.lanes * self.strip_bytes, 0
        for name in record.names or ():
            size, item = record[name].itemsize, record[name].base.itemsize
            # 1 if the byte lies in this field, and otherwise 0.
            inside = minimum(byte // start, 1) if start else 1
            inside -= minimum(byte // (start + size), 1)
            vector = (block * size + byte - start) // item
            own = start * count * self.lanes + (vector * self.lanes + lane) * item
            position += inside * (own + (byte - start) % item)
            start += size
        return position
