"""The template for a copy that transposes: squares are transposed in registers, with no gather."""

from functools import cached_property, partial

from ...codegen import Builder
from ...ir import Shape, Size
from ...ir.indexing import any_index, flatten, strides, unflatten
from ...ir.sizes import ceildiv, minimum, product
from ...ops.views import Copy, View, base_of, position
from ..template import Knobs
from .loops import shared
from .rows import Rows
from .shuffles import transposed


class Transpose(Rows):
    @cached_property
    def axes(self) -> tuple[Shape, Shape, Size, int] | None:
        """The shape with its last axes joined; the source's strides, offset and inner axis."""
        if [type(node.op) for node in self.task.graph.nodes] != [View, Copy]:
            return None
        x = self.task.graph.nodes[0].output
        affine = strides(position(x, any_index(x.shape)), x.shape)
        if affine is None:
            return None
        axes = [(n, step) for n, step in zip(x.shape, affine[1], strict=True) if n != 1]
        while len(axes) > 1 and axes[-2][1] == product(axes[-1]):
            axes[-2:] = [(axes[-2][0] * axes[-1][0], axes[-1][1])]
        shape, steps = tuple(n for n, _ in axes), tuple(step for _, step in axes)
        if 1 not in steps[:-1] or steps[-1] in (0, 1):
            return None
        return shape, steps, affine[0], steps.index(1)

    def write(self, code: Builder, knobs: Knobs) -> None:
        assert self.axes
        shape, _, _, inner = self.axes
        lanes, least = self.target.lanes(self.rows.dtype), minimum(shape[inner], shape[-1])
        squares = partial(self._squares, code, knobs, lanes)
        code.if_at_most(lanes, least, squares, partial(super().write, code, knobs))

    def _squares(self, code: Builder, knobs: Knobs, lanes: int) -> None:
        """A unit of work is a band of `vectors` squares, along all of the last axis."""
        assert self.axes
        (shape, steps, offset, inner), band = self.axes, lanes * knobs["vectors"]
        source = code.memory[base_of(self.task.graph.nodes[0].output)]
        grid = tuple(ceildiv(n, band) if k == inner else n for k, n in enumerate(shape[:-1]))
        with (
            shared(code, product(grid), knobs["threads"]) as unit,
            code.loop(ceildiv(shape[-1], lanes)) as column,
            code.loop(knobs["vectors"]) as square,
        ):
            index = [*unflatten(unit, grid), minimum(column * lanes, shape[-1] - lanes)]
            index[inner] = minimum(index[inner] * band + square * lanes, shape[inner] - lanes)
            first = offset + sum(i * step for i, step in zip(index, steps, strict=True))
            first, corner = (code.name(at, 0, 1 << 62) for at in (first, flatten(index, shape)))
            with code.lanes(0, lanes, 0, lanes - 1) as (_, lane):
                lines = [
                    code.keep(code.load(source, first + k * steps[-1] + lane)) for k in range(lanes)
                ]
                for k, line in enumerate(transposed(lines, lanes, lanes)):
                    place = corner + k * product(shape[inner + 1 :]) + lane
                    code.store(code.memory[self.rows], place, line)
