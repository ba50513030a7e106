"""Convolutions by Winograd's method."""

import numpy as np
import pytest
import torch
from graphs import B, T, any_knobs_where, close, compiled, normal
from test_schedules import TARGETS
from torch.nn import functional as F

from roulade import ops

SAME = ops.Window((3, 3), (1, 1), [(1, 1), (1, 1)], (1, 1))


def with_side(side, seed):
    return any_knobs_where(seed, "winograd", lambda drawn: drawn == side)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("side", [2, 4])
def test_any_size_of_image_with_a_gate_behind_it(side, target):
    weight, knobs = normal(38, 21, 3, 3) / 14, with_side(side, side)

    def function(x):
        a, b = ops.split(ops.conv(x, ops.constant(weight), None, SAME), 1, 2)
        return a * ops.tanh(b)

    model = compiled(function, (B, 21, T, 7), knobs=knobs, target=target, typical=5)
    assert side in knobs.drawn
    for batch, lines in (1, 1), (2, 6), (3, 13):
        x = normal(batch, 21, lines, 7)
        a, b = F.conv2d(torch.tensor(x), torch.tensor(weight), padding=1).chunk(2, 1)
        close(model(x), (a * b.tanh()).numpy(), 2e-5)


@pytest.mark.parametrize("side", [2, 4])
def test_nan_and_infinity_reach_only_what_a_plain_sum_gives_them(side):
    weight, x, knobs = normal(32, 16, 3, 3), normal(1, 16, 13, 12), with_side(side, 7)
    x[0, 3, 4, 4], x[0, 5, 9, 11], x[0, 0, 12, 0] = np.inf, np.nan, -np.inf
    model = compiled(lambda x: ops.conv(x, ops.constant(weight), None, SAME), x, knobs=knobs)
    patches = np.lib.stride_tricks.sliding_window_view(
        np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    expected = np.einsum("chwij,ocij->ohw", patches.astype(float), weight)
    assert side in knobs.drawn and np.isinf(expected).any()
    close(model(x)[0], expected)


@pytest.mark.parametrize(("stride", "dilation"), [(2, 1), (1, 2)])
def test_other_windows_are_summed_plainly(stride, dilation):
    weight, x, knobs = normal(16, 16, 3, 3) / 8, normal(1, 16, 9, 9), with_side(2, 0)
    window = ops.Window((3, 3), (stride,) * 2, [(1, 1)] * 2, (dilation,) * 2)
    model = compiled(lambda x: ops.conv(x, ops.constant(weight), None, window), x, knobs=knobs)
    close(model(x), F.conv2d(torch.tensor(x), torch.tensor(weight), None, stride, 1, dilation))
    assert not any(knobs.drawn)
