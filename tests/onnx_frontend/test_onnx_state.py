"""`state=`: outputs that feed inputs at the next call."""

import numpy as np
import pytest
from onnx_models import assert_same, normal, parse, reference

import roulade
from roulade import Method

CELL = """cell (float[B, 4] x, float[{batch}, 4] h, float[past, 4] seen)
    => (float[B, 4] y, float[B, 4] h_out, float[total, 4] seen_out) {{
  both = Concat <axis = 1> (x, h)
  sum = MatMul(both, W)
  h_out = Tanh(sum)
  seen_out = Concat <axis = 0> (seen, h_out)
  mean = ReduceMean <axes = [0]> (seen_out)
  y = Add(x, mean)
}}"""
PAIRS = {"h": "h_out", "seen": "seen_out"}


def cell(batch="B"):
    return parse(CELL.format(batch=batch), 17, W=normal(8, 4))


@pytest.mark.parametrize(("executor", "batch"), [("graph", "B"), ("vm", "other")])
def test_the_state_starts_from_zeros_and_leaves_the_call(executor, batch, tmp_path):
    model = cell(batch)
    roulade.compile(model, state=PAIRS, executor=executor).export(tmp_path / "net.so")
    compiled = roulade.load(tmp_path / "net.so")
    assert (compiled.input_names, compiled.output_names) == (["x"], ["y"])
    for rows in 3, 1:
        state = {"h": np.zeros((rows, 4), "float32"), "seen": np.zeros((0, 4), "float32")}
        for call in range(3):
            x = normal(rows, 4, seed=call)
            y, state["h"], state["seen"] = reference(model, {"x": x, **state})
            assert_same([compiled(x), *compiled.state.values()], [y, *state.values()])
        with pytest.raises(roulade.InputError, match=f"'h' has an extent of {rows}"):
            compiled(normal(2, 4))
        assert roulade.verify(model, compiled, (x,)).ok
        compiled.reset()
    compiled.state["h"], compiled.state["seen"] = state.values()
    assert_same([compiled(x)], reference(model, {"x": x, **state})[:1])


def test_files_share_state_as_methods():
    encoder = parse("e (float[T, 4] audio) => (float[T, 4] encoded) { encoded = Relu(audio) }")
    decoder = parse(
        """d (float[1, 4] x, float[S, 4] memory, float[1, 4] h) => (float[S, 4] y, float[1, 4] hn) {
          hn = Add(h, x)
          y = Mul(memory, hn)
        }"""
    )
    methods = {"encode": Method(model=encoder)}
    methods |= dict.fromkeys(["left", "right"], Method(model=decoder, state={"h": "hn"}))
    compiled, x = roulade.compile(None, methods=methods, state={"memory": "encoded"}), normal(1, 4)
    assert list(compiled.state) == ["memory", "left.h", "right.h"]
    for call, rows in enumerate([3, 5], 1):
        audio = normal(rows, 4)
        assert compiled.encode(audio) == ()
        assert_same([compiled.left(x)], [audio.clip(0) * x * call])
    assert_same([compiled.right(x)], [audio.clip(0) * x])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["h"], "must be a dict"),
        ({"c": "h_out"}, r"names \['c'\], but the model's inputs"),
        ({"h": "c"}, r"names \['c'\], but the model's outputs"),
    ],
)
def test_wrong_pairs_are_refused(state, message):
    with pytest.raises(roulade.InputError, match=message):
        roulade.compile(cell(), state=state)


def test_a_state_that_cannot_be_kept_is_refused():
    model = parse(
        "m (float[2] x, float[N] h) => (float[N] y, int64[1] n) {y = Neg(h) n = Shape(x)}"
    )
    with pytest.raises(roulade.InputError, match=r"the state 'h' is float32.*int64"):
        roulade.compile(model, state={"h": "n"})
    with pytest.raises(roulade.InputError, match="nothing gives its size 'N': with shapes="):
        roulade.compile(model, state={"h": "y"})
    assert roulade.compile(model, state={"h": "y"}, shapes={"h": [3]}).state["h"].shape == (3,)
