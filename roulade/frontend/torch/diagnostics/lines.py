"""Finds the line of the user's code that an error, a node or the present moment belongs to."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import sympy
import torch
from torch.fx import GraphModule, Node

from roulade_runtime.report import printable

Frame: TypeAlias = tuple[str, int, str | None]  # A file, a line's number, and its text if known.

_TEXT_SHOWN = 160
_OURS = Path(__file__).parents[3]
_TOOLS = _OURS, *(Path(str(module.__file__)).parent for module in (torch, np, sympy))
_STANDARD = Path(sysconfig.get_path("stdlib"))
_FX_CODE = "<eval_with_key"
_GENERATED = (_FX_CODE, "<frozen ", "fx_generated_")
_PRINTED_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*(?:\n    (.*))?', re.MULTILINE)


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str
    caller: "Line | None" = None  # For a line of an installed package, the user's that led to it.

    def __str__(self) -> str:
        text = self.text if len(self.text) <= _TEXT_SHOWN else f"{self.text[:_TEXT_SHOWN]}..."
        own = printable(f"{self.file}:{self.number}" + (f": {text}" if text else ""))
        return f"{own} (called from {self.caller})" if self.caller else own


_fixed = WeakKeyDictionary[Any, dict[int, Line | None]]()  # By `ShapeEnv`, and by the value.
_traces = WeakKeyDictionary[GraphModule, list[str]]()  # The `stack_trace` of each node.


def users_line(where: BaseException | Node | None = None) -> Line | None:
    """The innermost line that is neither Roulade's, PyTorch's nor Python's.

    It is taken from an exception's traceback, from where a node was traced, or from the stack.
    """
    if isinstance(where, Node):
        frames = _printed_frames(where.stack_trace or "")
    elif where is None:
        frames = _located(traceback.walk_stack(sys._getframe()))[::-1]
    else:
        frames = _located(traceback.walk_tb(where.__traceback__))
        # Dynamo interprets the bodies of `torch.cond` and its like, and keeps a stack of its own.
        for cause in causes(where):
            stack = getattr(cause, "real_stack", None) or ()
            frames += ((x.filename, x.lineno, None) for x in stack)
    lines = [_line(*frame) for frame in frames if is_users(frame[0])]
    if not lines:
        return _line_of_running_node(where) if isinstance(where, BaseException) else None
    last, written = lines[-1], [line for line in lines if not _is_installed(line.file)]
    caller = written[-1] if written and _is_installed(last.file) else None
    return Line(last.file, last.number, last.text, caller)


@cache
def is_users(file: str) -> bool:
    path = Path(file)
    if file.startswith(_GENERATED) or any(map(path.is_relative_to, _TOOLS)):
        return False
    return _is_installed(file) or not path.is_relative_to(_STANDARD)


def frames_to_record(_: object, stack: traceback.StackSummary) -> traceback.StackSummary:
    """For a node's `stack_trace`. PyTorch itself keeps only functions that are named `forward`."""
    model = next((k for k, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    inside = [x for x in stack[model:] if (x.filename, x.name) != ("<string>", "<lambda>")]
    users = [frame for frame in inside if is_users(frame.filename)]
    after = takewhile(lambda frame: not is_users(frame.filename), reversed(inside))
    if any(frame.filename.startswith(_FX_CODE) for frame in after):
        users += _frames_of_running_graph()
    written = [frame for frame in users if not _is_installed(frame.filename)]
    kept = users[-1:] if written[-1:] == users[-1:] else written[-1:] + users[-1:]
    return traceback.StackSummary.from_list(kept)


def noting_fixed_sizes(set_replacement: Callable[..., None]) -> Callable[..., None]:
    """For `ShapeEnv._set_replacement`, by which tracing learns that a size has only one value."""

    def noting(shape_env: Any, symbol: Any, value: Any, *rest: Any) -> None:
        if value.is_Integer:
            _fixed.setdefault(shape_env, {}).setdefault(int(value), users_line())
        set_replacement(shape_env, symbol, value, *rest)

    return noting


def line_that_fixed(fake: Any, extent: int) -> Line | None:
    """Where a symbolic extent of a traced input became this number."""
    return _fixed.get(fake.fake_mode.shape_env, {}).get(extent)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and then those that led to it."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def _line_of_running_node(error: BaseException) -> Line | None:
    """PyTorch decomposes a graph by running it, with none of the user's code on the stack."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = (x.f_locals.get("n") for x in reversed(frames) if x.f_code.co_name == "run_node")
    return next(filter(None, (users_line(x) for x in running if isinstance(x, Node))), None)


def _frames_of_running_graph() -> list[traceback.FrameSummary]:
    """A loop's or a branch's body is traced twice: from Python, then from its graph's code."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(_FX_CODE):
            module = frame.f_locals.get("self")
            if not isinstance(module, GraphModule):
                break
            if module not in _traces:
                _traces[module] = [node.stack_trace or "" for node in module.graph.nodes]
            place = (module._lineno_map or {}).get(number - module._prologue_start)
            found = _printed_frames("" if place is None else _traces[module][place])
            users = (x for x in found if is_users(x[0]))
            return [traceback.FrameSummary(file, n, "", line=text) for file, n, text in users]
    return []


def _printed_frames(stack: str) -> list[Frame]:
    return [(file, int(number), text) for file, number, text in _PRINTED_FRAME.findall(stack)]


def _located(frames: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """Leaves out the wrappers that PyTorch makes with `eval`, which belong to no module."""
    return [(x.f_code.co_filename, n, None) for x, n in frames if "__name__" in x.f_globals]


def _line(file: str, number: int, text: str | None) -> Line:
    """A node brings its text along: a .pt2 file must not choose which files are read."""
    return Line(file, number, (linecache.getline(file, number) if text is None else text).strip())


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file
