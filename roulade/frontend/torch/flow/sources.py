"""Finds the syntax tree of a function, and compiles a tree back into that function's place."""

import __future__

import ast
import copy
import dis
import inspect
import linecache
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

# How a method is called depends on what the rest of its file imports.
_CALLING = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


def definition_of(function: FunctionType) -> Definition | None:
    """A copy of the tree. None if there is no source, or it has changed since it was imported."""
    code = function.__code__
    for tree in _definitions(_text_of(function)).get(code.co_firstlineno, ()):
        if getattr(tree, "name", "<lambda>") != code.co_name:
            continue
        rebuilt = compiled_like(code, tree)
        # pytest compiles a test's assertions to other code, which means the same.
        if list(_meaning(rebuilt)) == list(_meaning(code)) or "@pytest_ar" in code.co_names:
            return copy.deepcopy(tree)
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


def _text_of(function: FunctionType) -> str:
    file = function.__code__.co_filename
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, function.__globals__))


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """By their first line, which is that of the first decorator."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    found = defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    return found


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
