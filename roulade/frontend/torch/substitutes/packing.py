"""Packed sequences that a model builds and unpacks itself.

A packed tensor's length depends on data. It is traced as what it is, a masked selection, but the
padded tensor that it came from is remembered. A layer takes that and the lengths, so the selection
is dead code, and all sizes stay known, unless the model computes on the packed data itself.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from ....errors import UnsupportedError


@dataclass(frozen=True)
class _Layout:
    lengths: Tensor
    mask: Tensor  # [time, batch]


_layouts = WeakIdKeyDictionary()  # By the tensor of batch sizes.
_sources = WeakIdKeyDictionary()  # By the packed data: its version, and the padded tensor.


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """In place of `torch._pack_padded_sequence`."""
    x = x.transpose(0, 1) if batch_first else x
    fit = ((lengths >= 1) & (lengths <= x.shape[0])).all() & (lengths[1:] <= lengths[:-1]).all()
    torch._assert_async(
        fit,
        "the lengths of a packed sequence must be from 1 to its padded length, "
        "and in decreasing order unless enforce_sorted=False",
    )
    mask = torch.arange(x.shape[0]).unsqueeze(1) < lengths
    counts = mask.sum(1)
    batch_sizes = counts[counts > 0]
    torch._check(batch_sizes.shape[0] <= x.shape[0])
    _layouts[batch_sizes] = _Layout(lengths, mask)
    return _selected(x, mask), batch_sizes


def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: Any
) -> tuple[Tensor, Tensor]:
    """In place of `torch._pad_packed_sequence`."""
    x, lengths = padded(data, batch_sizes)
    mask = _layouts[batch_sizes].mask
    x = x.masked_fill(~mask.reshape(*mask.shape, *[1] * (x.dim() - 2)), fill)
    if str(length) == str(batch_sizes.shape[0]):  # No total_length: the longest row decides.
        x = x.narrow(0, 0, length)
    else:
        x = torch.cat([x, x.new_full((length - x.shape[0], *x.shape[1:]), fill)])
    return x.transpose(0, 1) if batch_first else x, lengths


def padded(data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """[time, batch, ...] with anything past each row's end, and the rows' lengths."""
    if batch_sizes not in _layouts:
        raise UnsupportedError(
            "a PackedSequence must be built inside the model: pass the padded tensor and the "
            "lengths, and call pack_padded_sequence in forward"
        )
    layout = _layouts[batch_sizes]
    version, x = _sources.get(data, (None, None))
    if version != data._version:
        x = data.new_zeros(*layout.mask.shape, *data.shape[1:]).index_put((layout.mask,), data)
    return x, layout.lengths


def packed_like(sequence: PackedSequence, x: Tensor) -> PackedSequence:
    return PackedSequence(_selected(x, _layouts[sequence.batch_sizes].mask), *sequence[1:])


def _selected(x: Tensor, mask: Tensor) -> Tensor:
    data = x[mask]
    _sources[data] = data._version, x.clone()  # The model may go on to write to `x`.
    return data
