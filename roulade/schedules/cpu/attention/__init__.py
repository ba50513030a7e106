"""The template for attention. online.py has the method, and wide.py and narrow.py its two forms.

`keys` is the length of a block of keys. For many queries, a panel is `vectors` vectors of them, a
unit of work is `panels` panels, and the tile of registers is a panel times `rows` keys or channels.
For fewer queries than fill a vector, a unit is `heads` heads, which may share keys and values.
"""

import numpy as np

from ....codegen import Builder, Target
from ....ir.indexing import unflatten
from ....ir.sizes import evaluate, product
from ....ops.primitive import static
from ....partition import Task
from ....partition.softmax import Attention, extent
from ...template import Knobs, Template
from .narrow import Narrow
from .wide import Wide

_SCRATCH_BYTES = 3 << 17  # For the blocks of one unit.
_MOST_HEADS = 8
_UNITS_A_THREAD = 6  # With fewer, the last one keeps the other threads waiting for too long.


class Attend(Template):
    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        found = Attention.ending_in(task.graph.nodes[-1])
        assert found
        self.found, self.lanes = found, target.lanes(found.scores.dtype)
        self.heads = task.typical(product(found.head_shape))
        self.queries = task.typical(extent(found.query))
        width = task.typical(extent(found.depth) + extent(found.channel))
        self.head_bytes = width * np.dtype(found.scores.dtype).itemsize

    def choices(self) -> dict[str, list[int]]:
        wide, narrow = self.queries >= self.lanes, self.queries < self.lanes
        first = self._first()
        others = {
            "keys": [32, 64, 128, 256],
            "vectors": [1, 2, 3, 4] * wide,
            "rows": [4, 5, 6, 8, 12] * wide,
            "panels": [1, 2, 4, 8] * wide,
            "heads": self._groupings() * narrow,
        }
        return super().choices() | {name: sorted({n, *others[name]}) for name, n in first.items()}

    def guess(self) -> Knobs:
        return super().guess() | self._first()

    def _first(self) -> Knobs:
        vectors = min(2, max(1, self.queries // self.lanes + (self.queries % self.lanes > 0)))
        if not isinstance(extent(self.found.query), int):
            vectors = 2
        rows = 8 if self.target.registers >= 32 else 6
        knobs = {"keys": 64, "vectors": vectors, "rows": rows, "panels": 1, "heads": 1}
        if not self._fits(knobs):
            knobs["keys"] = 8
        for name, values in ("panels", (2, 4)), ("heads", self._sharing()):
            for n in values:
                if self._fits(knobs | {name: n}) and self._busies(name, n, vectors):
                    knobs[name] = n
        return knobs

    def _busies(self, name: str, n: int, vectors: int) -> bool:
        """Whether units of this size are still enough for the threads."""
        threads = self.target.threads
        if name == "heads":
            return self.heads // n % threads == 0 or self.heads // n >= _UNITS_A_THREAD * threads
        return (
            self.heads * (self.queries // (n * vectors * self.lanes)) >= _UNITS_A_THREAD * threads
        )

    def _groupings(self) -> list[int]:
        heads = product(self.found.head_shape)
        return [n for n in range(1, _MOST_HEADS + 1) if heads % n == 0]

    def _sharing(self) -> list[int]:
        """The groupings in which a unit's heads have the same keys."""
        found, keys = self.found, self.found.keys.base
        while keys.value.node and keys.value.node.inputs:
            keys = max((x.base for x in keys.operands), key=lambda x: x.varies_with(found.key))
        shape = [max(1, self.task.typical(n)) for n in found.head_shape]

        def start(head: int) -> int:
            index = dict(zip(found.heads, static(unflatten(head, shape)), strict=True))
            return evaluate(keys.position, self.task.sizes | index | {found.key: 0, found.depth: 0})

        return [n for n in self._groupings() if start(n - 1) == start(0)]

    def valid(self, knobs: Knobs) -> bool:
        return super().valid(knobs) and self._fits(knobs)

    def _fits(self, knobs: Knobs) -> bool:
        rows, vectors = knobs["rows"], knobs["vectors"]
        queries = max(knobs["panels"] * vectors, knobs["heads"]) * self.lanes
        return (rows + 1) * vectors + 1 <= self.target.registers and (
            queries + knobs["keys"]
        ) * self.head_bytes <= _SCRATCH_BYTES

    def write(self, code: Builder, knobs: Knobs) -> None:
        wide, narrow = (form(self.found, code, knobs, self.lanes) for form in (Wide, Narrow))
        code.if_at_most(self.lanes, extent(self.found.query), wide.write, narrow.write)
