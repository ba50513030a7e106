"""The fast paths that Dynamo takes in `nn.MultiheadAttention` and `TransformerEncoderLayer`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # The type of a mask of [batch, keys]. Others broadcast as they are.


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(mask.bool(), float("-inf"))
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    (gelu, norm_first, eps), norms = rest[4:7], (rest[7:9], rest[9:11])
    up, down, (mask, mask_type) = rest[11:13], rest[13:15], (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: Any = x, x, x, width, heads, *rest[:4], mask, False, False, mask_type
        return attention(*arguments)[0]

    def feed(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in zip((attend, feed), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
