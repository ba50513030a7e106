"""A kernel's graph in canonical forms, which are lists of numbers and words that JSON can hold.

No form has the name of a Python class, a field or a symbol, or anything that `repr` prints. So code
can be renamed and the printer can change, and the keys of stored records stay what they were.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from ..controlflow import Scan
from ..ir import Expr, Graph, Node, Op, Size, Symbol, Value
from ..ir.indexing import any_index, is_axis
from ..ir.sizes import Atom, Binary, symbols, terms
from ..ops.bits import BitCast, FromBfloat16
from ..ops.concatenation import Concat
from ..ops.contraction import Contract
from ..ops.custom import Scheduled
from ..ops.elementwise import Cast, Elementwise, Iota
from ..ops.formulas import Formula
from ..ops.lookups import Bounded, Gather, Scatter
from ..ops.ordering import ArgSelect, ArgSort, Compact
from ..ops.quantized import BlockMatmul, IntegerMatmul
from ..ops.reductions import Reduce
from ..ops.updates import Update
from ..ops.views import Copy, View, base_of, position

# Every primitive needs a word of its own, which never changes.
TAGS: dict[type[Op], str] = {
    ArgSelect: "argselect",
    ArgSort: "argsort",
    BitCast: "bitcast",
    BlockMatmul: "block_matmul",
    Bounded: "bounded",
    Cast: "cast",
    Compact: "compact",
    Concat: "concat",
    Contract: "matmul",
    Copy: "copy",
    Elementwise: "elementwise",
    Formula: "formula",
    FromBfloat16: "from_bfloat16",
    Gather: "gather",
    IntegerMatmul: "integer_matmul",
    Iota: "iota",
    Reduce: "reduce",
    Scan: "scan",
    Scatter: "scatter",
    Scheduled: "scheduled",
    Update: "update",
    View: "view",
}


def exact_form(graph: Graph) -> list[Any]:
    """All of the graph but its names."""
    defined = (x for node in graph.walk() for x in _defined_by(node))
    numbers = {x: k for k, x in enumerate([*graph.inputs, *defined])}

    def operand(x: Value) -> Any:
        return numbers[x] if x.data is None else [x.type, x.data.tobytes().hex()]

    nodes = [_node_form(node, attributes_of(node.op), operand) for node in graph.walk()]
    return [[x.type for x in graph.inputs], nodes, [numbers[x] for x in graph.outputs]]


def task_form(graph: Graph) -> list[Any]:
    """What decides how a schedule fares: not the values of scalars, or where operands start.

    A view is no node here. Each read says at which positions it finds its elements, so it is all
    one whether they are a whole tensor or a part of a larger one.
    """
    computing = [node for node in graph.walk() if not isinstance(node.op, View)]
    values = (x for n in computing for x in (*map(base_of, n.inputs), *_defined_by(n)))
    numbers = {x: k for k, x in enumerate(dict.fromkeys(x for x in values if x.data is None))}

    def read(x: Value) -> Any:
        base, at = base_of(x), position(x, any_index(x.shape))
        if base.data is not None:
            return [x.type]
        number = numbers.setdefault(base, len(numbers))
        return [x.type, number, _from_its_start(at) if base in graph.inputs else at]

    nodes = [_node_form(node, _without_values(node.op), read) for node in computing]
    return [nodes, [numbers[x] for x in graph.outputs]]


def _defined_by(node: Node) -> list[Value]:
    return [*node.outputs, *(x for body in node.bodies for x in body.inputs)]


def _node_form(node: Node, attributes: list[Any], read: Callable[[Value], Any]) -> list[Any]:
    """The nodes of its bodies follow it in the list. It says how many of them compute."""
    bodies = (
        [sum(not isinstance(n.op, View) for n in body.nodes), *map(read, body.outputs)]
        for body in node.bodies
    )
    types = (x.type for x in node.outputs)
    return [TAGS[type(node.op)], attributes, [*map(read, node.inputs)], *types, *bodies]


def symbols_in(form: Any) -> Iterator[Symbol]:
    """In the order of their appearance."""
    if isinstance(form, Expr):
        yield from sorted(form.symbols, key=str)
    elif isinstance(form, list | tuple):
        for part in form:
            yield from symbols_in(part)


def digest_of(form: Any, sizes: Sequence[Symbol]) -> str:
    """`sizes` are the kernel's symbols. Any other is an index, and its name is its number."""

    def polynomial(size: Size) -> Any:
        if not isinstance(size, Expr):
            return int(size)
        parts = ([factor, *_ordered(map(atom, atoms))] for atoms, factor in size.terms.items())
        return {"sum": _ordered(parts)}

    def atom(x: Atom) -> Any:
        if isinstance(x, Binary):
            both = [polynomial(x.a), polynomial(x.b)]
            return [x.operator, *(_ordered(both) if x.operator in ("min", "max") else both)]
        assert isinstance(x, Symbol)
        return sizes.index(x) if x in sizes else x.name

    text = json.dumps([[symbol.low for symbol in sizes], form], default=polynomial)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def attributes_of(op: Op) -> list[Any]:
    if isinstance(op, Formula):
        return [op.shape, op.tree.plain]
    if isinstance(op, Scan):
        return [op.trips, op.carried, op.reverse, op.index and op.index.name, op.axis]
    return [getattr(op, field.name) for field in fields(op) if field.compare]


def _without_values(op: Op) -> list[Any]:
    if isinstance(op, Iota):
        return [op.count]
    if isinstance(op, Update):
        return [op.combine, op.strides]
    if isinstance(op, Formula):
        return [op.shape, _without_literals(op.tree.plain)]
    return attributes_of(op)


def _without_literals(tree: tuple[Any, ...]) -> tuple[Any, ...]:
    if tree[0] == "literal":
        return tree[:2]
    return tuple(_without_literals(part) if isinstance(part, tuple) else part for part in tree)


def _from_its_start(at: Size) -> Size:
    """The terms of a position that vary with the index."""
    parts = (Expr({atoms: factor}) for atoms, factor in terms(at).items() if atoms)
    return sum(part for part in parts if any(map(is_axis, symbols(part))))


def _ordered(parts: Any) -> list[Any]:
    return sorted(parts, key=json.dumps)
