"""Updates, their undo log, growing state and tied weights, on a device."""

import numpy as np
import pytest
from devices import need
from graphs import close, compiled, normal, stateful

import roulade
from roulade import ops
from roulade.ir import Symbol, Value


@pytest.fixture(params=["opencl", "cuda"])
def target(request):
    return need(request.param)


def test_state_is_updated_in_place_and_put_back_if_the_call_fails(target):
    def function(x, rows, j, cache, history):
        cache = ops.move_axis(ops.put(ops.move_axis(cache, 1, 0), [rows], x, "add"), 0, 1)
        cache = ops.put_row(cache, 1, 0, x)
        history = ops.concat([history, ops.unsqueeze(x, 1)], 1)
        return ops.take(cache, j, 1), cache, history

    cache, history = np.zeros((2, 300, 8), "f"), normal(2, 1, 8)
    inputs = (2, 8), Value((3,), "int64"), Value((), "int64")
    state = cache.shape, (2, Symbol("length", 0).size, 8)
    model = stateful(function, inputs, state, [cache.copy(), history], target=target)
    assert "update[2x300x8]" in {task.name for task in model.report.tasks}
    for k in range(1, 6):
        x, rows = normal(2, 8, seed=k), np.array([k, -1, k])
        for wrong in (rows, 300), (rows + 299, 0):
            with pytest.raises(roulade.InputError, match="out of range"):
                model(x, *wrong)
        np.add.at(cache.swapaxes(0, 1), rows, x)
        cache[:, 0], history = x, np.concatenate([history, x[:, None]], 1)
        close(model(x, rows, k)[0], cache[:, k])
        close(model.contexts.save_state(), [cache, history])
    model.reset()
    close(model.contexts.save_state(), [cache * 0, normal(2, 1, 8)])


def test_a_lookup_reads_a_packed_weight(target, tmp_path):
    table, tokens = normal(5001, 40), np.array([0, 77, 5000])

    def function(tokens):
        return ops.linear(ops.take(ops.constant(table), tokens), ops.constant(table))

    model = compiled(function, tokens, target=target)
    close(model(tokens), table[tokens] @ table.T)
    model.export(tmp_path / "tied.so")
    assert (tmp_path / "tied.so").stat().st_size < 1.5 * table.nbytes
