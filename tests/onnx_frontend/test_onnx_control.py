import numpy as np
import onnx
import pytest
from onnx_models import EXECUTORS, check, ints, normal, parse, program_of

import roulade
from roulade.frontend.onnx import OnnxSource
from roulade.frontend.onnx.importer import NESTING_LIMIT
from roulade.ir import If, Loop

YES, NO = np.array(True), np.array(False)


def operators(model, **options):
    return [node.op for node in program_of(model, **options).graph.walk()]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_loop_that_only_its_condition_ends(executor):
    text = """g (float[2] x, float[2] rate, float goal, bool start) => (float[2] y, int64 count) {
        growth = Exp(rate)
        y, count = Loop ("", start, x, zero) <body = b (int64 i, bool on, float[2] v, int64 n)
            => (bool more, float[2] grown, int64 m) {
            grown = Mul(v, growth)
            m = Add(i, one)
            top = ReduceMax <keepdims = 0> (grown)
            more = Less(top, goal)
        }>
    }"""
    feeds = {"x": np.float32([1, 2]), "rate": np.float32([0.7, 0.1]), "start": YES}
    feeds["goal"] = np.array(100, np.float32)
    compiled = check(parse(text, zero=0, one=1), feeds, feeds | {"start": NO}, executor=executor)
    assert compiled.run(feeds)["count"] == 7


@pytest.mark.parametrize("executor", EXECUTORS)
def test_loops_that_run_zero_times(executor):
    text = """g (float[4] x, bool start) => (float[4] y, float[0, 4] rows, float[4] z) {
        y, rows = Loop (zero, "", x) <body = a (int64 i, bool on, float[4] v)
            => (bool more, float[4] next, float[4] row) {
            more = Identity(on)
            next = Mul(v, v)
            row = Abs(v)
        }>
        z = Loop (three, start, x) <body = b (int64 i, bool on, float[4] v)
            => (bool more, float[4] next) {
            more = Not(on)
            next = Sigmoid(v)
        }>
    }"""
    calls = [{"x": normal(4), "start": start} for start in (NO, YES)]
    check(parse(text, zero=0, three=3), *calls, executor=executor)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("directions", ["[0, 1]", "[1, 1]"])
def test_each_input_and_output_of_a_scan_has_its_own_axis_and_direction(directions, executor):
    text = f"""g (float[3, 2] s0, float[T, 3, 2] a, float[3, 2, T] b)
        => (float[] s, float[] states, float[] sums) {{
        s, states, sums = Scan (s0, a, b) <num_scan_inputs = 2,
            scan_input_axes = [0, -1], scan_input_directions = {directions},
            scan_output_axes = [1, -1], scan_output_directions = [0, 1],
            body = step (float[3, 2] old, float[3, 2] p, float[3, 2] q)
                => (float[3, 2] new, float[3, 2] shown, float[3, 2] sum) {{
                kept = Mul(old, q)
                new = Sub(kept, p)
                shown = Identity(new)
                sum = Add(p, q)
            }}>
    }}"""
    calls = [{"s0": normal(3, 2), "a": normal(n, 3, 2), "b": normal(3, 2, n)} for n in (5, 1)]
    check(parse(text), *calls, executor=executor)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_branch_in_a_loop_in_a_scan_reads_outer_values(executor):
    text = """g (float[T, 3] x, float[3] w, int64 repeats) => (float[] total, float[] steps) {
        total, steps = Scan (w, x) <num_scan_inputs = 1, body = outer (float[3] s, float[3] row)
            => (float[3] next, float[3] shown) {
            next = Loop (repeats, "", s) <body = inner (int64 i, bool on, float[3] v)
                => (bool more, float[3] u) {
                more = Identity(on)
                sum = ReduceSum <keepdims = 0> (v)
                positive = Greater(sum, zero)
                u = If (positive) <
                    then_branch = a () => (float[3] down) { down = Sub(v, row) },
                    else_branch = b () => (float[3] up) { up = Mul(v, w) }>
            }>
            shown = Neg(next)
        }>
    }"""
    calls = [{"x": normal(6, 3), "w": normal(3), "repeats": np.array(n)} for n in (3, 0, 1)]
    check(parse(text, zero=np.float32(0)), *calls, executor=executor)


OVER_ROWS = """g (float[T, 3] x) => (float[] total, float[] sums) {
    shape = Shape(x)
    count = Gather(shape, zero)
    total, sums = Loop (count, yes, start) <body = b (int64 i, bool on, float[3] s)
        => (bool more, float[3] next, float[3] shown) {
        more = Cast <to = 9> (yes)
        %s
        next = Add(s, row)
        shown = Identity(next)
    }>
}"""


@pytest.mark.parametrize(
    "read",
    [
        "row = Gather(x, i)",
        "j = Unsqueeze(i, axis) k = Add(j, one) rows = Slice(x, j, k) row = Squeeze(rows, axis)",
    ],
)
def test_a_loop_over_a_symbolic_size_runs_on_the_graph_executor(read):
    model = parse(OVER_ROWS % read, zero=0, one=1, axis=ints(0), yes=True, start=normal(3))
    (loop,) = [op for op in operators(model) if isinstance(op, Loop)]
    assert not loop.conditional
    report = check(model, {"x": normal(7, 3)}, {"x": normal(1, 3)}).report
    assert (report.executor, [loop.trips for loop in report.loops]) == ("graph", ["T"])


WINDOWS = """g (float[T] x) => (float[] rows) {
    rows = Loop (three, "") <body = b (int64 i, bool on) => (bool more, float[] row) {
        more = Identity(on)
        start = Mul(i, width)
        end = Add(start, width)
        window = Slice(x, start, end)
        row = %s(window)
    }>
}"""


def test_a_window_that_moves_with_a_loop_is_cut_short_at_the_end():
    check(parse(WINDOWS % "ReduceSum", three=3, width=ints(4)), {"x": normal(10)})


def test_windows_that_are_stacked_must_be_whole():
    compiled = check(parse(WINDOWS % "Neg", three=3, width=ints(4)), {"x": normal(13)})
    assert compiled.report.executor == "graph"
    with pytest.raises(roulade.InputError, match="Slice"):
        compiled(normal(10))


def test_a_limit_given_at_run_time_needs_no_new_compile():
    text = """g (int64 limit, float[2] x) => (float[] y, float[] rows) {
        y, rows = Loop (limit, "", x) <body = b (int64 i, bool on, float[2] v)
            => (bool more, float[2] next, float[2] row) {
            more = Identity(on)
            next = Sin(v)
            row = Neg(v)
        }>
    }"""
    source = OnnxSource(parse(text), None, {}, None, None)
    assert (source.missing, source.varies) == (None, False)
    calls = [{"limit": np.array(n), "x": normal(2)} for n in (4, 1, 0, 50)]
    assert check(parse(text), *calls).report.executor == "graph"


def test_a_sequence_that_a_loop_appends_to():
    text = """g (float[T, 2] x) => (float[] stacked, float[] joined, int64 length) {
        shape = Shape(x)
        count = Gather(shape, zero)
        first = SequenceConstruct(start)
        s, all = Loop (count, "", start, first) <body = b (
            int64 i, bool on, float[2] v, seq(float[2]) list)
            => (bool more, float[2] next, seq(float[2]) longer) {
            more = Identity(on)
            row = Gather(x, i)
            next = Add(v, row)
            longer = SequenceInsert(list, next)
        }>
        stacked = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        joined = ConcatFromSequence <axis = 0> (all)
        length = SequenceLength(all)
    }"""
    check(parse(text, zero=0, start=normal(2)), {"x": normal(5, 2)}, {"x": normal(1, 2)})


GROWING = """g (float[1, P] prompt, int64 limit, float goal) => (float[] y, float[] sums) {
    y, sums = Loop (%s, yes, prompt) <body = b (int64 i, bool on, float[] v)
        => (bool more, float[] w, float[] sum) {
        sum = ReduceSum(v)
        w = Concat <axis = 1> (v, %s)
        more = Less(sum, goal)
    }>
}"""


@pytest.mark.parametrize("limit", ["limit", "five"])
def test_a_decoder_that_reads_all_it_has_appended(limit):
    calls = [
        {"prompt": abs(normal(1, p)), "limit": np.array(n), "goal": np.array(goal, np.float32)}
        for p, n, goal in [(3, 20, 100), (1, 2, 100), (2, 9, 0)]
    ]
    check(parse(GROWING % (limit, "sum"), yes=True, five=5), *calls)


def test_a_carried_value_that_starts_empty():
    text = """g (float[1, 2] x) => (float[] y) {
        y = Loop (three, "", none) <body = b (int64 i, bool on, float[] v) => (bool m, float[] w) {
            m = Identity(on)
            f = Cast <to = 1> (i)
            row = Add(x, f)
            w = Concat <axis = 0> (v, row)
        }>
    }"""
    check(parse(text, three=3, none=normal(0, 2)), {"x": normal(1, 2)})


@pytest.mark.parametrize(("limit", "appended"), [('""', "sum"), ("limit", "v")])
def test_growth_with_no_limit_or_by_doubling(limit, appended):
    feeds = {"prompt": abs(normal(1, 2)), "limit": np.array(7), "goal": np.array(90, np.float32)}
    check(parse(GROWING % (limit, appended), yes=True), feeds)


ON_WIDTH = """g (float[N, W] x) => (float[] y) {
    shape = Shape(x)
    width = Gather(shape, one)
    is_one = Equal(width, one)
    y = If (is_one) <then_branch = a () => (float[] p) { %s },
                     else_branch = b () => (float[] q) { %s }>
}"""


def test_a_branch_that_shapes_rule_out_is_not_imported():
    model = parse(ON_WIDTH % ("p = StringNormalizer(x)", "q = Relu(x)"), one=1)
    assert not any(isinstance(op, If) for op in operators(model, shapes={"x": ("N", 4)}))
    with pytest.raises(roulade.UnsupportedError, match="StringNormalizer"):
        program_of(model, shapes={"x": ("N", 1)})


def test_branches_of_different_rank_give_a_program_for_each_outcome(tmp_path):
    model = parse(ON_WIDTH % ("p = Squeeze(x, axis)", "q = Neg(x)"), one=1, axis=ints(1))
    assert "'W'" in OnnxSource(model, None, {}, None, None).missing
    check(model, *({"x": normal(2, width)} for width in (3, 1, 5)))
    roulade.compile(model, (normal(2, 3),)).export(tmp_path / "wide.so")
    wide = roulade.load(tmp_path / "wide.so")
    np.testing.assert_array_equal(wide(normal(4, 6)), -normal(4, 6))
    with pytest.raises(roulade.InputError, match="which branch runs"):
        wide(normal(4, 1))


def test_branches_of_different_extent_on_a_shape_share_one_program():
    model = parse(ON_WIDTH % ("p = Concat <axis = 0> (x, x)", "q = Neg(x)"), one=1)
    assert not OnnxSource(model, None, {}, None, None).varies
    assert check(model, {"x": normal(2, 1)}, {"x": normal(2, 3)}).report.executor == "graph"


ON_FLAG = """g (float[2, 3] x, bool flag) => (float[] y) {
    y = If (flag) <then_branch = a () => (float[] p) { %s },
                   else_branch = b () => (float[] q) { q = Neg(x) }>
}"""


@pytest.mark.parametrize("branch", ["p = Transpose(x)", "p = ReduceSum <keepdims = 0> (x)"])
def test_branches_of_different_shape_on_data(branch):
    check(parse(ON_FLAG % branch), *({"x": normal(2, 3), "flag": flag} for flag in (YES, NO)))


def test_a_branch_that_does_not_fit_the_shapes_fails_only_when_it_runs():
    compiled = roulade.compile(parse(ON_FLAG % "p = MatMul(x, x)"))
    np.testing.assert_array_equal(compiled(normal(2, 3), NO), -normal(2, 3))
    with pytest.raises(roulade.InputError, match=r"\(MatMul\).*cannot be multiplied"):
        compiled(normal(2, 3), YES)


def test_a_branch_that_is_invalid_for_any_shapes_is_refused_at_once():
    with pytest.raises(roulade.ModelError, match=r"\(If\).*\(Neg\).*'nowhere'"):
        roulade.compile(parse(ON_FLAG % "p = Neg(nowhere)"))


def nested(depth):
    body = "r = Neg(x)"
    for _ in range(depth):
        body = f"""r = If (flag) <then_branch = a () => (float[2] r) {{ {body} }},
                                  else_branch = b () => (float[2] r) {{ r = Abs(x) }}>"""
    return parse(f"g (float[2] x, bool flag) => (float[2] r) {{ {body} }}")


def test_nesting_has_a_limit():
    compiled = roulade.compile(nested(NESTING_LIMIT))
    np.testing.assert_array_equal(compiled(normal(2), YES), -normal(2))
    deeper = nested(NESTING_LIMIT)
    graph = deeper.graph
    while graph.node[0].op_type == "If":
        graph = graph.node[0].attribute[0].g
    graph.node[0].CopyFrom(onnx.helper.make_node("HardSwish", ["x"], ["r"]))
    with pytest.raises(roulade.UnsupportedError, match=f"more than {NESTING_LIMIT} deep"):
        roulade.compile(deeper)


def test_a_while_as_tensorflow_writes_it_is_a_counted_loop_of_one_kernel():
    """Counters and constants are carried, tests go through floats, and x[:, t] is an open slice."""
    text = """g (float[B, T, 3] x, float[B, 3] h0) => (float[] last, float[] y) {
        shape = Shape(x)
        length = Gather(shape, axis)
        count = Cast <to = 6> (length)
        start = Less(zero, count)
        n, t, bound, strides, w, last, y = Loop ("", start, zero, zero, count, steps, weight, h0)
            <body = b (int64 i, bool on, int32 n0, int32 t0, int32 end, int32[2] s, float[3, 3] v,
                float[] h) => (bool more, int32 n1, int32 t1, int32 end1, int32[2] s1,
                float[3, 3] v1, float[] next, float[] row) {
            n1 = Add(n0, one) t1 = Add(t0, one)
            end1 = Identity(end) s1 = Identity(s) v1 = Identity(v)
            real = Cast <to = 1> (t1) far = Cast <to = 1> (end)
            early = Less(real, far) allowed = Less(n1, most) more = And(allowed, early)
            starts = Mul(t0, second) stops = Mul(t1, second)
            opened = Cast <to = 1> (stops) widest = Max(opened, open) ends = Cast <to = 6> (widest)
            part = Slice(x, starts, ends, axes, s) frame = Squeeze(part, time)
            given = MatMul(frame, v) kept = MatMul(h, v) sum = Add(given, kept)
            next = Tanh(sum) row = Identity(next)
        }>
    }"""
    narrow = {"zero": 0, "one": 1, "most": 6, "steps": [1, 10**9], "second": [0, 1], "axes": [0, 1]}
    stored = {name: np.int32(value) for name, value in narrow.items()}
    stored |= {"axis": 1, "time": ints(1), "weight": normal(3, 3), "open": np.float32([1e9, 1e9])}
    model = parse(text, **stored)
    report = check(model, *({"x": normal(2, n, 3), "h0": normal(2, 3)} for n in (4, 1, 9))).report
    assert [loop.trips for loop in report.loops] == ["min(T, 6)"]
    assert [kernel.name.split("[")[0] for kernel in report.kernels] == ["matmul", "matmul_add_tanh"]


def test_a_bool_whose_rank_depends_on_data_is_refused_as_a_result():
    text = """g (float[1, 1] x) => (bool[] y) {
        top = ReduceMax <keepdims = 0> (x)
        flag = Less(top, top)
        y = If (flag) <then_branch = a () => (bool[] p) { p = Not(flag) },
                       else_branch = b () => (bool[] q) { q = Less(x, x) }>
    }"""
    with pytest.raises(roulade.UnsupportedError):
        roulade.compile(parse(text))
