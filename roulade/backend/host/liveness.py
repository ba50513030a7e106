"""Decides which results take over the memory of an operand: the one analysis behind all writes.

A result is tied to an operand if it is that operand with a part changed or appended, and nothing
reads the operand afterwards. Ties form chains, and each chain lives in the memory of its root.
A chain goes through a branch that hands the tensor on, and round a loop that carries it.

Dropping a tie is always safe, since the node then starts with a copy. So a body is analysed as if
it could overwrite whatever it is given, and the ties that do not lead back out are dropped after.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ...ir import Graph, If, Loop, Node, Value
from ...ir.control import Append
from ...ir.sizes import at_most
from ...ops.updates import Update
from ...partition import Kernel
from ...partition.loop_groups import unaliased

_SMALL = 1 << 12  # Bytes. Copying fewer costs less than a second place to compute them in.


def operand_of(node: Node, parameter: Value) -> Value:
    """What a call site passes for an input of its task."""
    assert isinstance(node.op, Kernel)
    return node.inputs[node.op.task.graph.inputs.index(parameter)]


def updated(node: Node) -> Value | None:
    """The operand that the node changes a part of, if it is that kind of node."""
    if isinstance(node.op, Kernel) and isinstance(node.op.task.anchor.op, Update):
        return operand_of(node, node.op.task.anchor.inputs[0])
    return node.inputs[0] if isinstance(node.op, Append) else None


class Liveness:
    """`lasting` pairs each input that outlasts a call with the output that replaces it."""

    def __init__(self, graph: Graph, lasting: Sequence[tuple[Value, Value]]) -> None:
        self.ties: dict[Value, Value] = {}
        self._analyse(graph, {x for x, _ in lasting})
        self._untie(graph, (x for x, after in lasting if not self.leads(x, after)))
        self._roots: dict[Value, Value] = {}
        self.growing = {self.root(y) for y, x in self.ties.items() if y.nbytes != x.nbytes}

    def root(self, x: Value) -> Value:
        """The value in whose memory `x` lies."""
        chain = [unaliased(x)]
        while chain[-1] in self.ties and chain[-1] not in self._roots:
            chain.append(self.ties[chain[-1]])
        root = self._roots.get(chain[-1], chain[-1])
        self._roots.update(dict.fromkeys(chain, root))
        return root

    def leads(self, x: Value, after: Value) -> bool:
        """Whether `after` is all of `x`, in its memory, after any number of writes."""
        return any(link is x for link in self._chain(after))

    def _chain(self, x: Value) -> Iterable[Value]:
        link = _whole(x)
        while link is not None:
            yield link
            link = self.ties.get(link)

    def _analyse(self, graph: Graph, writable: set[Value]) -> None:
        """`writable` are the values from outside that the graph may overwrite."""
        reads = {node: Counter(map(unaliased, node.reads())) for node in graph.nodes}
        last: dict[Value, Node | None] = {x: node for node in graph.nodes for x in reads[node]}
        last.update(dict.fromkeys(map(unaliased, graph.outputs)))
        writable = writable | {x for node in graph.nodes for x in node.outputs}
        for node in graph.nodes:
            dying = {x: n for x, n in reads[node].items() if x in writable and last[x] is node}
            if isinstance(node.op, Loop):
                self._loop(node, node.op, {x for x, n in dying.items() if n == 1})
            elif isinstance(node.op, If):
                self._branch(node, set(dying))
            elif (x := updated(node)) is not None and _whole(x) in dying and _only_updates(node):
                self.ties[node.output] = unaliased(x)

    def _loop(self, node: Node, loop: Loop, dying: set[Value]) -> None:
        """A carried value that each trip hands on in its own memory lives in the loop's result.

        That result takes over the first value's memory, if that is `dying` and read only once.
        """
        (body,) = node.bodies
        carried = body.inputs[: loop.carried]
        self._analyse(body, set(carried))
        kept = {}
        for x, after, first, last in zip(
            carried, body.outputs, node.inputs, node.outputs, strict=False
        ):
            takes = _whole(first) in dying
            written = unaliased(after) is not x
            if self.leads(x, after) and (written or (takes and _worth_passing(first))):
                kept[x] = last
                self.ties |= {last: unaliased(first)} if takes else {}
        self._untie(body, (x for x in carried if x not in kept))
        self.ties |= kept

    def _branch(self, node: Node, dying: set[Value]) -> None:
        """A branch that does not hand the tensor on overwrites all of it, at its end."""
        for body in node.bodies:
            self._analyse(body, dying)
        results = list(zip(*(body.outputs for body in node.bodies), strict=True))
        places: dict[Value, int] = {}
        for k, sides in enumerate(results):
            for x in (link for side in sides for link in self._chain(side) if link in dying):
                written = any(unaliased(y) is not x and self.leads(x, y) for y in sides)
                if k not in places.values() and (written or _worth_passing(x)):
                    places.setdefault(x, k)

        def sound(x: Value) -> bool:  # What overwrites it must not be about to be overwritten.
            return all(self.leads(x, y) or unaliased(y) not in places for y in results[places[x]])

        places = {x: k for x, k in places.items() if sound(x)}
        for body in node.bodies:
            handed = {x for x, k in places.items() if self.leads(x, body.outputs[k])}
            self._untie(body, dying - handed)
        self.ties |= {node.outputs[k]: x for x, k in places.items()}

    def _untie(self, graph: Graph, values: Iterable[Value]) -> None:
        """Nothing in the graph may overwrite these after all."""
        values = set(values)
        for result in (y for node in graph.walk() for y in node.outputs):
            if self.ties.get(result) in values:
                del self.ties[result]


def last_uses(graph: Graph, root: Callable[[Value], Value]) -> dict[Value, Node | None]:
    """For each root, the last node that touches its memory, or None if it leaves the graph."""
    uses: dict[Value, Node | None] = {
        root(x): node for node in graph.nodes for x in node.reads() + node.outputs
    }
    return uses | dict.fromkeys(map(root, graph.outputs))


def _whole(x: Value) -> Value | None:
    """The value that `x` shows, unless it shows only a part."""
    base = unaliased(x)
    return base if base.count == x.count else None


def _only_updates(node: Node) -> bool:
    """Whether a kernel has no other use for the operand that it updates."""
    if not isinstance(node.op, Kernel):
        return True
    target = node.op.task.anchor.inputs[0]
    return sum(inner.inputs.count(target) for inner in node.op.task.graph.nodes) == 1


def _worth_passing(x: Value) -> bool:
    """Whether a tie pays where nothing is written: it spares state and carried values a copy."""
    return not at_most(x.nbytes, _SMALL) and not isinstance(unaliased(x).op, Kernel)
