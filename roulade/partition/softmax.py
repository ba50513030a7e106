"""Recognises attention: a matmul, a softmax of its rows, and a matmul over those rows.

The search starts at one term of the last matmul, for some query and some key, and follows that
element's index back through every view. So it is all one how a model orders or merges its axes.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import Index, Node, Shape, Size, Symbol, Value
from ..ir.indexing import broadcast_index
from ..ir.sizes import recombine, substitute, symbols
from ..ops.contraction import Contract
from ..ops.elementwise import Cast, Pointwise
from ..ops.reductions import Reduce
from ..ops.terms import is_float
from ..ops.views import Copy, base_of, position, source_of

_REACH = 32  # The most operators in a row between the two matmuls.
_MOST_GAIN = 1e9


class Read(NamedTuple):
    """An element of a value, for any query, key and channel."""

    value: Value
    at: Index

    @property
    def base(self) -> "Read":
        return Read(base_of(self.value), source_of(self.value, self.at))

    @property
    def position(self) -> Size:
        return position(self.value, self.at)

    @property
    def operands(self) -> list["Read"]:
        """Of an elementwise operator's result."""
        assert self.value.node
        return [Read(x, broadcast_index(self.at, x.shape)) for x in self.value.node.inputs]

    def varies_with(self, *axes: Symbol) -> bool:
        return symbols(self.position).issuperset(axes)

    def index_for(self, values: dict[Symbol, Size]) -> Index:
        return tuple(recombine(substitute(i, values)) for i in self.at)


class _Declined(Exception):
    pass


@dataclass
class Attention:
    """`result[query, channel]` is the sum over `key` of `weights * values`, for each of `heads`.

    `scores` are the sum over `depth` of `queries * keys`. `logits` are elementwise in them,
    `powers` are `exp(logits - top)`, and `weights` are `powers / total` times anything else.
    """

    heads: list[Symbol]  # All the other axes: of the batch too.
    query: Symbol
    key: Symbol
    channel: Symbol
    result: Read
    weights: Read
    values: Read
    depth: Symbol = field(init=False)
    queries: Read = field(init=False)
    keys: Read = field(init=False)
    scores: Value = field(init=False)
    logits: Value = field(init=False)
    top: Value = field(init=False)
    powers: Value = field(init=False)
    total: Value = field(init=False)
    # All that follows from the scores, in the order of computing, and what else those nodes read.
    inner: dict[Value, Index] = field(default_factory=dict)
    masks: list[Read] = field(default_factory=list)
    _outer: set[Value] = field(default_factory=set)

    @classmethod
    def ending_in(cls, node: Node) -> "Attention | None":
        if type(node.op) is not Contract or not is_float(node.output.dtype):
            return None
        batch, rows, keys, _ = node.op.extents(node)
        if len(keys) != 1:
            return None
        axes = [_axis(f"axis{k}", n) for k, n in enumerate(node.output.shape)]
        # Without rows there is one query, and it has no axis.
        row, column = axes[-2] if rows else _axis("row", 1), axes[-1]
        key, result = _axis("key", keys[0]), Read(node.output, tuple(map(_index, axes)))
        left, right = _factors(result, len(batch), key)
        heads = [axis for axis in axes if axis not in (row, column)]
        for found in (
            cls(heads, row, key, column, result, left, right),
            cls(heads, column, key, row, result, right, left),
        ):
            try:
                if found._follow(found.weights, _REACH) and found._is_softmax():
                    return found
            except _Declined:
                pass
        return None

    @property
    def head_shape(self) -> Shape:
        return tuple(map(extent, self.heads))

    @property
    def lengths(self) -> list[Size]:
        """Of the softmax's rows. This is attention only where they are the number of keys."""
        return [x.node.inputs[0].shape[-1] for x in (self.top, self.total) if x.node]

    def may_hide_keys(self) -> bool:
        """Whether masks alone can show that a key has no weight, given scores of a moderate size.

        So they can if a logit moves by a bounded multiple of its score, and no later factor is NaN.
        """
        order, gain = list(self.inner), 1.0
        first, last = order.index(self.scores) + 1, order.index(self.logits) + 1
        for x in order[first:last]:
            operands = _operands(x)
            factor = _number(operands[-1]) or (_name(x) == "mul" and _number(operands[0]))
            if sum(y in self.inner for y in operands) > 1:
                return False
            if _name(x) in ("mul", "div") and factor:
                gain *= max(1, abs(factor if _name(x) == "mul" else 1 / factor))
            elif _name(x) not in ("add", "sub", "where", "tanh", "copy"):
                return False
        later = (y for x in order[last:] for y in _operands(x) if y not in self.inner)
        return (
            gain <= _MOST_GAIN
            and all(y.dtype == "bool" or _number(y) is not None for y in later)
            and any(read.varies_with(self.key) for read in self.masks)
        )

    def _follow(self, read: Read, reach: int) -> bool:
        """Whether an element follows from the scores. If so, it is entered in `inner`."""
        x, index = read = read.base
        if x in self.inner:
            if self.inner[x] != index:
                raise _Declined  # It needs another query's or key's score.
            return True
        if x.node is None or x in self._outer or not reach:
            return False
        if type(x.op) is Contract:
            follows = self._take_scores(read, x.node, x.op)
        elif isinstance(x.op, Reduce):
            (row,) = x.node.inputs
            element = Read(row, (*index[:-1], self.key.size))
            follows = x.op.depth == 1 and self._follow(element, reach - 1)
        elif isinstance(x.op, Pointwise | Copy):
            others = [other for other in read.operands if not self._follow(other, reach - 1)]
            follows = len(others) < len(x.node.inputs)
            self.masks += others if follows else []
        else:
            follows = False
        if follows:
            self.inner[x] = index
        else:
            self._outer.add(x)
        return follows

    def _take_scores(self, read: Read, node: Node, op: Contract) -> bool:
        """Of two matmuls that would do, the later is a bias, such as that of relative positions."""
        _, _, depth, _ = op.extents(node)
        if self.inner or len(depth) != 1 or read.value.dtype != self.result.value.dtype:
            return False
        self.depth = _axis("depth", depth[0])
        left, right = _factors(read, op.batch, self.depth)
        self.queries, self.keys = (right, left) if left.varies_with(self.key) else (left, right)
        self.scores = read.value
        apart = not (self.queries.varies_with(self.key) or self.keys.varies_with(self.query))
        return apart and self.keys.varies_with(self.key)

    def _is_softmax(self) -> bool:
        reductions = [x for x in self.inner if isinstance(x.op, Reduce)]
        if [_name(x) for x in reductions] != ["max", "sum"]:
            return False
        self.top, self.total = reductions
        (self.logits,), (self.powers,) = map(_operands, reductions)
        if _name(self.powers) != "exp" or self.total.dtype != self.scores.dtype:
            return False
        (shifted,) = _operands(self.powers)
        if _name(shifted) != "sub" or _operands(shifted) != [self.logits, self.top]:
            return False
        return self._degrees(base_of(self.weights.value)) == (1, -1)

    def _degrees(self, x: Value) -> tuple[int, int]:
        """`a` and `b`, where `x` is a multiple of `powers ** a * total ** b` in a healthy row."""
        if x in (self.powers, self.total) or x not in self.inner:
            return int(x is self.powers), int(x is self.total)
        operands = _operands(x)
        if isinstance(x.op, Copy) or (isinstance(x.op, Cast) and is_float(x.dtype)):
            return self._degrees(operands[0])
        if _name(x) in ("mul", "div"):
            (a, b), (c, d) = map(self._degrees, operands)
            return (a + c, b + d) if _name(x) == "mul" else (a - c, b - d)
        if _name(x) == "where":
            condition, yes, no = operands
            if self._is_guard(condition) or (condition not in self.inner and _number(yes) == 0):
                return self._degrees(no)
            if condition not in self.inner and _number(no) == 0:
                return self._degrees(yes)
        raise _Declined

    def _is_guard(self, x: Value) -> bool:
        """Whether it tests for a NaN or an infinity, which a healthy row does not have."""
        negated = _name(x) == "not"
        test = _operands(x)[0] if negated else x
        if _name(test) != "equal" or test not in self.inner:
            return False
        a, b = _operands(test)
        if a is not self.top:
            self._degrees(a)
        return a is b if negated else _number(b) in (math.inf, -math.inf)


def extent(axis: Symbol) -> Size:
    assert axis.high is not None
    return axis.high + 1


def _axis(name: str, count: Size) -> Symbol:
    return Symbol(f"attention.{name}", 0, count - 1)


def _index(axis: Symbol) -> Size:
    return 0 if axis.high == 0 else axis.size


def _factors(read: Read, batch: int, k: Symbol) -> tuple[Read, Read]:
    """The two factors of one term of an element of a matmul."""
    assert read.value.node
    (a, b), index = read.value.node.inputs, read.at
    return Read(a, (*index[:-1], _index(k))), Read(b, (*index[:batch], _index(k), index[-1]))


def _name(x: Value) -> str | None:
    return x.op.name if x.op else None


def _operands(x: Value) -> list[Value]:
    return [base_of(operand) for operand in x.node.inputs] if x.node else []


def _number(x: Value) -> float | None:
    return x.data.item() if x.data is not None and x.count == 1 else None
