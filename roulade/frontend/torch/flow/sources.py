"""Finds the syntax tree of a function, and compiles a tree back into that function's place."""

import __future__

import ast
import copy
import dis
import inspect
import linecache
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from ..diagnostics.lines import is_users

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_MOST_SEARCHED = 100  # Items of a list, for the text of a function.
# How a method is called depends on what the rest of its file imports.
_CALLING = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


def definition_of(function: FunctionType) -> Definition | None:
    """A copy of the tree. None if there is no source, or it has changed since it was imported."""
    code = function.__code__
    meaning = list(_meaning(code))
    for tree in _candidates(function):
        with suppress(SyntaxError):  # Another function of that name may not fit this closure.
            # pytest compiles a test's assertions to other code, which means the same.
            if (
                "@pytest_ar" in code.co_names
                or list(_meaning(compiled_like(code, tree))) == meaning
            ):
                return ast.increment_lineno(copy.deepcopy(tree), code.co_firstlineno - _start(tree))
    return None


def compiled_like(code: CodeType, tree: Definition, free: Sequence[str] = ()) -> CodeType:
    """Compiles `tree` with the file, class and closure of `code`, and more free variables."""
    names = ", ".join(dict.fromkeys([*code.co_freevars, *free]))
    module: Any = ast.parse(f"class {_class_of(code)}:\n def outer({names}): pass")
    # The function's own name is global, unless the closure has it.
    named = isinstance(tree, ast.FunctionDef) and tree.name not in code.co_freevars
    inner = tree if isinstance(tree, ast.FunctionDef) else ast.Expr(tree)
    module.body[0].body[0].body = [ast.Global([code.co_name])] * named + [inner]
    flags = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        found = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, True)
    for _ in range(3):  # The class, `outer`, and the function, which comes after its defaults.
        found = [x for x in found.co_consts if isinstance(x, CodeType)][-1]
    return found


def _candidates(function: FunctionType) -> Iterator[Definition]:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    word = "lambda" if code.co_name == "<lambda>" else f"def {code.co_name}"
    for source in [text] if text else (x for x in _held_texts() if word in x):
        named = _definitions(source).get(code.co_name, ())
        yield from (tree for tree in named if not text or _start(tree) == code.co_firstlineno)


def _held_texts() -> Iterator[str]:
    """What was given to `python -c`, or to `exec` if a running function still has it."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if is_users(frame.f_code.co_filename)
    ]
    tables = {id(x): x for frame in frames for x in (frame.f_locals, frame.f_globals)}
    for held in sys.orig_argv, *(x for table in tables.values() for x in table.values()):
        parts = held if type(held) in (list, tuple) else [held]
        yield from (x for x in parts[:_MOST_SEARCHED] if type(x) is str)


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[str, list[Definition]]:
    """By name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    found = defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found[getattr(node, "name", "<lambda>")].append(node)
    return found


def _start(tree: Definition) -> int:
    return min(node.lineno for node in (tree, *getattr(tree, "decorator_list", ())))


def _class_of(code: CodeType) -> str:
    """The innermost class around the code, whose name goes into its private names."""
    parts = code.co_qualname.split(".")
    pairs = pairwise(parts)
    classes = [name for name, after in pairs if name.isidentifier() and after != "<locals>"]
    return classes[-1] if classes else "_"


def _meaning(code: CodeType) -> Iterator[Any]:
    """What the code does, apart from where its instructions lie."""
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    yield code.co_argcount, code.co_kwonlyargcount, starred, code.co_varnames
    for instruction in dis.get_instructions(code):
        name, operand = instruction.opname, instruction.argval
        if isinstance(operand, CodeType):
            yield from _meaning(operand)
        elif name not in _CALLING:
            is_place = instruction.opcode in dis.hasjrel or "<locals>" in str(operand)
            yield name.replace("METHOD", "ATTR"), None if is_place else (type(operand), operand)
