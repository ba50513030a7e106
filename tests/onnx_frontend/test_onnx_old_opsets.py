"""Opsets 7 and 8, and the forms of operators that later opsets gave up."""

import numpy as np
import pytest
from onnx import defs
from onnx_models import check, ints, normal, parse

import roulade
from roulade.frontend.onnx.support import _standard


@pytest.mark.parametrize("opset", [7, 8])
def test_every_operator_of_opset_9_is_supported_in_its_older_form(opset):
    names = {schema.name for schema in defs.get_all_schemas() if schema.domain == ""}
    wanted = [name for name in names if defs.has(name, opset) and _standard(name, 9)]
    assert len(wanted) > 80
    for name in wanted:
        schema, converter = _standard(name, opset)
        assert converter is None or set(schema.attributes) <= set(converter.parameters), name


@pytest.mark.parametrize("opset", [7, 8])
def test_old_forms_match_onnx_runtime(opset):
    text = """g (float[N, 2, 3, 4] x) => (float[] a, float[] b, float[] c, float[] d, float[] e,
                                         float[] f, float[] h, bool[] i, float[] j, float[] k) {
        a = Upsample <scales = [1.0, 1.0, 1.6, 2.0]> (x)
        b = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)
        part = Slice <starts = [1], ends = [1000], axes = [3]> (x)
        c = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5> (part)
        d = BatchNormalization <spatial = 0> (x, each, each, each, positive)
        rows = Flatten(x)
        e = Gemm <transB = 1, beta = 0.5> (rows, w, bias)
        low = Min(x, d) high = Max(x, d) all = Sum(low, high, x) f = Mean(all, x)
        h = MaxPool <kernel_shape = [2, 2]> (x)
        i = Greater(x, each)
        j = PRelu(x, slope)
        k = MatMul(e, w)
    }"""
    weights = {"each": normal(2, 3, 4), "positive": abs(normal(2, 3, 4, seed=1)), "bias": normal(5)}
    model = parse(text, opset, w=normal(5, 24), slope=normal(2, 1, 1), **weights)
    check(model, {"x": normal(1, 2, 3, 4)}, {"x": normal(3, 2, 3, 4)})


@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_scan_of_opset_8_has_a_batch_and_lengths(lengths):
    text = f"""g (int64[B] lengths, float[B, 2] h0, float[B, T, 2] x, float[B, T, 2] z)
            => (float[] last, float[] y) {{
        last, y = Scan <num_scan_inputs = 2, directions = [0, 1],
            body = step (float[2] h, float[2] a, float[2] b) => (float[2] next, float[2] row) {{
                sum = Add(h, a) next = Tanh(sum) row = Mul(next, b)
            }}> ({lengths}, h0, x, z)
    }}"""

    def feeds(*lengths):
        b, t = len(lengths), max(lengths)
        sequences = {"x": normal(b, t, 2), "z": normal(b, t, 2, seed=1)}
        return {"lengths": ints(*lengths), "h0": normal(b, 2), **sequences}

    check(parse(text, 8), feeds(4, 1, 3), feeds(2))


def test_experimental_operators_match_onnx_runtime():
    text = """g (float[1, 2, H, 5] x, int64[1] n) => (float[] y, float[] z) {
        a = ImageScaler <scale = 0.5, bias = [1.0, -2.0]> (x)
        b = Crop <border = [1, 0, 2, 1]> (a)
        c = Affine <alpha = 2.0, beta = 0.5> (b)
        d = ScaledTanh <alpha = 3.0, beta = 0.2> (c)
        e = ParametricSoftplus <alpha = 0.5, beta = 2.0> (d)
        f = Scale <scale = 3.0> (e)
        y = DynamicSlice(f, one, n, two)
        z = ThresholdedRelu <alpha = 0.3> (x)
    }"""
    check(parse(text, 8, one=ints(1), two=ints(2)), {"x": normal(1, 2, 6, 5), "n": ints(4)})


def test_constant_fill_as_pytorch_writes_it():
    """ONNX Runtime no longer runs it."""
    text = """g (float[T] x) => (int64[] y) {
        n = Shape(x)
        y = ConstantFill <input_as_shape = 1, dtype = 7, value = 2.0, extra_shape = [3]> (n)
    }"""
    y = roulade.compile(parse(text, 8))(normal(4))
    np.testing.assert_array_equal(y, np.full((4, 3), 2), strict=True)


def test_outputs_without_names_and_an_empty_auto_pad_are_not_given():
    text = """g (float[1, 2, 5] x) => (float[] y) {
        a, "", "", "", "" = BatchNormalization(x, v, v, v, v)
        b = Conv <auto_pad = "", pads = [1, 0]> (a, w)
        y, "" = MaxPool <auto_pad = "", kernel_shape = [2]> (b)
    }"""
    weights, x = {"v": abs(normal(2)), "w": normal(3, 2, 2)}, normal(1, 2, 5)
    plain = text.replace(', ""', "").replace('auto_pad = "", ', "")
    expected = check(parse(plain, 9, **weights), {"x": x})(x)
    np.testing.assert_array_equal(roulade.compile(parse(text, 9, **weights))(x), expected)


def test_the_mask_of_dropout_7_has_the_type_of_the_data():
    model = parse("g (float[2] x) => (float[] y, float[] mask) { y, mask = Dropout(x) }", 7)
    compiled = roulade.compile(model, check=False)  # ONNX Runtime leaves this mask unwritten.
    np.testing.assert_array_equal(compiled(normal(2))[1], np.ones(2, "f"), strict=True)


def test_clip_6_stops_infinity_at_the_largest_float():
    text = """g (float[3] x) => (float[] y, float[] z) {
        y = Clip <min = 0.0> (x) z = Clip <max = 1.0> (x)
    }"""
    check(parse(text, 9), {"x": np.float32([np.inf, -np.inf, 0.5])})
