"""The state and the sizes of one of a stream's two programs."""

from collections.abc import Mapping
from itertools import count

import numpy as np

from .. import ops
from ..ir import Expr, Graph, Let, Shape, Size, Symbol, Value, building, emit
from ..ir import sizes as sz
from ..ir.control import is_index
from ..ir.indexing import is_axis, with_axis

_LOWEST = -(1 << 62)
_serial = count()


class Ledger:
    """All sizes that depend on the stream's age are worked out in a `prologue`, and get names.

    A kernel then sees a count of rows as one plain size, so that equal layers share a task.
    """

    def __init__(self, typical: Mapping[Symbol, int], age: int) -> None:
        """`typical` has the sizes that a call is given. `age` is a typical count of frames."""
        self.prologue = Graph()
        self.state: dict[str, Value] = {}
        self.first: dict[str, np.ndarray] = {}
        self.next: dict[str, Value] = {}
        self.extents: dict[Size, Size] = {}  # Of the state, by the size that each was last given.
        self._names: dict[tuple[Size, int, Size | None], Size] = {}
        self._typical = dict(typical)
        self._typical[frames := Symbol("frames@stream", 0)] = age
        self.define(frames, self.number("frames", 0))
        self.age: Size = frames.size

    def read(self, name: str, shape: Shape, dtype: str, first: np.ndarray | None = None) -> Value:
        """A tensor of the state. Until the first call, its symbolic extents are typical."""
        for n in shape:
            if isinstance(n, Expr) and n not in self.extents:
                self.extents[n] = Symbol(f"kept@{next(_serial)}", 0).size
        if name not in self.state:
            self.state[name] = Value(tuple(self.extents.get(n, n) for n in shape), dtype)
            typical = [sz.evaluate(n, self._typical) for n in shape]
            self.first[name] = np.zeros(typical, dtype) if first is None else first
        return ops.view(self.state[name], shape, lambda *index: index)

    def number(self, name: str, first: int) -> Size:
        with building(self.prologue):
            return ops.data_dim(self.read(name, (), "int64", np.array(first, "int64")))

    def check_extents(self, begun: Size) -> None:
        """A caller can set the state to any shape. None of it is read unless `begun` is 1."""
        held = {n for x in self.state.values() for n in x.shape}
        with building(self.prologue):
            for n, own in self.extents.items():
                if own in held:
                    message = f"the state does not fit the size {n}"
                    ops.require_equal(begun * own, begun * n, message)

    def rows(self, name: str, initial: Value, axis: int, replaced: Size) -> Value:
        """State that starts as `initial`, and has had `replaced` rows pushed in along `axis`."""
        if (first := ops.known(initial)) is not None:
            return self.read(name, initial.shape, initial.dtype, np.array(first))
        kept, extent = self.read(name, initial.shape, initial.dtype), initial.shape[axis]
        own = self.count(sz.minimum(replaced, extent), extent)
        parts = cut(initial, axis, own, extent - own), cut(kept, axis, extent - own, own)
        return ops.concat(parts, axis)

    def count(self, size: Size, most: Size) -> Size:
        """A name for a size in `0..most`."""
        return self._named(size, 0, most) if most != 0 else 0

    def unknown(self, size: Size, most: Size) -> Size:
        """The same, even for a number. The stream's end then has the tasks that its chunks have."""
        return self._named(size, 0, most, always=True) if 0 not in (size, most) else 0

    def index(self, size: Size) -> Size:
        """`size`, with names for its parts that depend on the stream's age."""
        if sz.symbols(self.age).isdisjoint(sz.symbols(size)):
            return size
        moving, fixed = list[Size](), list[Size]()
        for monomial, factor in sz.terms(size).items():
            if any(is_axis(s) or is_index(s) for atom in monomial for s in atom.symbols):
                moving.append(factor * sz.product(map(self._atom, monomial)))
            else:
                fixed.append(Expr({monomial: factor}) if monomial else factor)
        rest = sum(fixed)
        return sum(moving, self._named(rest, 0 if sz.at_most(0, rest) else _LOWEST, None))

    def define(self, symbol: Symbol, value: Size) -> None:
        if symbol not in self._typical:
            self._typical[symbol] = sz.evaluate(value, self._typical)
        with building(self.prologue):
            emit(Let(symbol.size, value, self._typical[symbol]), [])

    def _atom(self, atom: sz.Atom) -> Size:
        if isinstance(atom, sz.Binary):
            return sz.ALGEBRA[atom.operator](self.index(atom.a), self.index(atom.b))
        return self.index(Expr({(atom,): 1}))

    def _named(self, size: Size, low: int, high: Size | None, always: bool = False) -> Size:
        if not always and (size == self.age or sz.symbols(self.age).isdisjoint(sz.symbols(size))):
            return size
        if (key := (size, low, high)) not in self._names:
            self.define(symbol := Symbol(f"rows@{next(_serial)}", low, high), size)
            self._names[key] = symbol.size
        return self._names[key]


def cut(x: Value, axis: int, start: Size, rows: Size) -> Value:
    """`narrow`, for rows that are known to exist."""
    shape = with_axis(x.shape, axis, rows)
    return ops.view(x, shape, lambda *index: with_axis(index, axis, index[axis] + start))
