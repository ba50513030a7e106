"""The two ways to run a program's steps.

Both cut the steps into blocks, which are C functions that return whether to go on. The graph
executor joins the blocks with C's `while` and `if`. The VM joins them with jumps, in bytecode.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .steps import Branch, Repeat, Step

_BLOCK_LIMIT = 100  # Statements. A C compiler is slower than linear in a function's length.


class Blocks:
    def __init__(self) -> None:
        self.functions: list[str] = []

    def add(self, statements: list[str], result: str = "1") -> int:
        number = len(self.functions)
        lines = "".join(f"  {statement}\n" for statement in statements)
        self.functions.append(f"BLOCK block_{number}(context *f) {{\n{lines}  return {result};\n}}")
        return number

    def cut(self, steps: list[Step]) -> Iterator[int | Repeat | Branch]:
        for plain, group in groupby(steps, lambda step: isinstance(step, str)):
            run: list[Any] = list(group)
            if plain:
                starts = range(0, len(run), _BLOCK_LIMIT)
                yield from (self.add(run[k : k + _BLOCK_LIMIT]) for k in starts)
            else:
                yield from run


def native(steps: list[Step], blocks: Blocks) -> str:
    """C statements that run the steps."""
    lines = []
    for step in blocks.cut(steps):
        if isinstance(step, Repeat):
            lines.append(f"while ({step.condition}) {{\n{native(step.body, blocks)}}}")
        elif isinstance(step, Branch):
            yes, no = native(step.yes, blocks), native(step.no, blocks)
            lines.append(f"if ({step.condition}) {{\n{yes}}} else {{\n{no}}}")
        else:
            lines.append(f"if (!block_{step}(f)) return 0;")
    return "".join(f"{line}\n" for line in lines)


def bytecode(steps: list[Step], blocks: Blocks) -> list[tuple[str, int, int]]:
    """Instructions for runtime/vm.py. Jumps count instructions, from the jump itself.

    ("run", block, 0)        runs a block, and ends the call if that fails
    ("test", block, offset)  jumps unless the block returns true
    ("jump", 0, offset)
    """
    code: list[tuple[str, int, int]] = []
    for step in blocks.cut(steps):
        if isinstance(step, int):
            code.append(("run", step, 0))
            continue
        test = blocks.add([], f"!!({step.condition})")
        if isinstance(step, Repeat):
            body = bytecode(step.body, blocks)
            code += [("test", test, len(body) + 2), *body, ("jump", 0, -len(body) - 1)]
        else:
            yes, no = bytecode(step.yes, blocks), bytecode(step.no, blocks)
            code += [("test", test, len(yes) + 2), *yes, ("jump", 0, len(no) + 1), *no]
    return code
