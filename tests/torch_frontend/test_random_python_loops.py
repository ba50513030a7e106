"""Random Python loops give what PyTorch gives, at lengths that tracing never saw."""

import os
import runpy

import pytest
import torch
from random_loops import Writer
from torch.export import Dim
from torch_checks import assert_same

import roulade

SEEDS = range(*map(int, os.environ.get("SEEDS", "3").split(":")))  # `make loops` runs more.


def rows(length, seed):
    return torch.randint(-4, 5, (length, 3), generator=torch.Generator().manual_seed(seed)).float()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop(seed, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(text := Writer(seed).function())
    print(text)
    model = runpy.run_path(str(path))["model"]
    shapes = ({0: Dim("T", min=1)},)
    compiled = roulade.compile(model, (rows(6, 0),), dynamic_shapes=shapes, check=False)
    for length in 1, 2, 3, 5, 13, 24:
        for draw in range(3):
            x = rows(length, 100 * length + draw)
            *tensors, count = model(x)
            *results, counted = compiled(x)  # A count that no input affects is a Python number.
            assert_same(results, tensors, tolerance=0)
            assert counted == count
