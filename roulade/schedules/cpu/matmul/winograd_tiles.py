"""The loops of a convolution by Winograd's method. See winograd.py for the words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ....codegen.statements import Memory
from ....ir import Index, Shape, Size
from ....ir.indexing import flatten, unflatten
from ....ir.sizes import ceildiv, minimum, product
from ....ops.terms import Term
from ....ops.views import base_of
from ..loops import LINE
from ..shuffles import shuffled
from .panels import Loads, Panels, Unit
from .winograd_transforms import transforms


class Image(NamedTuple):
    """Where the padded image lies in the left operand's base."""

    offset: Size
    strides: list[Size]  # For image, line and pixel.


@dataclass
class WinogradTiles(Panels):
    image: Image
    grid: Shape  # Of squares.
    pitch: int  # From one transformed square to the next.

    def __post_init__(self) -> None:
        super().__post_init__()
        matmul, knobs = self.matmul, self.knobs
        self.side = knobs["winograd"]
        self.planes, self.block = (self.side + 2) ** 2, knobs["rows"] * knobs["block"]
        self.channels = matmul.task.typical(matmul.k_shape[-1])
        self.weights = self.code.memory[matmul.node.inputs[1]]
        # From plane to plane. Odd in vectors, so that the planes fall in different cache sets.
        self.patch_plane = (self.block * self.pitch // self.lanes | 1) * self.lanes
        self.sum_plane = (self.block * self.vectors | 1) * self.lanes

    def write(self) -> None:
        code, squares, rows = self.code, product(self.grid), self.knobs["rows"]
        grid = ceildiv(squares, self.block), self.knobs["pieces"]
        with self.units(grid) as (block, share):
            first = block * self.block
            count = code.name(minimum(self.block, squares - first), 1, self.block)
            groups = code.name(ceildiv(count, rows), 1, self.knobs["block"])
            patches = self.stack(self.planes * self.patch_plane)
            sums = self.stack(self.planes * self.sum_plane)
            with code.loop(groups * rows) as i:  # The last group is filled with its last square.
                self._transform_patch(self._corner(minimum(first + i, squares - 1)), patches, i)
            start, panels = self.panel_share(share)
            with code.loop(panels) as k:
                panel = code.name(start + k, 0, self.panels - 1)
                with code.outlined(), code.loop(self.planes) as plane, code.loop(groups) as group:
                    self._sum(patches, sums, panel, plane, group)
                with code.loop(count) as i:
                    if self.knobs["fetch_maps"]:
                        ahead = self._corner(minimum(first + i + 1, squares - 1))
                        for line in self._lines(ahead, panel, sums):
                            self.prefetch_epilogue(line, 0, line.rows)
                    self._deliver(self._corner(first + i), panel, sums, i)

    def _corner(self, square: Size) -> Index:
        """The image, line and pixel of a square's first output."""
        square = self.code.name(square, 0, product(self.grid) - 1)
        image, down, across = self.named(unflatten(square, self.grid), self.grid)
        return self.named((image, down * self.side, across * self.side), self.matmul.row_shape)

    def _pixel(self, corner: Index, down: Size, across: Size) -> Size:
        """Where a pixel of the padded image lies. One past its edge is the last, and is unused."""
        (offset, strides), (_, lines, pixels) = self.image, self.matmul.row_shape
        index = (
            corner[0],
            minimum(corner[1] + down, lines + 1),
            minimum(corner[2] + across, pixels + 1),
        )
        place = offset + sum(i * step for i, step in zip(index, strides, strict=True))
        return self.code.name(place, 0, base_of(self.matmul.node.inputs[0]).count - self.channels)

    def _transform_patch(self, corner: Index, patches: Memory, square: Size) -> None:
        code, size = self.code, range(self.side + 2)
        image = base_of(self.matmul.node.inputs[0])
        pixels = [[self._pixel(corner, i, j) for j in size] for i in size]
        with code.loop(ceildiv(self.channels, self.lanes)) as v:
            first = minimum(v * self.lanes, self.channels - self.lanes)
            first = code.name(first, 0, self.channels - self.lanes)
            lines = ([self.load(code.memory[image], at + first) for at in line] for line in pixels)
            for i, j, term in self._transformed(transforms(self.side).patch, lines):
                plane = i * len(size) + j
                self.store(patches, plane * self.patch_plane + square * self.pitch + first, term)

    def _transformed(
        self, matrix: np.ndarray, lines: Iterable[list[Term]]
    ) -> Iterator[tuple[int, int, Term]]:
        """The elements of `matrix @ lines @ matrix.T`."""

        def combined(factors: np.ndarray, terms: Iterable[Term]) -> Term:
            pairs = [(f, term) for f, term in zip(factors, terms, strict=True) if f]
            (factor, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
            total = total if factor == 1 else total * factor
            for factor, term in rest:
                total = term.fma(factor, total)
            return self.code.keep(total)

        half = [[combined(factors, line) for factors in matrix] for line in lines]
        for j, column in enumerate(zip(*half, strict=True)):
            yield from ((i, j, combined(factors, column)) for i, factors in enumerate(matrix))

    def _sum(self, patches: Memory, sums: Memory, panel: Size, plane: Size, group: Size) -> None:
        code, rows, area = self.code, self.knobs["rows"], self.channels * self.width
        start, totals = (panel * self.planes + plane) * area, self.totals(rows * self.vectors)
        step = -(-self.width // self.knobs["block"])
        with code.loop(self.channels) as c:
            # The next plane is prefetched at a pace that spreads it over all the groups.
            for offset in range(
                0, step * self.knobs["fetch_weights"], LINE // self.matmul.itemsize
            ):
                code.prefetch(
                    self.weights, start + area + (group * self.channels + c) * step + offset
                )
            first = plane * self.patch_plane + group * rows * self.pitch + c
            factors = self.loads(patches, (first + r * self.pitch for r in range(rows)), 1)
            self.add_outer(totals, factors, self._row_of_weights(start + c * self.width))
        corner = plane * self.sum_plane + group * rows * self.width
        for k, total in enumerate(totals):
            self.store(sums, corner + k * self.lanes, total.get())

    def _row_of_weights(self, first: Size) -> Loads:
        return self.loads(self.weights, (first + v * self.lanes for v in range(self.vectors)))

    def _deliver(self, corner: Index, panel: Size, sums: Memory, square: Size) -> None:
        code, size = self.code, self.side + 2
        tile, (check,) = self.stack(self.side**2 * self.width), self.totals(1)
        with code.loop(self.vectors) as v:
            first = square * self.width + v * self.lanes
            lines = (
                [self.load(sums, (i * size + j) * self.sum_plane + first) for j in range(size)]
                for i in range(size)
            )
            results = list(self._transformed(transforms(self.side).result, lines))
            for i, j, term in results:
                self.store(tile, (i * self.side + j) * self.width + v * self.lanes, term)
            terms = [term for _, _, term in results]
            while len(terms) > 1:
                terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
            check.set(terms[0].fma(0, check.get()))  # Zero, or else NaN.
        total = check.get()
        while (half := total.lanes // 2) > 0:
            total = shuffled([total], range(half)) + shuffled([total], range(half, 2 * half))
        code.branch(~total.equals(0), partial(self._sum_plainly, corner, panel, tile))
        for line in self._lines(corner, panel, tile):
            self.finish(line)

    def _lines(self, corner: Index, panel: Size, tile: Memory) -> Iterator[Unit]:
        """A loop over a square's lines, cut at the edge of the image."""
        code, (image, line, pixel), (_, lines, pixels) = self.code, corner, self.matmul.row_shape
        rows = code.name(minimum(self.side, pixels - pixel), 1, self.side)
        with code.loop(minimum(self.side, lines - line)) as i:
            first = flatten((image, line + i, pixel), self.matmul.row_shape)
            yield Unit(0, panel, first, rows, tile, i * self.side * self.width)

    def _sum_plainly(self, corner: Index, panel: Size, tile: Memory) -> None:
        code, image = self.code, self.code.memory[base_of(self.matmul.node.inputs[0])]
        start = (self.panels * self.planes + panel * 9) * self.channels * self.width
        with code.loop(self.side) as i, code.loop(self.side) as j:
            totals = self.totals(self.vectors)
            with code.loop(9) as tap:
                pixel = self._pixel(corner, i + tap // 3, j + tap % 3)
                with code.loop(self.channels) as c:
                    weights = self._row_of_weights(start + (tap * self.channels + c) * self.width)
                    self.add_outer(totals, self.loads(image, [pixel + c], 1), weights)
            for v, total in enumerate(totals):
                self.store(tile, (i * self.side + j) * self.width + v * self.lanes, total.get())
