"""First and later calls give the same bits: in new processes, on a busy machine, on poisoned
memory, and with a team of any size. `make soak` sets SOAK_ROUNDS to many."""

import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from c_programs import run
from torch import nn

import roulade

ROUNDS, CALLS = int(os.getenv("SOAK_ROUNDS", "4")), 3


class Scan(nn.Module):
    """A state space layer: an exponential for all steps, and then a loop."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.rand(500, 17))

    def forward(self, x):
        decays, state, rows = torch.exp(-self.rates * x.abs()[..., None]), self.rates, []
        for decay, row in zip(decays, x, strict=True):
            state = decay * state + row[:, None]
            rows.append(state @ row[:17])
        return torch.stack(rows)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(45, 150)

    def forward(self, x):
        return self.lstm(x)[0].softmax(-1)


def pruned():
    layer = nn.Linear(300, 333)
    layer.weight.data *= torch.rand(333, 300) < 0.05
    return layer


# Extents are odd, so that the tiles have remainders.
MODELS = {
    "scan": (Scan, (12, 500), {}),
    "lstm": (Recurrent, (21, 3, 45), {}),
    "convolution": (lambda: nn.Conv2d(33, 35, 3, padding=1), (1, 33, 27, 29), {}),
    "sparse": (pruned, (37, 300), {}),
    "int8": (lambda: nn.Linear(700, 333), (3, 700), {"weights": "int8"}),
}


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    run(folder, "cc", "-O1", "-fopenmp", Path(__file__).parent / "c/soak.c", "-ldl", "-o", "soak")
    return folder / "soak"


@pytest.mark.parametrize("name", MODELS)
def test_every_call_gives_the_same_bits(soak, name, tmp_path):
    make, shape, options = MODELS[name]
    net, x, rng = make().eval(), torch.randn(shape), random.Random(name)
    model = roulade.compile(net, (x,), threads=4, **options)
    assert model.contexts.description["threads"] > 1
    model.export(tmp_path / "net.so")
    expected = model(x).numpy()
    np.testing.assert_allclose(expected, net(x).detach(), atol=0.05 if options else 1e-3)
    for number in range(ROUNDS):
        team, rivals = 4 - number % 4, rng.choice([0, 1, os.cpu_count()])
        poison = rng.choice([255, 127, rng.randrange(256)])  # NaN, a huge number, or any.
        words = tmp_path / "net.so", x.numel(), expected.size, CALLS, rivals, poison
        written = subprocess.check_output(
            [soak, *map(str, words)],
            input=x.numpy().tobytes(),
            env=os.environ | {"OMP_NUM_THREADS": str(team)},
        )
        same = (
            np.frombuffer(written, "uint32").reshape(CALLS, -1) == expected.view("uint32").ravel()
        )
        assert same.all(), f"{(~same).sum(1)} differ, with {team=}, {rivals=} and {poison=}"
