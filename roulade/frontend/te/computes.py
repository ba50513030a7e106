"""One `te.compute` as nodes: views, elementwise, a reduction, a matmul, or one `Formula`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ... import ops
from ...errors import UnsupportedError
from ...ir import Index, Shape, Size, Symbol, Value, emit
from ...ir import sizes as sz
from ...ir.indexing import any_index, is_axis, strides
from ...ops.bits import bit_cast
from ...ops.elementwise import ON_VALUES
from ...ops.expressions import (
    Apply,
    Choice,
    Expression,
    Holds,
    Integer,
    Literal,
    Load,
    Reduction,
    Sized,
    Total,
    Tree,
    axis,
    may_trap,
    sizes_in,
)
from ...ops.formulas import Formula
from ...ops.reductions import REDUCTIONS, identity
from ...ops.views import base_of, position

NODE_LIMIT = 50_000  # Of one expression, with what it shares written out.
DEPTH_LIMIT = 250  # Of one that becomes a `Formula`. A guard counts as 4.

_ON_BOOLS = {"or": "max", "and": "min"}
_FUNCTIONS = {"floordiv": ops.floor_divide, "floormod": ops.remainder}


class Irregular(Exception):
    """Views cannot express the expression."""


def compute(
    shape: Shape, tree: Expression, operands: Sequence[Value], names: Sequence[str], repeated: bool
) -> Value:
    """`names` are the operands', for errors. `repeated` is whether this is one of many steps."""
    if any(count > NODE_LIMIT for count, _ in enumerate(tree.walk())):
        raise UnsupportedError(f"its expression has more than {NODE_LIMIT:,} operations")
    if 0 in shape:
        return ops.full(shape, 0, tree.dtype)
    box = Box(operands, names, (0,) * len(shape), shape)
    try:
        result = _reduction(box, tree, repeated) if isinstance(tree, Reduction) else box.value(tree)
        return ops.broadcast_to(result, shape)
    except (Irregular, RecursionError):
        return _formula(shape, tree, operands)


@dataclass(frozen=True)
class Box:
    """A range of each index. A value over it has extent 1 along the axes that it ignores."""

    operands: Sequence[Value]
    names: Sequence[str]
    starts: Index
    shape: Shape
    guarded: bool = False  # Whether only some of the elements computed here are used.

    @cached_property
    def indices(self) -> dict[Symbol, Size]:
        return self._indices(any_index(self.shape))

    def value(self, tree: Expression) -> Value:
        if isinstance(tree, Load):
            return self.load(tree)
        if isinstance(tree, Choice):
            return self._pieces(tree)
        if isinstance(tree, Literal):
            return self._ranked(ops.constant(tree.number, tree.dtype))
        if isinstance(tree, Sized):
            number = self._integers(tree.size)
            return ops.cast(number, tree.dtype) if isinstance(tree, Integer) else number >= 0
        if not isinstance(tree, Apply) or (self.guarded and may_trap(tree)):
            raise Irregular
        name, values = tree.function, [self.value(operand) for operand in tree.operands]
        if name in ("cast", "bits"):
            return (ops.cast if name == "cast" else bit_cast)(values[0], tree.dtype)
        function: Any = ops.power if name == "pow" else _FUNCTIONS.get(name)
        return (function or partial(ops.apply, name))(*values)

    def load(self, tree: Load) -> Value:
        index = [entry.size for entry in tree.index if isinstance(entry, Integer)]
        if len(index) < len(tree.index):
            raise Irregular
        place, x = tree.place, self.operands[tree.place]
        for k, (i, extent) in enumerate(zip(index, x.shape, strict=True)):
            self._keep_inside(sz.substitute(i, self.indices), extent, place, k)
        used = sz.symbols(*index)
        shape = [n if axis(k) in used else 1 for k, n in enumerate(self.shape)]
        return ops.view(x, shape, lambda *at: (sz.substitute(i, self._indices(at)) for i in index))

    def _indices(self, index: Index) -> dict[Symbol, Size]:
        return {axis(k): self.starts[k] + i for k, i in enumerate(index)}

    def _ranked(self, scalar: Value) -> Value:
        return ops.reshape(scalar, (1,) * len(self.shape))

    def _keep_inside(self, i: Size, extent: Size, place: int, number: int) -> None:
        if sz.at_most(0, i) and sz.at_most(i + 1, extent):
            return
        affine, surely = strides(i, self.shape), all(sz.at_most(1, n) for n in self.shape)
        if self.guarded or not surely or not affine:
            raise Irregular
        low = high = affine[0]
        for step, count in zip(affine[1], self.shape, strict=True):
            low += sz.minimum(step, 0) * (count - 1)
            high += sz.maximum(step, 0) * (count - 1)
        message = (
            f"axis {number} of {self.names[place]} has {extent} elements, "
            f"but is read from {low} to {high}"
        )
        ops.require(0, low, message)
        ops.require(high + 1, extent, message)

    def _integers(self, size: Size) -> Value:
        numbers = {axis(k): k for k in range(len(self.shape))}

        def leaf(x: int | Symbol) -> Value:
            if isinstance(x, int) or x not in numbers:
                return self._ranked(ops.as_value(x if isinstance(x, int) else x.size, "int64"))
            k = numbers[x]
            shape = (n if a == k else 1 for a, n in enumerate(self.shape))
            return ops.reshape(ops.arange(self.shape[k], self.starts[k]), shape)

        return sz.fold(size, leaf, ON_VALUES)

    def _pieces(self, tree: Expression) -> Value:
        """Conditions on one index cut its axis, so that padding and joining become a `Concat`."""
        along, pieces, pending = None, list[tuple[Box, Value]](), [(self, tree)]
        while pending:
            box, tree = pending.pop()
            if not isinstance(tree, Choice):
                pieces.append((box, box.value(tree)))
                continue
            verdict = box._verdict(tree.condition)
            if isinstance(verdict, bool):
                pending.append((box, tree.yes if verdict else tree.no))
            elif verdict and along in (None, verdict[0]):
                along, cut = verdict
                pending += [(half, tree) for half in box._halves(along, cut)]
            elif verdict:
                pieces.append((box, box.value(tree)))
            else:
                sides = map(replace(box, guarded=True).value, (tree.yes, tree.no))
                pieces.append((box, ops.where(box.value(tree.condition), *sides)))
        if along is None:
            return pieces[0][1]
        used = [
            k == along or any(x.shape[k] != 1 for _, x in pieces) for k in range(len(box.shape))
        ]
        parts = [
            ops.broadcast_to(x, (n if used[k] else 1 for k, n in enumerate(box.shape)))
            for box, x in pieces
        ]
        return ops.concat(parts, along)

    def _halves(self, k: int, cut: Size) -> list["Box"]:
        """The later one first."""
        return [
            replace(
                self,
                starts=(*self.starts[:k], self.starts[k] + skipped, *self.starts[k + 1 :]),
                shape=(*self.shape[:k], count, *self.shape[k + 1 :]),
            )
            for skipped, count in ((cut, self.shape[k] - cut), (0, cut))
        ]

    def _verdict(self, condition: Expression) -> bool | tuple[int, Size] | None:
        """The condition's truth in all the box, or else an axis and a place to cut it, or None."""
        if isinstance(condition, Apply) and (kind := condition.function) in ("not", "and", "or"):
            found = [self._verdict(operand) for operand in condition.operands]
            if kind == "not":
                return not found[0] if isinstance(found[0], bool) else found[0]
            if any(verdict is (kind == "or") for verdict in found):
                return kind == "or"
            undecided = [verdict for verdict in found if not isinstance(verdict, bool)]
            return kind == "and" if not undecided else None if None in undecided else undecided[0]
        if not isinstance(condition, Holds):
            return None
        guard = sz.substitute(condition.size, self.indices)
        if sz.at_most(0, guard) or sz.at_most(guard, -1):
            return sz.at_most(0, guard)
        offset, steps = strides(guard, self.shape) or (0, [])
        moving = [k for k, step in enumerate(steps) if step != 0]
        if len(moving) != 1 or steps[moving[0]] not in (1, -1):
            return None
        cut, extent = -offset if steps[moving[0]] == 1 else offset + 1, self.shape[moving[0]]
        inside = cut not in (0, extent) and sz.at_most(0, cut) and sz.at_most(cut, extent)
        return (moving[0], cut) if inside else None


def _reduction(box: Box, tree: Reduction, repeated: bool) -> Value:
    dtype, rank = tree.dtype, len(box.shape)
    (first, *others), update = tree.firsts, tree.updates[0]
    total, condition = Total(dtype, 0), None
    if isinstance(update, Choice) and update.no == total:
        condition, update = update.condition, update.yes
    extents = [n.size for n in tree.extents if isinstance(n, Integer)]
    fixed = len(extents) == len(tree.extents) and not any(map(is_axis, sz.symbols(*extents)))
    if others or not fixed or not isinstance(update, Apply) or total not in update.operands:
        raise Irregular
    if not (function := (_ON_BOOLS if dtype == "bool" else REDUCTIONS).get(update.function)):
        raise Irregular
    source, neutral = update.operands[update.operands[0] == total], identity(function, dtype)
    if condition:
        source = Choice(dtype, condition, source, Literal(dtype, repr(neutral * 1)))
    depth = tuple(sz.maximum(n, 0) for n in extents)
    if 0 in depth:
        return box.value(first)
    inner = replace(box, starts=(0,) * (rank + len(depth)), shape=(*box.shape, *depth))
    result = None
    if function == "sum" and isinstance(source, Apply) and source.function == "mul" and depth:
        result = _matmul(
            inner.value(source.operands[0]), inner.value(source.operands[1]), depth, repeated
        )
    if result is None:
        x = inner.value(source)
        x = ops.broadcast_to(x, (*x.shape[:rank], *depth))
        result = ops.reduce(function, x, range(rank, x.rank))
    start = box.value(first)
    is_neutral = start.data is not None and start.count == 1 and start.data.item() == neutral
    return result if is_neutral else ops.apply(update.function, result, start)


def _matmul(a: Value, b: Value, depth: Shape, repeated: bool) -> Value | None:
    """The sum of `a * b` over the last axes as a `Contract`, unless a reduction does better."""
    rank = a.rank - len(depth)
    if a.shape[rank:] != depth or b.shape[rank:] != depth:
        return None

    def suits_the_right(x: Value, other: Value) -> tuple[bool, bool, int]:
        own = [k for k in range(rank) if x.shape[k] != 1 and other.shape[k] == 1]
        is_no_window = sz.at_most(x.count, base_of(x).count)
        return is_no_window, base_of(x).data is not None and bool(own), max(own, default=-1)

    if suits_the_right(a, b) > suits_the_right(b, a):
        a, b = b, a
    batch, rows, columns = (
        [k for k in range(rank) if (a.shape[k] != 1, b.shape[k] != 1) == uses]
        for uses in ((True, True), (True, False), (False, True))
    )
    if not columns:
        return None
    summed, shape = list(range(rank, a.rank)), ops.broadcast_shapes(a.shape, b.shape)[:rank]
    right = _arranged(b, batch + summed + columns)
    right = ops.reshape(right, (*right.shape[: -len(columns)], -1))
    affine = strides(position(right, any_index(right.shape)), right.shape)
    if right.data is None and not (affine and affine[1][-1] == 1):
        if not rows and not repeated:
            return None
        right = ops.copy(right)  # Now, so that a loop around it makes the copy once.
    order = batch + rows + columns
    result = ops.contract(_arranged(a, batch + rows + summed), right, len(batch))
    result = ops.reshape(result, [shape[k] for k in order])
    return ops.view(result, shape, lambda *index: (index[k] for k in order))


def _arranged(x: Value, order: list[int]) -> Value:
    """These axes of `x`. The others have extent 1."""
    return ops.view(
        x,
        [x.shape[k] for k in order],
        lambda *index: (index[order.index(k)] if k in order else 0 for k in range(x.rank)),
    )


def check_depth(tree: Tree) -> None:
    pending = [(tree, 0)]
    while pending:
        tree, depth = pending.pop()
        if depth > DEPTH_LIMIT:
            raise UnsupportedError(f"its expression nests more than {DEPTH_LIMIT} deep")
        pending += [
            (part, depth + (4 if isinstance(tree, Choice) else 1)) for part in tree.branches()
        ]


def _formula(shape: Shape, tree: Expression, operands: Sequence[Value]) -> Value:
    """Vectors need loops of one length, so the axes that set a loop's length go outermost."""
    check_depth(tree)
    setting = sz.symbols(*sizes_in(*tree.extents if isinstance(tree, Reduction) else ()))
    order = sorted(range(len(shape)), key=lambda k: shape[k] != 1 and axis(k) not in setting)
    moves = [k for k in order if shape[k] != 1] != [k for k, n in enumerate(shape) if n != 1]
    if not moves:
        return emit(Formula(shape, tree), operands)[0]
    renamed = {axis(old): axis(new).size for new, old in enumerate(order)}
    lanes, transposed = axis(order[-1]).size, list(operands)
    places: dict[tuple[int, int], int] = {}

    def visit(tree: Expression) -> Expression:
        """Operands that vectors would read across their rows are transposed."""
        if isinstance(tree, Sized):
            return replace(tree, size=sz.substitute(tree.size, renamed))
        new = tree.map(visit)
        if not (isinstance(tree, Load) and isinstance(new, Load)):
            return new
        entries = [entry.size if isinstance(entry, Integer) else None for entry in tree.index[:-1]]
        if lanes not in entries:
            return new
        place, k = tree.place, entries.index(lanes)
        if (place, k) not in places:
            places[place, k] = len(transposed)
            transposed.append(ops.copy(ops.move_axis(operands[place], k, -1)))
        return Load(
            tree.dtype, places[place, k], (*new.index[:k], *new.index[k + 1 :], new.index[k])
        )

    formula = Formula(tuple(shape[k] for k in order), visit(tree))
    result = emit(formula, transposed)[0]
    return ops.transpose(result, [order.index(k) for k in range(len(shape))])
