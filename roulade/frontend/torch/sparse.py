"""PyTorch's sparse layouts. `to_dense` trusts their indices, and would write out of bounds."""

import math

import numpy as np
import torch
from torch import Tensor

from ..sparse import filled, invalid

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def dense(x: Tensor) -> np.ndarray:
    """The elements of a tensor of any layout. NumPy has no bfloat16, so that is widened."""
    x = x.detach().float() if x.dtype == torch.bfloat16 else x.detach()
    if x.is_sparse:
        return filled(tuple(x.shape), x._indices().numpy(force=True), x._values().numpy(force=True))
    if x.layout in _BY_ROWS:
        return _expanded(x, x.crow_indices(), x.col_indices())
    if x.layout in _BY_COLUMNS:
        return _expanded(x, x.ccol_indices(), x.row_indices())
    return x.to_dense().numpy(force=True)


def _expanded(x: Tensor, *arrays: Tensor) -> np.ndarray:
    """A compressed tensor is [*batch, rows, columns, *dense]. Without blocks, they are 1 by 1."""
    starts, minor, values = (array.numpy(force=True) for array in (*arrays, x.values()))
    shape, axis = tuple(x.shape), starts.ndim - 1
    batch, count, rest = math.prod(shape[:axis]), minor.shape[-1], shape[axis + 2 :]
    block = values.shape[axis + 1 : axis + 3] if x.layout in _BLOCKED else (1, 1)
    if 0 in block or any(n % side for n, side in zip(shape[axis:], block, strict=False)):
        raise invalid(shape, f"blocks of {list(block)} do not divide it")
    grid, order = [shape[axis + k] // block[k] for k in range(2)], 1 if x.layout in _BY_ROWS else -1
    lines, lengths = grid[::order][0], np.diff(starts)
    if starts.shape != (*shape[:axis], lines + 1) or minor.size != batch * count:
        raise invalid(shape, f"it has {starts.shape[-1]} offsets for {lines} rows or columns")
    if starts[..., 0].any() or (starts[..., -1] != count).any() or (lengths < 0).any():
        raise invalid(shape, f"its offsets must rise from 0 to {count}, the number of indices")
    if values.size != minor.size * math.prod((*block, *rest)):
        raise invalid(shape, f"it has {minor.size} indices and values of {list(values.shape)}")
    matrix, major = np.divmod(np.repeat(np.arange(lengths.size), lengths.ravel()), max(1, lines))
    coordinates = np.stack([matrix, *(major, minor.ravel())[::order]])
    blocks = filled(
        (batch, *grid, *block, *rest), coordinates, values.reshape(minor.size, *block, *rest)
    )
    return blocks.swapaxes(2, 3).reshape(shape)
