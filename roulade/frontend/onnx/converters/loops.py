"""Loop and Scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeAlias, TypeVar

from .... import ops
from ....errors import ModelError, UnsupportedError
from ....ir import Size, Value
from ....ir import sizes as sz
from ....ir.control import is_index
from ....ops.flow import depends_on_data, sizes_from_now
from ....ops.trip_counts import ENDLESS, finite
from ..importer import Body
from ..partial_evaluation import current, in_loop, known_size
from ..registry import Anything, Condition, Item, condition, converts, tensor
from ..sequences import Form, Packed, form_of, pack, unpack

T = TypeVar("T")
# The next condition, the next carried values, and this trip's rows.
Trip: TypeAlias = tuple[Value, list[Value], list[Value]]


def _keeping_shapes(converter: Callable[..., T]) -> Callable[..., T]:
    """A window that moves with a loop is cut short at the end, so its width is measured.

    A measured size cannot leave the loop. If one would, the windows must all be whole.
    """

    @wraps(converter)
    def convert(*inputs: Any, **attributes: Any) -> T:
        evaluator = current()
        before = evaluator.measured_windows
        try:
            return converter(*inputs, **attributes)
        except UnsupportedError:
            if evaluator.measured_windows == before:
                raise
        evaluator.whole_windows = True
        try:
            return converter(*inputs, **attributes)
        finally:
            evaluator.whole_windows = False

    return convert


@converts("Loop")
@_keeping_shapes
def loop(
    limit: Value | None = None, start: Condition | None = None, *initial: Anything, body: Body
) -> tuple[Item, ...]:
    """It is built again whenever a sequence outgrows the form in which it is carried."""
    if len(body.graph.input) < 2 or not body.graph.output:
        raise ModelError("its body must take a trip and a condition, and give a condition")
    count = None if limit is None else known_size(limit)
    most: Value | Size | None = limit
    if count is not None:
        most = None if sz.at_most(ENDLESS, count) else sz.maximum(finite(count), 0)
    start = ops.constant(True) if start is None else start
    is_inner = sizes_from_now()
    forms = [form_of([item], is_inner) for item in initial]
    while True:
        try:
            step = partial(_trip, body, forms, is_inner)
            last, rows = ops.while_loop(step, start, pack(forms, initial), most)
            return *unpack(forms, last), *rows
        except _Outgrown as outgrown:
            forms = outgrown.forms


@dataclass
class _Outgrown(Exception):  # Not an error.
    forms: list[Form]


def _trip(
    body: Body,
    forms: list[Form],
    is_inner: Callable[[Size], bool],
    trip: Value,
    carried: list[Value],
) -> Trip:
    given = unpack(forms, carried)
    # The trip and the condition are scalars, unless the body declares them as vectors.
    ranks = (min(len(x.type.tensor_type.shape.dim), 1) for x in body.graph.input)
    heads = [ops.reshape(x, [1] * next(ranks)) for x in (trip, ops.constant(True))]
    with in_loop():
        again, *results = body(*heads, *given)
    if len(results) < len(given):
        raise ModelError(f"its body gives {len(results)} values, but carries {len(given)}")
    pairs = list(zip(given, results, strict=False))
    if (needed := [form_of(pair, is_inner) for pair in pairs]) != forms:
        raise _Outgrown(needed)
    after: list[Value] = []
    for form, (old, new) in zip(forms, pairs, strict=True):
        values = form.pack(new)
        after += values if isinstance(old, Packed) else map(_fitted, values, form.pack(old))
    return condition(again), after, list(map(tensor, results[len(given) :]))


@converts("Scan", since=9)
@_keeping_shapes
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    first, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    # A loop that runs backwards needs no reversed copies.
    reverse = bool(scan_input_directions) and all(scan_input_directions)

    def step(carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        with in_loop():
            results = [tensor(item) for item in body(*carried, *rows)]
        if len(results) < len(carried):
            raise ModelError(f"its body gives {len(results)} values, but carries {len(carried)}")
        return list(map(_fitted, results, carried)), results[len(carried) :]

    def flipped(x: Value, backwards: int) -> Value:
        return ops.flip(x, 0) if bool(backwards) != reverse else x

    ways = _ways(scanned, scan_input_axes, scan_input_directions)
    scan_inputs = [flipped(ops.move_axis(x, axis, 0), backwards) for x, axis, backwards in ways]
    trips: Size = scan_inputs[0].shape[0]
    last, scan_outputs = ops.scan(step, first, scan_inputs, trips, reverse)
    ways = _ways(scan_outputs, scan_output_axes, scan_output_directions)
    return *last, *(ops.move_axis(flipped(x, backwards), 0, axis) for x, axis, backwards in ways)


def _ways(
    tensors: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Value, int, int]]:
    if {len(axes), len(directions)} - {0, len(tensors)}:
        raise ModelError(f"its axes and directions do not fit {len(tensors)} tensors")
    zeros = [0] * len(tensors)
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _fitted(new: Value, old: Value) -> Value:
    """A carried value whose extents keep their old names, where they may be the same ones."""
    if new.rank != old.rank:
        return new  # The loop refuses it.
    message = f"a carried {old.type} must keep its shape, but becomes {new.type}"
    shape = list(new.shape)
    for axis, (a, b) in enumerate(zip(new.shape, old.shape, strict=True)):
        varies = depends_on_data(a, b) or any(map(is_index, sz.symbols(a, b)))
        if not (varies or sz.at_most(a + 1, b) or sz.at_most(b + 1, a)):
            ops.require_equal(a, b, message)
            shape[axis] = b
    return ops.view(new, shape, lambda *index: index)
