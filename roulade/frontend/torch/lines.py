"""Finds the line of the user's code that an error, a node or the present moment belongs to."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TypeAlias

import numpy as np
import sympy
import torch
from torch.fx import Node

from ...runtime.report import printable

Frame: TypeAlias = tuple[str, int, str | None]  # A file, a line's number, and its text if known.

_TEXT_SHOWN = 160
_OURS = Path(__file__).parents[2]
_TOOLS = _OURS, *(Path(str(module.__file__)).parent for module in (torch, np, sympy))
_STANDARD = Path(sysconfig.get_path("stdlib"))
_GENERATED = ("<eval_with_key", "<frozen ", "fx_generated_")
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


def users_line(where: BaseException | Node | None = None) -> Line | None:
    """The innermost line that is neither Roulade's, PyTorch's nor Python's.

    It is taken from an exception's traceback, from where a node was traced, or from the stack.
    """
    if isinstance(where, Node):
        found = _PRINTED_FRAME.findall(where.stack_trace or "")
        frames: list[Frame] = [(file, int(number), text) for file, number, text in found]
    elif where is None:
        frames = _located(traceback.walk_stack(sys._getframe()))[::-1]
    else:
        frames = _located(traceback.walk_tb(where.__traceback__))
        # Dynamo interprets the bodies of `torch.cond` and its like, and keeps a stack of its own.
        for cause in causes(where):
            frames += ((x.filename, x.lineno, None) for x in getattr(cause, "real_stack", 0) or ())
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
    users = [frame for frame in stack[model:] if is_users(frame.filename)]
    written = [frame for frame in users if not _is_installed(frame.filename)]
    kept = users[-1:] if written[-1:] == users[-1:] else written[-1:] + users[-1:]
    return traceback.StackSummary.from_list(kept)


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


def _located(frames: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """Leaves out the wrappers that PyTorch makes with `eval`, which belong to no module."""
    return [(x.f_code.co_filename, n, None) for x, n in frames if "__name__" in x.f_globals]


def _line(file: str, number: int, text: str | None) -> Line:
    """A node brings its text along: a .pt2 file must not choose which files are read."""
    return Line(file, number, (linecache.getline(file, number) if text is None else text).strip())


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file
