"""Makes one kernel of attention, so that its scores are never stored.

The kernel also computes what would otherwise take as much memory as the scores, such as a causal
mask, and what would copy the keys or values only to scale, widen, repeat or transpose them. Several
kernels may each compute the same mask. The nodes that nothing reads any more are left for dead.
"""

from collections.abc import Iterator

from ..controlflow import Scan
from ..ir import Graph, Node, Require, Size, Symbol, Value
from ..ir.sizes import at_most, product, stride
from ..ops.elementwise import FUNCTIONS, Elementwise, Pointwise
from ..ops.primitive import Kind
from ..ops.updates import overwritten
from ..ops.views import Copy, base_of, readers_in
from ..simplify import remove_dead
from .groups import NODE_LIMIT, Group
from .kernels import Kernel, Task, extract
from .softmax import Attention, Read, extent

_WIDEST_HEAD = 1024  # Blocks of queries, keys and values lie on the stack.
_FEW_ROWS = 3  # Threads share out rows. Of fewer than a matmul's columns, they would get too few.
_CHEAP_FLOPS = 4


def fuse_attention(graph: Graph) -> None:
    order = {node: k for k, node in enumerate(graph.walk())}
    readers = readers_in(graph)
    written = {x for node in order for x in overwritten(node)}
    tasks: dict[str, Task] = {}
    for node, found in _find(graph, {0}):
        own = {node, *(x.node for x in found.inner if x.node)}
        if not all(own.issuperset(readers[x]) for x in found.inner):
            continue
        inlined = _Inlined(found, written).nodes
        nodes = sorted(own | inlined if len(inlined) <= NODE_LIMIT else own, key=order.__getitem__)
        task, node.inputs, sizes = extract(Group(nodes, Kind.ATTENTION), node.outputs)
        node.op = Kernel(tasks.setdefault(task.digest, task), sizes)
    if tasks:
        remove_dead(graph)


def _find(graph: Graph, guards: set[Size]) -> Iterator[tuple[Node, Attention]]:
    """`guards` are known not to be negative. Two caches may be equally long only by such checks."""
    for node in graph.nodes:
        if isinstance(node.op, Require):
            guards.add(node.op.guard)
        for body in () if isinstance(node.op, Scan) else node.bodies:
            yield from _find(body, set(guards))
        if (found := Attention.ending_in(node)) and _suits_a_kernel(found):
            gaps = (length - extent(found.key) for length in found.lengths)
            if all(guards.issuperset((gap, -gap)) for gap in gaps):
                yield node, found


def _suits_a_kernel(found: Attention) -> bool:
    """A constant operand is a weight, which a matmul packs. Its scores grow with one length."""
    widths = extent(found.depth), extent(found.channel)
    operands = found.queries, found.keys, found.values
    return (
        all(isinstance(n, int) and n <= _WIDEST_HEAD for n in widths)
        and all(x.value.data is None for x in operands)
        and not at_most(product(found.head_shape) * extent(found.query), _FEW_ROWS)
    )


class _Inlined:
    """The nodes ahead of attention that its kernel computes for itself."""

    def __init__(self, found: Attention, written: set[Value]) -> None:
        self.nodes: set[Node] = set()
        self._found, self._written = found, written
        for read in found.masks:
            self._take_mask(read)
        self._take_operand(found.queries, found.query, found.depth)
        self._take_operand(found.keys, found.key, found.depth)
        self._take_operand(found.values, found.key, found.channel)

    def _take_mask(self, read: Read) -> None:
        read, found = read.base, self._found
        node = self._cheap(read)
        full = len(self.nodes) > NODE_LIMIT
        if (
            node
            and node not in self.nodes
            and not full
            and read.varies_with(found.query, found.key)
        ):
            self.nodes.add(node)
            for operand in read.operands:
                self._take_mask(operand)

    def _take_operand(self, read: Read, *axes: Symbol) -> None:
        """Takes operators of one tensor, as long as that can be read in vectors."""
        while node := self._cheap(read := read.base):
            tensors = [x for x in read.operands if base_of(x.value).count != 1]
            if len(tensors) != 1 or 1 not in (stride(tensors[0].position, axis) for axis in axes):
                return
            self.nodes.add(node)
            (read,) = tensors

    def _cheap(self, read: Read) -> Node | None:
        """Not one that reads a tensor ahead of a write into it, which would then have to copy."""
        node = read.value.node
        if node is None or not isinstance(node.op, Pointwise | Copy) or node.op.may_fail(node):
            return None
        if isinstance(node.op, Elementwise) and FUNCTIONS[node.op.function].flops > _CHEAP_FLOPS:
            return None
        return node if self._written.isdisjoint(map(base_of, node.inputs)) else None
