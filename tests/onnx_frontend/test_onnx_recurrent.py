import numpy as np
import pytest
from onnx_models import EXECUTORS, assert_same, check, ints, normal, parse, reference

import roulade

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 5, 6


def layer(kind, attributes="", inputs="B", dims="T, N", states="D, N"):
    """A model of one layer with the optional `inputs` that are named, and feeds for it."""
    ways, rows = 1 + ("bidirectional" in attributes), GATES[kind] * HIDDEN
    states = f"{states.replace('D', str(ways))}, {HIDDEN}"
    weights = {
        "W": normal(ways, rows, FEATURES),
        "R": normal(ways, rows, HIDDEN) / 2,
        "B": normal(ways, 2 * rows),
        "P": normal(ways, 3 * HIDDEN),
    }
    fed = {
        "x": (f"float[{dims}, {FEATURES}]", normal(STEPS, BATCH, FEATURES)),
        "lengths": ("int32[N]", ints(2, STEPS, 1, dtype="int32")),
        "h0": (f"float[{states}]", normal(ways, BATCH, HIDDEN, seed=1)),
        "c0": (f"float[{states}]", normal(ways, BATCH, HIDDEN, seed=2)),
    }
    used = ["x", "W", "R", *inputs.split()]
    slots = ["x", "W", "R", "B", "lengths", "h0", "c0", "P"][: 8 if kind == "LSTM" else 6]
    outputs = ["y", "h", "c"][: 2 + (kind == "LSTM")]
    declared = ", ".join(f"{fed[name][0]} {name}" for name in fed if name in used)
    arguments = ", ".join(name if name in used else '""' for name in slots)
    text = f"""g ({declared}) => ({", ".join(f"float[] {name}" for name in outputs)}) {{
        {", ".join(outputs)} = {kind} <hidden_size = {HIDDEN} {attributes}> ({arguments})
    }}"""
    model = parse(text, **{name: weights[name] for name in weights if name in used})
    return model, {name: fed[name][1] for name in fed if name in used}


BOTH_WAYS = ', direction = "bidirectional"'


@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_row_of_a_two_way_lstm_turns_at_its_own_length(executor):
    model, feeds = layer("LSTM", BOTH_WAYS, "B lengths h0 c0")
    check(model, feeds, feeds | {"lengths": ints(0, 3, 4, dtype="int32")}, executor=executor)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_two_places_of_a_grus_reset_gate(executor):
    text = """g (float[4, 2, 3] x, float[1, 2, 5] h0) => (float[] a, float[] b, float[] c) {
        a = GRU <hidden_size = 5, linear_before_reset = 0> (x, W, R, B, "", h0)
        b = GRU <hidden_size = 5, linear_before_reset = 1> (x, W, R, B, "", h0)
        "", c = GRU <hidden_size = 5, linear_before_reset = 1> (x, W, R)
    }"""
    model = parse(text, W=normal(1, 15, 3), R=normal(1, 15, 5) / 2, B=normal(1, 30))
    feeds = {"x": normal(4, 2, 3), "h0": normal(1, 2, 5)}
    results = check(model, feeds, executor=executor).run(feeds)
    assert not np.allclose(results["a"], results["b"], atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "attributes", "inputs"),
    [
        ("LSTM", BOTH_WAYS + ", clip = 0.4", "B h0 c0 P"),
        ("LSTM", ', input_forget = 1, direction = "reverse"', "c0 P lengths"),
        (
            "LSTM",
            BOTH_WAYS + ', activations = ["HardSigmoid", "LeakyRelu", "ScaledTanh", "Sigmoid", '
            '"Elu", "Softsign"], activation_alpha = [0.3, 0.2, 1.5, 0.7], '
            "activation_beta = [0.4, 0.8]",
            "B",
        ),
        ("GRU", BOTH_WAYS + ", clip = 0.4", "B lengths h0"),
        ("GRU", ', activations = ["HardSigmoid", "Softplus"], linear_before_reset = 1', "h0"),
        ("RNN", BOTH_WAYS + ', activations = ["Relu", "Tanh"], clip = 1.5', "B lengths h0"),
        (
            "RNN",
            BOTH_WAYS + ', activations = ["Affine", "ThresholdedRelu"], '
            "activation_alpha = [0.5, 0.25], activation_beta = [0.1]",
            "",
        ),
    ],
)
def test_attributes_and_optional_inputs(kind, attributes, inputs):
    check(*layer(kind, attributes, inputs))


def test_the_batch_first_layout():
    """ONNX Runtime lacks it, so it is compared with the other layout."""
    inputs = "B lengths h0 c0"
    model, feeds = layer("LSTM", BOTH_WAYS, inputs)
    y, h, c = reference(model, feeds)
    transposed, _ = layer("LSTM", BOTH_WAYS + ", layout = 1", inputs, "N, T", "N, D")
    feeds = {name: x if x.ndim == 1 else x.swapaxes(0, 1) for name, x in feeds.items()}
    results = roulade.compile(transposed).run(feeds).values()
    assert_same(results, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_one_loop_serves_every_length_and_batch():
    model, _ = layer("GRU")
    calls = [{"x": normal(steps, batch, FEATURES)} for steps, batch in [(1, 1), (9, 2), (40, 5)]]
    assert [loop.trips for loop in check(model, *calls).report.loops] == ["T"]


def test_a_length_beyond_the_sequence_is_refused():
    model, feeds = layer("RNN", inputs="lengths")
    with pytest.raises(roulade.InputError):
        roulade.compile(model).run(feeds | {"lengths": ints(1, STEPS + 1, 1, dtype="int32")})


def test_weights_of_the_wrong_shape_name_the_node():
    model, _ = layer("LSTM")
    model.graph.node[0].name = "encoder"
    model.graph.node[0].attribute[0].i += 1
    with pytest.raises(roulade.ModelError, match=r"'encoder' \(LSTM\): W must have the shape"):
        roulade.compile(model)
