"""Random convolutions and poolings against PyTorch, in both layouts and with any schedule."""

import platform

import numpy as np
import pytest
import torch
from graphs import B, T, any_knobs, compiled, normal
from torch.nn import functional as F

from roulade import ops
from roulade.ir import Value

TARGETS = ["cpu", "cpu"] + ["x86-64-v3", "x86-64"] * (platform.machine() == "x86_64")
# Groups, and the inputs and outputs of each.
CHANNELS = {
    "dense": [(1, 1, 20), (1, 3, 5), (1, 7, 1), (1, 16, 16), (1, 18, 35)],
    "depthwise": [(3, 1, 1), (16, 1, 1), (37, 1, 1), (10, 1, 2), (6, 1, 3)],
    "grouped": [(9, 4, 4), (5, 8, 8), (2, 16, 16), (12, 3, 2), (3, 5, 6), (17, 2, 1)],
}
CHANNELS["transposed"] = [shape for shapes in CHANNELS.values() for shape in shapes]
CHANNELS["max"] = CHANNELS["average"] = CHANNELS["depthwise"][:3]


class Case:
    def __init__(self, kind, rng):
        def each(*values):
            return [int(n) for n in rng.choice(values, self.rank)]

        self.kind, self.rank = kind, int(rng.choice([1, 1, 2, 2, 2, 3]))
        self.groups, inputs, outputs = map(int, rng.choice(CHANNELS[kind]))
        self.size = each(*[(2, 3, 7, 16), (1, 2, 3, 3, 5), (1, 2, 3)][self.rank - 1])
        self.stride = each(*[(1, 1, 2, 3, 8), (1, 1, 2, 3), (1, 1, 2)][self.rank - 1])
        self.dilation = each(1) if kind == "average" else each(1, 1, 1, 2, 3)
        pools = kind in ("max", "average")
        self.padding = [int(rng.integers(n // 2 + 1 if pools else n + 1)) for n in self.size]
        self.extra = [int(rng.integers(n)) * (kind == "transposed") for n in self.stride]
        self.ceil, self.last = pools and bool(rng.integers(2)), bool(rng.integers(2))
        self.channels = self.groups * inputs
        ends = (self.channels, outputs) if kind == "transposed" else (self.groups * outputs, inputs)
        self.weight, self.bias = normal(*ends, *self.size) / 4, normal(self.groups * outputs)

    def ours(self, x):
        padding = [(n, n - extra) for n, extra in zip(self.padding, self.extra, strict=True)]
        window = ops.Window(self.size, self.stride, padding, self.dilation, self.ceil)
        x = ops.move_axis(x, -1, 1) if self.last else x
        if self.kind == "max":
            y = ops.max_pool(x, window)
        elif self.kind == "average":
            y = ops.average_pool(x, window, False)
        else:
            function = ops.conv_transpose if self.kind == "transposed" else ops.conv
            weight, bias = (ops.constant(v, x.dtype) for v in (self.weight, self.bias))
            y = function(x, weight, bias, window, self.groups)
        y = ops.where(y > 0, y, y * 0.5)
        return ops.move_axis(y, 1, -1) if self.last else y

    def theirs(self, x):
        x, steps = torch.tensor(x).double(), (self.stride, self.padding)
        x = x.movedim(-1, 1).contiguous() if self.last else x
        if self.kind == "max":
            y = getattr(F, f"max_pool{self.rank}d")(x, self.size, *steps, self.dilation, self.ceil)
        elif self.kind == "average":
            y = getattr(F, f"avg_pool{self.rank}d")(x, self.size, *steps, self.ceil, False)
        else:
            weight, bias = (torch.tensor(v).double() for v in (self.weight, self.bias))
            others = self.dilation, self.kind == "transposed", self.extra, self.groups
            y = torch.convolution(x, weight, bias, *steps, *others)
        y = F.leaky_relu(y, 0.5)
        return (y.movedim(1, -1) if self.last else y).numpy()

    def shape(self, batch, space):
        return (batch, *space, self.channels) if self.last else (batch, self.channels, *space)

    def least(self):
        """The shortest extents that have an output."""
        reach = [(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True)]
        if self.kind != "transposed":
            margins = [0] * self.rank if self.kind in ("max", "average") else self.padding
            return [max(1, n - 2 * p) for n, p in zip(reach, margins, strict=True)]
        axes = zip(reach, self.padding, self.stride, strict=True)
        return [1 + max(0, -((n - 1 - 2 * p) // stride)) for n, p, stride in axes]


def check(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    case = Case(kind, rng)
    most = [150, 40, 12][case.rank - 1]
    space = [n + int(rng.integers(most)) for n in case.least()]
    axis, symbolic = int(rng.integers(case.rank)), rng.random() < 0.4
    batch, dtype = int(rng.integers(1, 3)), "float64" if rng.random() < 0.1 else "float32"
    free = case.shape(B, [T if k == axis else n for k, n in enumerate(space)])
    model = compiled(
        case.ours,
        Value(free if symbolic else case.shape(batch, space), dtype),
        typical=space[axis],
        target=str(rng.choice(TARGETS)),
        knobs=any_knobs(rng) if rng.integers(2) else None,
    )
    runs = [(batch, space[axis])]
    if symbolic:
        runs += [(3, case.least()[axis] + more) for more in (0, 5, 2 * most)]
    for batch, space[axis] in runs:
        x = normal(*case.shape(batch, space)).astype(dtype)
        # These reach only the outputs whose windows hold them.
        x.flat[rng.integers(x.size, size=2)] = (np.nan, np.inf) if x.size > 500 else 0
        np.testing.assert_allclose(model(x), case.theirs(x), 1e-4, 1e-4, err_msg=str(vars(case)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", CHANNELS)
def test_random_windows(kind, seed):
    check(kind, seed)
