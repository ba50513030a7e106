"""Runs a user's schedule on TVM's `Schedule`, with a knob for each decision that it samples."""

import hashlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from ...errors import ModelError, RouladeError, UnsupportedError
from ...ops.custom import argument
from ...ops.expressions import Allocate, Block, For, Integer, Load, Store, Tree, When
from .computes import check_depth
from .parsing import Parser, dtype_of, key_of

_EXPLORATIONS = 8  # Runs with random decisions, to find those that only others lead to.
_INNER_TILES = (16, 4)  # The largest default factors, from the innermost out.
_SYMBOLIC_TILES = 64  # An extent that is not known is tiled by the divisors of this.
_LOCATIONS = range(-2, 8)  # Inlined, at the root, or at one of the outermost loops.

# Only what turns blocks into loops. TVM's later passes assume alignment, and fold `x * 0`.
_LOWERING = (
    *("CanonicalizeLoop", "LowerInitBlock", "PlanAndUpdateBufferAllocationLocation"),
    *("ConvertBlocksToOpaque", "CompactBufferAllocation", "LowerMatchBuffer", "LowerOpaqueBlock"),
)

# From a knob's name, the values that fit here, and the default among them, to a value.
Decide = Callable[[str, list[int], int], int]


class Sampling(s_tir.Schedule):
    """A schedule whose samples are decided from outside."""

    __slots__ = ("decide", "samples")

    def __init__(self, function: Any, decide: Decide) -> None:
        super().__init__(function, seed=1, error_render_level="detail")
        self.decide, self.samples = decide, 0

    def sample_categorical(self, candidates: Any, probs: Any, decision: Any = None) -> Any:
        if decision is None:
            values = [int(x) for x, p in zip(candidates, probs, strict=True) if p > 0]
            likeliest = int(candidates[list(probs).index(max(probs))])
            value = self.decide(self._next("choice"), values, likeliest)
            decision = list(map(int, candidates)).index(value)
        return super().sample_categorical(candidates, [float(p) for p in probs], decision)

    def sample_perfect_tile(
        self, loop: Any, n: int, max_innermost_factor: int = 16, decision: Any = None
    ) -> list[Any]:
        if decision is None:
            name, extent = self._next("tile"), getattr(self.get(loop).extent, "value", None)
            rest, factors = extent or _SYMBOLIC_TILES, list[int]()
            for level in range(n - 1):
                limit = max_innermost_factor if level == 0 and max_innermost_factor > 0 else rest
                fitting = [k for k in divisors(rest) if k <= limit]
                usual = max(k for k in fitting if k <= (*_INNER_TILES, 1)[min(level, 2)])
                factors.insert(0, self.decide(f"{name}.{n - 1 - level}", fitting, usual))
                rest //= factors[0]
            if not isinstance(extent, int):  # `split` works out a factor that is None.
                return [None, *(self.sample_categorical([k], [1.0], 0) for k in factors)]
            decision = [rest, *factors]
        return super().sample_perfect_tile(loop, n, max_innermost_factor, decision)

    def sample_compute_location(self, block: Any, decision: Any = None) -> Any:
        if decision is None:  # TVM takes the nearest place that exists.
            decision = self.decide(self._next("location"), list(_LOCATIONS), -1)
        return super().sample_compute_location(block, decision)

    def sample_partitioned_tile(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("sample_partitioned_tile is not supported: use sample_perfect_tile")

    def _next(self, kind: str) -> str:
        self.samples += 1
        return f"{kind}{self.samples - 1}"


class UserLoops:
    """A schedule for one function, whose parameters are the operands and then the results.

    `sizes` are the function's free variables.
    """

    def __init__(self, function: Any, schedule: Callable[[Any], Any], sizes: Sequence[Any]):
        self._function, self._schedule, self._sizes = function, schedule, sizes
        self._known: dict[frozenset[tuple[str, int]], bool] = {}
        options, usual, chance = dict[str, set[int]](), dict[str, int](), random.Random(0)
        traces, working, errors = [], list[dict[str, int]](), list[RouladeError]()
        for run in range(_EXPLORATIONS):
            taken: dict[str, int] = {}

            def decide(name: str, fitting: list[int], default: int) -> int:
                options.setdefault(name, set()).update(fitting)
                usual.setdefault(name, default)
                taken[name] = chance.choice(fitting) if run else default  # noqa: B023
                return taken[name]  # noqa: B023

            try:
                done = self._run(decide)
                traces.append(str(done.trace))
                if not working:
                    traces.append(repr(self._lower(done)))
                    working.append(taken)
            except RouladeError as error:
                errors.append(error)
            if not options:
                break
        if not working:
            raise errors[0]
        self.space = {name: sorted(values) for name, values in options.items()}
        self.default = usual | working[0]
        text = repr((traces, self.space))
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:20]

    def allows(self, knobs: Mapping[str, int]) -> bool:
        """A knob that the schedule never comes to must have its default."""
        key, unread = frozenset(knobs.items()), {k: knobs[k] for k in self.space}

        def decide(name: str, fitting: list[int], default: int) -> int:
            if (value := unread.pop(name, default)) not in fitting:
                raise ModelError(f"{name} cannot be {value}")
            return value

        if key not in self._known:
            try:
                self._run(decide)
                self._known[key] = unread.items() <= self.default.items()
            except RouladeError:
                self._known[key] = False
        return self._known[key]

    def statements(self, knobs: Mapping[str, int]) -> Tree:
        return self._lower(self._run(lambda name, _, default: knobs.get(name, default)))

    def _run(self, decide: Decide) -> Any:
        schedule = Sampling(self._function, decide)
        try:
            returned = self._schedule(schedule)
        except Exception as error:
            raise _failure(error) from error
        if returned is not None and returned is not schedule:
            raise ModelError("its schedule must change the Schedule that it gets, not give another")
        before, after = (map(key_of, f.params) for f in (self._function, schedule.mod["main"]))
        if list(before) != list(after):
            raise UnsupportedError("its schedule changes the layout of an operand or a result")
        return schedule

    def _lower(self, schedule: Any) -> Tree:
        passes = [getattr(s_tir.transform, name)() for name in _LOWERING]
        try:
            function = tvm.transform.Sequential(passes)(schedule.mod)["main"]
        except Exception as error:
            raise _failure(error) from error
        parser = Parser({key_of(x): argument(k).size for k, x in enumerate(self._sizes)})
        for parameter in function.params:
            parser.place(parameter)
        tree = _statement(parser, [function.body], 0)
        check_depth(tree)
        return tree


def _statement(parser: Parser, statements: Sequence[Any], depth: int) -> Tree:
    found: list[Tree] = []
    for k, statement in enumerate(statements):
        if isinstance(statement, tirx.AllocBuffer):
            buffer = statement.buffer
            shape = tuple(Integer("int64", parser.size(n)) for n in buffer.shape)
            place, dtype = parser.place(buffer), dtype_of(buffer)
            body = _statement(parser, statements[k + 1 :], depth)
            return Block((*found, Allocate(dtype, place, shape, body)))
        if isinstance(statement, tirx.Bind):  # A temporary of rank 0.
            store = _store(parser, statement.var, statement.value)
            body = Block((store, _statement(parser, statements[k + 1 :], depth)))
            return Block((*found, Allocate(store.target.dtype, store.target.place, (), body)))
        if isinstance(statement, tirx.SeqStmt):
            found.append(_statement(parser, list(statement.seq), depth))
        elif isinstance(statement, tirx.For):
            kind = tirx.ForKind(statement.kind).name
            parser.bind_index(statement.loop_var, depth, statement.min)
            extent = parser.tree(statement.extent)
            found.append(For(kind, extent, _statement(parser, [statement.body], depth + 1)))
        elif isinstance(statement, tirx.IfThenElse):
            sides = statement.then_case, statement.else_case
            yes, no = (_statement(parser, [] if x is None else [x], depth) for x in sides)
            found.append(When(parser.tree(statement.condition), yes, no))
        elif isinstance(statement, tirx.BufferStore):
            target = tirx.BufferLoad(statement.buffer, list(statement.indices))
            found.append(_store(parser, target, statement.value))
        elif isinstance(statement, tirx.AttrStmt):  # A hint, such as a pragma.
            if "thread" in statement.attr_key:
                raise UnsupportedError("its schedule binds a loop to the threads of a GPU")
            found.append(_statement(parser, [statement.body], depth))
        elif isinstance(statement, tirx.Evaluate):
            parser.tree(statement.value)  # Refuses a call that has an effect.
        else:
            kind = type(statement).__name__
            raise UnsupportedError(f"its schedule gives a {kind} statement, which is not supported")
    return found[0] if len(found) == 1 else Block(tuple(found))


def _store(parser: Parser, target: Any, value: Any) -> Store:
    load = parser.tree(target)
    assert isinstance(load, Load)
    return Store(load, parser.tree(value))


def _failure(error: Exception) -> RouladeError:
    kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
    return kind(f"its schedule failed: {type(error).__name__}: {str(error).strip()}")


def divisors(number: int) -> list[int]:
    low = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return sorted({*low, *(number // k for k in low)})
