"""What the templates for GPUs have in common."""

from typing import Any

from ...codegen.grid import GridBuilder
from ..template import Knobs, Template

WARP = 32
BUSY_GROUPS = 128  # About as many as a large GPU has multiprocessors.


class GridTemplate(Template):
    def choices(self) -> dict[str, list[int]]:
        """`items` is the size of a work group."""
        most = self.target.group_items
        return {"items": [n for n in powers(most) if n >= min(WARP, most)]}

    def guess(self) -> Knobs:
        return {"items": self.space()["items"][-1]}

    def build(self, knobs: Knobs, name: str) -> Any:
        code = GridBuilder(self.task.graph, self.task.symbols)
        self.write_grid(code, knobs)
        return code.finish(name)

    def write_grid(self, code: GridBuilder, knobs: Knobs) -> None:
        raise NotImplementedError


def powers(most: int, covering: int | None = None) -> list[int]:
    """Of two, from 1 to `most`, but only as far as the first that reaches `covering`."""
    every = (1 << k for k in range(most.bit_length()))
    return [n for n in every if covering is None or n == 1 or n < 2 * covering]
