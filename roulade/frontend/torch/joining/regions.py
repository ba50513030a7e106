"""The sizes that a call may have, and those among them for which a trace's guards hold."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from .... import ops
from ....errors import ModelError
from ....ir import Expr, Graph, Size, Symbol, Value, building
from ....ir import sizes as sz
from ....ir.probing import probes
from ..dtypes import held_as
from ..exporting.guards import Guard, evaluate
from ..exporting.trace import Trace, axis_name
from ..scalars import Truth, as_tensor

Point: TypeAlias = dict[str, int]  # Sizes, by name.

_LARGEST = 1 << 28  # Elements of an input. Beyond that, PyTorch's own kernels have guards.


def axes_of(inputs: Sequence[Value]) -> dict[str, Size]:
    """By the names that guards have for them."""
    return {axis_name(k, axis): n for k, x in enumerate(inputs) for axis, n in enumerate(x.shape)}


class Space:
    """Is the same for all traces from one state."""

    def __init__(self, trace: Trace) -> None:
        self.dimensions = trace.dimensions
        self.symbols = {d.name: Symbol(d.name, d.low, d.high) for d in self.dimensions.values()}
        self.shapes = [
            tuple(
                dim.extent(self.symbols[dim.name].size)
                if (dim := self.dimensions.get((place, axis)))
                else int(extent)
                for axis, extent in enumerate(shape)
            )
            for place, shape in enumerate(trace.extents)
        ]
        self.axes = axes_of([Value(shape, "bool") for shape in self.shapes])
        self._symbolic = cache(self._symbolic)  # type: ignore[method-assign]
        self._answers: dict[Hashable, bool] = {}

    def inputs(self, trace: Trace) -> list[Value]:
        """New values, for the sizes that a trace has. What it has not fixed is not 0.

        One of a type that is not supported may still be passed, as long as it is not read.
        """
        filled = {s: Symbol(s.name, s.low or 1, s.high).size for s in self.symbols.values()}
        shapes = (
            tuple(
                n if isinstance(n, int) else sz.substitute(m, filled)
                for n, m in zip(*both, strict=True)
            )
            for both in zip(trace.extents, self.shapes, strict=True)
        )
        return list(map(Value, shapes, (held_as(x.dtype) for x in trace.fakes)))

    def value(self, size: Size, point: Point) -> int:
        return sz.evaluate(size, {symbol: point[name] for name, symbol in self.symbols.items()})

    def broken(self, guards: Sequence[Guard], point: Point) -> Guard | None:
        """The first that does not hold."""
        sizes = tuple(point[name] for name in self.symbols)
        for guard in guards:
            if (guard.text, sizes) not in self._answers:
                self._answers[guard.text, sizes] = self._is_met(guard.text, point)
            if not self._answers[guard.text, sizes]:
                return guard
        return None

    def around(self, trace: Trace) -> Iterator[Point]:
        """Points that differ from a trace's in one size, or also in those that it found equal."""
        texts = [guard.text for guard in trace.guards]
        tied = {
            self.dimensions[place, axis]: self._symbolic(extent)
            for place, axis in self.dimensions
            if isinstance(extent := trace.extents[place][axis], str)
            and extent != axis_name(place, axis)
        }
        for name, symbol in self.symbols.items():
            for n in probes(trace.sizes[name], symbol, texts):
                point = trace.sizes | {name: n}
                whole = point | {
                    dim.name: dim.solve(self.value(size, point))
                    for dim, size in tied.items()
                    if isinstance(size, Expr)
                }
                yield from filter(self.is_plausible, [point] if whole == point else [whole, point])

    def is_plausible(self, point: Point) -> bool:
        ranges = ((point[name], *symbol.interval) for name, symbol in self.symbols.items())
        return all(low <= n <= high for n, low, high in ranges) and all(
            math.prod(self.value(n, point) for n in shape) <= _LARGEST for shape in self.shapes
        )

    def _symbolic(self, text: str) -> object:
        with building(Graph()), suppress(ModelError):
            return evaluate(text, self.axes)
        return Truth(-1)

    def _is_met(self, text: str, point: Point) -> bool:
        with suppress(ZeroDivisionError, ModelError):
            if isinstance(rule := self._symbolic(text), Truth):
                return self.value(rule.guard, point) >= 0
            with building(Graph()):  # Arithmetic on floats, which folds.
                axes = {name: self.value(size, point) for name, size in self.axes.items()}
                return bool(ops.known(as_tensor(evaluate(text, axes))))
        return False
