"""Symbolic sizes, and the rules about them that tracing assumes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, ShapesCollection
from torch_checks import assert_same, both_executors, check, check_table, randn, seeded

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
        ("B", 0, None, 1),
    }


def view_at_one(x):
    y = x * 1
    y[:, :2].reshape(-1).add_(1)
    return y


def in_chunks(x):
    rest = -x.shape[0] % 4
    y = (F.pad(x, (0, 0, 0, rest)) if rest > 0 else x).reshape(-1, 4, 3).cumsum(1).flatten(0, 1)
    return y[: x.shape[0]] if rest > 0 else y


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + 1 if x.shape[0] > 4 else x - 1,
        lambda x: x[:1] if x.shape[0] == 6 else x * 2 if x.shape[0] != 1 else -x,
        lambda x: x * 2 if x.shape[0] * 0.3 > 20 else x,
        lambda x: torch.cond(
            x[0, 0] > 0, lambda: -x if x.shape[0] == 1 else x * 2, lambda: x.sin()
        ),
        lambda x: torch.cross(x, x.flip(0)),
        view_at_one,
        in_chunks,
    ],
)
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_one_library_serves_both_sides_of_a_guard(model, tmp_path):
    compiled = roulade.compile(model, (randn(6, 3),), dynamic_shapes=({0: T},))
    compiled.export(tmp_path / "model.so")
    loaded = roulade.load(tmp_path / "model.so")
    assert loaded.report.conditions == []
    assert "shape_" not in (tmp_path / "model.h").read_text()
    for length in 1, 2, 3, 4, 5, 6, 8, 66, 67:
        assert_same(loaded(randn(length, 3)), model(randn(length, 3)))


@pytest.mark.parametrize(
    ("model", "fits", "breaks"),
    [
        (lambda x: torch._check(x.shape[0] != 3) or x + 1, 1, 3),
        (lambda x: x[0::2] + x[1::2], 4, 7),
        (lambda x: x + torch.arange(8.0)[: x.shape[0]], 8, 9),
        (lambda x: torch.linalg.qr(x.diag())[0] if x.shape[0] > 20 else x * 2, 20, 21),
    ],
)
def test_what_is_left_is_reported_and_checked_at_each_call(model, fits, breaks):
    with pytest.warns(roulade.RouladeWarning, match="serves only sizes with .*T"):
        compiled = check(model, randn(6), also=[(randn(fits),)], dynamic_shapes=({0: T},))
    assert "T" in "".join(compiled.report.conditions)
    with pytest.raises(roulade.InputError):
        compiled(randn(breaks))


@pytest.mark.parametrize("example", [1, 3])
def test_a_result_of_another_rank_is_compiled_when_it_is_called_for(example, tmp_path):
    def model(x):
        return x.sum(1, keepdim=True).squeeze()

    compiled = roulade.compile(model, (randn(example, 2),), dynamic_shapes=({0: B},))
    compiled.export(tmp_path / "model.so")
    loaded = roulade.load(tmp_path / "model.so")
    assert_same(loaded(randn(example, 2)), model(randn(example, 2)))
    assert loaded.report.conditions
    with pytest.raises(roulade.InputError):
        loaded(randn(4 - example, 2))
    for batch in 3, 1, 2:
        assert_same(compiled(randn(batch, 2)), model(randn(batch, 2)))


def test_a_branch_that_changes_nothing_adds_no_kernel():
    def model(x, causal=False):
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and causal)

    options = {"also": [(randn(1, 1, 8),)], "dynamic_shapes": ({1: T},)}
    plain = check(lambda x: F.scaled_dot_product_attention(x, x, x), randn(1, 4, 8), **options)
    assert len(check(model, randn(1, 4, 8), **options).report.kernels) == len(plain.report.kernels)


def test_a_size_of_1_is_stretched_in_a_broadcast():
    others, shapes = [(randn(4), randn(1)), (randn(1), randn(5))], ({0: T}, {0: B})
    with pytest.warns(roulade.RouladeWarning, match=r"\((T == B|B == T)\) or \([TB] == 1\)"):
        check(lambda x, y: x - y * 2, randn(3), randn(3), also=others, dynamic_shapes=shapes)


def test_the_guards_that_dynamo_makes_for_a_body_are_its_own():
    check(
        lambda x: torch.cond(x.sum() > 0, lambda x: x + torch.ones(3), torch.sin, (x,)), randn(4, 3)
    )


def test_a_size_may_be_0_where_the_model_allows_it():
    compiled = check(
        seeded(nn.Linear, 3, 2), randn(4, 3), also=[(randn(0, 3),)], dynamic_shapes=({0: T},)
    )
    assert compiled.report.conditions == []
    compiled = check(lambda x: x.amax(0), randn(4, 3), dynamic_shapes=({0: T},))
    with pytest.raises(roulade.InputError, match="T is at least 1"):
        compiled(randn(0, 3))


@pytest.mark.parametrize("example", [0, 3])
def test_a_cache_may_be_empty(example):
    def model(x, cache):
        keys = torch.cat([cache, x])
        return (x @ keys.T).softmax(-1) @ keys, keys[-6:], x + cache[-1] if cache.shape[0] else x

    others = [(randn(2, 3), randn(length, 3)) for length in (0, 1, 5)]
    check(model, randn(2, 3), randn(example, 3), also=others, dynamic_shapes=(None, {0: T}))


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


def test_an_example_that_is_too_short_to_enter_a_loop():
    gru = seeded(nn.GRU, 4, 4)

    def in_chunks(x):
        h, outputs = None, []
        for start in range(0, len(x), 16):
            y, h = gru(x[start : start + 16], h)
            outputs.append(y)
        return torch.cat(outputs)

    longer = [(randn(length, 4),) for length in (1, 16, 17, 70)]
    options = {"dynamic_shapes": ({0: Dim("T", min=1)},), "tune": roulade.Tuning(trials=0)}
    check(in_chunks, randn(10, 4), also=longer, **options)


def test_a_table_of_positions_is_told_as_a_bound():
    positions = randn(300)
    with pytest.warns(roulade.RouladeWarning, match="serves only sizes with T <= 300, and"):
        compiled = roulade.compile(
            lambda x: x + positions[: len(x)], (randn(9),), dynamic_shapes=({0: Dim("T")},)
        )
    assert compiled.report.conditions == ["the model was traced for sizes with T <= 300"]
