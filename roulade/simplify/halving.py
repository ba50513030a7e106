"""Stores a weight in float16 where that loses nothing, and reading it is what takes the time.

Many published float32 checkpoints were trained or released in float16. A matmul of a few rows waits
for memory, so half the bytes are about half the time. It still multiplies and sums in float32.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

import numpy as np

from .. import ops
from ..codegen import Target
from ..ir import Node, Program, Symbol, Value, emit
from ..ir.rewrite import rewrite
from ..ir.sizes import evaluate, product, symbols
from ..ops.contraction import Contract
from ..ops.lookups import Gather
from ..ops.patterns import pattern_of

_FEW_ROWS = 4
_LARGE = 1 << 16  # Elements.
_SAMPLE = 64  # Elements, which tell of most weights that they do not fit.

# Several levels of one library take the same float16 constant, and the others widen it again.
HALVES = WeakKeyDictionary[Value, Value]()


def halve_exact_weights(programs: Iterable[Program], target: Target) -> None:
    """A weight that anything else reads stays as it is, so that none is stored twice."""
    if target.features.isdisjoint(("f16c", "neon")):  # These widen a vector in one instruction.
        return
    programs, uses = list(programs), defaultdict[Value, set[str]](set)
    for program in programs:
        for node in program.graph.walk():
            for place, x in enumerate(node.inputs):
                uses[x].add(_use(node, place, program.sizes))
            for x in (x for body in node.bodies for x in body.outputs):
                uses[x].add("other")
        for x in program.graph.outputs:
            uses[x].add("other")
    weights = [x for x in uses if uses[x] - {"table"} == {"weight"} and _fits(x)]
    # A table may be a weight transposed. The two are stored once if their types agree.
    shapes = {x.shape[::-1] for x in weights}
    tables = [x for x in uses if uses[x] == {"table"} and x.shape in shapes and _fits(x)]
    for x in (x for x in weights + tables if x not in HALVES):
        HALVES[x] = ops.constant(x.data, "float16", x.names)
    halved = {x: HALVES[x] for x in weights + tables}

    def rule(node: Node) -> list[Value] | None:
        if halved.keys().isdisjoint(node.inputs):
            return None
        (result,) = emit(node.op, [halved.get(x, x) for x in node.inputs])
        return [ops.cast(result, "float32")]

    for program in programs if halved else ():
        rewrite(program.graph, rule)


def _use(node: Node, place: int, sizes: Mapping[Symbol, int]) -> str:
    if isinstance(node.op, Gather) and place == 0:
        return "table"
    if isinstance(node.op, Contract) and place == 1 and node.output.dtype == "float32":
        rows = product(node.op.extents(node)[1])
        if symbols(rows) <= sizes.keys() and evaluate(rows, sizes) <= _FEW_ROWS:
            return "weight"
    return "other"


def _fits(x: Value) -> bool:
    if x.data is None or x.dtype != "float32" or x.data.size < _LARGE:
        return False
    with np.errstate(over="ignore"):
        parts = x.data.flat[:_SAMPLE], x.data
        return all(np.array_equal(a.astype("float16"), a) for a in parts) and not pattern_of(x)
