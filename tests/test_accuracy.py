"""The errors that docs/accuracy.md states for float32, against float64.

With ALL_FLOATS=1, the functions of one argument are measured on every 64th float32.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import roulade

ROWS = re.findall(
    r"^\| (`.*`) \| ([\d.]+) \|",
    (Path(__file__).parents[1] / "docs/accuracy.md").read_text(),
    re.MULTILINE,
)
ULPS = {name: float(ulps) for names, ulps in ROWS for name in re.findall(r"`(\w+)`", names)}
BINARY = "pow", "atan2", "fmod"
VANISHING = {"sigmoid": 2e-38, "erfc": 7e-38}
COUNT = 1 << 14
EDGES = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2, 2.5, 3, 88.5, 89.2, 104, 2**24 - 1, 2**26, 1e30, 3.4e38]
EDGES = np.array([*EDGES, *(-float(x) for x in EDGES), np.inf, -np.inf, np.nan], "f")


def functions(x, y):
    return {name: getattr(torch, name)(*(x, y)[: 1 + (name in BINARY)]) for name in ULPS}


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
    """In units in the last place. NaN, infinity and the sign of zero must be PyTorch's."""
    with np.errstate(all="ignore"):
        rounded = exact.astype("f")
        ulps = np.abs(got - exact) / np.spacing(np.minimum(np.abs(rounded), 3e38))
    same = (got == rounded) & (np.signbit(got) == np.signbit(rounded))
    special = ~np.isfinite(rounded) | (exact == 0)
    right = same | (np.isnan(got) & np.isnan(exact))
    return np.where(special, np.where(right, 0, np.inf), np.nan_to_num(ulps, nan=np.inf))


def reference(x, y):
    exact = {name: z.numpy() for name, z in functions(x.double(), y.double()).items()}
    with np.errstate(all="ignore"):  # PyTorch's fmod is NaN where the quotient overflows.
        return exact | {"fmod": np.fmod(x.double().numpy(), y.double().numpy())}


@pytest.mark.parametrize("target", ["cpu", "x86-64"])  # The second has no fused multiply-add.
def test_errors_are_within_those_stated(target):
    if target != "cpu" and os.uname().machine != "x86_64":
        pytest.skip("needs x86")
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


def test_whole_results_are_exact():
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
    got = roulade.compile(lambda x: {k: f(x) for k, (f, _) in table.items()}, (x,))(x)
    assert [name for name, (_, want) in table.items() if not got[name].equal(want.float())] == []
