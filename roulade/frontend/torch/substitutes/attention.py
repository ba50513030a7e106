"""Attention over a length that only a call knows, as that of a cache which a loop has filled.

PyTorch's own operator asks for that length, to choose among its kernels. This one has a shape rule
and nothing else. Its converter is the same, and checks the shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..flow.symbols import is_open

_OWN = torch.ops.aten.scaled_dot_product_attention.default
torch.library.define("roulade::attention", "(" + str(_OWN._schema).partition("(")[2])
ATTENTION = torch.ops.roulade.attention.default


@torch.library.register_fake("roulade::attention")
def _shape_rule(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    own = 3 if options.get("enable_gqa") else 2
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    return query.new_empty(*batch, *query.shape[-own:-1], value.shape[-1])


def attention(*args: Any, **kwargs: Any) -> Tensor:
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    is_known = not any(is_open(extent) for x in tensors for extent in x.shape)
    return (F.scaled_dot_product_attention if is_known else ATTENTION)(*args, **kwargs)
