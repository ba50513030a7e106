"""Tables of operators, each compared with eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_checks import both_executors, check, check_table, randn, seeded

from roulade.frontend.torch import supported_operators

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.25, 1.0, 30.0])


def test_functions_of_one_element():
    names = (
        "abs neg sign sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc sin cos "
        "tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid floor ceil trunc round frac "
        "square isnan isinf isfinite logical_not nan_to_num"
    )
    check(lambda x: torch.stack([getattr(torch, n)(x).float() for n in names.split()]), SPECIAL)


def test_activations():
    names = (
        "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish "
        "hardsigmoid hardshrink softshrink tanhshrink logsigmoid"
    )
    table = {
        "plain": lambda x: torch.stack([getattr(F, name)(x) for name in names.split()]),
        "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
        "prelu": lambda x: F.prelu(x, x[0]),
        "glu": lambda x: F.glu(x, 1),
        "softmax": lambda x: (x.softmax(0), x.log_softmax(-1), x.softmax(1, torch.float64)),
    }
    check_table(table, 4 * randn(3, 6))


@both_executors
def test_nan_survives_extremes(executor):
    table = {
        "relu": lambda a, b: a.relu(),
        "pairs": lambda a, b: (a.maximum(b), b.minimum(a), a.fmax(b), a.fmin(b)),
        "clamp": lambda a, b: (a.clamp(-1, 1), a.clamp(min=b), a.clamp(2, 1)),
        "reduced": lambda a, b: (a.max(), a.amin(1), tuple(b.max(0)), a.argmin(1)),
    }
    a = torch.tensor([[0.5, NAN, 2.0], [-3.0, 1.0, 4.0]])
    check_table(table, a, torch.tensor([[NAN, 0.0, 3.0], [1.0, NAN, -9.0]]), executor=executor)


@both_executors
def test_alpha_scales_the_second_operand(executor):
    table = {
        "add": lambda a, b: torch.add(a, b, alpha=-1.5),
        "sub": lambda a, b: (torch.sub(a, b, alpha=0.125), torch.sub(a, 3, alpha=2)),
        "rsub": lambda a, b: torch.rsub(a, b, alpha=3),
        "addmm": lambda a, b: torch.addmm(b, a.T, a, beta=0.5, alpha=2),
        "no bias": lambda a, b: torch.addmm(b * NAN, a.T, a, beta=0),
    }
    check_table(table, randn(2, 4), randn(4), executor=executor)


@both_executors
def test_promotion(executor):
    table = {
        "int with float": lambda i, u, f, b: (i * 0.3, 2.5 - i, i < 1.5, i + f, i / 2, i**0.5),
        "narrow ints": lambda i, u, f, b: (u + 200, u - i, u * i[0], u.sum(), u == 250),
        "scalar tensor": lambda i, u, f, b: (f * f[0].double(), i * f[0], f.half() + f[1]),
        "bool": lambda i, u, f, b: (b + b, b * 2, b * ~b, b.sum(), b > False, b / 2, b & (u > 3)),
        "where": lambda i, u, f, b: (torch.where(b, i, 0.5), torch.where(b, 1, 0), i.clamp(0.5)),
        "join": lambda i, u, f, b: (torch.cat([b, u, f]), torch.stack([i, u])),
        "cast": lambda i, u, f, b: ((9 * f).int(), f.bool(), i.to(torch.int8), i.sqrt()),
    }
    i, u = torch.tensor([-7, 0, 1, 300]), torch.tensor([1, 3, 128, 250], dtype=torch.uint8)
    check_table(table, i, u, randn(4), i > 0, executor=executor)


@both_executors
def test_division_rounds_as_pytorch_does(executor):
    def divisions(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -3, a % -3, 7 % b

    a = torch.tensor([13, -13, 13, -13, -15, 0, 2**45 + 1])
    b = torch.tensor([5, 5, -5, -5, 3, -2, -2])
    table = {"int": divisions, "float": lambda a, b: divisions(a.double() / 2, b.double())}
    check_table(table, a, b, executor=executor)


def test_integer_operators():
    table = {
        "bits": lambda a, b: (a & b, a | 5, a ^ b, ~a, a << b, a >> 1),
        "logic": lambda a, b: (a.logical_and(b), a.logical_or(b), a.logical_xor(b)),
        "power": lambda a, b: (a**b, a**2, 2**b, a.abs(), a.sign(), a.floor()),
        "product": lambda a, b: a[:, None] @ b[None],
    }
    check_table(table, torch.tensor([-9, 0, 6, 2]).int(), torch.tensor([3, 0, 1, 7]).int())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.float64, 1e-12)])
def test_other_floats(dtype, tolerance):
    table = {
        "arithmetic": lambda x, w: (x * 1e-5 * 1e5 + 1, x.tanh(), F.gelu(x), x.abs() ** 1.5),
        "layers": lambda x, w: (F.linear(x, w), F.layer_norm(x, (8,), w[0]), x.softmax(-1)),
        "reductions": lambda x, w: (x.sum(1), x.mean(), x.var(0), x.cumsum(1)),
    }
    check_table(table, randn(3, 8, dtype=dtype), randn(5, 8, dtype=dtype), tolerance=tolerance)


def test_reductions():
    table = {
        "sums": lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x.prod(1), x.mean(-1)),
        "spread": lambda x: (x.var(1), x.std((0, 1), correction=0), torch.var_mean(x, 2)),
        "extremes": lambda x: (x.amax((1, 2)), tuple(x.min(1, True)), x.argmax()),
        "quantifiers": lambda x: ((x > 1).any(), (x > -1).all(2)),
        "norms": lambda x: (x.norm(dim=1), x.norm(1), x.norm(INF, 2), F.normalize(x, 3)),
        "logsumexp": lambda x: (x.logsumexp(1), x.logcumsumexp(2)),
        "running": lambda x: (x.cumsum(1), x.cumprod(0), tuple(x.cummax(2)), (x > 0).cumsum(0)),
        "distances": lambda x: (torch.cdist(x, x[:, :2], 1), F.pdist(x[0])),
        "scalar": lambda x: (x[0, 0, 0].sum(0), x[0, 0, 0].softmax(-1), x[:, :0].sum(1)),
    }
    check_table(table, randn(2, 3, 5))


def test_ordering():
    table = {
        "sort": lambda x: (tuple(x.sort(0)), x.round().argsort(stable=True, descending=True)),
        "topk": lambda x: (tuple(x.topk(2)), tuple(x.topk(1, 0, largest=False))),
        "middle": lambda x: (x.median(), tuple(x.median(1)), tuple(x.kthvalue(2))),
        "search": lambda x: torch.bucketize(x, x[0].sort().values, right=True),
    }
    check_table(table, randn(3, 6))


def test_views():
    table = {
        "reshape": lambda x: (x.view(4, -1), x.flatten(1), x.unflatten(2, (2, -1))),
        "axes": lambda x: (x.permute(2, 0, 1), x.mT, x[:, None].squeeze(), x.movedim(0, -1)),
        "slices": lambda x: (x[:, 1:, ::3], x[-1, -2:], x[:, 5:], x.narrow(2, -3, 2)),
        "pieces": lambda x: (x.split(3, 2), x.chunk(2, 1), x.unbind(), x.tensor_split(3, -1)),
        "repeats": lambda x: (x[:, :1].expand(2, 2, 5, -1), x.repeat(2, 1, 2), x.roll(1, 2)),
        "windows": lambda x: (x.unfold(2, 2, 1), x.as_strided((3, 2), (5, 2), 1), x.flip(0, 2)),
        "diagonals": lambda x: (x.diagonal(1, 1, 2), x.tril(), x.triu(1), x[0, 0].diag_embed()),
        "pads": lambda x: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
        "fills": lambda x: (F.pad(x, (1, -1, 0, 2), value=7), x.repeat_interleave(2, 1)),
    }
    check_table(table, randn(2, 3, 4))


def test_new_tensors():
    table = {
        "filled": lambda x: (x.new_ones(2), torch.full_like(x, 3), torch.zeros(2, 0)),
        "ranges": lambda x: (torch.arange(7, 0, -2), x[0] + torch.arange(0.5, 2, 0.25)),
        "others": lambda x: (torch.linspace(0, 1, 5), torch.eye(3), torch.tensor([1, 2]) + x[0]),
    }
    check_table(table, randn(3))


@both_executors
def test_negative_indices_count_from_the_end(executor):
    table = {
        "read": lambda x, i, j: (x[i], x[:, j], x[i, j], x[i, :, j], x[:, i[:, None], j]),
        "write": lambda x, i, j: x.index_put((i, j), x[0, 0] * 10),
        "add": lambda x, i, j: x.index_put((i // 2,), x[1], accumulate=True),
    }
    i, j = torch.tensor([-1, 0, -2]), torch.tensor([1, -3, -1])
    check_table(table, randn(4, 3, 3), i, j, executor=executor)


def test_gathering_and_scattering():
    def reductions(x, i):
        return [
            x.scatter_reduce(1, i, 2 * x, how, include_self=how == "prod")
            for how in ("sum", "prod", "mean", "amax")
        ]

    table = {
        "gather": lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), F.embedding(i, x.T)),
        "scatter": lambda x, i: (x.scatter(1, i, 5.0), x.scatter_add(1, i, x), F.one_hot(i, 4)),
        "reduce": reductions,
        "rows": lambda x, i: (x.index_add(1, i[0], x[:, 1:]), x.index_fill(1, i[1], -1)),
        "masks": lambda x, i: (x.masked_fill(x > 0, -INF), x.masked_scatter(x < 0, x.T)),
        "bags": lambda x, i: [F.embedding_bag(i, x.T, mode=mode) for mode in ("mean", "max")],
    }
    check_table(table, randn(3, 4), torch.tensor([[3, 0, 3], [1, 2, 0]]))


@both_executors
def test_writes_through_views(executor):
    def model(x):
        y = x + 1
        row, total = y[1], y.sum(1)
        y[:, ::2] *= 3
        y.T[-1].sub_(x[:, 0])
        y.diagonal().zero_()
        y[y > 2] = -5
        y.view(-1)[2:5] = x[0, :3]
        y.unbind(1)[1].relu_()
        return y, row * 2, total

    check(model, randn(3, 5), executor=executor)


def test_convolutions():
    table = {
        "1d": lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0], w[:, 0, 0, 0], 2, 1),
        "same": lambda x, w: F.conv2d(x[0], w, padding="same", dilation=2),
        "groups": lambda x, w: F.conv2d(x, w[:, :2], groups=2),
        "depthwise": lambda x, w: F.conv2d(x, w[:, :1], padding=1, groups=4),
        "3d": lambda x, w: F.conv3d(x[:, None], w[:, None, :2]),
        "transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, groups=2),
    }
    check_table(table, randn(2, 4, 6, 7), randn(4, 4, 3, 3))


def test_pooling():
    table = {
        "max": lambda x: (F.max_pool1d(x[0], 2), F.max_pool2d(x, 3, 2, 1, 1, True, True)),
        "average": lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[0], 3, 1, 1)),
        "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool2d(x, 1)),
        "adaptive max": lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        "3d": lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 2, divisor_override=3)),
        "patches": lambda x: F.fold(F.unfold(x, 2, padding=1), (6, 7), 2, padding=1),
    }
    check_table(table, randn(1, 2, 6, 7))


def test_resampling():
    table = {
        "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 3))),
        "linear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        "cubic": lambda x: F.interpolate(x, (3, 8), mode="bicubic", align_corners=True),
        "antialias": lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
        "grid": lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False),
        "shuffle": lambda x: F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2),
    }
    check_table(table, randn(1, 2, 4, 5))


def test_normalisation():
    table = {
        "layer": lambda x, v: (F.layer_norm(x, (4, 4)), F.rms_norm(x, (4,), v)),
        "group": lambda x, v: (F.group_norm(x, 2, v, -v), F.instance_norm(x, weight=v)),
        "running": lambda x, v: F.batch_norm(x, v, v.abs(), v, v),
        "own statistics": lambda x, v: F.batch_norm(x, None, None, training=True),
    }
    check_table(table, randn(2, 4, 4), randn(4))


def test_attention():
    attend = F.scaled_dot_product_attention
    table = {
        "causal": lambda q, k, mask: attend(q, q, q, is_causal=True),
        "masked": lambda q, k, mask: attend(q, q, -q, mask, scale=0.3),
        "shared heads": lambda q, k, mask: attend(q, k, k, mask.float(), enable_gqa=True),
        "einsum": lambda q, k, mask: torch.einsum("bhqd,bgkd->hgqk", q, k),
    }
    mask = torch.tensor([[True, False, True], [False, False, False], [True, True, False]])
    check_table(table, randn(1, 4, 3, 8), randn(1, 2, 3, 8), mask)


def test_transformer_layer():
    layer = seeded(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    check(layer, randn(2, 5, 8), None, padding)


def test_spectra():
    window, turn = torch.hann_window(16), torch.polar(torch.ones(4), randn(4))

    def spectrum(x):
        return torch.stft(x, 16, 4, window=window, return_complex=True)

    table = {
        "spectrogram": lambda x: (spectrum(x).abs() ** 2, spectrum(x)[:, 1:-1, 1:-1].angle()),
        "parts": lambda x: (spectrum(x).mT.real, torch.view_as_real(spectrum(x).conj() / (1 + 2j))),
        "filter": lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * x[0, :21], 39),
        "2d": lambda x: (torch.fft.fft2(x).imag, torch.fft.irfft2(torch.fft.rfft2(x) - 1)),
        "rotary": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 4, 2)) * turn),
    }
    check_table(table, randn(2, 40))


def test_sparse_weights():
    weight, layer = randn(6, 5).relu().to_sparse(), seeded(nn.Linear, 5, 4)
    layer.weight = nn.Parameter(layer.weight.detach().relu().to_sparse_csr())
    check(lambda x: (torch.sparse.mm(weight, x.T).relu_(), layer(x)), randn(3, 5))
    assert layer.weight.is_sparse_csr


def test_every_core_operator_for_inference_has_a_converter():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names())
    core = set()
    for name, _, overload in (name.partition(".") for name in names if "::" not in name):
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if torch.Tag.core in operator.tags and "backward" not in name:
            core.add(str(operator).removesuffix(".default"))
    assert {name.removeprefix("aten.") for name in core - set(supported_operators())} == {
        *("atan2.out", "resize_"),  # Writes, which tracing replaces.
        *("sym_is_contiguous", "sym_storage_offset", "sym_stride.int"),  # Memory layout.
    }
