"""Chooses the sizes to check at: ones that the model takes, and that are cheap."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from ..ir import Loop, Program, Symbol
from ..ir import sizes as sz
from ..ops.views import View
from ..partition.typical import GUESSED_FROM_DATA, meeting_rules
from ..simplify import Weights, patterns_of
from .rounding import BRAIN, HALF, SINGLE, SMALLER

Sizes: TypeAlias = Mapping[Symbol, int]

# Of one call: operations, and the bytes of its largest tensor that is no weight. Above the first
# of each pair symbolic sizes are made smaller, and above the second there is no check.
_OPERATIONS = 2e9, 2e11
_BYTES = 1 << 24, 1 << 27


class Plan:
    """Reads a program before it is lowered, when it still has the tensors that the original has."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program = program
        self.types = {x.type for x in program.graph.inputs}
        self.is_unbounded = False  # Whether data decides how long a call takes.
        for node in program.graph.walk():
            if not isinstance(node.op, View):
                self.types.update(x.type for x in node.outputs)
            is_while = isinstance(node.op, Loop) and node.op.conditional
            self.is_unbounded |= is_while or bool(node.op.defines())
        is_half = any(dtype == "float16" for _, dtype in self.types)
        smaller = (SMALLER[storage] for storage in patterns_of(weights).values() if storage)
        options = [HALF if is_half else SINGLE, *smaller]
        self.precision = max(options, key=lambda precision: precision.close)
        if program.signature.bfloat16 and self.precision.close < BRAIN.close:
            self.precision = BRAIN

    def affordable(self, sizes: Sizes, operations: float) -> Sizes | None:
        """`operations` are those of a call at the program's typical sizes."""
        typical = self._elements(self.program.sizes)

        def within(sizes: Sizes, level: int) -> bool:
            scaled = operations * self._elements(sizes) / typical
            return scaled <= _OPERATIONS[level] and self._largest(sizes) <= _BYTES[level]

        while not within(sizes, 0):
            halved = self._valid({s: n // 2 if n > 8 else n for s, n in sizes.items()})
            if sum(halved.values()) >= sum(sizes.values()):
                break
            sizes = halved
        return sizes if within(sizes, 1) else None

    def others(self, sizes: Sizes) -> Iterator[Sizes]:
        """Larger ones and smaller ones, as far as the model's rules leave any."""
        up = [lambda n: n + 3, lambda n: 2 * n + 1, lambda n: 2 * n + 64]
        down = [lambda n: (n - 1) // 2, lambda n: 1]
        seen = [sizes]
        for steps in up, down:
            tries = (self._valid({s: step(n) for s, n in sizes.items()}) for step in steps)
            best = max(tries, key=lambda other: sum(other[s] != n for s, n in sizes.items()))
            if best not in seen and self._largest(best) <= _BYTES[1]:
                seen.append(best)
                yield best

    def _valid(self, sizes: Sizes) -> Sizes:
        """An empty axis is left out, since ONNX Runtime often mishandles one."""
        within = {s: int(np.clip(max(n, 1), *s.interval)) for s, n in sizes.items()}
        repaired = meeting_rules(self.program.graph, within)
        return {symbol: repaired[symbol] for symbol in sizes}

    def _largest(self, sizes: Sizes) -> int:
        return max(self._bytes(sizes), default=0)

    def _elements(self, sizes: Sizes) -> int:
        return sum(self._bytes(sizes)) + 1

    def _bytes(self, sizes: Sizes) -> Iterator[int]:
        known = defaultdict(lambda: GUESSED_FROM_DATA, sizes)
        for shape, dtype in self.types:
            extents = (max(sz.evaluate(n, known), 0) for n in shape)
            yield math.prod(extents) * np.dtype(dtype).itemsize
