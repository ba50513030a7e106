"""Lowers a group of loops to strands. See schedules/cpu/wavefront.py for the words."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ...ir import Loop, Node, Shape, Size, Value
from ...ir.sizes import ceildiv, maximum, minimum
from ...partition import Kernel
from ...partition.blocks import outermost
from ...partition.loop_groups import Sweep, unaliased
from ...schedules import Knobs, Wavefront
from . import statements as st
from .loops import LoopLowering, Lower
from .tied import TiedWeights
from .writer import Writer

_FEWEST_BLOCKS = 4  # Into which a symbolic length is cut, when it is shorter than was expected.


class _Placed(NamedTuple):
    """A strand's statements, and the block that they work on."""

    strand: st.Strand
    first_row: Size


class StrandLowering:
    def __init__(self, out: Writer, weights: TiedWeights, plan: Wavefront, knobs: Knobs) -> None:
        self.out, self.weights, self.plan, self.knobs = out, weights, plan, knobs
        self.group, strands = plan.group, plan.strands(knobs["hoisting"])
        self.strands: list[st.Strand] = []
        self.placed: dict[Node, _Placed] = {}
        for strand, home in zip(strands, plan.homes(knobs), strict=True):
            own = self._strand(strand.sweep, home, strand.after)
            self.strands.append(own.strand)
            self.placed |= dict.fromkeys(strand.nodes, own)
        self.loops: list[LoopLowering] = []

    def __contains__(self, node: Node) -> bool:
        return node in self.placed

    def _strand(self, sweep: Sweep, home: int, after: list[int]) -> _Placed:
        steps: Size = self.knobs["steps"]
        if not isinstance(sweep.trips, int) and self.knobs["teams"] > 1:
            steps = minimum(steps, maximum(ceildiv(sweep.trips, _FEWEST_BLOCKS), 2))
        done, count = self.out.variable(), self.out.variable()
        strand = st.Strand(sweep.trips, steps, done, count, home, after, [])
        return _Placed(strand, sweep.trips - done - count if sweep.reverse else done)

    def keep_blocks(self, node: Node) -> list[Value]:
        """Gives memory for one block to the results that only their own strand reads."""
        if node not in self or not isinstance(node.op, Kernel):
            return []
        out, own = self.out, self.placed[node]
        others = (x for x in self.placed if self.placed[x] is not own)
        shared = {*self.group.graph.outputs, *(unaliased(x) for n in others for x in n.inputs)}
        kept = [x for x in node.outputs if x not in shared]
        for x in kept:
            rows = minimum(self.knobs["steps"], own.strand.trips)
            out.buffers.release(buffer := out.allocate(rows * _row_bytes(x)))
            out.addresses[x] = st.Address(buffer, -own.first_row * _row_bytes(x))
        return kept

    def kernel(self, node: Node, call: Callable[[Node, Node, Size], None]) -> None:
        """Has `call` write the call for a block of the node's rows."""
        assert isinstance(node.op, Kernel)
        out, own, block = self.out, self.placed[node], self.group.blocks[node]

        def rows(x: Value) -> Value:
            part = Value((own.strand.rows, *_row(x)), x.dtype)
            out.addresses[part] = out.at(x) + own.first_row * _row_bytes(x)
            return part

        steps = min(self.knobs["steps"], max(1, self.group.typical(own.strand.trips)))
        op = Kernel(block.of(steps), (*node.op.arguments, own.first_row, own.strand.rows))
        inputs = [
            rows(node.inputs[x.place]) if x.by_rows else node.inputs[x.place]
            for x in block.operands
        ]
        outputs = list(map(rows, node.outputs))
        with self._within(own.strand):
            self.weights.derive(op.task, node.op.task)
            call(replace(node, op=op, inputs=inputs, outputs=outputs), node, own.strand.done)

    def loop(self, node: Node, loop: Loop, lower: Lower) -> None:
        strand = self.placed[node].strand
        self.loops.append(lowering := LoopLowering(self.out, node, loop))
        with self.weights.for_team(self.plan.team(self.knobs)):
            body = self._reserved(lowering.start(lower))
        end = strand.done + strand.rows
        strand.body.append(st.While(st.Condition((lowering.trip, end), None), body))

    def finish(self, read: set[Value]) -> None:
        teams = self.knobs["teams"]
        self.out.add(st.Strands(teams, self.knobs["threads"] // teams, self.strands))
        for loop in self.loops:
            loop.finish(read)

    @contextmanager
    def _within(self, strand: st.Strand) -> Iterator[None]:
        team = self.plan.team(self.knobs)
        with self.weights.for_team(team), self.out.loop_body(0, None) as statements:
            yield
        strand.body.extend(self._reserved(statements))

    def _reserved(self, statements: Sequence[st.Statement]) -> list[st.Statement]:
        """A strand cannot fail. What could is the same on every trip, and is done before."""
        self.out.add(*(x for x in statements if isinstance(x, st.Reserve | st.Limit)))
        return [x for x in statements if not isinstance(x, st.Reserve | st.Limit)]


def _row(x: Value) -> Shape:
    return x.shape[outermost(x.shape) + 1 :]


def _row_bytes(x: Value) -> Size:
    return Value(_row(x), x.dtype).nbytes
