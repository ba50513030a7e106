"""What the node tests leave out: old opsets, symbolic sizes, functions and sequences."""

import numpy as np
import onnx
import pytest
from onnx_models import check, ints, normal, parse, program_of

import roulade

STORED = {
    **{name: ints(k) for k, name in enumerate(("zero", "one", "two"))},
    "w": normal(4, 2, 3, 3),
    "wt": normal(2, 3, 3, 2),
    "gain": normal(2),
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.5, 1 / 3]),
    "size": ints(2, 9),
}

# One model for each entry, with an output for each line. Its input is an image of any size.
TABLES = {
    9: [
        "Softmax <axis = 2> (x)",
        "Slice <starts = [1], ends = [-1], axes = [3]> (x)",
        "Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 1.5> (x)",
        "Clip <min = -0.5> (x)",
        "ReduceL2 <axes = [2, 3], keepdims = 0> (x)",
        "Unsqueeze <axes = [0, 3]> (x)",
        'Upsample <mode = "linear"> (x, up)',
        "Selu(x)",
        'LpPool <kernel_shape = [2, 2], p = 3, auto_pad = "SAME_LOWER"> (x)',
    ],
    10: ["Resize(x, up)", "Resize(x, down)", "ThresholdedRelu <alpha = 0.3> (x)"],
    19: [
        'Conv <auto_pad = "SAME_UPPER", strides = [2, 3]> (x, w)',
        "ConvTranspose <strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1]> (x, wt)",
        "AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], "
        "ceil_mode = 1, count_include_pad = 1> (x)",
        "InstanceNormalization(x, gain, gain)",
        "LRN <size = 3, alpha = 0.5> (x)",
    ],
    20: [
        'Resize <mode = "cubic"> (x, "", up)',
        'Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, "", down)',
        'Resize <mode = "linear", antialias = 1, exclude_outside = 1, axes = [2, 3]> '
        '(x, "", "", size)',
        'Einsum <equation = "...hw,...hv->...vw"> (x, x)',
        'Einsum <equation = "nchw,ocab,c"> (x, x, gain)',
        "Trilu <upper = 0> (x)",
        "Mish(x)",
    ],
}


@pytest.mark.parametrize("opset", TABLES)
def test_operators_on_an_image_of_any_size(opset):
    lines = TABLES[opset]
    outputs = ", ".join(f"float[] y{k}" for k in range(len(lines)))
    body = "\n".join(f"y{k} = {line}" for k, line in enumerate(lines))
    model = parse(f"g (float[N, 2, H, W] x) => ({outputs}) {{ {body} }}", opset, **STORED)
    check(model, {"x": normal(1, 2, 6, 9)}, {"x": normal(2, 2, 5, 4)}, executor="graph")


def test_attention_by_its_function_body_at_any_length():
    text = """g (float[1, 2, T, 4] q, float[1, 2, T, 4] k) => (float[] y) {
        y = Attention <is_causal = 1> (q, k, k)
    }"""
    calls = [{"q": normal(1, 2, t, 4), "k": normal(1, 2, t, 4, seed=1)} for t in (1, 6)]
    check(parse(text, 23), *calls, executor="graph")


FUNCTIONS = """g (float[N, 3] x) => (float[] a, float[] b) {
    a = mine.Twice <slope = 0.5> (x)
    b = mine.Leak(x)
}
<domain: "mine", opset_import: ["" : 18, "mine" : 1]>
Twice <slope> (p) => (r) {
    q = mine.Leak <rate : float = @slope> (p)
    r = %s (q)
}
<domain: "mine", opset_import: ["" : 18]>
Leak <rate : float = 0.125> (p) => (q) { q = LeakyRelu <alpha : float = @rate> (p) }
"""


def test_local_functions_pass_attributes_on_and_have_defaults():
    model, x = parse(FUNCTIONS % "mine.Leak", domains=', "mine" : 1, "unused" : 7'), normal(4, 3)
    a, b = roulade.compile(model)(x)
    np.testing.assert_array_equal(a, np.where(x < 0, x / 16, x))
    np.testing.assert_array_equal(b, np.where(x < 0, x / 8, x))


def test_a_function_that_calls_itself_is_invalid():
    with pytest.raises(roulade.ModelError, match="Twice calls itself"):
        program_of(parse(FUNCTIONS % "mine.Twice", domains=', "mine" : 1'))


def test_sequences_of_a_known_length():
    text = """g (float[5, N] x, int64 i) => (float[] y, float[] z, float[] w) {
        parts = SplitToSequence(x, each)
        y = SequenceAt(parts, last)
        fewer = SequenceErase(parts, first)
        more = SequenceInsert(fewer, x, last)
        z = ConcatFromSequence <axis = 0> (more)
        rows = SplitToSequence <keepdims = 0> (x)
        w = SequenceAt(rows, i)
    }"""
    check(parse(text, each=2, first=0, last=-1), {"x": normal(5, 3), "i": np.array(-2)})


def test_a_sparse_initializer():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(ints(1, 5)),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    assert roulade.compile(model)(np.zeros((2, 3), np.float32)).tolist() == [[0, 5, 0], [0, 0, 7]]


def test_outputs_that_are_inputs_constants_or_repeated():
    text = """g (float[2] x) => (float[2] x, float[2] gain, float[2] y, float[2] z) {
        y = Neg(x)
        z = Identity(y)
    }"""
    check(parse(text, gain=normal(2)), {"x": normal(2, seed=1)})


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_many_few_and_no_candidates(centred):
    text = f"""g (float[2, n, 4] boxes, float[2, 5, n] scores, float[1] least) => (int64[?, 3] y) {{
        y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, least)
    }}"""
    calls = (
        {"boxes": abs(normal(2, n, 4)), "scores": normal(2, 5, n), "least": np.float32([least])}
        for n, least in ((300, -9), (300, 2.6), (7, 0), (1, 0), (40, 9))
    )
    check(parse(text, most=ints(12), overlap=np.float32([0.3])), *calls)
