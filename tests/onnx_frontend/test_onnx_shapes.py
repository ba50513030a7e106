"""Shape arithmetic, inputs that are shapes, and sizes that depend on data."""

import sys

import numpy as np
import onnx
import pytest
from onnx_models import check, ints, normal, parse, program_of

import roulade
from roulade.frontend.onnx import OnnxSource
from roulade.frontend.source import Call
from roulade.ir import DataDim
from roulade.ir.sizes import evaluate

NUMBERS = {
    **{name: ints(k) for k, name in enumerate(("zero", "one", "two", "three"))},
    **{"minus": ints(-1), "half": np.float32([0.5]), "tenths": np.float32([0.7])},
}
AS_FLOAT = "f = Cast <to = 1> (t)"


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        ("n = Mul(t, t)", lambda t: t * t),
        ("d = Sub(t, three) q = Div(d, two) n = Add(q, one)", lambda t: int((t - 3) / 2) + 1),
        ("d = Neg(t) n = Mod(d, three)", lambda t: -t % 3),
        ("n = Min(t, three)", lambda t: min(t, 3)),
        ("e = Equal(t, minus) n = Where(e, one, t)", lambda t: t),
        ("e = Less(t, three) n = Where(e, two, t)", lambda t: 2 if t < 3 else t),
        ("n = ReduceProd(shape)", lambda t: 4 * t),
        ("a, n = Split <num_outputs = 2> (shape)", lambda t: 4),
        (f"{AS_FLOAT} h = Mul(f, half) c = Ceil(h) n = Cast <to = 7> (c)", lambda t: (t + 1) // 2),
        (f"{AS_FLOAT} h = Div(f, tenths) c = Mul(h, half) n = Shape(c)", lambda t: 1),
    ],
)
def test_arithmetic_on_a_symbolic_size_stays_symbolic(arithmetic, expected):
    text = f"""g (float[T, 4] x) => (float[] y) {{
        shape = Shape(x)
        t = Slice(shape, zero, one)
        {arithmetic}
        y = ConstantOfShape(n)
    }}"""
    program = program_of(parse(text, **NUMBERS))
    ((extent,),), (symbol,) = [y.shape for y in program.graph.outputs], program.sizes
    assert [evaluate(extent, {symbol: t}) for t in range(1, 9)] == [*map(expected, range(1, 9))]


def test_float_arithmetic_that_rounds_is_left_to_run_time():
    """In float32, 10 * 0.7 rounds up to 7."""
    text = f"""g (float[T] x) => (float[] y) {{
        t = Shape(x) {AS_FLOAT} h = Mul(f, tenths) n = Cast <to = 7> (h)
        y = Slice(x, zero, n)
    }}"""
    assert check(parse(text, **NUMBERS), {"x": normal(10)})(normal(10)).shape == (7,)


def test_one_library_for_a_model_that_computes_its_shapes():
    text = """g (float[N, T, 6] x) => (float[1, 1] y, float[] z, int64[] s) {
        shape = Shape(x)
        front = Slice(shape, zero, two)
        target = Concat <axis = 0> (front, two, minus)
        heads = Reshape(x, target)
        t = Gather(shape, one)
        pads = Concat <axis = 0> (one, t)
        padded = Pad <mode = "edge"> (heads, pads, "", one)
        y = Slice(padded, minus, zero, one, minus)
        limit = Squeeze(t)
        positions = Range(start, limit, step)
        z = Gather <axis = 1> (x, positions)
        s = Shape(y)
    }"""
    model = parse(text, start=0, step=2, **NUMBERS)
    assert not OnnxSource(model, None, {}, None, None).varies
    check(model, *({"x": normal(n, t, 6)} for n, t in [(1, 1), (2, 5), (3, 8)]), executor="graph")


RESHAPE = "g (float[2, 6] x, int64[2] target) => (float[] y) { y = Reshape(x, target) }"


def test_an_input_that_is_a_shape_is_part_of_the_variant():
    source = OnnxSource(parse(RESHAPE), None, {}, None, None)
    assert "'target'" in source.missing and source.varies
    a, b, c = (
        source.variant(Call((normal(2, 6, seed=seed), ints(*target)), {}))
        for seed, target in enumerate([(3, 4), (4, 3), (3, 4)])
    )
    assert a == c != b
    check(parse(RESHAPE), *({"x": normal(2, 6), "target": ints(n, -1)} for n in (3, 12, 3)))


def test_an_exported_library_refuses_another_value_of_such_an_input(tmp_path):
    roulade.compile(parse(RESHAPE), (normal(2, 6), ints(3, 4))).export(tmp_path / "fixed.so")
    loaded = roulade.load(tmp_path / "fixed.so")
    assert loaded(normal(2, 6), ints(3, 4)).shape == (3, 4)
    with pytest.raises(roulade.InputError, match=r"'target' must be \[3, 4\]"):
        loaded(normal(2, 6), ints(4, 3))


def test_axes_that_depend_on_data_are_refused():
    text = """g (float[2, 2] x) => (float[] y) {
        flat = Reshape(x, minus)
        axes = ArgMax(flat)
        y = ReduceSum(x, axes)
    }"""
    with pytest.raises(roulade.UnsupportedError, match=r"'axes'.*depends on data"):
        roulade.compile(parse(text, **NUMBERS))


def test_squeeze_without_axes_depends_on_which_extents_are_one():
    model = parse("g (float[1, T] x) => (float[] y) { y = Squeeze(x) }")
    source = OnnxSource(model, None, {}, None, None)
    assert len({source.variant(Call((normal(1, t),), {})) for t in (2, 1, 7, 30)}) == 2
    check(model, {"x": normal(1, 4)}, {"x": normal(1, 1)})


def test_an_input_of_unknown_rank_takes_it_from_the_call():
    model = parse("g (float[] x) => (float[] y) { y = Softmax(x) }")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "shape of the input 'x'" in OnnxSource(model, None, {}, None, None).missing
    check(model, {"x": normal(3)}, {"x": normal(2, 4)})


@pytest.mark.parametrize("step", [2, -3])
def test_the_bounds_of_a_slice_are_measured(step):
    text = """g (float[7, 2] x, int64[1] a, int64[1] b) => (float[] y) {
        y = Slice(x, a, b, zero, step)
    }"""
    model = parse(text, step=ints(step), **NUMBERS)
    assert not OnnxSource(model, None, {}, None, None).varies
    bounds = -20, -7, -2, 0, 3, 7, 2**40
    check(model, *({"x": normal(7, 2), "a": ints(a), "b": ints(b)} for a in bounds for b in bounds))


def test_a_shape_that_is_partly_data_keeps_its_known_extents():
    text = """g (float[T] durations) => (float[] y, int64[] found) {
        total = ReduceSum(durations)
        n = Cast <to = 7> (total)
        shape = Concat <axis = 0> (n, three)
        a = Expand(half, shape)
        b = Expand(tenths, shape)
        y = Add(a, b)
        found = NonZero(durations)
    }"""
    model = parse(text, **NUMBERS)
    graph = program_of(model).graph
    assert graph.outputs[0].shape[1] == 3
    assert sum(isinstance(node.op, DataDim) for node in graph.nodes) == 2
    check(model, *({"durations": np.float32(x)} for x in ([2, 0, 3], [0, 0], [1])))


def chain(length):
    """Operators on data, beside shape arithmetic that is as long."""
    make, nodes = onnx.helper.make_node, [onnx.helper.make_node("Shape", ["x0"], ["s0"])]
    for k in range(length // 2):
        nodes.append(make("Tanh", [f"x{k}"], [f"x{k + 1}"]))
        nodes.append(make("Sub" if k % 2 else "Add", [f"s{k}", "one"], [f"s{k + 1}"]))
    model = parse("g (float[T] x0) => (float[] y) {}", **NUMBERS)
    last = length // 2
    model.graph.node.extend([*nodes, make("Reshape", [f"x{last}", f"s{last}"], ["y"])])
    return model


def calls_to_import(model):
    count = 0

    def counter(*_):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        program_of(model)
    finally:
        sys.setprofile(None)
    return count


def test_the_work_of_importing_is_linear_in_the_nodes():
    assert calls_to_import(chain(2_000)) < 10.5 * calls_to_import(chain(200))


def test_a_long_model_needs_no_recursion():
    graph = program_of(chain(20_000)).graph
    assert sum(node.op.name == "tanh" for node in graph.nodes) == 10_000
    assert graph.outputs[0].shape == graph.inputs[0].shape
