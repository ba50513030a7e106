"""Moves out of a loop all that does not depend on what it carries.

What is the same on every trip is computed once. What depends only on the scan inputs and the index
is computed for all trips at once, and becomes a scan input itself: a cell's matmul with its input
becomes one large matmul.
"""

from dataclasses import replace

from .. import ops
from ..ir import Graph, Loop, Node, Require, Size, Symbol, Value, emit
from ..ir import sizes as sz
from ..ir.control import has_effect, loop_parts, size_symbols
from ..ir.graph import append, originating
from ..ir.indexing import any_index, flatten, is_axis, strides
from ..ir.ranges import bounds
from ..ir.rewrite import rewrite
from ..ops.contraction import Contract
from ..ops.counters import uncopied
from ..ops.elementwise import Iota, Pointwise
from ..ops.lookups import Gather
from ..ops.primitive import Kind, Primitive
from ..ops.speculation import is_speculable
from ..ops.views import View, position
from .budget import Budget


def hoist(graph: Graph) -> None:
    rewrite(
        graph, lambda node: _Hoister(node, node.op).run() if isinstance(node.op, Loop) else None
    )


class _Hoister:
    def __init__(self, node: Node, loop: Loop) -> None:
        self.node, self.loop, self.body = node, loop, node.bodies[0]
        self.trips, self.budget = loop.trips or 0, Budget(node, loop)
        self.surely_runs = not loop.conditional and sz.at_most(1, self.trips)
        carried, scanned = loop_parts(node)
        # What only the body can compute. A conditional loop may never reach an index.
        self.inside: set[Value | Symbol | None] = {*carried, *loop.defines()}
        self.inside |= {loop.index} if loop.conditional else set()
        # For values of the body, those of all trips, and the elements of memory behind each trip's.
        self.lifted = dict(zip(scanned, node.inputs[loop.carried :], strict=True))
        self.backing: dict[Value, Size] = {x: x.count for x in scanned}
        self.check_stays = self.check_moved = False  # Among the nodes so far.

    def run(self) -> list[Value]:
        node, body, carried = self.node, self.body, self.loop.carried
        values = zip(body.inputs[:carried], body.outputs, node.inputs, strict=False)
        same = {x: first for x, new, first in values if x is uncopied(new) and x.type == first.type}
        rewrite(body, lambda _: None, dict(same))
        nodes, body.nodes = body.nodes, []
        for inner in nodes:
            with originating(inner.origin):
                if not self._moves(inner):
                    self.inside.update(inner.outputs, inner.op.defines())
                    self.check_stays |= has_effect(inner)
                    body.nodes.append(inner)
        append(node)
        last = [
            same.get(x, result)
            for x, result in zip(body.inputs, node.outputs[:carried], strict=False)
        ]
        rows = zip(body.outputs[carried:], node.outputs[carried:], strict=True)
        wholes = ((self.lifted.get(row, x), x) for row, x in rows)
        return last + [whole if whole.type == x.type else x for whole, x in wholes]

    def _moves(self, inner: Node) -> bool:
        reads, sizes = inner.reads(), size_symbols(inner)
        if not self.inside.isdisjoint([*reads, *sizes]):
            return False
        if isinstance(inner.op, Require):
            return self._check_before(inner, inner.op)
        if self.check_stays and not is_speculable(inner):
            return False
        if self.loop.index in sizes or any(x in self.lifted for x in reads):
            return self._lift(inner, self.loop.index in sizes)
        harmless = isinstance(inner.op, Primitive) and not inner.op.may_fail(inner)
        if self.surely_runs or (harmless and not self.check_moved) or is_speculable(inner):
            append(inner)
            return True
        return False

    def _check_before(self, inner: Node, op: Require) -> bool:
        """A counted loop would meet the check on some trip, so it is made for all, beforehand."""
        index = self.loop.index
        if self.loop.conditional:
            return False
        self.check_moved, guard = True, op.guard
        if index and index in sz.symbols(guard):

            def at(trip: Size) -> Size:
                return sz.substitute(op.guard, {index: trip})

            guard = bounds(guard, index)[0]
            if not sz.at_most(0, guard) and guard != sz.minimum(at(0), at(index.high or 0)):
                # The least value may lie anywhere, so a loop of its own looks at them all.
                ops.for_loop(lambda t, _: ([], emit(replace(op, guard=at(t)), [])), [], self.trips)
                return True
        guard = guard if self.surely_runs else sz.maximum(guard, -self.trips)
        if not sz.at_most(0, guard):
            emit(replace(op, guard=guard), [])
        return True

    def _lift(self, inner: Node, indexed: bool) -> bool:
        op = inner.op
        if not isinstance(op, Primitive) or self.loop.conditional:
            return False
        x = inner.output
        if self.loop.index in sz.symbols(*(n for y in (x, *inner.inputs) for n in y.shape)):
            return False
        if op.kind is not Kind.FREE and (indexed or not self._is_affordable(inner)):
            return False
        operands = [
            self.lifted[y] if y in self.lifted else ops.unsqueeze(y, 0) for y in inner.inputs
        ]
        whole = self._at_every_index(op, operands) if indexed else op.lift(operands)
        if whole is None:
            return False
        self.lifted[x] = whole
        if op.kind is not Kind.FREE:
            self.backing[x], x.node = x.count, None
            self._scan(x, whole)
        elif isinstance(op, View) and inner.inputs[0] not in self.lifted:
            self._read_at_index(inner, op)
        else:  # A view of a scan input costs less than a scan input of a view.
            self.backing[x] = sum(self.backing[y] for y in inner.inputs)
            self.body.nodes.append(inner)
        return True

    def _is_affordable(self, inner: Node) -> bool:
        op, x = inner.op, inner.output
        scanned = [y for y in inner.inputs if y in self.lifted]
        # A row that is broadcast against something large is cheaper to compute than to read.
        if isinstance(op, Pointwise) and all(y.shape != x.shape for y in scanned):
            return False
        if sz.at_most(x.count, sum(self.backing[y] for y in scanned)):
            return True
        if isinstance(op, Gather) and inner.inputs[0].data is not None:
            return True  # An embedding, which is as wide at any length.
        # With another right operand on each trip, one large matmul reuses nothing.
        return self.budget.allows(x, not (isinstance(op, Contract) and inner.inputs[1] in scanned))

    def _at_every_index(self, op: Primitive, operands: list[Value]) -> Value | None:
        """`lift`, for what mentions the index."""
        index = self.loop.index
        assert index
        if isinstance(op, View):
            return ops.view(
                operands[0],
                (self.trips, *op.shape),
                lambda t, *i: (t, *(sz.substitute(entry, {index: t}) for entry in op.at(i))),
            )
        if not isinstance(op, Iota):
            return None
        low, high = bounds(op.start, index)
        return ops.view(
            ops.arange(sz.maximum(high - low, 0) + op.count, low),
            (self.trips, op.count),
            lambda t, i: (sz.substitute(op.start, {index: t}) - low + i,),
        )

    def _read_at_index(self, inner: Node, op: View) -> None:
        """A view at the index of an outer tensor. It is a scan input unless that costs a copy.

        The copy is worth making if the elements that a trip reads lie far apart.
        """
        (base,), x, whole = inner.inputs, inner.output, self.lifted[inner.output]
        moving = [k for k, i in enumerate(op.source) if self.loop.index in sz.symbols(i)]
        is_row = len(moving) == 1 and not any(map(is_axis, sz.symbols(op.source[moving[0]])))
        apart = is_row or sz.at_most(whole.count, 2 * base.count)
        steps = _strides(x)
        self.backing[x] = x.count if apart and 0 not in steps else 0
        self.budget.streams(self.backing[x])
        scattered = self.backing[x] and steps and 1 not in steps
        if scattered or (
            _is_dense(whole) and (whole.data is None or whole.data.flags.c_contiguous)
        ):
            x.node = None
            self._scan(x, whole)
        else:
            self.body.nodes.append(inner)

    def _scan(self, x: Value, whole: Value) -> None:
        self.body.inputs.append(x)
        self.node.inputs.append(whole)


def _strides(x: Value) -> list[Size]:
    """The strides in memory of the axes that are longer than 1, if it has strides."""
    affine = strides(position(x, any_index(x.shape)), x.shape)
    return [step for step, n in zip(affine[1], x.shape, strict=True) if n != 1] if affine else []


def _is_dense(x: Value) -> bool:
    index = any_index(x.shape)
    return not any(map(is_axis, sz.symbols(position(x, index) - flatten(index, x.shape))))
