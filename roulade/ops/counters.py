"""Finds the carried values of a loop that follow from its index: counters and constants.

A counter should be a size while the body is built, since shapes and slices may come from it. So
the proof is by induction, on a guess: the body is built with `first + step * t` in the counter's
place, and the guess is right if it gives `first + step * (t + 1)`. The first guess is a step of 0,
and what that gives is the second.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..ir import Graph, Size, Symbol, Value, emit
from ..ir import sizes as sz
from ..ir.control import size_symbols
from .arithmetic import Arithmetic, is_small, races
from .concatenation import stack
from .elementwise import as_value, cast
from .speculation import is_speculable
from .terms import is_float
from .views import Copy, known, reshape, select


@dataclass(frozen=True)
class Counter:
    """A carried value that is `first + steps * t` on trip `t`. One with no steps is a constant."""

    first: Value
    steps: tuple[Size, ...] = ()  # For each element.
    starts: tuple[Size, ...] = ()  # The elements of `first`, unless they are data.

    def at(self, trip: Size) -> Value:
        if not any(self.steps):
            return self.first
        pairs = zip(self.starts or [0] * len(self.steps), self.steps, strict=True)
        moved = stack([as_value(start + step * trip, "int64") for start, step in pairs], 0)
        moved = cast(reshape(moved, self.first.shape), self.first.dtype)
        return moved if self.starts else self.first + moved


def first_guesses(carried: Sequence[Value]) -> dict[int, Counter]:
    """By place among the carried values: that those whose elements are known stay as they are."""
    found = map(Arithmetic().known, carried)
    return {k: Counter(carried[k], (0,) * len(x), tuple(x)) for k, x in enumerate(found) if x}


class Induction:
    """What a body says about the counters, when it was built on some guesses about them."""

    def __init__(
        self,
        carried: Sequence[Value],
        guesses: Mapping[int, Counter],
        body: Graph,
        index: Symbol,
        inner: set[Symbol],
        narrow: bool,
    ) -> None:
        """With `narrow`, what it says holds only if `never_wraps`."""
        self.carried, self.guesses, self.body, self.index = carried, guesses, body, index
        self.arithmetic = Arithmetic()
        self._inner = {index, *inner}
        # The elements of the other carried integers, as placeholders.
        self._unknown = {
            k: self.arithmetic.elements(x)
            for k, x in enumerate(body.inputs)
            if k not in guesses and is_small(x) and not is_float(x.dtype)
        }
        if narrow:
            self.arithmetic.unwrapped = {index}.union(
                *(sz.symbols(*x) for x in self._unknown.values())
            )

    def next_guesses(self) -> dict[int, Counter]:
        """The same guesses if they are right. A step that was seen and is then wrong is none."""
        found = {}
        for k, first in enumerate(self.carried):
            guess = self.guesses.get(k)
            if guess and guess.steps:
                pairs = zip(guess.starts, guess.steps, strict=True)
                steps = self._steps(k, [start + step * self.index.size for start, step in pairs])
                if steps and (steps == guess.steps or not any(guess.steps)):
                    found[k] = Counter(first, steps, guess.starts)
            elif guess or (
                k not in self._unknown and self._is_unchanged(k) and known(first) is not None
            ):
                found[k] = Counter(first)
        return found

    @cached_property
    def from_data(self) -> dict[int, Counter]:
        """The other integers that move evenly, or not at all. Their first values are data."""
        found = {k: self._steps(k, elements) for k, elements in self._unknown.items()}
        return {k: Counter(self.carried[k], steps) for k, steps in found.items() if steps}

    def line(self, size: Size) -> tuple[Size, Size] | None:
        """An element of the body as its value on trip 0 and its slope, if it is linear in `t`."""
        size = sz.substitute(size, self._moving)
        slope, first = sz.stride(size, self.index), sz.substitute(size, {self.index: 0})
        if slope is None or not all(map(self._is_invariant, sz.symbols(first, slope))):
            return None
        return first, slope

    def never_wraps(self, trips: Size | None) -> bool:
        """Whether the narrow integers that were followed stay in their types for so many trips."""
        for guard in self.arithmetic.assumed:
            if (line := self.line(guard)) is None or not sz.at_most(0, line[0]):
                return False
            first, slope = line
            if not sz.at_most(0, slope if trips is None else first + slope * (trips - 1)):
                return False
        return True

    def outside(self, symbol: Symbol) -> Value:
        """A symbol of a `line` as a scalar before the loop."""
        if symbol not in self.arithmetic.sources:
            return as_value(symbol.size, "int64")
        x, place = self.arithmetic.sources[symbol]
        return select(reshape(self._copies[x] if x in self._own else x, (-1,)), 0, place)

    def _steps(self, place: int, now: Sequence[Size]) -> tuple[Size, ...] | None:
        """How far a trip moves each element, if all trips move it alike."""
        first, after = self.carried[place], self.body.outputs[place]
        if after.type != first.type:
            return None
        steps = tuple(b - a for a, b in zip(now, self.arithmetic.elements(after), strict=True))
        if not all(map(self.arithmetic.is_known, steps)) or self._inner & sz.symbols(*steps):
            return None
        if any(races(step * self.index.size, first.dtype) for step in steps):
            return None
        return None if first.dtype == "bool" and any(steps) else steps

    def _is_unchanged(self, place: int) -> bool:
        x = self.body.inputs[place]
        return uncopied(self.body.outputs[place]) is x and x.type == self.carried[place].type

    def _is_invariant(self, symbol: Symbol) -> bool:
        if symbol not in self.arithmetic.sources:
            return symbol not in self._inner
        x = self.arithmetic.sources[symbol][0]
        return x not in self._own or x in self._copies

    @cached_property
    def _moving(self) -> dict[Symbol, Size]:
        """The placeholders of the counters from data, in terms of the index."""
        return {
            symbol: start + step * self.index.size
            for k, counter in self.from_data.items()
            for element, start, step in zip(
                self._unknown[k],
                self.arithmetic.elements(counter.first),
                counter.steps,
                strict=True,
            )
            for symbol in sz.symbols(element)
        }

    @cached_property
    def _own(self) -> set[Value]:
        return {*self.body.inputs, *(x for node in self.body.nodes for x in node.outputs)}

    @cached_property
    def _copies(self) -> dict[Value, Value]:
        """What is the same on every trip, computed before the loop. Most of it is dead there."""
        pairs = enumerate(zip(self.body.inputs, self.carried, strict=True))
        copies = {x: first for k, (x, first) in pairs if self._is_unchanged(k)}
        for node in self.body.nodes:
            invariant = all(x in copies or x not in self._own for x in node.inputs)
            if invariant and is_speculable(node) and self._inner.isdisjoint(size_symbols(node)):
                (copies[node.output],) = emit(node.op, [copies.get(x, x) for x in node.inputs])
        return copies


def uncopied(x: Value) -> Value:
    while x.node and isinstance(x.op, Copy):
        x = x.node.inputs[0]
    return x
