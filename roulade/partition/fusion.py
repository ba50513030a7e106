"""Decides which nodes share a kernel, in time linear in their number."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import networkx as nx

from ..codegen.devices import MOST_PARAMETERS
from ..ir import Node, Shape, Size, Value
from ..ir.control import size_symbols
from ..ir.sizes import at_most, product
from ..ops.concatenation import Concat, is_padding
from ..ops.elementwise import Pointwise
from ..ops.expressions import Reduction
from ..ops.formulas import Formula
from ..ops.lookups import Gather
from ..ops.primitive import Kind, Primitive
from ..ops.views import Copy, base_of
from .groups import NODE_LIMIT, Group, kind_of

# An elementwise kernel computes a scalar for itself if LLVM can move that out of the loop, as it
# can less than a call of a C function, or if doing it for each element takes few operations in all.
_CHEAP_FLOPS, _REPEATED_FLOPS = 100, 1 << 19
_SMALL_TENSOR = 1 << 14  # Elements, which a kernel keeps between its passes.
_STORING_FLOPS = 32  # Storing an element and loading it again takes about as long as so many.
_PARAMETER_LIMIT = min(MOST_PARAMETERS.values())  # On a CPU too, whose kernels lose nothing by it.

Writes = Mapping[Node, Sequence[Value]]


def fuse(nodes: list[Node], needed: set[Value], writes: Writes) -> list[Group]:
    """Groups nodes, none of them FREE, in an order to run them. Others read `needed`.

    What reads a tensor before a node `writes` into it stays before that node.
    """
    graph = _fuse_into_producers(nodes, writes)
    _fuse_into_consumers(graph, needed)
    place = {node: k for k, node in enumerate(nodes)}
    for group in graph:
        group.nodes.sort(key=place.__getitem__)
    groups = list(nx.lexicographical_topological_sort(graph, lambda group: place[group.nodes[-1]]))
    needed = needed.union(*(_operands(group.nodes) for group in groups))
    return [part for group in groups for part in _within_limit(group, needed, writes)]


def _operands(nodes: list[Node]) -> set[Value]:
    read = {base_of(x) for node in nodes for x in node.reads()}
    own = (x for node in nodes for x in node.outputs)
    return {x for x in read.difference(own) if x.data is None or x.count != 1}


def _within_limit(group: Group, needed: set[Value], writes: Writes) -> list[Group]:
    """A group with too many parameters is cut in two, and each half is fused again."""
    nodes = group.nodes
    if len(nodes) == 1:
        return [group]
    views = (x.node for n in nodes for x in n.inputs if x.node and kind_of(x.node) is Kind.FREE)
    sizes = frozenset().union(*map(size_symbols, (*nodes, *views)))
    results = needed.intersection(x for node in nodes for x in node.outputs)
    if len(_operands(nodes)) + len(results) + len(sizes) <= _PARAMETER_LIMIT:
        return [group]
    first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    return fuse(first, results | _operands(second), writes) + fuse(second, results, writes)


def _fuse_into_producers(nodes: list[Node], writes: Writes) -> nx.DiGraph:
    """Each node joins the latest group that it reads and that can take it, or starts its own.

    Levels stand in for a search for cycles: a group may rise, but must stay below its readers.
    """
    graph, owner = nx.DiGraph(), dict[Value, Group]()
    readers = defaultdict[Value, list[Group]](list)
    uses = Counter(x for node in nodes for x in set(map(base_of, node.reads())))
    for node in nodes:
        bases = list(map(base_of, node.reads()))
        read = dict.fromkeys(owner[x] for x in bases if x in owner)
        read |= dict.fromkeys(group for x in writes.get(node, ()) for group in readers[x])
        producers = sorted(read, key=lambda group: (-group.level, group.kind is Kind.ELEMENTWISE))
        for group in producers:
            level = max((other.level + 1 for other in producers if other is not group), default=0)
            if level < group.ceiling and not _recomputes(group, node, uses) and group.take(node):
                break
        else:
            group = Group.start(node)
            level = producers[0].level + 1 if producers else 0
            graph.add_node(group)
        group.level = max(group.level, level)
        for other in producers:
            if other is not group:
                other.ceiling = min(other.ceiling, group.level)
                graph.add_edge(other, group)
        owner.update(dict.fromkeys(node.outputs, group))
        for x in bases:
            readers[x].append(group)
    return graph


def _recomputes(group: Group, node: Node, uses: Mapping[Value, int]) -> bool:
    """Whether a reduction of a whole large tensor would have its other readers compute it again.

    Each of them goes through all of it anyway, so a costly one is better stored.
    """
    if group.kind is not Kind.ELEMENTWISE or kind_of(node) is not Kind.REDUCE:
        return False
    x = base_of(node.inputs[0])
    if node.output.count != 1 or x not in group.values or at_most(x.count, _SMALL_TENSOR):
        return False
    flops = sum(n.op.flops(n) for n in group.nodes if isinstance(n.op, Primitive))
    return at_most(_STORING_FLOPS * x.count, flops * (uses[x] - 1))


def _fuse_into_consumers(graph: nx.DiGraph, needed: set[Value]) -> None:
    """An elementwise group with one reader is computed where it is read. That makes no cycle."""
    for group in reversed(list(nx.topological_sort(graph))):
        if group.kind is not Kind.ELEMENTWISE or graph.out_degree(group) != 1:
            continue
        (reader,) = graph.successors(group)
        kept = needed & group.values
        # One such kernel can write another's results too, as an optimiser does with its moments.
        writable = reader.kind is Kind.ELEMENTWISE and all(x.shape == _shape(reader) for x in kept)
        if (writable or not kept) and _worth_inlining(group, reader):
            reader.nodes += group.nodes
            reader.values |= kept
            graph.add_edges_from((source, reader) for source in list(graph.predecessors(group)))
            graph.remove_node(group)


def _shape(group: Group) -> Shape:
    return group.nodes[0].output.shape


def _worth_inlining(group: Group, reader: Group) -> bool:
    """Whether no element would be computed twice, and the reader would stay in vectors."""
    if reader.kind in (None, Kind.OPAQUE) or len(group.nodes) + len(reader.nodes) > NODE_LIMIT:
        return False
    barred = (Copy, Concat) if reader.kind is Kind.MATMUL else Copy
    if any(isinstance(node.op, barred) for node in group.nodes):
        return False
    if any(isinstance(n.op, Formula) and isinstance(n.op.tree, Reduction) for n in group.nodes):
        return False  # Its loops need the lanes along its own last axis.
    if reader.kind is Kind.REDUCE and any(map(is_padding, group.nodes + reader.nodes)):
        # Padding is a test where it is read. Windows read each element often, so that is all.
        return all(map(is_padding, group.nodes))
    # For each value, how many elements are read through each view of it.
    reads = defaultdict[Value, dict[Value, Size]](dict)
    for node in reader.nodes:
        for place, x in enumerate(node.inputs):
            if base_of(x) not in group.values:
                continue
            at_any_index = isinstance(node.op, Gather) and place == 0
            if kind_of(node) is Kind.MATMUL or at_any_index or isinstance(node.op, Formula):
                return False
            reads[base_of(x)][x] = (node.output if isinstance(node.op, Pointwise) else x).count
    if reader.kind is Kind.ELEMENTWISE and all(node.output.count == 1 for node in group.nodes):
        flops = sum(n.op.flops(n) for n in group.nodes if isinstance(n.op, Primitive))
        if at_most(flops, _CHEAP_FLOPS) or at_most(
            flops * product(_shape(reader)), _REPEATED_FLOPS
        ):
            return True
    return all(at_most(sum(counts.values()), base.count) for base, counts in reads.items())
