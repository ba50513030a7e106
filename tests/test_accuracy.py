"""The errors that docs/accuracy.md states for each function.

With ALL_FLOATS=1, the functions of one argument are measured on every 64th float32, and on many
more float64.
"""

import os
import platform
import re
from functools import cache, partial
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

import roulade

ROWS = re.findall(
    r"^\| (`.*`) \| ([\d.]+) \| ([\d.]*)",
    (Path(__file__).parents[1] / "docs/accuracy.md").read_text(),
    re.MULTILINE,
)
ULPS, DOUBLE_ULPS = (
    {name: float(row[k]) for row in ROWS for name in re.findall(r"`(\w+)`", row[0]) if row[k]}
    for k in (1, 2)
)
TARGETS = ["cpu", *["x86-64"] * (platform.machine() == "x86_64")]  # That has no fused multiply-add.
BINARY = "pow", "atan2", "fmod"
VANISHING = {"sigmoid": 2e-38, "erfc": 7e-38}
COUNT = 1 << 14
EDGES = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2, 2.5, 3, 88.5, 89.2, 104, 2**24 - 1, 2**26, 1e30, 3.4e38]
EDGES = np.array([*EDGES, *(-float(x) for x in EDGES), np.inf, -np.inf, np.nan], "f")


def functions(x, y, names=ULPS):
    return {name: getattr(torch, name)(*(x, y)[: 1 + (name in BINARY)]) for name in names}


def operands():
    """Batches of any bits, of usual numbers, and of those at which something cancels."""
    rng = np.random.default_rng(0)

    def bits():
        return rng.integers(0, 1 << 32, COUNT, "uint32").view("f")

    def usual(scale):
        return rng.normal(0, scale, COUNT)

    yield bits(), bits()
    yield bits(), usual(1)
    yield usual(1), usual(1)
    yield usual(30), usual(10).round()
    yield 1 + usual(1e-3), usual(3e4)
    yield rng.integers(0, 1 << 26, COUNT) // 2 ** rng.integers(0, 26, COUNT) * np.pi / 2, usual(9)
    yield (np.resize(side, COUNT) for side in np.meshgrid(EDGES, EDGES))
    for first in range(0, 1 << 32, 64 * COUNT) if os.environ.get("ALL_FLOATS") else ():
        yield (np.arange(COUNT) * 64 + first + rng.integers(64)).astype("uint32").view("f"), bits()


def errors(got, exact):
    """In units in the last place."""
    with np.errstate(all="ignore"):
        rounded = exact.astype("f")
        ulps = np.abs(got - exact) / np.spacing(np.minimum(np.abs(rounded), 3e38))
    return with_edges(ulps, got, rounded, exact)


def with_edges(ulps, got, rounded, exact):
    """NaN, infinity and the sign of zero must be PyTorch's."""
    same = (got == rounded) & (np.signbit(got) == np.signbit(rounded))
    special = ~np.isfinite(rounded) | (exact == 0)
    right = same | (np.isnan(got) & np.isnan(exact))
    return np.where(special, np.where(right, 0, np.inf), np.nan_to_num(ulps, nan=np.inf))


def reference(x, y):
    exact = {name: z.numpy() for name, z in functions(x.double(), y.double()).items()}
    with np.errstate(all="ignore"):  # PyTorch's fmod is NaN where the quotient overflows.
        return exact | {"fmod": np.fmod(x.double().numpy(), y.double().numpy())}


@pytest.mark.parametrize("target", TARGETS)
def test_errors_are_within_those_stated(target):
    example = torch.ones(COUNT), torch.ones(COUNT)
    compiled = roulade.compile(functions, example, target=target, check=False)
    worst = dict.fromkeys(ULPS, (0.0,))
    for pair in operands():
        x, y = (torch.from_numpy(side.astype("f")) for side in pair)
        exact = reference(x, y)
        for name, got in compiled(x, y).items():
            ulps = errors(got.numpy(), exact[name])
            if name in VANISHING:
                ulps[(exact[name] < VANISHING[name]) & (got == 0).numpy()] = 0
            k = ulps.argmax()
            worst[name] = max(worst[name], (float(ulps[k]), x[k].item(), y[k].item()))
    assert len(ULPS) > 20
    assert {name: found for name, found in worst.items() if found[0] > ULPS[name]} == {}


@cache
def double_cases():
    """Arguments, PyTorch's results, and how far the true ones lie from those, in ulps."""
    rng, count = np.random.default_rng(0), 4000 if os.environ.get("ALL_FLOATS") else 60
    edges = [
        0,
        5e-324,
        1e-310,
        1e-17,
        1e-8,
        3e8,
        0.5,
        1,
        2,
        3,
        26.9,
        709.7,
        710.4,
        745,
        2**21,
        1.7e308,
    ]
    parts = [
        [*edges, *(-float(x) for x in edges), np.inf, -np.inf, np.nan],
        rng.integers(0, 1 << 64, count, "uint64").view("d"),
        *(rng.normal(0, scale, count) for scale in (0.5, 2, 12, 300)),
        1 + rng.normal(0, 1e-3, count),
        rng.integers(0, 1 << 20, count) // 2 ** rng.integers(0, 20, count) * np.pi / 2,
    ]
    x = torch.from_numpy(np.concatenate(parts))
    y = x[rng.permutation(len(x))]
    theirs = {name: z.numpy() for name, z in functions(x, y, DOUBLE_ULPS).items()}
    forms = {"log2": lambda x: mpmath.log(x, 2), "lgamma": lambda x: mpmath.loggamma(x).real}
    # PyTorch's vectors overflow early, and lose the least denormal number.
    with np.errstate(all="ignore"):
        theirs |= {name: getattr(np, name)(x.numpy()) for name in ("sinh", "cosh", "log1p")}
    misses = {}
    for name, z in theirs.items():
        function, misses[name] = forms.get(name) or getattr(mpmath, name), np.zeros(len(z))
        # mpmath has one zero, and its erfc overflows.
        for k in np.flatnonzero(np.isfinite(z) & (z != 0) & ((x != 0) & (x.abs() < 1e300)).numpy()):
            with mpmath.workprec(90):
                exact = function(*(mpmath.mpf(v[k].item()) for v in (x, y)[: 1 + (name in BINARY)]))
                misses[name][k] = (exact - z[k]) / np.spacing(abs(z[k]))
    return x, y, theirs, misses


@pytest.mark.parametrize("target", TARGETS)
def test_errors_of_float64_are_within_those_stated(target):
    x, y, theirs, misses = double_cases()
    model = partial(functions, names=DOUBLE_ULPS)
    worst = {}
    for name, got in roulade.compile(model, (x, y), target=target, check=False)(x, y).items():
        z = theirs[name]
        with np.errstate(all="ignore"):
            ulps = np.abs((got.numpy() - z) / np.spacing(np.abs(z)) - misses[name])
        ulps = with_edges(ulps, got.numpy(), z, z)
        worst[name] = float(ulps.max()), x[ulps.argmax()].item()
    assert len(worst) > 20
    assert {name: found for name, found in worst.items() if found[0] > DOUBLE_ULPS[name]} == {}


@pytest.mark.parametrize("target", TARGETS)
def test_whole_results_are_exact(target):
    n = torch.arange(11.0)
    table = {
        "log2": (lambda x: x[0].log2(), n),
        "log10": (lambda x: x[1].log10(), n),
        "tens": (lambda x: 10 ** x[2], 10 ** n.double()),
        "threes": (lambda x: (-3) ** x[2], (-3) ** n.double()),
        "roots": (lambda x: (x[2] ** 4) ** 0.25, n),
        "cos": (lambda x: (x[2] * 0).cos(), n * 0 + 1),
    }
    x = torch.stack([2 ** n.double(), 10 ** n.double(), n.double()]).float()
    got = roulade.compile(lambda x: {k: f(x) for k, (f, _) in table.items()}, (x,), target=target)(
        x
    )
    assert [name for name, (_, want) in table.items() if not got[name].equal(want.float())] == []


@pytest.mark.parametrize("target", TARGETS)
def test_whole_results_of_float64_are_exact(target):
    def logarithms(x):
        return x[0].log2(), x[1].log10(), (x[0] * 0).exp() - 1 + x[0].log2()

    n = torch.arange(23, dtype=torch.float64)
    x = torch.tensor([[float(base**k) for k in range(23)] for base in (2, 10)], dtype=n.dtype)
    assert all(got.equal(n) for got in roulade.compile(logarithms, (x,), target=target)(x))
