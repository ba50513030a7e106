"""The two ways to run a host program's loops and branches.

Both cut its statements into blocks, which are C functions that return whether to go on. The graph
executor joins the blocks with C's `while` and `if`. The VM joins them with jumps, in bytecode.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from .statements import Branch, Condition, Simple, Statement, While

_BLOCK_LIMIT = 100  # Statements. A C compiler is slower than linear in a function's length.

Instruction: TypeAlias = tuple[str, int, int]


class _Control(NamedTuple):
    """A loop, which has no other side, or a branch."""

    condition: str
    body: list["Block"]
    otherwise: list["Block"] | None


Block: TypeAlias = int | _Control


class Functions:
    def __init__(
        self,
        statement: Callable[[Simple], str],
        condition: Callable[[Condition], str],
        texts: list[str],
    ) -> None:
        """It adds to `texts`, which may have the functions of other methods."""
        self._statement, self._condition = statement, condition
        self.texts = texts

    def add(self, lines: Sequence[str], result: str = "1") -> int:
        number, body = len(self.texts), "".join(f"  {line}\n" for line in lines)
        self.texts.append(f"BLOCK block_{number}(context *ctx) {{\n{body}  return {result};\n}}")
        return number

    def cut(self, statements: Sequence[Statement]) -> list[Block]:
        blocks: list[Block] = []
        for _, group in groupby(map(self._item, statements), lambda x: isinstance(x, str)):
            items = list(group)
            lines = [item for item in items if isinstance(item, str) and item]
            starts = range(0, len(lines), _BLOCK_LIMIT)
            blocks += (self.add(lines[k : k + _BLOCK_LIMIT]) for k in starts)
            blocks += (item for item in items if isinstance(item, _Control))
        return blocks

    def _item(self, statement: Statement) -> str | _Control:
        if isinstance(statement, While):
            return _Control(self._condition(statement.condition), self.cut(statement.body), None)
        if isinstance(statement, Branch):
            condition = self._condition(statement.condition)
            return _Control(condition, self.cut(statement.yes), self.cut(statement.no))
        return self._statement(statement)


def dispatch(cases: Sequence[list[Block]], chosen: str) -> list[Block]:
    """Blocks that run those of the case whose number a C expression gives."""
    *others, blocks = cases
    for number, own in reversed(list(enumerate(others))):
        blocks = [_Control(f"{chosen} == {number}", own, blocks)]
    return blocks


def native(blocks: list[Block]) -> str:
    """C statements that run the blocks."""
    lines = []
    for block in blocks:
        if isinstance(block, int):
            lines.append(f"if (!block_{block}(ctx)) return 0;")
        elif block.otherwise is None:
            lines.append(f"while ({block.condition}) {{\n{native(block.body)}}}")
        else:
            yes, no = native(block.body), native(block.otherwise)
            lines.append(f"if ({block.condition}) {{\n{yes}}} else {{\n{no}}}")
    return "".join(f"{line}\n" for line in lines)


def bytecode(blocks: list[Block], functions: Functions) -> list[Instruction]:
    """Instructions for the VM. Jumps count instructions, from the jump itself.

    ("run", block, 0)        runs a block, and ends the call if that fails
    ("test", block, offset)  jumps unless the block returns true
    ("jump", 0, offset)
    """
    code: list[Instruction] = []
    for block in blocks:
        if isinstance(block, int):
            code.append(("run", block, 0))
            continue
        test, body = functions.add([], f"!!({block.condition})"), bytecode(block.body, functions)
        code += [("test", test, len(body) + 2), *body]
        if block.otherwise is None:
            code.append(("jump", 0, -len(body) - 1))
        else:
            no = bytecode(block.otherwise, functions)
            code += [("jump", 0, len(no) + 1), *no]
    return code
