"""Attention is one kernel, however it is written, and gives what PyTorch gives.

Most of these kernels are built only by `make attention`.
"""

import io
import math
import os

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import roulade
from roulade import pipeline
from roulade.codegen import make_target
from roulade.frontend import open_model
from roulade.frontend.source import Call
from roulade.schedules import template_for

sdpa = F.scaled_dot_product_attention
thorough = pytest.mark.skipif(not os.environ.get("THOROUGH"), reason="for `make attention`")


def cases(quick, others):
    return [*quick, *(pytest.param(x, marks=thorough) for x in others if x not in quick)]


def tasks_of(function, args, target="cpu"):
    program = open_model(function, Call(args, {}), {}).convert(None)
    return pipeline.lower(program, target=make_target(target))


def kinds(*call):
    return [task.name.split("[")[0] for task in tasks_of(*call)]


def operands(queries, keys, depth=32, channels=None, heads=4, shared=1, dtype=torch.float32):
    torch.manual_seed(queries + keys)
    shapes = (
        (heads, queries, depth),
        (heads // shared, keys, depth),
        (heads // shared, keys, channels or depth),
    )
    return tuple(torch.randn(2, *shape, dtype=dtype) for shape in shapes)


def names(compiled):
    return [kernel.name.split("[")[0] for kernel in compiled.report.kernels]


def assert_agrees(compiled, function, args):
    tolerance = {torch.float16: 5e-3, torch.float32: 2e-5, torch.float64: 1e-12}[args[0].dtype]
    got, want = torch.as_tensor(compiled(*args)), function(*args)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)


def plain(q, k, v):
    return torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]), -1) @ v


def masked(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1) @ v


def masked_twice(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1).masked_fill(~seen, 0) @ v


def cleaned(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1).nan_to_num() @ v


def lowest(q, k, v, seen):
    return (q @ k.mT + ~seen * torch.finfo(q.dtype).min).softmax(-1) @ v


def merged_heads(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (2, -1))
    return torch.bmm((30 * torch.tanh(scores / 30)).flatten(0, 1).softmax(-1), v.flatten(0, 1))


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


def keys_first(q, k, v):
    return v.mT @ (k @ q.mT).softmax(-2)


def channels_first(q, k, v):
    return (q.mT @ k).softmax(-1) @ v.mT


def windowed(q, k, v):
    gap = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return sdpa(q, k, v, (gap >= 0) & (gap < 20))


def repeated(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return sdpa(q, k, v)


FORMS = {
    "plain": (plain, operands(70, 131)),
    "odd widths": (plain, operands(37, 9, 21, 7)),
    "odd widths, few queries": (plain, operands(3, 77, 21, 37)),
    "merged heads": (merged_heads, operands(20, 70)),
    "einsum": (by_einsum, operands(16, 64)),
    "keys first": (keys_first, operands(40, 70)),
    "channels first": (channels_first, tuple(x.mT.contiguous() for x in operands(40, 70))),
    "channels first, one query": (
        channels_first,
        tuple(x.mT.contiguous() for x in operands(1, 70)),
    ),
    "windowed": (windowed, operands(300, 300, 8)),
    "grouped": (repeated, operands(1, 100, shared=2)),
    "one head of keys": (plain, operands(2, 100, shared=4)),
    "float16": (sdpa, operands(33, 70, dtype=torch.float16)),
    "float16, windowed": (windowed, operands(70, 70, dtype=torch.float16)),
    "float16, plain": (plain, operands(20, 70, dtype=torch.float16)),
    "float64": (plain, operands(9, 70, dtype=torch.float64)),
}


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_one_kernel(form):
    assert [name for name in kinds(*FORMS[form]) if name not in ("copy", "cast")] == ["attention"]


@pytest.mark.parametrize("form", cases(["odd widths", "grouped"], FORMS))
def test_it_gives_what_pytorch_gives(form):
    function, args = FORMS[form]
    assert_agrees(roulade.compile(function, args, check=False), function, args)


def test_a_gpu_keeps_the_matmuls_apart():
    assert sum("matmul" in name for name in kinds(*FORMS["plain"], "opencl")) == 2


@pytest.mark.parametrize("function", cases([masked], [masked_twice, cleaned, lowest, sdpa]))
def test_any_lengths_masked_rows_and_nan(function):
    def case(queries, keys):
        seen = torch.rand(2, 1, queries, keys) < 0.7
        seen[0, :, :1] = False
        seen[1, :, -1:, :-1] = False  # Only the last block has a key for this row.
        return *operands(queries, keys, 16), seen

    queries, keys = Dim("queries", min=0), Dim("keys", min=0)
    shapes = {2: queries}, {2: keys}, {2: keys}, {2: queries, 3: keys}
    compiled = roulade.compile(function, case(5, 7), dynamic_shapes=shapes, check=False)
    assert set(names(compiled)) <= {"attention", "copy"}
    for lengths in (1, 1), (1, 200), (15, 17), (16, 3), (49, 130), (0, 5):
        assert_agrees(compiled, function, case(*lengths))
    if function is sdpa:  # Its own kernel skips what is masked.
        return
    assert_agrees(compiled, function, case(20, 0))
    for count in 2, 40:
        q, k, v, seen = case(count, 100)
        q[0, 0, 1, 3], k[0, 1, 70, 0], v[0, 2, 5, 1] = math.nan, math.nan, math.nan
        k[1, 0, 80, 0], v[1, 1, 3, 2], v[1, 2] = math.inf, math.inf, 1e38
        assert_agrees(compiled, function, (q, k, v, seen))


def added(q, k, v, seen):
    return (q @ k.mT / 3 + torch.where(seen, 0, -math.inf)).softmax(-1) @ v


@pytest.mark.parametrize("function", cases([added], [masked, masked_twice, cleaned, lowest]))
def test_blocks_of_hidden_keys_change_nothing(function):
    q, k, v = operands(70, 300, 8)
    seen = torch.ones(2, 1, 70, 300, dtype=torch.bool).tril(100)
    seen[1, ..., :130] = False  # The first blocks are hidden, and some rows whole.
    seen[0, 0, 3, 290] = True  # Not in a corner.
    compiled = roulade.compile(function, (q, k, v, seen), check=False)
    assert_agrees(compiled, function, (q, k, v, seen))
    v[0, 0, 200, 1], k[0, 1, 200, 2], k[0, 2, 200], v[1, 3, 0] = math.nan, math.inf, 3e38, math.inf
    q[0, 2] = q[0, 2].abs()  # So that its scores overflow in any order.
    assert_agrees(compiled, function, (q, k, v, seen))


@thorough
@pytest.mark.parametrize("target", ["cpu", "x86-64-v2"])
def test_a_causal_mask_is_not_stored(target):
    def causal(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    shapes = ({2: Dim("T")},) * 3
    compiled = roulade.compile(
        causal, operands(9, 9, shared=2), dynamic_shapes=shapes, target=target
    )
    assert set(names(compiled)) <= {"attention", "copy"}
    for length in 1, 3, 100:
        assert_agrees(compiled, causal, operands(length, length, shared=2))


@thorough
@pytest.mark.filterwarnings("ignore")
def test_onnx_scales_keys_without_a_copy():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v)

    file, args = io.BytesIO(), operands(1, 150)
    torch.onnx.export(Model(), args, file, dynamo=False)
    compiled = roulade.compile(onnx.load_from_string(file.getvalue()), executor="vm")
    assert names(compiled) == ["attention"]
    assert_agrees(compiled, sdpa, args)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = self.values = torch.zeros(2, 2, 0, 32)

    def forward(self, q, k, v):
        self.keys, self.values = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)
        return repeated(q, self.keys, self.values)


def test_a_growing_cache_is_read_where_it_lies():
    args, original = operands(1, 1, shared=2), Decoder()
    compiled = roulade.compile(Decoder(), args, check=False)
    assert names(compiled) == ["attention"]
    for _ in range(140):
        assert_agrees(compiled, original, tuple(map(torch.randn_like, args)))


def weights_too(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return torch.cat([weights @ v, weights], -1)


@pytest.mark.parametrize(
    "function",
    [
        weights_too,
        lambda q, k, v: (q @ k.mT).softmax(-1)[..., :-1] @ v[..., :-1, :],
        lambda q, k, v: (q @ k.mT).softmax(-1).clamp(max=0.1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: ((s := q @ k.mT) + s.mT).softmax(-1) @ v,
    ],
)
def test_what_only_looks_like_attention_is_left(function):
    assert "attention" not in kinds(function, operands(20, 20, 8))


@thorough
@pytest.mark.parametrize("queries", [2, 100])
def test_other_schedules_agree(queries, monkeypatch):
    args, random = operands(queries, 150, 24, shared=4), np.random.default_rng(queries)
    (task,) = tasks_of(plain, args)
    template = template_for(task, make_target())
    drawn = ({k: int(random.choice(v)) for k, v in template.space().items()} for _ in range(50))
    for knobs in list(filter(template.valid, drawn))[:3]:
        monkeypatch.setattr(type(template), "guess", lambda _, knobs=knobs: knobs)
        assert_agrees(roulade.compile(plain, args, check=False), plain, args)


@pytest.mark.parametrize("queries", cases([20], [1]))
def test_weights_that_are_denormal_still_count(queries):
    """A key that lies 95 below the best has a weight of 5e-42, which a large value makes up for."""
    q, k, v = torch.ones(1, 4, queries, 1), torch.zeros(1, 4, 70, 1), torch.zeros(1, 4, 70, 8)
    k[:, :, 1:] = -95
    v[0, 0, 1:], v[0, 1, 1:], v[0, 2] = 1e20, 1e38, 1e30  # The last two overflow when lifted.
    q, k = (F.pad(x, (0, 3)) for x in (2 * q, k))
    compiled = roulade.compile(plain, (q, k, v), check=False)
    assert names(compiled) == ["attention"]
    want = plain(q.double(), k.double(), v.double()).float()
    torch.testing.assert_close(compiled(q, k, v), want, atol=0, rtol=1e-3)
