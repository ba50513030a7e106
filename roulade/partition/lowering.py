"""Rewrites a program so that all its computing is in `Kernel` nodes, and weighs their tasks."""

from collections import defaultdict
from collections.abc import Iterator

from .. import ops
from ..controlflow import Scan
from ..ir import Graph, Let, Loop, Node, Program, Require, Symbol, Value, building, emit
from ..ir.control import is_fence, size_symbols
from ..ir.graph import append, originating
from ..ir.indexing import any_index, flatten, is_axis
from ..ir.sizes import evaluate, symbols
from ..ops.primitive import Kind
from ..ops.updates import Update, overwritten
from ..ops.views import base_of, position
from .fusion import fuse
from .groups import Group, kind_of
from .kernels import Alias, Kernel, Task, extract, merge_specializations
from .loop_groups import LoopGroup, group_loops
from .typical import GUESSED_FROM_DATA, meeting_rules

_LAST_CACHE_BYTES = 64 << 20


def partition(*programs: Program) -> list[Task]:
    """Changes their graphs in place. Returns their tasks, in the order of their first use."""
    by_digest, tasks = dict[str, Task](), dict[Task, None]()
    groups: dict[Node, LoopGroup] = {}
    for program in programs:
        _partition(program.graph, by_digest)
        sizes = meeting_rules(program.graph, program.sizes)
        program.sizes = {symbol: sizes[symbol] for symbol in program.sizes}
        groups |= {group.stages[-1].loop: group for group in group_loops(program.graph)}
        _weigh(program.graph, sizes, 1, False, tasks, groups)
        _find_examples(program)
    merged = {task.key: task for task in merge_specializations(tasks)}
    for group in groups.values():
        for key in dict.fromkeys(task.key for task in group.runs):
            merged[key].groups.append(group)
    return list(merged.values())


def _find_examples(program: Program) -> None:
    """Gives tasks the example inputs that they read, where those have the typical sizes."""
    examples = program.examples
    for node in program.graph.walk() if examples else ():
        if isinstance(node.op, Kernel):
            task = node.op.task
            for k, (x, own) in enumerate(zip(node.inputs, task.graph.inputs, strict=True)):
                if x in examples and examples[x].size == task.typical(own.count):
                    task.examples.setdefault(k, examples[x])


def _partition(graph: Graph, tasks: dict[str, Task]) -> None:
    writes = {node: overwritten(node) for node in graph.nodes}
    _give_memory(graph)
    for node in graph.nodes:
        for body in () if isinstance(node.op, Scan) else node.bodies:
            _partition(body, tasks)
    nodes = [node for node in graph.nodes if kind_of(node) is not Kind.FREE]
    readers = defaultdict[Value, list[Node | None]](list, {x: [None] for x in graph.outputs})
    for node in nodes:
        for x in node.reads():
            readers[base_of(x)].append(node)

    def read_outside(nodes: list[Node]) -> list[Value]:
        own = set(nodes)
        return [x for node in nodes for x in node.outputs if not own.issuperset(readers[x])]

    graph.nodes = []
    for stretch in _between_fences(nodes):
        for group in fuse(stretch, set(read_outside(stretch)), writes):
            if isinstance(group.nodes[0].op, Scan):
                group.kind = Kind.SCAN
            if group.kind is None:
                graph.nodes += group.nodes
            elif outputs := read_outside(group.nodes):
                graph.nodes.append(_call(group, outputs, tasks))


def _give_memory(graph: Graph) -> None:
    """A loop, a branch and a graph's caller take addresses, which a view does not have."""

    def addressable(x: Value) -> Value:
        if x.node is None or kind_of(x.node) is not Kind.FREE:
            return x
        base, index = base_of(x), any_index(x.shape)
        offset = position(x, index) - flatten(index, x.shape)
        dense = not any(map(is_axis, symbols(offset)))
        if 0 in x.shape or (dense and (base.node is None or kind_of(base.node) is not Kind.FREE)):
            return emit(Alias(x.shape, 0 if 0 in x.shape else offset), [base])[0]
        with originating(x.node.origin):
            return ops.copy(x)

    nodes, graph.nodes = graph.nodes, []
    with building(graph):
        for node in nodes:
            if kind_of(node) is None and not isinstance(node.op, Scan):
                node.inputs = [addressable(x) for x in node.inputs]
            elif isinstance(node.op, Update):  # A new layout may have made a view of its tensor.
                node.inputs[0] = addressable(node.inputs[0])
            append(node)
        graph.outputs = [addressable(x) for x in graph.outputs]


def _between_fences(nodes: list[Node]) -> Iterator[list[Node]]:
    """Stretches within which nodes may be reordered. Checks come first, where they can."""
    defined = {symbol for node in nodes for symbol in node.op.defines()}
    stretches: list[list[Node]] = [[], []]
    for node in nodes:
        if isinstance(node.op, Require) and defined.isdisjoint(size_symbols(node)):
            stretches[0].append(node)
        elif is_fence(node):
            stretches += [[node], []]
        else:
            stretches[-1].append(node)
    return filter(None, stretches)


def _call(group: Group, outputs: list[Value], tasks: dict[str, Task]) -> Node:
    task, operands, sizes = extract(group, outputs)
    # The origin shows in errors, so it is that of a node that can fail, if there is one.
    origin = (task.fallible or (group.nodes[0] if task.kind is Kind.SCAN else task.anchor)).origin
    node = Node(Kernel(tasks.setdefault(task.digest, task), sizes), operands, [], outputs, origin)
    for x in outputs:
        x.node = node
    return node


def _weigh(
    graph: Graph,
    sizes: dict[Symbol, int],
    runs: int,
    looped: bool,
    tasks: dict[Task, None],
    groups: dict[Node, LoopGroup],  # By their last loops.
) -> None:
    weights = {
        node.inputs[node.op.task.packed]
        for node in graph.walk()
        if isinstance(node.op, Kernel) and node.op.task.packed is not None
    }
    cold = sum(x.data.nbytes for x in weights if x.data is not None) > _LAST_CACHE_BYTES
    for node in graph.nodes:
        if isinstance(node.op, Let):
            sizes.update(dict.fromkeys(node.op.defines(), node.op.typical))
        if group := groups.get(node):
            group.weight, group.sizes = runs, {x: sizes[x] for x in group.symbols}
        if isinstance(node.op, Kernel):
            task = node.op.task
            if task not in tasks:
                tasks[task] = None
                typical = (evaluate(size, sizes) for size in node.op.arguments)
                task.sizes = dict(zip(task.symbols, typical, strict=True))
                task.constants = {k: x for k, x in enumerate(node.inputs) if x.data is not None}
            task.weight += runs
            task.looped |= looped
            task.cold |= cold
        trips, wanted = 1, []
        if isinstance(node.op, Loop):
            trips = GUESSED_FROM_DATA if node.op.trips is None else evaluate(node.op.trips, sizes)
            if trips < 1 and node.op.trips is not None:
                trips, wanted = 0, [node.op.trips - 1, node.op.trips - 2]
            trips = min(trips, GUESSED_FROM_DATA) if node.op.conditional else trips
            if node.op.index:  # The middle trip has a whole chunk, and half of what grows.
                sizes[node.op.index] = max(trips - 1, 0) // 2
        for body in node.bodies:
            own = meeting_rules(body, sizes, wanted)
            _weigh(body, own, runs * trips, looped or isinstance(node.op, Loop), tasks, groups)
