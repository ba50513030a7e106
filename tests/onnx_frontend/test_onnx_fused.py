"""What ONNX Runtime's optimiser saves, and what scikit-learn puts in front of a network."""

import numpy as np
import onnx
import pytest
from onnx_models import check, ints, normal, onnxruntime, parse

import roulade

DOMAINS = ', "com.microsoft" : 1, "ai.onnx.ml" : 1'


def test_a_file_that_the_optimiser_saved(tmp_path):
    text = """g (float[1, 3, T] x) => (float[T, T] y) <float half = {0.5}, int64[1] zero = {0}> {
        a = Conv <pads = [1, 1]> (x, A)
        b = HardSigmoid(a)
        c = Squeeze(b, zero)
        d = Gemm <transA = 1> (c, D)
        e = LeakyRelu <alpha = 0.3> (d)
        f = Sigmoid(e)
        g = Mul(e, f)
        h = Transpose(g)
        i = MatMul(g, h)
        y = Mul(i, half)
    }"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    plain = parse(text, A=normal(6, 3, 3), D=normal(6, 5))
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    model = onnx.load(tmp_path / "fused.onnx")
    assert {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"} <= {
        x.op_type for x in model.graph.node
    }
    check(model, {"x": normal(1, 3, 7)})


def test_the_layers_of_a_transformer():
    text = """g (int32[2, T] ids, int32[2, T] mask) => (float[2, T, 8] y, float[2, T, 8] z) {
        a, lengths = com.microsoft.EmbedLayerNormalization (ids, mask, E, P, S, G, B, mask)
        b = com.microsoft.Attention <num_heads = 2> (a, W, C, lengths)
        c, "", "", z = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (b, a, G, B, B)
        d = com.microsoft.BiasGelu (c, G)
        e = com.microsoft.MultiHeadAttention <num_heads = 4, scale = 0.3> (d, c, a, C, mask)
        f = com.microsoft.FastGelu (e, B)
        g = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (f, d, G)
        h = com.microsoft.Attention <num_heads = 1, unidirectional = 1> (g, W, C, mask)
        i = SimplifiedLayerNormalization <axis = -1, epsilon = 0.01> (h, G)
        y = LayerNormalization <axis = -1, epsilon = 0.01> (i, G, B)
    }"""
    shapes = {"E": (9, 8), "P": (6, 8), "S": (2, 8), "W": (8, 24), "C": (24,), "B": (8,)}
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    model = parse(text, 13, DOMAINS, G=normal(8, seed=1), **weights)
    mask = ints([1, 1, 1, 1, 1], [1, 1, 1, 0, 0], dtype="int32")
    check(model, {"ids": ints([3, 8, 0, 1, 1], [5, 2, 7, 0, 0], dtype="int32"), "mask": mask})


def test_quantised_attention():
    text = """g (float[1, T, 8] x) => (float[1, T, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = com.microsoft.QAttention <num_heads = 2> (q, W, C, scale, S, "", zero)
    }"""
    weights = {"W": (normal(8, 24) * 30).astype("int8"), "C": normal(24), "S": np.float32(0.01)}
    check(parse(text, 13, DOMAINS, **weights), {"x": normal(1, 5, 8)})


def test_preprocessing():
    text = """g (float[N, 3] x) => (float[N, 3] top, float[N, 3] sum, float[N, 3] length) {
        a = ai.onnx.ml.Imputer
            <imputed_value_floats = [1.0, 2.0, 3.0], replaced_value_float = nan> (x)
        b = ai.onnx.ml.Scaler <offset = [1.0, 2.0, 3.0], scale = [0.5, -1.0, 2.0]> (a)
        top = ai.onnx.ml.Normalizer <norm = "MAX"> (b)
        sum = ai.onnx.ml.Normalizer <norm = "L1"> (b)
        length = ai.onnx.ml.Normalizer <norm = "L2"> (b)
    }"""
    x = normal(5, 3)
    x[0], x[1, 2], x[2] = np.nan, np.nan, (-4, 9, 0)
    check(parse(text, 13, DOMAINS), {"x": x})


def test_a_past_is_refused():
    text = """g (float[1, 2, 8] x, float[2, 1, 2, 3, 4] past) => (float[1, 2, 8] y) {
        y, present = com.microsoft.Attention <num_heads = 2> (x, W, C, "", past)
    }"""
    with pytest.raises(roulade.UnsupportedError, match="past"):
        roulade.compile(parse(text, 13, DOMAINS, W=normal(8, 24), C=normal(24)))
