import pytest
from onnx_models import EXECUTORS, ints, normal, parse

import roulade


def refusal(kind, body, **options):
    model = parse(f"g (float[2, 3] x, bool flag) => (float[] y) {{ {body} }}", **options)
    with pytest.raises(kind) as caught:
        roulade.compile(model)
    return str(caught.value)


def test_all_that_is_unsupported_is_listed_at_once():
    body = """
        [first] a = StringSplit(x)
        [second] b = StringSplit(a)
        [mine] c = acme.Fancy(b)
        [odd] d = Relu <slope = 2> (c)
        [choice] y = If (flag) <then_branch = p () => (float[] u) { [deep] u = RegexFullMatch(d) },
                                else_branch = q () => (float[] v) { v = Neg(d) }>
    """
    assert refusal(roulade.UnsupportedError, body).splitlines()[1:5] == [
        "  RegexFullMatch: node 'deep' (RegexFullMatch) in node 'choice' (If)",
        "  StringSplit: node 'first' (StringSplit), node 'second' (StringSplit)",
        "  acme::Fancy: node 'mine' (Fancy)",
        "  the attribute 'slope' of Relu: node 'odd' (Relu)",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Cast <to = 17> (x)", 19, "tensors of float8e4m3fn"),
        ('y = Constant <value_string = "a"> ()', 18, "the attribute 'value_string' of Constant"),
        ('y = Gelu <approximate = "sigmoid"> (x)', 20, "approximate='sigmoid'"),
        ("y = Squeeze <axes = [0]> (x)", 18, "the attribute 'axes' of Squeeze"),
        ("y = Add(x, x)", 6, "Add in opset 6"),
        ("y = Add(x, x)", 999, "Add in opset 999"),
        ("y = SequenceConstruct(x)", 18, "the output 'y' is not a tensor"),
    ],
)
def test_what_is_not_handled_is_refused_by_name(body, opset, message):
    assert message in refusal(roulade.UnsupportedError, body, opset=opset)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = MatMul(x, x)", "cannot be multiplied"),
        ("y = Add(x, flag)", "one dtype"),
        ("y = Add(x, nowhere)", "'nowhere' is read before"),
        ("y = Add(x)", "takes the inputs"),
        ('y = Add(x, "")', "got nothing"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must be of type INT"),
        ("y = Softmax <axis = 2> (x)", "axis 2 does not exist"),
        ("y = Reshape(x, five)", "cannot be reshaped"),
        ("y, z = Relu(x)", "names 2 outputs"),
        ("x = Relu(x)", "defined twice"),
        ("y = DepthToSpace <blocksize = 2> (x)", "do not fit"),
        ('y = Einsum <equation = "ijk->i"> (x)', "rank 2"),
    ],
)
def test_an_invalid_node_is_named(node, message):
    text = refusal(roulade.ModelError, f"[culprit] {node}", five=ints(5))
    assert text.startswith("node 'culprit'") and message in text


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_index_out_of_range_is_an_input_error_that_names_the_node(executor):
    text = "g (int64[T] ids) => (float[] y) { [embed] y = Gather(table, ids) }"
    compiled = roulade.compile(parse(text, table=normal(5, 2)), executor=executor)
    for index in 5, -6, 2**40:
        with pytest.raises(roulade.InputError, match="embed"):
            compiled(ints(0, index))
    assert (compiled(ints(-5, 4)) == normal(5, 2)[[0, 4]]).all()
