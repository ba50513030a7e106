"""Makes a `Scan`, which is one kernel, of each loop whose channels do not mix.

People compute what feeds a recurrence beforehand, for all steps, since that is what makes PyTorch
fast. For a state of channels x states it is a tensor of steps x channels x states. Here those
operators move back into the body, and are computed a row at a time where they are used.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from .. import ops
from ..codegen import Target
from ..ir import Graph, Index, Loop, Node, Shape, Size, Value, building, emit
from ..ir import sizes as sz
from ..ir.graph import emit_as_is, inline, originating
from ..ir.indexing import any_index, axis_symbols, broadcast_index, flatten, map_index, strides
from ..ir.rewrite import rewrite
from ..ops.concatenation import Concat
from ..ops.contraction import Contract, widening
from ..ops.elementwise import Cast, Elementwise, Iota, Pointwise
from ..ops.flow import induction_symbol
from ..ops.primitive import Primitive
from ..ops.quantized import QuantizedMatmul
from ..ops.reductions import Reduce
from ..ops.views import Copy, View, base_of, readers_in, source_of
from ..simplify import remove_dead
from .channels import Channels, KeptValues, Scan, guessed, moving_in, stacked
from .readouts import absorb_readouts, last_state

_MOST_NODES = 160  # That compute, in a body. It bounds the time to compile one kernel.
_MOST_OPERANDS = 64
_MOST_WEIGHTS = 1 << 12  # Of one head's own matrix. A larger one is worth a matmul's packing.
_MOST_WORK = 1 << 17  # Elements of the largest value at one point, which is one thread's work.
_MOST_BYTES = 256 << 10  # That one point keeps, on a thread's stack.
_CHEAP_FLOPS = 30  # For one element. More is a call of a C function.
_WIDE = 16  # Points. With fewer, what feeds a scan is better computed in vectors along time.


def find_scans(graph: Graph, target: Target | None = None) -> None:
    """On a GPU a cell is a scan too, if it fits a work group: each step would cost a launch."""
    gpu = target if target and target.device else None
    if not any(map(is_candidate, graph.walk())):
        return

    def as_scan(node: Node) -> _Replay | None:
        if not is_candidate(node) or not (gpu or _has_no_shared_weight(node)):
            return None
        plain = _Replay(node, gpu, lambda _: False)
        return plain if plain.fits() else None

    def stays_wide(node: Node) -> bool:
        return (scan := as_scan(node)) is not None and scan.is_wide()

    rewrite(graph, lambda node: _outer_product(node) or last_state(node))
    remove_dead(graph)
    for outer in graph.with_bodies():
        for loop in [*filter(is_candidate, outer.nodes)]:
            absorb_readouts(outer, loop, stays_wide)
    remove_dead(graph)
    feeds, time_axis = _Feeds(graph), _time_axis(graph)

    def rule(node: Node) -> list[Value] | None:
        if (plain := as_scan(node)) is None:
            return None
        fed = _Replay(node, gpu, feeds.of(node, plain.is_wide()))
        kept = fed.fits() and fed.channels.extents == plain.channels.extents
        return (fed if kept else plain).emit(time_axis(node))

    rewrite(graph, rule)
    remove_dead(graph)


def is_candidate(node: Node) -> bool:
    loop = node.op
    if type(loop) is not Loop or loop.conditional or loop.varying or not loop.carried:
        return False
    (body,) = node.bodies
    allowed = View | Iota | Pointwise | Copy | Concat | Reduce | Contract
    if not all(isinstance(n.op, allowed) and not n.op.may_fail(n) for n in body.nodes):
        return False
    if any(isinstance(n.op, QuantizedMatmul) for n in body.nodes):  # No plain product and sum.
        return False
    extents = [n for x in (*body.inputs, *(n.output for n in body.nodes)) for n in x.shape]
    return 0 not in (loop.trips, *extents) and loop.index not in sz.symbols(*extents)


def _has_no_shared_weight(node: Node) -> bool:
    """A matmul by one matrix for all trips is a cell's, and `Matmul` does that better."""
    moving = moving_in(node)
    for inner in node.bodies[0].nodes:
        if isinstance(inner.op, Contract) and not moving.issuperset(inner.inputs):
            heads, _, k, n = inner.op.extents(inner)
            if sz.product(heads) == 1 or not sz.at_most(sz.product(k) * n, _MOST_WEIGHTS):
                return False
    return True


def _outer_product(node: Node) -> list[Value] | None:
    if not isinstance(node.op, Contract) or node.inputs[1].data is not None:
        return None
    if sz.product(node.op.extents(node)[2]) != 1:
        return None
    left, right = _factors(node.op, node)
    if right.dtype != left.dtype:
        (right,) = emit(widening(right.dtype, left.dtype), [right])
    return [ops.reshape(left * right, node.output.shape)]


def _factors(op: Contract, node: Node) -> tuple[Value, Value]:
    """A matmul is their product, summed over the last axes."""
    (a, b), (batch, rows, k, n) = node.inputs, op.extents(node)
    cut, column = len(batch), len(batch) + len(rows)
    right = ops.view(
        b,
        (*batch, *(1,) * len(rows), n, *k),
        lambda *i: (*i[:cut], *i[column + 1 :], i[column]),
    )
    return ops.unsqueeze(a, column), right


def _unmerged(operands: list[Value], own: list[Value], reduced: int) -> list[Value]:
    """The operands, with axes taken apart again that a view of one of the loop's `own` has merged.

    `einsum` merges the batch with the heads, and that would mix them.
    """
    rank = operands[0].rank - reduced
    parts = [max((_merged(x, axis) for x in own), key=_rank, default=()) for axis in range(rank)]

    def apart(x: Value) -> Value:
        pairs = zip(x.shape, parts, strict=False)
        split = ((n,) if len(p) < 2 else (1,) * len(p) if n == 1 else p for n, p in pairs)
        return ops.reshape(x, (*chain.from_iterable(split), *x.shape[rank:]))

    return [apart(x) for x in operands]


def _merged(x: Value, axis: int) -> Shape:
    """The extents of the axes in memory that one axis of a view runs through."""
    symbol, pairs = axis_symbols(x.shape)[axis], zip(source_of(x), base_of(x).shape, strict=True)
    extents = tuple(n for entry, n in pairs if symbol in sz.symbols(entry))
    return extents if extents and sz.product(extents) == x.shape[axis] else (x.shape[axis],)


def _rank(shape: Shape) -> int:
    return sum(n != 1 for n in shape)


def _time_axis(graph: Graph) -> Callable[[Node], int]:
    """For a loop, where its readers want the trips among the axes of its largest scan output."""
    views = defaultdict[Value, list[Value]](list)
    for node in (n for n in graph.walk() if isinstance(n.op, View)):
        views[node.inputs[0]].append(node.output)

    def is_dense(x: Value, whole: Value, axis: int) -> bool:
        (t, *index), (trips, *shape) = source_of(x), whole.shape
        place = flatten(stacked(index, t, axis), stacked(shape, trips, axis))
        return x.count == whole.count and place == flatten(any_index(x.shape), x.shape)

    def of(loop: Node) -> int:
        assert isinstance(loop.op, Loop)
        wholes = loop.outputs[loop.op.carried :]
        for whole in sorted(wholes, key=lambda x: -guessed(x.count))[:1]:
            for axis in range(whole.rank):
                long = sz.at_most(_WIDE, sz.product(whole.shape[axis + 1 :]))
                if long and any(is_dense(x, whole, axis) for x in views[whole]):
                    return axis
        return 0

    return of


class _Feeds:
    """Which results before a loop are better computed in it."""

    def __init__(self, graph: Graph) -> None:
        self._readers = readers_in(graph)
        self._grown: set[Value] = set()  # Larger than anything that they are computed from.
        for node in filter(_is_movable, graph.walk()):
            bases = list(map(base_of, node.inputs))
            is_larger = not any(sz.at_most(node.output.count, x.count) for x in bases)
            if is_larger or self._grown.intersection(bases):
                self._grown.add(node.output)

    def of(self, loop: Node, wide: bool) -> Callable[[Value], bool]:
        """Those that have grown, and cheap ones that nothing else reads: casts, unless `wide`."""
        moved: set[Node | None] = {loop, *loop.bodies[0].nodes}

        def is_private(node: Node | None, depth: int = 0) -> bool:
            if node in moved:
                return True
            if node is None or depth > 8 or not _is_movable(node):
                return False
            assert isinstance(node.op, Primitive)
            cheap = sz.at_most(node.op.flops(node), _CHEAP_FLOPS * node.output.count)
            cheap = cheap and (wide or isinstance(node.op, Cast))
            if (node.output in self._grown or (cheap and not isinstance(node.op, Copy))) and all(
                is_private(reader, depth + 1) for reader in self._readers[node.output]
            ):
                moved.add(node)
            return node in moved

        return lambda x: x in self._grown or (x in self._readers and is_private(x.node))


def _is_movable(node: Node) -> bool:
    return isinstance(node.op, Pointwise | Copy) and not node.op.may_fail(node)


class _Replay:
    """A loop built again as a `Scan`, aside, with those of its feeds in the body that `moves`."""

    def __init__(self, node: Node, gpu: Target | None, moves: Callable[[Value], bool]) -> None:
        loop = node.op
        assert isinstance(loop, Loop) and loop.trips is not None
        self._gpu, self._moves, self._trips = gpu, moves, loop.trips
        self._index = loop.index or induction_symbol(loop.trips)
        self._before, self._rows = Graph(), dict[tuple[Value, Shape, Index], Value]()
        self._allowance = _MOST_NODES // 2
        (old,), count = node.bodies, loop.carried
        self._body = Graph([Value(*x.type) for x in old.inputs[:count]])
        self._own = set(self._body.inputs)
        # Results in the body that need no state. They are computed in the shape of their reader.
        self._deferred: set[Value] = set()
        with building(self._body):
            self._fill(old, node.inputs[count:])
        remove_dead(self._body)
        scan = Scan(loop.trips, count, loop.reverse, index=self._index)
        self._node = Node(scan, node.inputs[:count], [self._body])
        self.channels = Channels(self._node)

    def fits(self) -> bool:
        body, channels = self._body, self.channels
        room = self._gpu.shared_bytes if self._gpu else _MOST_BYTES
        work = [sz.product(channels.inner(x)) for x in channels.values]
        operands = {base_of(x) for x in self._node.reads() if x.data is None or x.count != 1}
        return (
            all(isinstance(n, int) and n <= _MOST_WORK for n in work)
            and sum(not isinstance(n.op, View) for n in body.nodes) <= _MOST_NODES
            and len(operands) + len(body.outputs) <= _MOST_OPERANDS
            and sz.at_most(KeptValues(self._node).nbytes(channels), room)
        )

    def is_wide(self) -> bool:
        return sz.evaluate(sz.product(self.channels.extents), defaultdict(lambda: 1)) >= _WIDE

    def emit(self, axis: int) -> list[Value]:
        inline(self._before)
        scan, count = self._node.op, len(self._node.inputs)
        assert isinstance(scan, Scan)
        results = emit(replace(scan, axis=axis), self._node.inputs, [self._body])
        wholes = (ops.move_axis(x, min(axis, x.rank - 1), 0) for x in results[count:])
        return [*results[:count], *wholes]

    def _fill(self, old: Graph, wholes: list[Value]) -> None:
        body, t = self._body, self._index.size
        rows = [ops.view(x, x.shape[1:], lambda *index: (t, *index)) for x in wholes]
        values = dict(zip(old.inputs, [*body.inputs, *rows], strict=True))
        for node in old.nodes:
            operands = [values.get(x, x) for x in node.inputs]
            with originating(node.origin):
                values[node.output] = self._computed(node.op, operands)
        results = [self._operand(values.get(x, x)) for x in old.outputs]
        for x in results[: len(body.inputs)]:
            has_a_node = x in self._own and x.node and x not in body.outputs
            body.outputs.append(x if has_a_node else self._copy(x))
        body.outputs += results[len(body.inputs) :]

    def _computed(self, op: object, operands: list[Value]) -> Value:
        assert isinstance(op, Primitive)
        if isinstance(op, View | Iota):
            return emit(op, operands)[0]
        if isinstance(op, Contract):
            return self._summed(op, *operands)
        own = [x for x in operands if base_of(x) in self._own]
        if isinstance(op, Pointwise) and not own:
            (result,) = emit(op, operands)
            self._deferred.update([result] if isinstance(result.op, Pointwise) else [])
            return result
        shape = op.infer(Node(op, operands))[0].shape
        if isinstance(op, Pointwise | Reduce):
            operands = _unmerged(operands, own, op.depth if isinstance(op, Reduce) else 0)
        operands = [self._operand(x) for x in operands]
        start = len(self._body.nodes)
        (result,) = emit(op, operands)
        self._own.update(n.output for n in self._body.nodes[start:] if not isinstance(n.op, View))
        return ops.reshape(result, shape)

    def _summed(self, op: Contract, a: Value, b: Value) -> Value:
        """A matmul as a product, which is never stored, and a sum. A weight keeps its layout."""
        node = Node(op, [a, b if b.data is None else self._operand(b)])
        left, right = _factors(op, node)
        if right.dtype != left.dtype:
            right = self._computed(widening(right.dtype, left.dtype), [right])
        product = self._computed(Elementwise("mul"), [left, right])
        total = self._computed(Reduce("sum", len(op.extents(node)[2])), [product])
        return ops.reshape(total, op.infer(node)[0].shape)

    def _copy(self, x: Value) -> Value:
        self._own.add(copy := emit_as_is(Copy(), [x]))
        return copy

    def _operand(self, x: Value) -> Value:
        if base_of(x) in self._own:
            return x
        return ops.broadcast_to(self._row(base_of(x), x.shape, source_of(x)), x.shape)

    def _row(self, base: Value, shape: Shape, source: Index) -> Value:
        """The elements at `source` of an outer value, without the axes that only repeat them."""
        used = sz.symbols(*source)
        pairs = zip(axis_symbols(shape), shape, strict=True)
        key = base, tuple(n if symbol in used else 1 for symbol, n in pairs), source
        if key not in self._rows:
            self._rows[key] = self._new_row(*key)
        return self._rows[key]

    def _new_row(self, base: Value, shape: Shape, source: Index) -> Value:
        indexed = self._index in sz.symbols(*source)
        deferred = base in self._deferred
        if base.node and (deferred or (indexed and self._allowance and self._moves(base))):
            self._allowance -= not deferred
            reads = ((x, broadcast_index(source, x.shape)) for x in base.node.inputs)
            operands = [self._row(base_of(x), shape, source_of(x, index)) for x, index in reads]
            if isinstance(base.op, Copy):
                return operands[0]
            with originating(base.node.origin):
                (result,) = emit(base.node.op, operands)
            self._own.update([result] if result.node else [])
            return result
        if indexed and not self._gpu and self._is_scattered(base, shape, source):
            return self._gathered(base, shape, source)
        row = ops.view(base, shape, lambda *index: map_index(source, shape, index))
        # A schedule may keep a copy of a matrix at hand, in the order in which it reads it.
        return self._copy(row) if not indexed and _rank(shape) > 1 else row

    def _is_scattered(self, base: Value, shape: Shape, source: Index) -> bool:
        affine = strides(flatten(source, base.shape), shape)
        steps = [step for step, n in zip(affine[1], shape, strict=True) if n != 1] if affine else []
        small = sz.at_most(self._trips * sz.product(shape), 2 * base.count)
        return bool(steps) and 1 not in steps and small and not isinstance(base.op, Iota)

    def _gathered(self, base: Value, shape: Shape, source: Index) -> Value:
        """A row whose elements lie far apart is read from a transposed copy."""

        def at(t: Size, *index: Size) -> Index:
            entries = map_index(source, shape, index)
            return tuple(sz.substitute(entry, {self._index: t}) for entry in entries)

        with building(self._before):
            whole = ops.copy(ops.view(base, (self._trips, *shape), at))
        return ops.view(whole, shape, lambda *index: (self._index.size, *index))
