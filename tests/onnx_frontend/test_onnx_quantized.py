"""Files as ONNX Runtime's tools quantise them, against ONNX Runtime on the same file."""

import logging

import numpy as np
import onnx
import pytest
from onnx_models import check, normal, onnxruntime, parse, reference
from onnxruntime import quantization as tools
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import roulade

INT8, UINT8 = tools.QuantType.QInt8, tools.QuantType.QUInt8
MICROSOFT = ', "com.microsoft" : 1'


@pytest.fixture(autouse=True)
def quiet_tools(caplog):
    caplog.set_level(logging.ERROR)


def names(compiled):
    return " ".join(kernel.name for kernel in compiled.report.kernels)


def assert_within(model, compiled, feeds, step):
    """A sum that lies at the middle between two codes may be rounded to either."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Each thread would quantise its own rows of an LSTM's state.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for result, wanted in zip(compiled.run(feeds).values(), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert abs(result - wanted).max() <= step * abs(wanted).max()
        assert np.median(abs(result - wanted)) <= 1e-5


def recurrent():
    text = """g (float[T, 2, 12] x) => (float[T, 2, 2, 7] y, float[2, 2, 20] c) {
        h, "", c = LSTM <hidden_size = 20, direction = "bidirectional"> (x, W, R, B)
        y = MatMul(h, V)
    }"""
    weights = {"W": (2, 80, 12), "R": (2, 80, 20), "B": (2, 160), "V": (20, 7)}
    return parse(text, **{name: normal(*shape) / 4 for name, shape in weights.items()})


@pytest.mark.parametrize(("dtype", "per_channel"), [(INT8, False), (UINT8, True)])
def test_dynamic(dtype, per_channel, tmp_path):
    tools.quantize_dynamic(recurrent(), tmp_path / "q", weight_type=dtype, per_channel=per_channel)
    model = onnx.load(tmp_path / "q")
    compiled = roulade.compile(model)
    assert names(compiled).count("int8_matmul") == names(compiled).count("matmul") == 5
    for x in normal(1, 2, 12), normal(6, 2, 12), np.zeros((2, 2, 12), "f"):
        assert_within(model, compiled, {"x": x}, 0.02)


def convolutional():
    text = """g (float[1, 3, 12, 12] x) => (float[1, 5] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, A, bias)
        b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1], group = 16> (b, C)
        d = Sigmoid(c)
        e = Mul(b, d)
        f = Add(e, b)
        g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
        h = Conv <strides = [2, 2]> (g, H)
        i = LeakyRelu(h)
        j = AveragePool <kernel_shape = [1, 1]> (h)
        k = Concat <axis = 1> (i, j)
        l = GlobalAveragePool(k)
        m = Flatten(l)
        n = Gemm <transB = 1> (m, N, last)
        y = Softmax(n)
    }"""
    weights = {"A": (16, 3, 3, 3), "bias": (16,), "C": (16, 1, 3, 3), "H": (24, 16, 3, 3)}
    weights |= {"N": (5, 48), "last": (5,)}
    return parse(text, **{name: normal(*shape) / 8 for name, shape in weights.items()})


class Examples(tools.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter({"x": normal(1, 3, 12, 12, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("form", "dtype"), [(tools.QuantFormat.QDQ, INT8), (tools.QuantFormat.QOperator, UINT8)]
)
def test_static(form, dtype, tmp_path):
    tools.quantize_static(
        convolutional(), tmp_path / "q", Examples(), form, per_channel=True, activation_type=dtype
    )
    model = onnx.load(tmp_path / "q")
    compiled = roulade.compile(model)
    assert names(compiled).count("int8_matmul") == 3
    assert_within(model, compiled, {"x": normal(1, 3, 12, 12, seed=9)}, 0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 32, "is_symmetric": True, "op_types_to_quantize": ("MatMul", "Gather")},
        {"block_size": 128, "accuracy_level": 4},
        {"block_size": 64, "quant_format": tools.QuantFormat.QDQ},
    ],
    ids=["symmetric", "rounded", "qdq"],
)
def test_four_bits(options, tmp_path):
    text = """g (int64[T] i) => (float[T, 1500] y) {
        x = Gather(table, i)
        y = MatMul(x, W)
    }"""
    wide = parse(text, 21, table=normal(9, 500), W=normal(500, 1500) / 100)
    quantizer = MatMulNBitsQuantizer(wide, **options)
    quantizer.process()
    model, feeds = quantizer.model.model, {"i": np.array([3, 8, 0])}
    compiled = roulade.compile(model)
    np.testing.assert_allclose(compiled.run(feeds)["y"], reference(model, feeds)[0], atol=1e-4)
    compiled.export(tmp_path / "model.so")
    assert "block4_matmul" in names(compiled)
    assert (tmp_path / "model.so").stat().st_size < 1.3 * model.ByteSize()


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, "uint8")


@pytest.mark.parametrize(("bits", "size"), [(2, 16), (8, 256)])
def test_other_widths_with_a_bias(bits, size):
    text = f"""g (float[T, 300] x) => (float[T, 10] y) {{
        y = com.microsoft.MatMulNBits <K = 300, N = 10, bits = {bits}, block_size = {size}>
            (x, B, scales, zeros, "", bias)
    }}"""
    count = -(-300 // size)
    codes, zeros = (
        random_bytes(10, count, size * bits // 8),
        random_bytes(10, -(-count * bits // 8)),
    )
    scales = normal(10, count) / 4000
    check(
        parse(text, 18, MICROSOFT, B=codes, scales=scales, zeros=zeros, bias=normal(10)),
        {"x": normal(3, 300)},
    )


def test_a_table_of_packed_bytes():
    text = """g (int64[2, 2] i) => (float[2, 2, 48] y) {
        y = com.microsoft.GatherBlockQuantized <block_size = 16> (data, i, scales, zeros)
    }"""
    tensors = {"data": random_bytes(5, 24), "scales": normal(5, 3), "zeros": random_bytes(5, 2)}
    check(parse(text, 18, MICROSOFT, **tensors), {"i": np.array([[4, 0], [-2, 1]])})


def test_the_fused_dynamic_matmul():
    text = """g (float[T, 30] x) => (float[T, 17] y) {
        y = com.microsoft.DynamicQuantizeMatMul (x, B, scales, zeros, bias)
    }"""
    tensors = {"B": random_bytes(30, 17), "scales": normal(17) / 100, "zeros": random_bytes(17)}
    check(parse(text, 18, MICROSOFT, bias=normal(17), **tensors), {"x": normal(4, 30)})


@pytest.mark.parametrize("has_segments", [True, False])
def test_quantised_embeddings_with_their_norm(has_segments):
    kinds, table, scale, zero = ("kinds", "S", "s", "sz") if has_segments else ('""',) * 4
    text = f"""g (int32[2, T] ids, int32[2, T] kinds, int32[2, T] mask)
        => (float[2, T, 8] y, int32[2] lengths) {{
        y, lengths = com.microsoft.QEmbedLayerNormalization <epsilon = 0.01>
            (ids, {kinds}, E, P, {table}, G, B, mask, e, p, {scale}, g, b, ez, pz, {zero}, gz, bz)
    }}"""
    tensors = {"E": random_bytes(9, 8), "P": random_bytes(6, 8), "S": random_bytes(2, 8)}
    tensors |= dict(zip("GB", random_bytes(3, 8), strict=False))
    for k, name in enumerate("epsgb"):
        tensors |= {name: np.float32(0.01 + k / 300), f"{name}z": np.uint8(100 + 9 * k)}
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    feeds = {"ids": np.int32([[3, 8, 0, 1, 1], [5, 2, 7, 0, 0]]), "kinds": 1 - mask, "mask": mask}
    check(parse(text, 18, MICROSOFT, **tensors), feeds)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_choice(dtype):
    text = f"""g (bool[4, 1] c, {dtype}[4, 64] a, {dtype}[64] b) => ({dtype}[4, 64] y) {{
        y = com.microsoft.QLinearWhere (c, a, sa, za, b, sb, zb, sy, zy)
    }}"""
    scales = {"sa": np.float32(0.031), "sb": np.float32(0.017), "sy": np.float32(0.023)}
    zeros = {name: np.array(n, dtype) for name, n in (("za", 90), ("zb", 3), ("zy", 41))}
    a, b = random_bytes(4, 64).view(dtype), random_bytes(64).view(dtype)
    feeds = {"c": np.array([[True], [False], [False], [True]]), "a": a, "b": b}
    check(parse(text, 18, MICROSOFT, **scales, **zeros), feeds)


@pytest.mark.parametrize("is_external", [False, True])
def test_bfloat16_computes_in_float32(is_external, tmp_path):
    text = """g (bfloat16[T, 40] x, float[T, 30] b) => (bfloat16[T, 30] y) {
        rounded = Cast <to = 16> (b)
        z = MatMul(x, W)
        y = Add(z, rounded)
    }"""
    brain = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    weight, x, b = normal(40, 30).astype(brain), normal(3, 40), normal(3, 30)
    onnx.save(parse(text, W=weight), tmp_path / "m.onnx", save_as_external_data=is_external)
    got = roulade.compile(tmp_path / "m.onnx")(x, b)
    assert got.dtype == "float32"
    np.testing.assert_allclose(got, x @ weight.astype("f") + b.astype(brain).astype("f"), atol=1e-5)


def test_rounding_to_four_bits_is_refused():
    text = """g (float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }"""
    model = parse(text, 21, s=np.float32(1))
    model.graph.initializer.append(onnx.helper.make_tensor("z", onnx.TensorProto.INT4, [], [0]))
    with pytest.raises(roulade.UnsupportedError, match="int4"):
        roulade.compile(model)
