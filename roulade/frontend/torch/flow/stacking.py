"""PyTorch's functions that make a list of a tensor, or a tensor of a list."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from . import library
from .branches import tensor_truth
from .columns import joined
from .forms import Array, Maybe, Number
from .functions import followed
from .refusals import Conflict
from .regions import require, table_of
from .replacements import FUNCTIONS, OWN, replaces
from .runs import Run, Table, has_runs, length_of
from .sequences import (
    is_long,
    pieces,
    rows,
)
from .session import current
from .symbols import (
    Int,
    guarded,
    negation,
    settled,
    surely,
)
from .values import kind_of


@replaces(torch.unbind, Tensor.unbind)
def unbind(input: Tensor, dim: int = 0) -> Any:
    return (rows(input, dim),) if is_long(settled(input.shape[dim])) else OWN


@replaces(torch.split, Tensor.split)
def split(tensor: Tensor, split_size: Any = None, dim: int = 0, **named: Any) -> Any:
    size = named.get("split_size_or_sections", split_size)
    if not isinstance(size, int | torch.SymInt) or not surely(size > 0):
        return OWN
    run = pieces(tensor, size, dim)
    run.whole = lambda: tensor.split(size, dim)
    return (run,) if is_long(run.count) else OWN


@replaces(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: Int, dim: int = 0) -> Any:
    extent = settled(input.shape[dim])
    if (
        not surely(chunks > 0)
        or not (is_long(extent) or is_long(chunks))
        or not guarded(extent > 0)
    ):
        return OWN
    run = pieces(input, torch.sym_max((extent + chunks - 1) // chunks, 1), dim)
    run.whole = lambda: input.chunk(chunks, dim)
    return (run,) if is_long(run.count) else OWN


@replaces(Tensor.tolist, FakeTensor.tolist)
def tolist(x: Tensor) -> Any:
    if not x.ndim or not is_long(settled(x.numel())) or current().memory.is_constant(x):
        return OWN
    if x.ndim > 1:
        return followed(library.listed)(x, lambda row: [_listed(row)])
    dtype = torch.float64 if x.is_floating_point() else kind_of(x.dtype == torch.bool or 0)
    return [Table(Number(dtype), [x.to(dtype)]).run()]


def _listed(x: Tensor) -> Any:
    return x.tolist() if (items := tolist(x)) is OWN else items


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


@replaces(torch.stack)
def stack(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    if not has_runs(tensors):
        return OWN
    require(length_of(tensors) > 0, "RuntimeError: stack expects a non-empty TensorList")
    stacked = _stacked(tensors).movedim(0, dim if axis is None else axis)
    return stacked.clone(memory_format=torch.contiguous_format)


@replaces(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    if not has_runs(tensors):
        return OWN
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


def _in_python(function: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return followed(function)(tensors, *args, **kwargs) if has_runs(tensors) else OWN


for _name in "vstack", "hstack", "dstack", "column_stack":
    FUNCTIONS[getattr(torch, _name)] = partial(_in_python, getattr(library, _name))
FUNCTIONS[torch.nn.utils.rnn.pad_sequence] = partial(_in_python, library.pad_sequence)


@replaces(torch.tensor, torch.as_tensor)
def tensor(data: Any = None, dtype: Any = None, **options: Any) -> Any:
    if not has_runs(data):
        return OWN
    table = table_of(data)
    if isinstance(table.form, Number):
        x, is_float = table.columns[0], table.form.dtype == torch.float64
        return x.to(dtype or (torch.get_default_dtype() if is_float else x.dtype), copy=True)
    return _stacked(data).to(dtype, copy=True)


for _name, _dtype in ("Long", torch.int64), ("Int", torch.int32), ("Float", torch.float32):
    FUNCTIONS[getattr(torch, f"{_name}Tensor")] = partial(lambda d, *x: tensor(*x[:1], d), _dtype)
