"""Axes that share a name and may differ, and axes that may be empty."""

import ctypes
import re

import numpy as np
import pytest
from onnx_models import assert_same, check, ints, normal, parse, program_of, reference

import roulade
from roulade.frontend.onnx import OnnxSource
from roulade.pipeline import lower

NUMBERS = {"zero": ints(0), "one": ints(1), "minus": ints(-1), "end": ints(2**62)}
JOIN = "g (float[T, 3] x, float[T, 3] cache) => (float[] y) { y = Concat <axis = 0> (cache, x) }"
ADD = "g (float[T, 3] x, float[T, 3] cache) => (float[] y) { y = Add(cache, x) }"
ATTENTION = """g (float[T, 3] x, float[T, 3] keys, float[T, 3] values, float[T] mask)
        => (float[] y) {
    k = Concat <axis = 0> (keys, x)
    v = Concat <axis = 0> (values, x)
    scores = Gemm <transB = 1> (x, k, mask)
    weights = Softmax(scores)
    y = MatMul(weights, v)
}"""


def pair(rows, cached):
    return {"x": normal(rows, 3), "cache": normal(cached, 3, seed=1)}


def ranges(text, **constants):
    return {symbol.name: symbol.low for symbol in program_of(parse(text, **constants)).sizes}


def exported(model, path, **options):
    roulade.compile(model, **options).export(path)
    arguments = path.with_suffix(".h").read_text().split("_run(")[1].split(")")[0]
    return re.findall(r"int64_t (n_\w+)", arguments)


def test_one_library_serves_axes_of_one_name_that_differ_or_are_empty(tmp_path):
    model = parse(JOIN)
    assert exported(model, tmp_path / "join.so") == ["n_T"]
    loaded = roulade.load(tmp_path / "join.so")
    for feeds in pair(2, 5), pair(2, 0), pair(0, 1), pair(0, 0):
        assert_same(loaded.run(feeds).values(), reference(model, feeds))

    library, feeds = ctypes.CDLL(tmp_path / "join.so"), pair(4, 4)
    library.join_create.restype, y = ctypes.c_void_p, np.empty((8, 3), "f")
    context = ctypes.c_void_p(library.join_create())
    tensors = (x.ctypes for x in (*feeds.values(), y))
    assert library.join_run(context, ctypes.c_int64(4), *tensors) == 0
    library.join_destroy(context)
    assert_same([y], reference(model, feeds))


def test_c_gets_separate_sizes_from_shapes_or_from_an_example(tmp_path):
    shapes = {"x": ("T", 3), "cache": ("past", 3)}
    assert exported(parse(JOIN), tmp_path / "a.so", shapes=shapes) == ["n_T", "n_past"]
    assert exported(parse(JOIN), tmp_path / "b.so", kwargs=pair(2, 5)) == ["n_T", "n_cache_dim0"]


def test_axes_that_an_operator_needs_equal_are_one_size():
    assert ranges(ADD) == {"T": 0}
    with pytest.raises(roulade.InputError, match="T is 2 in 'x'"):
        roulade.compile(parse(ADD)).run(pair(2, 5))
    with pytest.raises(
        roulade.InputError, match=r"'T' is 5 in the input 'cache'.*needs them equal"
    ):
        roulade.compile(parse(ADD), kwargs=pair(2, 5))


def test_a_recurrent_layer_ties_the_batch_of_its_state():
    text = """g (float[T, B, 3] x, float[1, B, 4] h) => (float[] y) {
        y = GRU <hidden_size = 4> (x, w, r, "", "", h)
    }"""
    weights = {"w": normal(1, 12, 3), "r": normal(1, 12, 4)}
    assert ranges(text, **weights) == {"T": 0, "B": 0}
    compiled = check(parse(text, **weights), {"x": normal(5, 2, 3), "h": normal(1, 2, 4)})
    assert [loop.trips for loop in compiled.report.loops] == ["T"]
    assert compiled(normal(0, 2, 3), normal(1, 2, 4)).shape == (0, 1, 2, 4)


def test_one_name_for_axes_that_cannot_be_equal():
    assert ranges(ATTENTION) == {"T": 0, "keys_dim0": 0, "mask_dim0": 0}
    calls = [
        {
            "x": normal(t, 3),
            "keys": normal(p, 3),
            "values": normal(p, 3, seed=1),
            "mask": normal(t + p),
        }
        for t, p in ((3, 0), (1, 3), (2, 40))
    ]
    check(parse(ATTENTION), *calls)


LAST = """g (float[T, 3] x, float[past, 3] cache) => (float[] y) {
    joined = Concat <axis = 0> (cache, x)
    last = Slice(joined, minus, end)
    y = Tanh(last)
}"""


def test_a_size_stays_positive_where_that_is_faster_and_a_call_compiles_again():
    assert ranges(LAST, **NUMBERS) == {"T": 1, "past": 0}
    assert program_of(parse(LAST, **NUMBERS)).graph.outputs[0].shape == (1, 3)
    check(parse(LAST, **NUMBERS), pair(2, 0), pair(0, 2), pair(0, 0), pair(1, 1))


def test_kernels_that_never_see_an_empty_axis_take_it_to_be_positive():
    text = "g (float[T, 8] x) => (float[] y) { a = MatMul(x, w) y = Softmax(a) }"
    program = program_of(parse(text, w=normal(8, 8)))
    assert [symbol.low for symbol in program.sizes] == [0]
    assert {symbol.low for task in lower(program) for symbol in task.symbols} == {1}


@pytest.mark.parametrize(
    "node",
    [
        "y = Gather(x, minus)",
        "y = ArgMax(x)",
        "y = Reshape(x, rows)",
        'y = Pad <mode = "edge"> (x, pads)',
    ],
)
def test_an_empty_axis_that_the_model_does_not_allow_is_an_input_error(node):
    text = f"g (float[T, 3] x) => (float[] y) {{ {node} }}"
    model = parse(text, rows=ints(0, -1), pads=ints(1, 0, 0, 0), **NUMBERS)
    assert not OnnxSource(model, None, {}, None, None).varies
    with pytest.raises(roulade.InputError, match="T is at least 1"):
        roulade.compile(model)(normal(0, 3))


def test_a_length_of_0_in_a_reshape_is_not_taken_for_an_extent():
    text = """g (float[2, T] x) => (float[] y) {
        t = Shape <start = 1> (x) twice = Concat <axis = 0> (t, t) y = Reshape(x, twice)
    }"""
    with pytest.raises(roulade.InputError, match="T is at least 1"):  # ONNX gives [2, 0].
        roulade.compile(parse(text))(normal(2, 0))


def test_operators_on_an_empty_axis():
    nodes = [
        *(f"Reduce{name}(x, zero)" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L2")),
        *("ReduceLogSumExp(x, one)", "Softmax <axis = 0> (x)", "CumSum(x, axis)", "Tanh(x)"),
        *("Gemm <transA = 1> (x, x)", "Gemm <transB = 1> (x, x)", "MatMul(x, w)"),
        *("Reshape(x, minus)", "Reshape(x, heads)", "Flatten <axis = 0> (x)", "Transpose(x)"),
        *("Concat <axis = 0> (x, w, x)", "Pad(x, pads)", "Tile(x, repeats)", "Slice(x, one, end)"),
        *("LayerNormalization(x, gain)", "Trilu(x)", "Gather <axis = 1> (x, minus)"),
    ]
    outputs = ", ".join(f"float[] y{k}" for k in range(len(nodes)))
    body = "\n".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    constants = {"w": normal(4, 4), "gain": normal(4), "heads": ints(0, 2, 2), "axis": np.array(0)}
    constants |= {"pads": ints(2, 0, 1, 1), "repeats": ints(2, 3), **NUMBERS}
    model = parse(f"g (float[T, 4] x) => ({outputs}) {{ {body} }}", **constants)
    assert [symbol.low for symbol in program_of(model).sizes] == [0]
    check(model, *({"x": normal(t, 4)} for t in (3, 0, 1)))


def test_a_loop_of_no_trips_gives_its_first_values():
    text = """g (float[T, 2] x, float[2] h0) => (float[] last, float[] y) {
        last, y = Scan <num_scan_inputs = 1, body = step (float[2] h, float[2] a)
            => (float[2] next, float[2] row) { next = Add(h, a) row = Neg(next) }> (h0, x)
    }"""
    assert_same(roulade.compile(parse(text))(normal(0, 2), normal(2)), [normal(2), normal(0, 2)])


def test_a_detector_with_no_boxes():
    text = """g (float[1, N, 4] boxes, float[1, 1, N] scores, float[1, 2, 5, 5] x, int64[N] images)
            => (int64[] kept, float[] y) {
        kept = NonMaxSuppression(boxes, scores, one)
        rois = Squeeze(boxes, zero)
        y = RoiAlign <sampling_ratio = 1> (x, rois, images)
    }"""
    given = {"boxes": normal(1, 0, 4), "scores": normal(1, 1, 0), "images": ints()}
    check(parse(text, **NUMBERS), given | {"x": normal(1, 2, 5, 5)})


def test_shape_arithmetic_on_a_tensor_that_is_pinned_to_be_empty():
    text = """g (float[B, past] cache) => (float[] y) {
        n = Size(cache) f = Cast <to = 1> (n) y = Add(cache, f)
    }"""
    check(parse(text), {"cache": normal(2, 0)}, shapes={"cache": ("B", 0)})


def test_a_broken_rule_is_stated_as_a_rule():
    text = """g (float[1, 1, T] x, float[1, 1, P] past, float[L] mask) => (float[] y) {
        joined = Concat <axis = 2> (past, x) masked = Mul(joined, mask)
        y = Conv <strides = [4]> (masked, w)
    }"""
    compiled = roulade.compile(parse(text, w=normal(2, 1, 9)))
    with pytest.raises(roulade.InputError, match=r"L == P \+ T must hold: .* cannot be broadcast"):
        compiled(normal(1, 1, 9), normal(1, 1, 2), normal(9))
    with pytest.raises(roulade.InputError, match=r"L >= 9 must hold: .* too short for a window"):
        compiled(normal(1, 1, 6), normal(1, 1, 2), normal(8))
