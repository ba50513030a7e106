"""What stands in for Python's and PyTorch's own functions, where their arguments are symbolic.

Each gives `NotImplemented` if it has nothing to add, and the original is then called.
"""

import builtins
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._sympy.functions import IntTrueDiv

from . import library
from .branches import tensor_truth
from .forms import Array, Either, Maybe, Number, Record, joined, kind_of
from .functions import followed
from .refusals import Conflict, Refusal
from .regions import require, table_of
from .runs import Run, Table, has_runs, is_listlike, length_of
from .sequences import (
    Deferred,
    backwards,
    count_of,
    counting,
    is_endless,
    is_long,
    is_numbers,
    pieces,
    pop,
    rows,
    run_of,
    whole,
    zipped,
)
from .session import absence, current
from .symbols import (
    NUMBERS,
    SYMBOLIC,
    Bool,
    Int,
    expr_of,
    guarded,
    is_open,
    negation,
    number_of,
    settled,
    surely,
)

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_OWN: Any = NotImplemented


def _replaces(*originals: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def _is_lazy(x: Any) -> bool:
    return isinstance(x, Deferred) or ((count := count_of(x)) is not None and is_long(count))


def _walk(run: Run) -> Deferred:
    return Deferred(lambda: iter(whole([run])), run)


def _number(x: Any) -> Any:
    return settled(x.item() if isinstance(x, Tensor) else x)


@_replaces(range)
def range_(*bounds: Any) -> Any:
    bounds = tuple(map(_number, bounds))
    if not any(isinstance(n, torch.SymInt) for n in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_open(step):
        require(step != 0, "ValueError: range() arg 3 must not be zero")
        sign = 1 if surely(step >= 0) else torch.sym_ite(step > 0, 1, -1)
    elif step == 0:
        raise ValueError("range() arg 3 must not be zero")
    else:
        sign = 1 if step > 0 else -1
    span, stride = (stop - start) * sign, torch.sym_max(step * sign, 1)
    span = span if surely(span >= 0) else torch.sym_max(span, 0)
    return (counting(start, (span + stride - 1) // stride, step),)


@_replaces(itertools.count)
def count_(start: Any = 0, step: Any = 1) -> Any:
    if not all(isinstance(n, int | torch.SymInt) for n in (start, step)):
        return _OWN
    return Deferred(lambda: itertools.count(start, step), counting(start, None, step))


@_replaces(len)
def len_(x: Any) -> Any:
    if isinstance(x, Tensor) and x.ndim:
        return x.shape[0]
    return length_of(x) if has_runs(x) else _OWN


@_replaces(iter)
def iter_(x: Any, *sentinel: Any) -> Any:
    if isinstance(x, Deferred) and not sentinel:
        return x
    return _walk(run_of(x)) if not sentinel and _is_lazy(x) else _OWN


@_replaces(enumerate)
def enumerate_(iterable: Any, start: Int = 0) -> Any:
    if count_of(iterable) is not None and _is_lazy(iterable):
        run = run_of(iterable)
        return _walk(zipped([counting(start, run.count, 1), run], run.count))
    is_pushed = isinstance(iterable, Deferred) or is_open(start)
    return followed(library.enumerate_)(iterable, start) if is_pushed else _OWN


@_replaces(zip)
def zip_(*parts: Any, strict: bool = False) -> Any:
    if any(type(part) is Run for part in parts):
        return _unzip(parts)
    counts = [count_of(x) for x in parts if not is_endless(x)]
    if not counts or any(n is None for n in counts):
        return _OWN
    if all(isinstance(n, int) for n in counts) and not all(map(is_long, counts)):
        return _OWN
    for other in counts[1:] * strict:
        if (equal := settled(other == counts[0])) is False:
            return _OWN
        require(equal, "ValueError: the arguments of zip() differ in length")
    count = functools.reduce(_least, counts)
    # An iterator that is longer than the others is not used up.
    runs = [run_of(x, (n := count_of(x)) is not None and surely(n <= count)) for x in parts]
    return _walk(zipped(runs, count))


def _least(a: Int, b: Int) -> Int:
    return a if surely(a <= b) else b if surely(b <= a) else torch.sym_min(a, b)


def _unzip(items: Sequence[Any]) -> Any:
    """`zip(*pairs)`."""
    table = table_of(items)
    if not isinstance(table.form, Record) or not is_listlike(table.form.model):
        return zip(*whole(list(items)), strict=False)
    columns, count, found = iter(table.columns), length_of(items), []
    for part in table.form.parts:
        own = Table(part, [next(columns) for spec in part.specs() for _ in spec.columns()])
        found.append((own.run(count),))
    return iter(found)


@_replaces(reversed)
def reversed_(x: Any) -> Any:
    if isinstance(x, Deferred) or not _is_lazy(x):
        return _OWN
    return _walk(backwards([run_of(x)])[0])


@_replaces(list)
def list_(x: Any = ()) -> Any:
    if isinstance(x, Deferred) and x.push:
        return followed(library.collected)(x)
    if has_runs(x) or is_numbers(x):
        return list(x)
    return [run_of(x)] if count_of(x) is not None and _is_lazy(x) and type(x) is not range else _OWN


@_replaces(tuple)
def tuple_(x: Any = ()) -> Any:
    return _OWN if (items := list_(x)) is _OWN else tuple(items)


@_replaces(sum)
def sum_(items: Any, /, start: Any = 0) -> Any:
    if not _is_lazy(items) or type(items) is range or is_numbers(items):
        return _OWN
    items = list_(items) if isinstance(items, Tensor) else items
    if has_runs(items) and guarded(length_of(items) > 0):
        table = table_of(items)
        is_tensor = isinstance(table.form, Array) and not table.form.spec.ragged
        if is_tensor and (column := table.columns[0]).is_floating_point():
            return start + column.sum(0)
    return followed(library.sum_)(items, start)


@_replaces(any)
def any_(items: Any) -> Any:
    return _OWN if type(items) is range else followed(library.any_)(items)


@_replaces(all)
def all_(items: Any) -> Any:
    return _OWN if type(items) is range else followed(library.all_)(items)


@_replaces(map)
def map_(function: Any, *sequences: Any) -> Any:
    return followed(library.map_)(function, *sequences)


@_replaces(functools.reduce)
def reduce_(function: Any, items: Any, *initial: Any) -> Any:
    return followed(library.reduce_)(function, items, *initial) if _is_lazy(items) else _OWN


@_replaces(itertools.accumulate)
def accumulate_(iterable: Any, *args: Any, **kwargs: Any) -> Any:
    return followed(library.accumulate_)(iterable, *args, **kwargs) if _is_lazy(iterable) else _OWN


def extreme(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max`, which export replaces by functions of its own."""
    if kwargs or not args:
        return _OWN
    if len(args) == 1:
        is_lazy = _is_lazy(args[0]) and not isinstance(args[0], range | Tensor)
        items = list_(args[0]) if is_lazy else _OWN
        if not has_runs(items):
            return _OWN if items is _OWN else original(items)
        return followed(library.reduce_)(original, items)
    if all(isinstance(x, NUMBERS) for x in args) and any(map(is_open, args)):
        return functools.reduce(torch.sym_max if original is builtins.max else torch.sym_min, args)
    return _OWN


@_replaces(int)
def int_(x: Any = 0, *base: Any) -> Any:
    x = _number(x)
    if isinstance(x, torch.SymBool):
        return torch.sym_ite(x, 1, 0)
    return torch.sym_int(x) if isinstance(x, SYMBOLIC) else int(x, *base)


@_replaces(float)
def float_(x: Any = 0.0) -> Any:
    x = _number(x)
    return (
        torch.sym_float(int_(x) if isinstance(x, torch.SymBool) else x)
        if is_open(x) or isinstance(x, SYMBOLIC)
        else float(x)
    )


def truth(x: Any) -> Bool:
    if isinstance(x, bool | torch.SymBool):
        return x
    if isinstance(x, SYMBOLIC):
        return x != 0
    if isinstance(x, Tensor):
        return tensor_truth(x)
    return length_of(x) > 0 if has_runs(x) else bool(x)


@_replaces(bool)
def bool_(x: Any = False) -> Any:
    return answer if is_open(answer := truth(x)) else bool(answer)


@_replaces(isinstance)
def isinstance_(x: Any, kinds: Any) -> Any:
    if type(x) is Deferred and kinds is GeneratorType:
        return x.push is not None
    if type(x) is Either:
        raise Refusal("which function or module this is depends on data")
    answer = isinstance(x, kinds) or (type(x) in _PLAIN and issubclass(_PLAIN[type(x)], kinds))
    if not is_open(absent := absence(x)) or answer == isinstance(None, kinds):
        return answer
    return negation(absent) if answer else absent


@_replaces(type)
def type_(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], FakeTensor):
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else Tensor
    return _PLAIN[type(args[0])] if len(args) == 1 and is_open(args[0]) else _OWN


@_replaces(math.ceil)
def ceil(x: Any) -> Any:
    """`math.ceil(a / b)` counts chunks, and less can be proven about it than about `//`."""
    if not isinstance(x, torch.SymFloat) or not isinstance(expr_of(x), IntTrueDiv):
        return _OWN
    a, b = map(number_of, expr_of(x).args)
    return (a + b - 1) // b if surely(b > 0) else _OWN


def _real_function(name: str, x: Any, *more: Any) -> Any:
    if more or not is_open(x := _number(x)):
        return getattr(math, name)(x, *more)
    result = getattr(torch, name)(torch.scalar_tensor(x, dtype=torch.float64))
    return tensor_truth(result) if result.dtype == torch.bool else result.item()


for _name in "sqrt exp log log2 log10 log1p sin cos tan tanh isnan isinf isfinite".split():  # noqa: SIM905
    FUNCTIONS[getattr(math, _name)] = partial(_real_function, _name)


@_replaces(torch.unbind, Tensor.unbind)
def unbind(input: Tensor, dim: int = 0) -> Any:
    return (rows(input, dim),) if is_long(settled(input.shape[dim])) else _OWN


@_replaces(torch.split, Tensor.split)
def split(tensor: Tensor, split_size: Any = None, dim: int = 0, **named: Any) -> Any:
    size = named.get("split_size_or_sections", split_size)
    if not isinstance(size, int | torch.SymInt) or not surely(size > 0):
        return _OWN
    run = pieces(tensor, size, dim)
    run.whole = lambda: tensor.split(size, dim)
    return (run,) if is_long(run.count) else _OWN


@_replaces(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: Int, dim: int = 0) -> Any:
    extent = settled(input.shape[dim])
    if (
        not surely(chunks > 0)
        or not (is_long(extent) or is_long(chunks))
        or not guarded(extent > 0)
    ):
        return _OWN
    run = pieces(input, torch.sym_max((extent + chunks - 1) // chunks, 1), dim)
    run.whole = lambda: input.chunk(chunks, dim)
    return (run,) if is_long(run.count) else _OWN


@_replaces(Tensor.tolist, FakeTensor.tolist)
def tolist(x: Tensor) -> Any:
    if not x.ndim or not is_long(settled(x.numel())) or current().memory.is_constant(x):
        return _OWN
    if x.ndim > 1:
        return followed(library.listed)(x, lambda row: [_listed(row)])
    dtype = torch.float64 if x.is_floating_point() else kind_of(x.dtype == torch.bool or 0)
    return [Table(Number(dtype), [x.to(dtype)]).run()]


def _listed(x: Tensor) -> Any:
    return x.tolist() if (items := tolist(x)) is _OWN else items


def _present(table: Table) -> Table:
    if not isinstance(table.form, Maybe):
        return table
    require(negation(tensor_truth(table.columns[0].any())), "TypeError: a list holds None")
    return Table(table.form.present, table.columns[1:])


def _stacked(items: Any) -> Tensor:
    table = _present(table_of(items))
    if not isinstance(table.form, Array) or table.form.spec.ragged:
        raise Conflict("the items of a list are not tensors of one shape")
    return table.columns[0]


@_replaces(torch.stack)
def stack(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    if not has_runs(tensors):
        return _OWN
    require(length_of(tensors) > 0, "RuntimeError: stack expects a non-empty TensorList")
    stacked = _stacked(tensors).movedim(0, dim if axis is None else axis)
    return stacked.clone(memory_format=torch.contiguous_format)


@_replaces(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    if not has_runs(tensors):
        return _OWN
    dim = dim if axis is None else axis
    require(length_of(tensors) > 0, "ValueError: torch.cat(): expected a non-empty list of Tensors")
    return torch.cat(
        [_joined(_present(x.pack()), dim) if type(x) is Run else x for x in tensors], dim
    )


def _joined(table: Table, dim: int) -> Tensor:
    if not isinstance(table.form, Array) or not (rank := len(table.form.spec.shape)):
        raise Conflict("the items of a list are not tensors with an axis")
    if table.form.spec.ragged not in ([], [dim % rank]):
        raise Conflict("the items of a list differ along another axis than they are joined on")
    return table.columns[1] if table.form.spec.ragged else joined(table.columns[0], dim % rank)


@_replaces(torch.vstack)
def vstack(tensors: Any) -> Any:
    if not has_runs(tensors):
        return _OWN
    return cat(followed(library.listed)(tensors, lambda x: [torch.atleast_2d(x)]))


@_replaces(torch.tensor, torch.as_tensor)
def tensor(data: Any = None, dtype: Any = None, **options: Any) -> Any:
    if not has_runs(data):
        return _OWN
    table = table_of(data)
    if isinstance(table.form, Number):
        x, is_float = table.columns[0], table.form.dtype == torch.float64
        return x.to(dtype or (torch.get_default_dtype() if is_float else x.dtype), copy=True)
    return _stacked(data).to(dtype, copy=True)


for _name, _dtype in ("Long", torch.int64), ("Int", torch.int32), ("Float", torch.float32):
    FUNCTIONS[getattr(torch, f"{_name}Tensor")] = partial(lambda d, *x: tensor(*x[:1], d), _dtype)


@_replaces(list.extend, deque.extend)
def extend(items: Any, more: Any) -> Any:
    more = more if (found := list_(more)) is _OWN else found
    return items.extend(whole(more) if getattr(items, "maxlen", None) else more)


@_replaces(list.insert)
def insert(items: Any, index: Int, item: Any) -> Any:
    return items.insert(0, item) if index is not None and surely(index == 0) else _OWN


@_replaces(list.reverse, deque.reverse)
def reverse(items: Any) -> None:
    flipped = backwards(items)
    items.clear()
    items.extend(flipped)


@_replaces(list.pop, deque.pop)
def pop_(items: Any, index: Int = -1) -> Any:
    return pop(items, index) if has_runs(items) else _OWN


@_replaces(deque.popleft)
def popleft(items: Any) -> Any:
    return pop_(items, 0)


@_replaces(print)
def print_(*args: Any, **kwargs: Any) -> None:
    if not current().probes:
        with current().describing():
            print(*args, **kwargs)
