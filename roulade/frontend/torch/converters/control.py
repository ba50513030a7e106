"""`torch.cond`, `while_loop`, `scan` and `map`. A body arrives as a Python function."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch._higher_order_ops.map
import torch._higher_order_ops.scan
import torch._higher_order_ops.wrap

from .... import ops
from ....errors import UnsupportedError
from ....ir import Value
from ..registry import converts
from ..scalars import Number, Operand, as_tensor

Body: TypeAlias = Callable[..., list[Any]]

higher_order = torch.ops.higher_order


@converts(higher_order.cond)
def cond(condition: Operand, yes: Body, no: Body, operands: Sequence[Any]) -> list[Any]:
    built: list[list[Any]] = []

    def branch(body: Body) -> list[Value]:
        built.append(body(*operands))
        return [as_tensor(x) for x in built[-1] if x is not None]

    results = iter(ops.cond(as_tensor(condition), lambda: branch(yes), lambda: branch(no)))
    return [None if x is None else _like(next(results), x) for x in built[0]]


@converts(higher_order.while_loop)
def while_loop(test: Body, body: Body, first: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
    def goes_on(carried: Sequence[Value]) -> Value:
        return as_tensor(test(*map(_like, carried, first), *shared)[0])

    def step(trip: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        after = _carried(body(*map(_like, carried, first), *shared), carried)
        return goes_on(after), after, []

    start = [as_tensor(x) for x in first]
    return list(map(_like, ops.while_loop(step, goes_on(start), start)[0], first))


@converts(higher_order.scan)
def scan(body: Body, first: Sequence[Value], xs: Sequence[Value], shared: Any) -> list[Any]:
    rows: list[Value | None] = []

    def step(carried: list[Value], scanned: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*carried, *scanned, *shared)
        rows.extend(results[len(carried) :])
        return _carried(results[: len(carried)], carried), [x for x in rows if x is not None]

    last, scan_outputs = ops.scan(step, first, xs, xs[0].shape[0])
    return [*last, *(None if row is None else scan_outputs.pop(0) for row in rows)]


@converts(higher_order.map_impl)
def map_(body: Body, xs: Sequence[Value], shared: Sequence[Any]) -> list[Any]:
    return scan(body, [], xs, shared)


@converts(higher_order.wrap_with_set_grad_enabled)
def with_gradients(enabled: bool, body: Body, *operands: Any) -> list[Any]:
    return body(*operands)


def _like(value: Value, original: Any) -> Value | Number:
    """Python's numbers pass through loops and branches as scalars."""
    return value if isinstance(original, Value) else Number(value)


def _carried(after: Sequence[Operand], before: Sequence[Value]) -> list[Value]:
    values = [as_tensor(x) for x in after]
    if [x.rank for x in values] != [x.rank for x in before]:
        raise UnsupportedError(f"a loop carries {list(before)} into a trip, and {values} out")
    return [ops.with_shape(x, old.shape) for x, old in zip(values, before, strict=True)]
