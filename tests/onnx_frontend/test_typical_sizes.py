"""Typical sizes are ones that the model accepts."""

import numpy as np
import pytest
import torch
from onnx_models import check, ints, normal, parse, program_of
from torch.export import Dim

import roulade
from roulade.pipeline import lower

CONSTANTS = {"w": normal(4, 1, 512), "zero": ints(0), "last": ints(2), "rows": ints(-1, 7)}
CONV = "Conv <strides = [160]>"


def typical(text, **options):
    program = program_of(parse(text, **CONSTANTS), **options)
    lower(program)
    return {symbol.name: n for symbol, n in program.sizes.items()}


@pytest.mark.parametrize(("sizes", "expected"), [({}, 512), ({"T": 9}, 512), ({"T": 999}, 999)])
def test_a_typical_size_holds_a_window(sizes, expected):
    text = f"g (float[1, 1, T] x) => (float[] y) {{ y = {CONV} (x, w) }}"
    assert typical(text, sizes=sizes) == {"T": expected}


def test_typical_sizes_meet_rules_of_other_kinds():
    assert typical("g (float[T] x) => (float[] y) { y = Reshape(x, rows) }") == {"T": 126}
    text = """g (float[T] x, float[P] past, float[L] mask) => (float[] y) {
        all = Concat <axis = 0> (past, x) y = Mul(all, mask)
    }"""
    assert typical(text) == {"T": 128, "P": 128, "L": 256}


def test_windows_in_a_branch_and_over_a_size_from_data():
    text = f"""g (float[1, 1, T] x, bool long, int64[1] n) => (float[] y) {{
        y = If (long) <
            then_branch = p () => (float[] u) {{ a = {CONV} (x, w) u = ReduceMax(a) }},
            else_branch = q () => (float[] v) {{
                part = Slice(x, zero, n, last) b = {CONV} (part, w) v = ReduceMin(b)
            }}>
    }}"""
    feeds = {"x": normal(1, 1, 900) / 10, "n": ints(700)}
    compiled = check(
        parse(text, **CONSTANTS), *(feeds | {"long": np.array(b)} for b in (True, False))
    )
    assert all(task.flops > 0 and "-" not in task.name for task in compiled.report.tasks)


def test_a_typical_size_of_a_pytorch_model_holds_a_window():
    model, x = torch.nn.Conv1d(1, 2, 40).requires_grad_(False), torch.randn(1, 1, 50)
    with pytest.warns(roulade.RouladeWarning, match="T >= 40"):
        compiled = roulade.compile(model, (x,), dynamic_shapes=({2: Dim("T")},), sizes={"T": 8})
    torch.testing.assert_close(compiled(x), model(x))
    assert all("-" not in task.name for task in compiled.report.tasks)
