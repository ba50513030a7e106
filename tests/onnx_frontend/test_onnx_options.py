"""`shapes=`, `sizes=`, `constants=`, and how a model is called."""

import numpy as np
import pytest
from onnx_models import EXECUTORS, check, ints, normal, parse, program_of

import roulade
from roulade.frontend.source import GUESSED_SIZE, Call

PAIR = """g (float[batch, T, 4] x, float[batch, ?] m, int64 k) => (float[] y, float[] z) {
    y = Relu(x)
    z = Neg(m)
}"""
EXAMPLE = Call((normal(2, 9, 4), normal(2, 5), np.array(1)), {})


def input_shapes(**options):
    return [str(list(x.shape)) for x in program_of(parse(PAIR), **options).graph.inputs]


def typical(**options):
    return {symbol.name: n for symbol, n in program_of(parse(PAIR), **options).sizes.items()}


def test_dimensions_stay_symbolic_even_with_an_example():
    assert input_shapes(example=EXAMPLE) == ["[batch, T, 4]", "[m_dim0, m_dim1]", "[]"]


def test_shapes_pins_or_renames_a_dimension_in_every_input():
    assert input_shapes(shapes={"x": (3, "L", None)}) == ["[3, L, 4]", "[3, m_dim1]", "[]"]


def test_typical_sizes_come_from_sizes_then_the_example_then_a_guess():
    assert typical() == {"batch": 1, "T": GUESSED_SIZE, "m_dim0": 1, "m_dim1": GUESSED_SIZE}
    given = typical(example=EXAMPLE, sizes={"T": 316})
    assert given == {"batch": 2, "T": 316, "m_dim0": 2, "m_dim1": 5}
    assert typical(sizes={"batch": 8})["m_dim0"] == 8
    assert typical(sizes={"batch": 8, "m_dim0": 3})["m_dim0"] == 3


def test_a_constant_is_no_longer_an_input():
    text = "g (int64[1] axes, float[2, 3] x) => (float[] y) { y = ReduceSum(x, axes) }"
    compiled = roulade.compile(parse(text), constants={"axes": [1]})
    assert compiled.report.executor == "graph"
    np.testing.assert_allclose(compiled(normal(2, 3)), normal(2, 3).sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"w": (1,)}}, r"shapes= names \['w'\].*\['x', 'm', 'k'\]"),
        ({"shapes": {"x": (1, 2)}}, r"'x' the shape \[1, 2\].*\[batch, T, 4\]"),
        ({"shapes": {"x": (1, 2, 5)}}, r"'x' the shape \[1, 2, 5\]"),
        ({"shapes": {"x": (1, -2, 4)}}, "must give 'x' a tuple"),
        ({"sizes": {"L": 3}}, r"sizes= names \['L'\].*'T'"),
        ({"sizes": {"T": 0}}, "positive"),
        ({"constants": {"sr": 1}}, r"constants= names \['sr'\]"),
        ({"constants": {"k": np.float32(1)}}, "'k' must be int64, got float32"),
        ({"constants": {"k": 1.5}}, "'k' must be int64, got 1.5"),
        ({"constants": {"k": ints(1, 2)}}, r"'k' must have the shape \[\], got \[2\]"),
        ({"args": EXAMPLE.args[:2]}, "'k' is missing"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(roulade.InputError, match=message):
        roulade.compile(parse(PAIR), **options)


def test_inputs_go_by_place_or_name_and_several_outputs_are_a_tuple():
    compiled, (x, m, k) = roulade.compile(parse(PAIR)), EXAMPLE.args
    for result in compiled(x, m, k), compiled(x, k=k, m=m):
        assert type(result) is tuple
        np.testing.assert_array_equal(result[1], -m)
    assert list(compiled.run({"k": k, "m": m, "x": x})) == ["y", "z"]


DEFAULTS = """g (float[2] gain, float[3, 2] x, float[2] offset) => (float[3, 2] y) {
    scaled = Mul(x, gain)
    shift = Exp(offset)
    y = Add(scaled, shift)
}"""


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_initializer_that_is_an_input_is_a_constant_until_it_is_fed(executor):
    gain, offset, x = normal(2, seed=1), normal(2, seed=2), normal(3, 2)
    model = parse(DEFAULTS, gain=gain, offset=offset)
    assert program_of(model).input_names == ["x"]
    calls = [{"x": x}, *({"x": x, "offset": normal(2, seed=seed)} for seed in (3, 4)), {"x": x}]
    compiled = check(model, *calls, executor=executor)
    np.testing.assert_allclose(compiled(x), x * gain + np.exp(offset), 1e-5)
    np.testing.assert_allclose(compiled(offset, x, gain), x * offset + np.exp(gain), 1e-5)


def test_an_example_with_an_empty_axis_lets_that_axis_be_empty():
    text = "g (float[P, 2] past, float[1, 2] x) => (float[] y) { y = Concat <axis = 0> (past, x) }"
    calls = [{"past": normal(n, 2), "x": normal(1, 2)} for n in (0, 3)]
    check(parse(text), *calls, kwargs=calls[0])


def test_the_users_model_is_not_changed():
    model = parse(DEFAULTS, gain=normal(2), offset=normal(2))
    before = model.SerializeToString()
    program_of(model, shapes={"x": ("N", 2)}, constants={"gain": normal(2, seed=1)})
    assert model.SerializeToString() == before
