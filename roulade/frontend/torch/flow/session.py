"""What one trace of the model keeps track of."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from ..diagnostics.lines import Line
from ..mutation.holders import Holder
from .memory import Memory
from .refusals import Refusal
from .symbols import expr_of


@dataclass
class Attempt:
    """How to treat Python's control flow while one model is converted, and what came of it."""

    may_fix_sizes: bool  # Whether a symbolic size may turn out to be a constant.
    unrolls: bool = False  # Whether every loop of a fixed length is unrolled.
    notes: dict[Line | None, str] = field(default_factory=dict)
    fixed_loops: dict[Line | None, None] = field(default_factory=dict)  # Those that were captured.
    fixings: list[Refusal] = field(default_factory=list)  # Why symbolic sizes were fixed.
    result: Any = None  # The outline of the first trace's result. See `results`.
    results: dict[Any, Any] = field(default_factory=dict)  # The same, of each method.
    is_hopeless: bool = False  # Whether no other attempt can do better.


@dataclass
class Session:
    attempt: Attempt
    memory: Memory
    tracer: Any
    regions: list[Any] = field(default_factory=list)  # The loops and branches that are open.
    probes: int = 0  # How many of them are being tried out, with nothing recorded.
    has_runs: bool = False
    describes: bool = False  # Whether a message is being put together.
    handlers: list[Any] = field(default_factory=list)  # Give what each open `try` catches.
    frozen: list[Holder] = field(default_factory=list)  # Copies of containers, and their originals.
    copies: dict[Any, list[Holder] | None] = field(default_factory=dict)  # See `sharing`.
    # By `id`: a value that stands for None under a condition, and that condition.
    optional: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # By `id`: the cell of a variable, and that of its flag. See `bindings`.
    flags: dict[int, tuple[CellType, CellType]] = field(default_factory=dict)
    conditions: list[Any] = field(default_factory=list)  # Those that lead to where tracing is.
    raised: BaseException | None = None  # The latest error of a `raise` in the model.

    @contextmanager
    def describing(self) -> Iterator[None]:
        was, self.describes = self.describes, True
        try:
            yield
        finally:
            self.describes = was

    @contextmanager
    def given(self, conditions: list[Any]) -> Iterator[None]:
        was, self.conditions = self.conditions, conditions
        try:
            yield
        finally:
            self.conditions = was

    def note(self, refusal: Refusal) -> None:
        if not self.probes:
            self.attempt.notes.setdefault(refusal.line, unrolled(refusal.line, refusal.reason))


def unrolled(line: Line | None, reason: str) -> str:
    return f"a loop was left unrolled, as {reason} [{line}]"


_session: ContextVar[Session | None] = ContextVar("session", default=None)
running = _session.get


def absence(x: Any) -> Any:
    """When `x` is None: a bool, or a condition that depends on data."""
    session = _session.get()
    if not session or id(x) not in session.optional:
        return x is None
    absent = session.optional[id(x)][1]
    return False if ~expr_of(absent) in session.conditions else absent


def current() -> Session:
    session = _session.get()
    assert session, "no model is being traced"
    return session


@contextmanager
def within(session: Session) -> Iterator[None]:
    token = _session.set(session)
    try:
        with session.memory:
            yield
    finally:
        _session.reset(token)
