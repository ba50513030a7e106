"""The template for an elementwise kernel whose operands lie transposed, as those of many copies do.

It computes in the operands' order, and transposes squares of results in registers, with no gather.
The outputs are seen as [outer, inner, last]: reads run along `inner`, and writes along `last`.
"""

from functools import cached_property, partial

from ...codegen import Builder
from ...ir import Size
from ...ir.sizes import ceildiv, minimum, product, substitute
from ...ops.views import View
from ...simplify.orders import mean_steps
from ..template import Knobs
from .loops import Lanes, longest_run, shared, sweep
from .rows import Rows
from .shuffles import transposed

_BAND = 8  # Squares along the last axis, for each of `vectors`, before the next along the inner.


class Transpose(Rows):
    @cached_property
    def axes(self) -> tuple[Size, Size] | None:
        """The extents of `inner` and `last`, if it applies."""
        shape, outputs = self.rows.shape, self.task.graph.outputs
        axis = self._inner_axis()
        if self.reductions or axis is None or any(x.shape != shape for x in outputs):
            return None
        code, last = Builder(self.task.graph, self.task.symbols), product(shape[axis + 1 :])
        column = code.name(code.trip, 0, last - 1)  # Any one.

        def read(row: Size) -> None:
            for x in outputs:
                code.read_flat(x, row * last + column)

        inner, gathers = longest_run(code, shape[: axis + 1], read)
        return None if gathers or 1 in (inner, last) else (inner, last)

    def _inner_axis(self) -> int | None:
        """Along which an operand's elements are neighbours, if that is not its last."""
        for node in self.task.graph.nodes:
            if isinstance(node.op, View) and node.output.rank == self.rows.rank:
                moving = {axis: step for axis, step in mean_steps(node.output).items() if step}
                for axis in list(moving)[:-1]:
                    if moving[axis] == 1:
                        return axis
        return None

    def write(self, code: Builder, knobs: Knobs) -> None:
        assert self.axes
        lanes = min(self.target.lanes(x.dtype) for x in self.task.graph.outputs)
        squares = partial(self._squares, code, knobs, lanes)
        code.if_at_most(lanes, minimum(*self.axes), squares, partial(super().write, code, knobs))

    def _squares(self, code: Builder, knobs: Knobs, lanes: int) -> None:
        assert self.axes
        (inner, last), band = self.axes, _BAND * knobs["vectors"]
        outers, squares = self.rows.count // (inner * last), ceildiv(last, lanes)
        bands = ceildiv(squares, band)
        shares = self.shares(outers * bands, knobs["threads"])

        def square(at: Lanes) -> None:
            with code.loop(minimum(band, squares - first)) as i:
                column = code.name(minimum((first + i) * lanes, last - lanes), 0, last - lanes)
                self._square(code, (outer * inner + at.column) * last + column, at.lane, lanes)

        with shared(code, outers * bands * shares, knobs["threads"]) as unit:
            share, place = unit // (outers * bands), unit % (outers * bands)
            outer = code.name(place // bands, 0, outers - 1)
            first = code.name(place % bands * band, 0, squares - 1)
            sweep(code, inner, lanes, square, (share, shares))

    def _square(self, code: Builder, place: Size, lane: Size, lanes: int) -> None:
        """`place` is that of the first column, in a row for each lane."""
        assert self.axes
        for x in self.task.graph.outputs:
            if code.width < lanes:  # A narrow part of a concatenation.
                with code.loop(lanes) as k:
                    code.write(x, place + k)
                continue
            lines = [code.keep(code.read_flat(x, place + k)) for k in range(lanes)]
            corner = substitute(place, code.ramps)
            for k, line in enumerate(transposed(lines, lanes, lanes)):
                code.store(code.memory[x], corner + k * self.axes[1] + lane, line)
