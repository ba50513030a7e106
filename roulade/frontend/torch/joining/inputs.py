"""A program's inputs, with the user's names for their sizes."""

from collections.abc import Collection, Mapping, Sequence

from ....errors import ModelError
from ....ir import Expr, Size, Symbol, Value
from ....ir import sizes as sz
from ...source import check_names, check_typical
from ..diagnostics.lines import line_that_fixed
from ..dimensions import Dimension, limit
from ..dtypes import name_of
from ..exporting.trace import Trace
from .exploration import fixed_by
from .regions import Point


class Inputs:
    """What all traces agree on, the inputs' types say. The first trace is the most general."""

    def __init__(self, traces: Sequence[Trace], example: Point, empty: Collection[str]) -> None:
        """`empty` are the sizes that may be 0."""
        self.empty = empty
        self.traces, self.first, self.example = traces, traces[0], example
        self.symbols: dict[str, Symbol] = {}
        fakes = self.first.fakes[: len(self.first.input_names)]
        axes = [(place, axis) for place, x in enumerate(fakes) for axis in range(x.ndim)]
        named = [key for key, dim in self.first.dimensions.items() if dim.named]
        self._extents: dict[tuple[int, int], Size] = {}
        for key in dict.fromkeys([*named, *axes]):
            self._extents[key] = self._extent(*key)
        self.values = [
            Value(
                tuple(self._extents[k, axis] for axis in range(x.ndim)),
                name_of(x.dtype, repr(name)),
            )
            for k, (name, x) in enumerate(zip(self.first.input_names, fakes, strict=True))
        ]

    def typical(self, given: Mapping[str, int]) -> dict[Symbol, int]:
        check_names("sizes", given, "symbolic sizes", self.symbols)
        for name, size in given.items():
            check_typical(self.symbols[name], size)
        # A cache that is empty in the example is not so for long.
        return {s: given.get(name, self.example[name] or 1) for name, s in self.symbols.items()}

    def admits(self, point: Point) -> bool:
        """Whether the inputs' types allow these sizes of their dimensions."""
        values = {symbol: point[name] for name, symbol in self.symbols.items()}
        return all(n >= symbol.interval[0] for symbol, n in values.items()) and all(
            sz.evaluate(extent, values) == dim.extent(point[dim.name])
            for key, extent in self._extents.items()
            if (dim := self.first.dimensions.get(key))
        )

    def _extent(self, place: int, axis: int) -> Size:
        dim, traced = self.first.dimensions.get((place, axis)), self.first.extents[place][axis]
        if dim is None or (dim.high != 1 and self._is_fixed(dim)):
            if dim and not dim.optional:
                line = line_that_fixed(self.first.fakes[place], int(traced))
                raise ModelError(
                    f"axis {axis} of {self.first.input_names[place]!r} is the dynamic size "
                    f"{dim.name}, but the model fixes it to {traced}, as a weight of that size "
                    "does, or code that needs it as a plain number: change that, or leave the "
                    "axis out of dynamic_shapes" + (f"\n  at {line}" if line else "")
                )
            return int(traced)
        if not dim.named and (extent := self._derived(place, axis)) is not None:
            return extent
        if dim.name not in self.symbols:
            low = max(dim.low, int(dim.name not in self.empty))
            highs = [n for n in (dim.high, self._bound(place, axis, dim)) if n is not None]
            self.symbols[dim.name] = Symbol(dim.name, low, min(highs, default=None))
        return dim.extent(self.symbols[dim.name].size)

    def _is_fixed(self, dim: Dimension) -> bool:
        """At every call of some phase, or at all but sizes of 0 and 1, which always are."""
        large = [
            t for t in self.traces if t.sizes[dim.name] > 1 and t.variables == self.first.variables
        ]
        return all(dim.name in fixed_by(trace) for trace in large)

    def _bound(self, place: int, axis: int, dim: Dimension) -> int | None:
        """One that tracing found lets slices and tables be simplified."""
        highs = []
        for traced in (trace.fakes[place].shape[axis] for trace in self.traces):
            is_fixed = isinstance(traced, int)
            highs.append(
                traced
                if is_fixed
                else limit(traced.node.shape_env.bound_sympy(traced.node.expr).upper)
            )
        return None if None in highs else dim.solve(max(n or 0 for n in highs))

    def _derived(self, place: int, axis: int) -> Size | None:
        """An axis that has no name of its own may have turned out to follow another."""
        for (k, j), other in self._extents.items():
            if isinstance(other, Expr) and (line := self._line((place, axis), (k, j))):
                return line[0] * other + line[1]
        return None

    def _line(self, own: tuple[int, int], other: tuple[int, int]) -> tuple[int, int] | None:
        """The scale and offset that give one extent from the other, in every trace."""
        a, b = (self.first.fakes[k].shape[axis] for k, axis in (own, other))
        if isinstance(a, int) or isinstance(b, int):
            return None
        (a_offset, a_term), (b_offset, b_term) = (x.node.expr.as_coeff_Add() for x in (a, b))
        scale = a_term / b_term if b_term else None
        if scale is None or not scale.is_Integer or scale < 1:
            return None
        line = int(scale), int(a_offset - scale * b_offset)

        def at(trace: Trace, key: tuple[int, int]) -> int:
            return trace.dimensions[key].extent(trace.sizes[trace.dimensions[key].name])

        return (
            line
            if all(at(t, own) == line[0] * at(t, other) + line[1] for t in self.traces)
            else None
        )
