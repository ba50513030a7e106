"""Models in bfloat16, which are computed in float32."""

import copy
import math

import torch
from torch import nn
from torch_checks import Net, assert_same, check, randn, seeded

import roulade


def test_a_checkpoint_computes_as_its_float32_copy(tmp_path):
    def step(self, tokens, h):
        y, h = self.gru(self.norm(self.table(tokens)), h)
        return y, h, y.float().softmax(-1)

    layers = {"table": nn.Embedding(9, 8), "norm": nn.LayerNorm(8), "gru": nn.GRU(8, 8)}
    model = seeded(Net, step, **layers).bfloat16()
    tokens, h = torch.arange(40).reshape(20, 2) % 9, randn(1, 2, 8).bfloat16()
    check(model, tokens, h, tolerance=3e-2).export(tmp_path / "model.so")
    loaded, exact = roulade.load(tmp_path / "model.so"), copy.deepcopy(model).float()
    want = exact(tokens, h.float())
    assert [y.dtype for y in loaded(tokens, h)] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert_same(list(map(torch.from_numpy, loaded(tokens.numpy(), h.float().numpy()))), want, 1e-5)


def test_a_cast_rounds_as_pytorch_does():
    edges = [0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, math.inf, math.nan]
    check(lambda x: x.bfloat16().float(), torch.cat([randn(99), torch.tensor(edges)]), tolerance=0)


def test_state_and_a_written_argument():
    def step(self, x):
        self.total += x
        return x.mul_(2) + self.total

    model = Net(step, {"total": torch.zeros(3, dtype=torch.bfloat16)})
    mine, theirs = torch.arange(3.0).bfloat16(), torch.arange(3.0).bfloat16()
    compiled = roulade.compile(model, (mine,))
    for _ in range(3):
        assert_same((compiled(mine), mine), (model(theirs), theirs), 0)
