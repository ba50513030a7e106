"""Symbolic sizes, and the rules about them that tracing assumes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, ShapesCollection
from torch_checks import both_executors, check, check_table, randn, seeded

import roulade
from roulade.frontend.source import Call
from roulade.frontend.torch import TorchSource

T, B = Dim("T"), Dim("B")


def program_of(model, args, dynamic_shapes, **sizes):
    return TorchSource(model, Call(args, {}), sizes, dynamic_shapes).convert(None)


def shapes_of(*args):
    return [tuple(map(str, x.shape)) for x in program_of(*args).graph.inputs]


@both_executors
def test_one_library_serves_every_length_and_batch(executor):
    others = [(randn(length, batch, 3),) for length, batch in ((9, 1), (1, 4), (2, 2))]
    options = {"dynamic_shapes": {"input": {0: T, 1: B}}, "sizes": {"T": 50}, "executor": executor}
    compiled = check(seeded(nn.LSTM, 3, 4), randn(1, 1, 3), also=others, **options)
    assert [loop.trips for loop in compiled.report.loops] == ["T"]
    assert max(task.weight for task in compiled.report.tasks) == 50


def test_a_transformer_serves_a_length_and_batch_of_one():
    layer = seeded(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    others = [(randn(1, 1, 8),), (randn(1, 7, 8),), (randn(2, 1, 8),)]
    check(layer, randn(2, 5, 8), also=others, dynamic_shapes=({0: B, 1: T},))


def test_arithmetic_on_sizes():
    table = {
        "slices": lambda x: (x[1:] - x[:-1], x[:4], x[-2:], x[::2], x[-1], x[x.shape[0] // 2]),
        "floats": lambda x: (x / math.sqrt(2) / x.shape[0] ** 0.5, x.mean(0), x * (1 / len(x.T))),
        "ranges": lambda x: (torch.arange(x.shape[0]), x.new_ones(math.ceil(x.shape[0] / 3))),
        "pads": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 12),
        "windows": lambda x: F.max_pool1d(F.conv1d(x.T, x.new_ones(2, 3, 3), padding=2), 2),
        "resized": lambda x: F.interpolate(x.T[None], scale_factor=2.0, mode="linear"),
    }
    others = [(randn(length, 3),) for length in (1, 2, 3, 11)]
    check_table(table, randn(6, 3), also=others, dynamic_shapes=({0: T},), executor="graph")


def test_forms_of_dynamic_shapes():
    x, y = randn(4, 3), randn(4, 3)

    def pair(x, y):
        return x + y

    both = [("T", "3"), ("T", "3")]
    collection = ShapesCollection()
    collection[x] = collection[y] = (T, None)
    assert shapes_of(pair, (x, y), collection) == both
    assert shapes_of(pair, (x, y), {"x": {0: Dim.AUTO}, "y": [T, Dim.STATIC]}) == both
    assert shapes_of(lambda *xs: pair(*xs), (x, y), (({0: T}, {0: T}),)) == both
    assert (
        shapes_of(
            lambda d: d["a"] + d["b"][0], ({"a": x, "b": [y]},), [{"a": {0: T}, "b": [{0: T}]}]
        )
        == both
    )
    assert shapes_of(nn.Linear(3, 2), (x,), ([Dim.AUTO, Dim.AUTO],)) == [("input_dim0", "3")]


def test_derived_dimensions():
    shapes, others = ({0: 2 * T + 1}, {0: T}), [(randn(3), randn(1)), (randn(11), randn(5))]
    compiled = check(
        lambda x, y: x[1::2] * y, randn(7), randn(3), also=others, dynamic_shapes=shapes
    )
    with pytest.raises(roulade.InputError):
        compiled(randn(8), randn(3))


def test_bounds_and_typical_values():
    shapes = ({0: Dim("T", min=3, max=9), 1: B},)
    sizes = program_of(torch.relu, (randn(4, 1),), shapes, T=8).sizes
    assert {(s.name, s.low, s.high, n) for s, n in sizes.items()} == {
        ("T", 3, 9, 8),
        ("B", 1, None, 1),
    }


@pytest.mark.parametrize(
    ("model", "fits", "breaks"),
    [
        (lambda x: x + 1 if x.shape[0] > 4 else x - 1, 5, 4),
        (lambda x: x - 1 if x.shape[0] == 1 else x + 1, 2, 1),
        (lambda x: torch._check(x.shape[0] != 3) or x + 1, 1, 3),
        (
            lambda x: torch.cond(
                x[0] > 0, lambda: -x if x.shape[0] == 1 else x * 2, lambda: x.sin()
            ),
            2,
            1,
        ),
        (lambda x: x[0::2] + x[1::2], 2, 7),
        (lambda x: x.squeeze() * 2, 2, 1),
        (lambda x: x + torch.arange(8.0)[: x.shape[0]], 8, 9),
        (lambda x: x.split(4)[1], 5, 9),
    ],
)
def test_what_tracing_assumed_is_checked_at_each_call(model, fits, breaks):
    compiled = check(model, randn(6), also=[(randn(fits),)], dynamic_shapes=({0: T},))
    with pytest.raises(roulade.InputError):
        compiled(randn(breaks))


def test_a_branch_that_changes_nothing_does_not_rule_out_a_length_of_one():
    def model(x, causal=False):
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and causal)

    check(model, randn(1, 4, 8), also=[(randn(1, 1, 8),)], dynamic_shapes=({1: T},))


@pytest.mark.parametrize(
    ("shapes", "sizes", "error", "words"),
    [
        (({0: T},), {"L": 4}, roulade.InputError, r"'L'.*\['T'\]"),
        (({0: Dim("T", max=5)},), {"T": 6}, roulade.InputError, "from 1 to 5"),
        (({0: Dim("T", min=5)},), {}, roulade.InputError, "T = 4"),
        ({"y": {0: T}}, {}, roulade.InputError, "'y'"),
        (({2: T},), {}, roulade.InputError, r"names \[2\]"),
        (({0: "T"},), {}, roulade.InputError, "expected a Dim"),
        (({0: T, 1: T},), {}, roulade.InputError, "does not fit T = 4"),
        (({1: T},), {}, roulade.ModelError, "T, but the model fixes it to 3"),
    ],
)
def test_wrong_sizes(shapes, sizes, error, words):
    with pytest.raises(error, match=words):
        program_of(nn.Linear(3, 2), (randn(4, 3),), shapes, **sizes)
