"""Lowers the nodes of a partitioned graph to statements."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby

import numpy as np

from ...ir import DataDim, Graph, If, Let, Loop, Node, Require, Size, Symbol, Value
from ...ir.control import Append
from ...ir.sizes import at_most, substitute, symbols
from ...ops.updates import Update
from ...partition import Alias, Kernel
from ...partition.loop_groups import unaliased
from ...schedules import Wavefront
from .liveness import last_uses, operand_of, updated
from .loops import LoopLowering
from .statements import (
    Address,
    Assign,
    Branch,
    Buffer,
    Call,
    Check,
    Condition,
    ReadSize,
    Reserve,
    Statement,
    TensorPart,
)
from .strands import StrandLowering
from .tied import KernelInput, TiedWeights
from .writer import Destination, Writer


class GraphLowering:
    def __init__(self, out: Writer, weights: TiedWeights) -> None:
        self.out, self.liveness, self.weights = out, out.liveness, weights
        self._placed: dict[Value, Address | Buffer] = {}  # Roots that are computed where they go.
        self._groups = {
            node: (template, knobs)
            for template, knobs in weights.schedules.values()
            if isinstance(template, Wavefront) and knobs["steps"]
            for node in template.group.graph.nodes
        }

    def graph(
        self,
        graph: Graph,
        destinations: Sequence[Destination],
        overwritten: Sequence[tuple[Value, Value]] = (),
    ) -> None:
        """Leaves each output at its destination. Last, each `overwritten` tensor gives way."""
        out, root = self.out, self.liveness.root
        own = {x for node in graph.nodes for x in node.outputs}
        copies = [
            (destination, x)
            for x, destination in zip(graph.outputs, destinations, strict=True)
            if destination is not None and not (root(x) in own and self._place(x, destination))
        ]
        uses, held = last_uses(graph, root), dict[Value, Buffer]()
        read = {*graph.outputs, *(x for node in graph.nodes for x in node.reads())}
        for group, members in groupby(graph.nodes, self._groups.get):
            strands = None if group is None else StrandLowering(out, self.weights, *group)
            with out.buffers.unshared() if strands else nullcontext():
                for node in members:
                    self._give_memory(node, held, strands.keep_blocks(node) if strands else ())
                    self._node(node, read, strands if strands and node in strands else None)
                    for x in map(root, node.reads() + node.outputs):
                        if uses[x] is node and x in held:
                            out.buffers.release(held.pop(x))
                if strands:
                    strands.finish(read)
        for destination, x in copies:
            out.deliver(destination, x)
        for old, new in overwritten:
            out.remember(old)
            out.deliver(out.destination(old, root(old) in self.liveness.growing), new)
        for buffer in held.values():
            out.buffers.release(buffer)

    def _place(self, x: Value, destination: Address | Buffer) -> bool:
        """Has `x` computed at its destination, if it can be."""
        root = self.liveness.root(x)
        fits = isinstance(destination, Buffer) or not self._grows(root)
        if root in self._placed or unaliased(x).count != x.count or not fits:
            return False
        self._placed[root] = destination
        return True

    def _grows(self, root: Value) -> bool:
        return root in self.liveness.growing or _is_late(root) or isinstance(root.op, Append)

    def _give_memory(self, node: Node, held: dict[Value, Buffer], have: Collection[Value]) -> None:
        out = self.out
        for x in (x for x in node.outputs if x not in have):
            if isinstance(node.op, Alias):
                offset = node.op.offset * np.dtype(x.dtype).itemsize
                out.addresses[x] = out.at(node.inputs[0]) + offset
                continue
            if x in self.liveness.ties:
                out.addresses[x] = out.at(self.liveness.ties[x])
                continue
            memory = self._placed.get(x)
            if isinstance(x.nbytes, int):
                out.limit(x.nbytes, f"the bytes of a tensor{_within(node)}")
            if memory is None and not self._grows(x):
                memory = held[x] = out.allocate(x.nbytes)
            elif not isinstance(memory, Address):
                if memory is None:
                    memory = held[x] = out.growing(x.nbytes)
                out.add(Reserve(memory, 0 if _is_late(x) else x.nbytes))
            out.addresses[x] = memory if isinstance(memory, Address) else Address(memory)

    def _node(self, node: Node, read: set[Value], strands: StrandLowering | None) -> None:
        out, op = self.out, node.op
        if (target := updated(node)) is not None and node.output not in self.liveness.ties:
            out.deliver(out.at(node.output), target)
        if isinstance(op, Kernel):
            self._limit_views(node, op)
            if strands:
                strands.kernel(node, self._call)
            else:
                self._call(node, node)
        elif isinstance(op, Append):
            x, extra = node.inputs
            out.add(Reserve(out.buffer_of(node.output), node.output.nbytes))
            out.deliver(out.at(node.output) + x.nbytes, extra)
        elif isinstance(op, Loop) and strands:
            strands.loop(node, op, self.graph)
        elif isinstance(op, Loop):
            LoopLowering(out, node, op).write(self.graph, read)
        elif isinstance(op, If):
            yes, no = (self._branch(node, op, side) for side in range(2))
            out.add(Branch(Condition(None, out.at(node.inputs[0])), yes, no))
        elif isinstance(op, DataDim):
            out.add(ReadSize(op.size, out.at(node.inputs[0])), Check(op.size, out.site(node)))
        elif isinstance(op, Let):
            out.let(op)
        elif isinstance(op, Require):
            out.add(Check(op.guard, out.site(node)))
        else:
            assert isinstance(op, Alias)

    def _limit_views(self, node: Node, op: Kernel) -> None:
        sizes = dict(zip(op.task.symbols, op.arguments, strict=True))
        stored = [x.count for x in node.inputs + node.outputs]
        values = (x for inner in op.task.graph.walk() for x in inner.outputs)
        for count in dict.fromkeys(substitute(x.count, sizes) for x in values):
            if not any(at_most(count, other) for other in stored):
                self.out.limit(count, f"the elements of a view{_within(node)}")

    def _call(self, node: Node, site: Node, done: Size = 0) -> None:
        """It counts as a call of `site`, of which it may be the block after `done` rows."""
        out, op = self.out, node.op
        assert isinstance(op, Kernel)
        template, knobs, operands = self.weights.call(node, op.task)
        if isinstance(op.task.anchor.op, Update):
            sizes = dict(zip(op.task.symbols, op.arguments, strict=True))
            out.remember(node.output, self._written_part(node, op.task.anchor, sizes))
        tensors = [*map(self._address, operands), *map(out.at, node.outputs)]
        elements = sum(x.count for x in node.outputs)
        out.kernels.setdefault(template.task.digest, (template, knobs))
        arguments = *op.arguments, out.trip
        out.add(Call(template.task, tensors, arguments, elements, out.site(site), done))

    def _address(self, operand: KernelInput) -> Address:
        x, schedule = operand
        if schedule is None or x.data is None:
            return self.out.at(x)
        return self.out.constants.place(x, schedule)

    def _written_part(self, node: Node, inner: Node, sizes: Mapping[Symbol, Size]) -> TensorPart:
        """What the `Update` of a kernel writes to, in the sizes of its call site."""
        op, (_, updates, *offsets) = inner.op.substitute(sizes), inner.inputs
        assert isinstance(op, Update)
        number, *extents = (substitute(n, sizes) for n in updates.shape)
        at = self.out.at(operand_of(node, offsets[0])) if offsets else None
        itemsize = np.dtype(updates.dtype).itemsize
        return TensorPart(op.start, at, number, tuple(extents), op.strides, itemsize)

    def _branch(self, node: Node, op: If, side: int) -> list[Statement]:
        out, ties, body = self.out, self.liveness.ties, node.bodies[side]
        destinations = [
            None if y in ties else out.destination(y, _is_late(y)) for y in node.outputs
        ]
        overwritten = [
            (ties[y], x)
            for y, x in zip(node.outputs, body.outputs, strict=True)
            if y in ties and not self.liveness.leads(ties[y], x)
        ]
        with out.branch_body() as statements:
            self.graph(body, destinations, overwritten)
            extents = {join.after: join[side] for join in op.joins}
            out.add(Assign(op.varying, tuple(extents[n] for n in op.varying)))
        return statements


def _is_late(x: Value) -> bool:
    """Whether the size of a node's result is known only once the node has run."""
    assert x.op
    return not symbols(*x.shape).isdisjoint(x.op.defines())


def _within(node: Node) -> str:
    return f" (in {node.origin})" if node.origin else ""
