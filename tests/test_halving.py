"""Weights that float16 holds exactly are stored in it where few rows read them."""

import numpy as np
import pytest
from graphs import T, compiled, program_of

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.ir import Value

EXACT = np.random.default_rng(0).normal(size=(128, 4099)).astype("float16").astype("float32")
EXACT[0, :3] = 2.0**-24, -65504, 2.0**-15  # Denormal in float16, and its least number.


def stored_as(function, *inputs, target="x86-64-v3", typical=1):
    program = program_of(function, *inputs, typical=typical)
    tasks = pipeline.lower(program, target=make_target(target))
    return {x.dtype for task in tasks for x in task.constants.values() if x.count == EXACT.size}


def times(weight):
    return lambda x: ops.matmul(x, ops.constant(weight))


def test_only_exact_weights_of_few_rows_are_halved():
    nearly = EXACT.copy()
    nearly[-1, -1] = 1 + 2.0**-11
    assert stored_as(times(EXACT), (T, 128)) == {"float16"}
    assert stored_as(times(nearly), (T, 128)) == {"float32"}
    assert stored_as(times(EXACT), (T, 128), typical=100) == {"float32"}
    assert stored_as(times(EXACT), (T, 128), target="x86-64-v2") == {"float32"}


def test_a_weight_that_many_rows_read_too_is_stored_once():
    weight = ops.constant(EXACT)

    def both(x, y):
        return ops.matmul(x, weight), ops.matmul(y, weight)

    assert stored_as(both, (1, 128), (100, 128)) == {"float32"}


@pytest.mark.skipif(make_target().features.isdisjoint(("f16c", "neon")), reason="needs float16")
def test_a_tied_table_is_halved_too_and_nothing_is_lost(tmp_path):
    def step(tokens, x):
        return ops.take(ops.constant(EXACT.T), tokens), times(EXACT)(x)

    model = compiled(step, Value((T,), "int64"), (T, 128), typical=1)
    for count in 1, 9:
        rows, products = model(np.arange(count), np.eye(count, 128, dtype="float32"))
        np.testing.assert_array_equal(rows, EXACT.T[:count])
        np.testing.assert_array_equal(products, EXACT[:count])
    model.export(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < 0.7 * EXACT.nbytes
