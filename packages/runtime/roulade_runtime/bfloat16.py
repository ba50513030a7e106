"""A library holds a bfloat16 as a float32. PyTorch's tensors are converted in and out."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .inputs import is_torch


def through_float32(
    compute: Callable[[Sequence[Any]], list[Any]],
    tensors: Sequence[Any],
    places: Mapping[str, Sequence[int]],
) -> list[Any]:
    """`places` has the "inputs" and the "outputs" that are bfloat16 in the original."""
    widened, given = list(tensors), {}
    for k in places["inputs"]:
        if is_torch(x := tensors[k]) and str(x.dtype) == "torch.bfloat16":
            widened[k] = x.detach().float()
            given[id(widened[k])] = x
    results = compute(widened)
    for k, y in enumerate(results):
        if id(y) in given:  # The model wrote to this argument.
            results[k] = given[id(y)]
            with sys.modules["torch"].inference_mode():
                results[k].copy_(y)
        elif k in places["outputs"] and is_torch(y):
            results[k] = y.bfloat16()
    return results
