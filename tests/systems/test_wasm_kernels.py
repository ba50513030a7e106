"""Each kind of kernel gives the right numbers as WebAssembly."""

import numpy as np
import onnx
import pytest
import torch
from in_node import InNode
from machines import needs, needs_zig
from torch import nn
from torch.nn import functional as F

import roulade

pytestmark = [needs("node"), needs_zig]
T = torch.export.Dim("T", min=2)
SPECIAL = [0.0, -0.0, 1e-42, 1.0, -1.0, 88.7, -104.0, 3e9, -1e30, np.inf, -np.inf, np.nan]


def assert_close(results, expected, **tolerances):
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for k, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        options = {"atol": 2e-5, "rtol": 1e-4} if result.dtype == "float32" else {}
        torch.testing.assert_close(
            torch.tensor(result),
            torch.as_tensor(wanted),
            equal_nan=True,
            msg=lambda text, k=k: f"result {k}: {text}",
            **options | tolerances,
        )


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(16, 21, 2), nn.GRU(16, 8, bidirectional=True)
        self.attention = nn.MultiheadAttention(16, 2)
        self.conv, self.up = nn.Conv1d(16, 10, 5, 2, 2), nn.ConvTranspose1d(10, 3, 4, 2)
        self.depthwise = nn.Conv1d(16, 16, 3, padding=1, groups=16)
        self.image = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2))

    def forward(self, x, image):
        h, steps = torch.zeros(16), []
        for row in x:
            steps.append(h := h * row.sigmoid() + row)
        return (
            *(self.lstm(x)[0], self.gru(x)[0], self.attention(x, x, x, need_weights=False)[0]),
            *(self.up(F.gelu(self.conv(x.T))), self.depthwise(x.T), self.image(image)),
            *(torch.stack(steps), x.cumsum(0), F.layer_norm(x, (16,)).log_softmax(0)),
            *(*x.sort(0), *x.topk(3), x.argmax(0), x[x > 0.5], torch.fft.rfft(x).abs()),
        )


@torch.no_grad()
def test_layers_at_lengths_that_tracing_never_saw(tmp_path):
    model, image = Layers().eval(), torch.randn(1, 16, 12, 12)
    options = {"dynamic_shapes": ({0: T}, None), "target": "wasm32"}
    compiled = roulade.compile(model, (torch.randn(20, 16), image), **options)
    with InNode(compiled, tmp_path) as run:
        for x in torch.randn(3, 16), torch.randn(131, 16):
            assert_close(run(x, image), model(x, image))


def test_functions_without_fused_multiply_adds(tmp_path):
    names = "exp expm1 log log1p log2 sin cos tan atan asinh sinh tanh sigmoid erf round sqrt"

    def functions(x, y):
        unary = (getattr(torch, name)(x) for name in names.split())
        binary = torch.maximum, torch.minimum, torch.pow, torch.atan2, torch.fmod
        return *unary, *(f(x, y) for f in binary), x.relu(), x.clamp(-1, 1), x.max()

    wide = torch.randn(20000) * 10 ** torch.empty(20000).uniform_(-3, 2)
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    x, y = torch.cat([special[:, 0], wide]), torch.cat([special[:, 1], torch.randn(20000)])
    with InNode(roulade.compile(functions, (x, y), target="wasm32"), tmp_path) as run:
        exact = [z.float() for z in functions(x.double(), y.double())]
        assert_close(run(x, y), exact, rtol=6e-7, atol=2e-38)


def test_every_dtype_and_conversion_is_as_on_the_cpu(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
    dtypes = [getattr(torch, name) for name in names.split()]

    def convert(x, half, wide, whole):
        arithmetic = half * half + 1, wide.exp(), wide.sin(), whole * whole // 7, whole**3
        return *(y.to(dtype) for y in (x, half, whole) for dtype in dtypes), *arithmetic

    x = torch.cat([torch.tensor([*SPECIAL, 65519.0, 65520.0, 6e-8]), torch.randn(50) * 100])
    inputs = x, x.half(), x.double(), torch.randint(-(2**40), 2**40, x.shape)
    native = roulade.compile(convert, inputs, check=False)  # PyTorch leaves some of them undefined.
    with InNode(roulade.compile(convert, inputs, target="wasm32"), tmp_path) as run:
        assert_close(run(*inputs), native(*inputs))


def test_every_float16_converts_exactly(tmp_path):
    def convert(half, x):
        return half.float(), x.half(), half > 1, torch.where(x > 0, half, x.half())

    half = torch.arange(2**16).to(torch.int16).view(torch.float16)
    ties = (half.float() + half.roll(1).float()) / 2
    with InNode(roulade.compile(convert, (half, ties), target="wasm32"), tmp_path) as run:
        for x in half.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * 3:
            results, expected = run(half, x), convert(half, x)
            assert_close(results, expected, atol=0, rtol=0)
            assert (np.signbit(results[1]) == x.signbit().numpy())[~x.isnan().numpy()].all()


def test_a_seed_gives_the_numbers_that_it_gives_on_the_cpu(tmp_path):
    def draw(p):
        return torch.rand(37), torch.randint(1000, (9,)), p.multinomial(5, True), torch.randn(9)

    p = torch.rand(50)
    native = roulade.compile(draw, (p,))
    with InNode(roulade.compile(draw, (p,), target="wasm32"), tmp_path) as run:
        for seed in 7, -1, 2**64 - 2:
            native.seed(seed), run.ask("seed", seed=seed)
            for _ in range(2):
                *bits, normal = run(p)
                *same, near = native(p)
                assert_close(bits, same, atol=0, rtol=0), assert_close([normal], near)


def test_smaller_weights_are_as_on_the_cpu(tmp_path):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4)), nn.Linear(128, 37)).eval()
    weights = {"0.*": "int8", "1.*": "int4", "2.*": "float16", "3.*": "bfloat16", "4.*": "int8"}
    options = {"args": (torch.randn(2, 128),), "dynamic_shapes": ({0: T},), "weights": weights}
    native, compiled = (roulade.compile(model, target=x, **options) for x in ("cpu", "wasm32"))
    assert len({weight.storage for weight in compiled.report.weights}) >= 4
    with InNode(compiled, tmp_path) as run:
        for x in torch.randn(2, 128), torch.randn(19, 128):
            assert_close(run(x), native(x), atol=2e-4)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_file_is_exact(tmp_path, dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g ({dtype}[T, 67] x) => (int32[T, 45] y) <{dtype} zero = {{3}}> {{
            y = MatMulInteger(x, w, zero)
        }}"""
    )
    weight = random.integers(-128, 128, (67, 45), "int8")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    with InNode(roulade.compile(model, target="wasm32"), tmp_path) as run:
        for rows in 1, 23:
            x = random.integers(limits.min, limits.max + 1, (rows, 67), dtype)
            np.testing.assert_array_equal(run(x)[0], (x.astype(int) - 3) @ weight.astype(int))


@torch.no_grad()
def test_a_stream_and_its_flush_give_the_offline_result(tmp_path):
    conv, gru = nn.Conv1d(6, 12, 5, padding=2), nn.GRU(12, 7, batch_first=True)

    def model(x):
        return gru(conv(x).relu().mT)[0]

    x = torch.randn(1, 6, 60)
    compiled = roulade.compile(model, (x,), stream={"x": {2: T}}, target="wasm32")
    with InNode(compiled, tmp_path) as run:
        for lengths in [8, 0, 1, 51], [59, 1]:
            parts = [*(run(chunk) for chunk in x.split(lengths, 2)), run(method="flush")]
            assert_close([np.concatenate([y for (y,) in parts], 1)], model(x))
