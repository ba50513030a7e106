"""A model that seeds PyTorch's generator repeats its numbers at each call. Ours would not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from ....errors import UnsupportedError
from ..nodes import describe, operations
from ..registry import is_random
from .tracing import replacing


@contextmanager
def noting_seeds() -> Iterator[list[Any]]:
    """The seeds that a traced call sets. They do not reach the user's generator."""
    seeds: list[Any] = []

    def note(seed: Any) -> torch.Generator:
        seeds.append(seed)
        return torch.default_generator

    with replacing(torch, "manual_seed", note), replacing(torch.random, "manual_seed", note):
        yield seeds


def refuse_seeded(module: GraphModule) -> None:
    if node := next(filter(is_random, operations(module)), None):
        raise UnsupportedError(
            f"the model calls torch.manual_seed, and draws random numbers in {describe(node)}: "
            "take that call out, and use compiled.seed(n)"
        )
