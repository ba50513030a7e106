"""What else reads a tensor that is written to.

A view is read where it is used, which may be after a write that comes later than the view itself.
A small one is copied beforehand, which costs no more than reading it. A large one keeps the old
tensor alive, and copying that costs about as much as its reader does.
"""

from collections import defaultdict
from collections.abc import Iterable

from .. import ops
from ..ir import Graph, Loop, Node, Size, Value, building, emit, originating
from ..ir.control import size_symbols
from ..ir.graph import append
from ..ir.rewrite import rewrite
from ..ir.sizes import at_most
from ..ops.concatenation import Concat
from ..ops.updates import overwritten
from ..ops.views import View, base_of


def is_small(count: Size, whole: Value) -> bool:
    """Whether so many elements may be no more than half of a tensor."""
    return count != whole.count and not at_most(whole.count + 1, 2 * count)


def last_readers(graph: Graph, writable: Iterable[Value]) -> dict[Node, set[Value]]:
    """For each node, the tensors that it may write into: nothing reads much of them after it.

    `writable` are those from outside. Concatenations do not count as readers, since one that writes
    a changed part back reads all the rest of the old tensor only in name.
    """
    own = {*writable, *(x for node in graph.nodes for x in node.outputs)}
    needed, found = _read_at_large(graph.outputs), dict[Node, set[Value]]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, View):
            continue
        reads = node.reads()
        found[node] = {x for x in map(base_of, reads) if x in own and x not in needed}
        for body in node.bodies:
            loop = node.op if isinstance(node.op, Loop) else None
            found |= last_readers(body, body.inputs[: loop.carried] if loop else found[node])
        if not isinstance(node.op, Concat):
            needed |= _read_at_large(reads)
    return found


def _read_at_large(values: Iterable[Value]) -> set[Value]:
    return {base_of(x) for x in values if not is_small(x.count, base_of(x))}


def read_before_writes(graph: Graph) -> None:
    """Copies small views of a tensor ahead of a write to it. Copies that nothing reads are dead."""
    views = defaultdict[Value, list[Value]](list)
    for x in dict.fromkeys([*graph.captures(), *(y for node in graph.nodes for y in node.outputs)]):
        if isinstance(x.op, View) and is_small(x.count, base_of(x)):
            views[base_of(x)].append(x)
    defined = {symbol for node in graph.nodes for symbol in node.op.defines()}
    nodes, graph.nodes, copies = graph.nodes, [], dict[Value, Value]()
    ahead = set(nodes)
    with building(graph):
        for node in nodes:
            written = overwritten(node)
            for x in (x for base in written for x in views.pop(base, ())):
                assert x.node
                # A view with a size from data may rely on a check that has yet to come.
                if x.node not in ahead or defined.isdisjoint(size_symbols(x.node)):
                    with originating(x.node.origin):
                        copies[x] = ops.copy(emit(x.node.op, x.node.inputs)[0])
            ahead.remove(node)
            node.inputs = [copies.get(x, x) for x in node.inputs]
            for body in node.bodies:
                # A branch that writes makes its own copies, and only if it is taken.
                if stale := {x: y for x, y in copies.items() if base_of(x) not in written}:
                    rewrite(body, lambda _: None, stale)
                read_before_writes(body)
            append(node)
    graph.outputs = [copies.get(x, x) for x in graph.outputs]
