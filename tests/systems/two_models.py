"""Two models that between them use the whole C interface, and what two_models.c must print."""

import copy
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim

import roulade
from roulade import Method

PROGRAM = Path(__file__).with_suffix(".c")


class Net(nn.Module):
    """Large enough to run on two threads."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 256)
        self.register_buffer("hidden", torch.zeros(1, 256))

    def forward(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden.copy_(hidden)
        return y

    def noise(self, x):
        return x + torch.rand_like(x)

    def mixed(self, x):
        """What calls into the C library, the compiler's own or ours, with a size from data."""
        x = x[x > 0].sort().values
        y = x.double()
        return x.half().float() + x.fmod(0.3) + x**x + (y.sin() + y.erf() + y.log()).float()


def ramp(*shape, start=0):
    return ((torch.arange(start, start + np.prod(shape)) * 37 % 23 - 11) / 9).reshape(shape)


@cache
def originals():
    torch.manual_seed(0)
    smoother = nn.Sequential(nn.Conv1d(4, 3, 5, padding=2), nn.Tanh())
    return tuple(x.eval().requires_grad_(False) for x in (Net(), smoother))


@cache
def compiled(system="linux", target="cpu"):
    (net, smoother), options = originals(), {"system": system, "target": target, "threads": 2}
    methods = {"noise": Method((ramp(8),)), "mixed": Method((ramp(12),))}
    shapes = ({0: Dim("T")},)
    return (
        roulade.compile(net, (ramp(9, 16),), dynamic_shapes=shapes, methods=methods, **options),
        roulade.compile(
            smoother, (ramp(1, 4, 20),), stream=({2: Dim("T")},), executor="vm", **options
        ),
    )


def export(folder, suffix, system="linux", target="cpu", static=False):
    """Gives the two files' names."""
    names = f"net{suffix}", f"smoother{suffix}"
    for name, model in zip(names, compiled(system, target), strict=True):
        model.export(folder / name, static=static)
    return names


@cache
def expected():
    net, smoother = copy.deepcopy(originals())
    results = [net(ramp(frames, 16, start=frames)) for frames in (5, 1, 40)]
    results += [net.hidden.clone(), *[net(ramp(3, 16))] * 3]  # The state, a clone and a snapshot.
    results.append(copy.deepcopy(originals()[0])(ramp(2, 16)))
    sampler = roulade.compile(net.noise, (ramp(8),))  # Eager has another generator.
    sampler.seed(7)
    results += sampler(ramp(8)), sampler(ramp(8)), net.mixed(ramp(12))
    signal = torch.cat([ramp(1, 4, frames, start=frames) for frames in (1, 7, 3)], 2)
    results += smoother(signal).split([6, 3, 2], 2)
    return np.concatenate([x.ravel() for x in results])


def assert_right(printed):
    np.testing.assert_allclose(np.array(printed.split(), float), expected(), rtol=1e-4, atol=1e-5)
