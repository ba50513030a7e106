"""Makes a `Scan`, which is one kernel, of each loop whose channels do not mix.

People compute what feeds a recurrence beforehand, for all steps, since that is what makes PyTorch
fast. For a state of channels x states it is a tensor of steps x channels x states. Here those
operators move back into the body, and are computed a row at a time where they are used.
"""

from collections import defaultdict
from collections.abc import Callable

from .. import ops
from ..codegen import Target
from ..ir import Graph, Index, Loop, Node, Shape, Size, Value, building, emit
from ..ir import sizes as sz
from ..ir.graph import append, originating
from ..ir.indexing import axis_symbols, broadcast_index, flatten, map_index, strides
from ..ir.rewrite import rewrite
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.elementwise import Cast, Iota, Pointwise
from ..ops.flow import induction_symbol
from ..ops.primitive import Primitive
from ..ops.reductions import Reduce
from ..ops.views import Copy, View, base_of, source_of
from ..simplify import remove_dead
from .channels import Channels, Scan, Stages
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
    for outer in (graph, *(body for node in graph.walk() for body in node.bodies)):
        for loop in [*filter(is_candidate, outer.nodes)]:
            absorb_readouts(outer, loop, stays_wide)
    remove_dead(graph)
    feeds = _Feeds(graph)

    def rule(node: Node) -> list[Value] | None:
        if (plain := as_scan(node)) is None:
            return None
        fed = _Replay(node, gpu, feeds.of(node, plain.is_wide()))
        kept = fed.fits() and fed.channels.extents == plain.channels.extents
        return (fed if kept else plain).emit()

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
    extents = [n for x in (*body.inputs, *(n.output for n in body.nodes)) for n in x.shape]
    return 0 not in (loop.trips, *extents) and loop.index not in sz.symbols(*extents)


def _has_no_shared_weight(node: Node) -> bool:
    """A matmul by one matrix for all trips is a cell's, and `Matmul` does that better."""
    assert isinstance(node.op, Loop)
    (body,) = node.bodies
    moving = set(body.inputs)
    for inner in body.nodes:
        if node.op.index in sz.symbols(*inner.op.sizes()) or moving.intersection(inner.inputs):
            moving.add(inner.output)
        if isinstance(inner.op, Contract) and not moving.issuperset(inner.inputs):
            heads, _, k, n = inner.op.extents(inner)
            if sz.product(heads) == 1 or not sz.at_most(sz.product(k) * n, _MOST_WEIGHTS):
                return False
    return True


def _outer_product(node: Node) -> list[Value] | None:
    if not isinstance(node.op, Contract) or node.inputs[1].data is not None:
        return None
    return [_summed(node.op, node)] if sz.product(node.op.extents(node)[2]) == 1 else None


def _summed(op: Contract, node: Node) -> Value:
    """A matmul as a product, which is never stored, and a sum."""
    (a, b), (batch, rows, k, n) = node.inputs, op.extents(node)
    cut, column = len(batch), len(batch) + len(rows)
    right = ops.view(
        b,
        (*batch, *(1,) * len(rows), n, *k),
        lambda *i: (*i[:cut], *i[column + 1 :], i[column]),
    )
    product = ops.unsqueeze(a, column) * ops.cast(right, a.dtype)
    return ops.sum_of(product, range(-len(k), 0))


class _Feeds:
    """Which results before a loop are better computed in it."""

    def __init__(self, graph: Graph) -> None:
        self._readers = defaultdict[Value, list[Node | None]](list)
        self._grown: set[Value] = set()  # Larger than anything that they are computed from.
        for node in graph.walk():
            for x in (x for body in node.bodies for x in body.outputs):
                self._readers[base_of(x)].append(node)
            if isinstance(node.op, View):
                continue
            bases = list(map(base_of, node.inputs))
            for x in bases:
                self._readers[x].append(node)
            if _is_movable(node) and (
                self._grown.intersection(bases)
                or not any(sz.at_most(node.output.count, x.count) for x in bases)
            ):
                self._grown.add(node.output)
        for x in graph.outputs:
            self._readers[base_of(x)].append(None)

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
            and sz.at_most(Stages(self._node).nbytes(channels), room)
        )

    def is_wide(self) -> bool:
        return sz.evaluate(sz.product(self.channels.extents), defaultdict(lambda: 1)) >= _WIDE

    def emit(self) -> list[Value]:
        for node in self._before.nodes:
            append(node)
        return emit(self._node.op, self._node.inputs, [self._body])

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
        operands = [self._operand(x) for x in operands]
        start = len(self._body.nodes)
        if isinstance(op, Contract):
            result = _summed(op, Node(op, operands))
        else:
            (result,) = emit(op, operands)
        self._own.update(n.output for n in self._body.nodes[start:] if not isinstance(n.op, View))
        return result

    def _copy(self, x: Value) -> Value:
        """One that no rule simplifies away."""
        node = Node(Copy(), [x])
        node.outputs = [Value(*x.type, node)]
        append(node)
        self._own.add(node.output)
        return node.output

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
        if indexed and base.node and self._allowance and self._moves(base):
            self._allowance -= 1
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
        return self._copy(row) if not indexed and sum(n != 1 for n in shape) > 1 else row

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
