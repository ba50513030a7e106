"""Writes a kernel for a GPU: scalar code for one work item, in a grid of work groups."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tvm import tirx

from ..ir import Graph, Size, Symbol
from ..ir.sizes import at_most, ceildiv, minimum
from .builder import Builder
from .statements import Memory, sequence, stored_as


class GridBuilder(Builder):
    """Its function has the attributes `inputs`, `items`, and `launch`, which runs on the host."""

    is_device = True

    def __init__(self, graph: Graph, symbols: Sequence[Symbol]) -> None:
        super().__init__(graph, symbols)
        self._attributes: dict[str, Any] = {"inputs": len(graph.inputs)}

    def finish(self, name: str) -> Any:
        return super().finish(name).with_attr(self._attributes)

    def launch(self, groups: Size, items: int) -> tuple[Size, Size]:
        """Sets the grid. Returns the work group, and the work item within it."""
        with self.block() as host:
            self.do("launch", self.integer(groups).expr)
        self._attributes |= {"launch": sequence(host), "items": items}
        group, item = (self.call(name, "int64") for name in ("work_group", "work_item"))
        return self.name(group, 0, groups - 1), self.name(item, 0, items - 1)

    def call(self, function: str, dtype: str, *arguments: Any) -> Any:
        expr = tirx.call_extern(dtype, function, *(term.expr for term in arguments))
        return self.keep(self.decoded(expr, dtype, 1, nodes=2))

    def do(self, function: str, *arguments: Any) -> None:
        self.add(tirx.Evaluate(tirx.call_extern("int32", function, *arguments)))

    def shared(self, dtype: str, count: int) -> Memory:
        """Memory that the items of a group have in common."""
        buffer = tirx.decl_buffer((count,), stored_as(dtype), "shared", scope="shared", layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return Memory(buffer, dtype)

    def barrier(self) -> None:
        """Every item of the group must come here."""
        self.do("synchronise")

    @contextmanager
    def below(self, index: Size, extent: Size) -> Iterator[Size]:
        """What follows runs only if `index < extent`."""
        if at_most(index + 1, extent):
            yield self.name(index, 0, extent - 1)
            return
        condition = self.integer(index) < self.integer(extent)
        with self.block() as body:
            yield self.name(index, 0, extent - 1)
        self.add(tirx.IfThenElse(condition.expr, sequence(body), None))

    @contextmanager
    def strided(self, extent: Size, item: Size, items: Size, unroll: int = 1) -> Iterator[Size]:
        """A loop over `range(item, extent, items)`, so that neighbours take neighbours."""
        with (
            self.unrolled(ceildiv(extent, items), unroll) as i,
            self.below(i * items + item, extent) as index,
        ):
            yield index

    def unrolled(self, extent: Size, times: int) -> AbstractContextManager[Size]:
        """A loop that the device's compiler unrolls so many times, or for 1 as it sees fit."""
        return self._annotated(extent, times) if times > 1 else self.loop(extent)

    def rolled(self, extent: Size) -> AbstractContextManager[Size]:
        """A loop that it must not unroll."""
        return self._annotated(extent, 1)

    @contextmanager
    def _annotated(self, extent: Size, unroll: int) -> Iterator[Size]:
        with self.loop(extent) as i:
            yield i
        if extent != 1:
            loop = self.blocks[-1].pop()
            parts = loop.loop_var, loop.min, loop.extent, loop.kind, loop.body
            self.add(tirx.For(*parts, annotations={"unroll": unroll}))

    def clamped(self, index: Size, extent: Size) -> Size:
        """For an item beyond the end, which repeats the last one's reads and writes nothing."""
        return self.name(minimum(index, extent - 1), 0, extent - 1)
