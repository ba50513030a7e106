"""What becomes one kernel, one task and one loop."""

import pytest
import torch
from graphs import T, close, compiled, normal, program_of
from torch import nn

import roulade
from roulade import ops, pipeline
from roulade.ir import Loop
from roulade.partition import Kernel


def kernels(function, *inputs):
    program = program_of(function, *inputs)
    pipeline.lower(program)
    return [node.op.task.name for node in program.graph.walk() if isinstance(node.op, Kernel)]


def weight(*shape):
    return ops.constant(normal(*shape))


def test_a_task_weighs_its_call_sites_times_its_trips():
    report = roulade.compile(nn.GRU(8, 8, num_layers=4).eval(), (torch.randn(70, 2, 8),)).report
    assert [loop.trips for loop in report.loops] == [70] * 4
    assert sorted(task.weight for task in report.tasks) == [1, 4, 280]


def test_the_program_does_not_grow_with_the_length():
    model = nn.LSTM(5, 7, num_layers=2, bidirectional=True).eval()
    short, long = (roulade.compile(model, (torch.randn(t, 3, 5),)).report for t in (32, 3200))
    assert len(short.kernels) == len(long.kernels)
    assert [loop.trips for loop in long.loops] == [3200] * 4


@pytest.mark.parametrize("hidden", [1, 7, 64])
@pytest.mark.parametrize(("cell", "gates", "states"), [(ops.lstm_cell, 4, 2), (ops.gru_cell, 3, 1)])
def test_a_step_is_one_kernel_and_its_input_product_is_outside(cell, gates, states, hidden):
    def function(x):
        n = gates * hidden
        weights = ops.Weights(weight(n, 5), weight(n, hidden), weight(n), weight(n))
        return ops.recur(cell(weights), x, [ops.full((3, hidden), 0, "float32")] * states)[0]

    program = program_of(function, (T, 3, 5))
    projection, step = pipeline.lower(program)
    (loop,) = (node for node in program.graph.nodes if isinstance(node.op, Loop))
    assert [node.op.task for node in loop.bodies[0].nodes] == [step]
    assert (projection.weight, step.weight) == (1, 20)
    assert projection.name.endswith(f"[60x5x{gates * hidden}]")


def test_a_slice_is_not_broadcast_against_a_large_tensor_for_all_trips():
    def function(x, memory):
        def step(total, row):
            return [total[0] + ops.sum_of(ops.tanh(row[0] + memory), 0)], []

        return ops.scan(step, [ops.select(x, 0, 0)], [x], 100)[0]

    pipeline.lower(program := program_of(function, (100, 8), (50, 8)))
    assert all(100 not in x.shape for node in program.graph.walk() for x in node.outputs)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: ops.softmax(x * 2, -1), 1),
        (lambda x: ops.layer_norm(x + ops.flip(x, 0), [-1], weight(32), None, 1e-5), 1),
        (lambda x: ops.concat([ops.exp(x), ops.swap_axes(ops.tanh(x), 0, 1)], 0) + 1, 1),
        (lambda x: ops.gelu(ops.linear(x, weight(32, 32), weight(32))) + x, 1),
        (lambda x: ops.take(weight(9, 16), ops.cast(x, "int64")) * 2, 1),
        (lambda x: ops.sum_of(ops.exp(x), 0), 1),
        # Joining the sum to the first matmul would make a cycle through the second.
        (lambda x: (y := ops.matmul(x, weight(32, 32))) + ops.matmul(y, weight(32, 32)), 2),
        # Neither is an exponential computed again for every element that it is broadcast to.
        (lambda x: ops.unsqueeze(ops.exp(x), 0) * weight(50, 1, 1, 1), 2),
        (lambda x: ops.reshape(x, (-1,)), 0),
    ],
)
def test_kernel_counts(function, count):
    assert len(kernels(function, (32, 32, 32))) == count


def test_activations_stay_channels_last_between_convolutions():
    window = ops.Window((1, 1), (1, 1), [(0, 0)] * 2, (1, 1))

    def block(x):
        y = ops.conv(x, weight(16, 16, 1, 1), None, window)
        return ops.relu(ops.batch_norm(y, weight(16), ops.exp(weight(16)), None, None, 1e-5) + x)

    names = kernels(lambda x: ops.mean(block(block(block(x))), [2, 3]), (1, 16, 5, 5))
    assert [name.split("_")[0] for name in names] == ["matmul"] * 3 + ["sum"]


def test_keys_ignore_names_weights_and_scalars():
    def key(size, seed, scale):
        matrix = ops.constant(normal(8, 8, seed=seed))
        return pipeline.lower(program_of(lambda x: ops.matmul(x, matrix) * scale, (size, 8)))[0].key

    other = roulade.ir.Symbol("length").size
    assert key(T, 0, 2.0) == key(other, 1, 2.0) == key(T, 0, 3.0) != key(20, 0, 2.0)


def test_a_long_chain_needs_no_recursion():
    def function(x):
        for k in range(3000):
            x = ops.tanh(x) if k % 2 else x + 0.5
        return x

    x = torch.randn(5)
    model, expected = compiled(function, (5,)), x
    for k in range(3000):
        expected = expected.tanh() if k % 2 else expected + 0.5
    close(model(x.numpy()), expected.numpy())
    assert len(model.report.tasks) <= 2


def test_a_layer_norm_of_transposed_rows_is_one_kernel():
    matrix, x = weight(32, 32), normal(7, 3, 32)

    def function(x):
        y = ops.swap_axes(ops.matmul(x, matrix), 0, 1)
        return ops.matmul(ops.layer_norm(y, [-1], None, None, 1e-5), matrix)

    model = compiled(function, (T, 3, 32))
    assert [kernel.name[:3] for kernel in model.report.kernels] == ["mat", "sum", "mat"]
    y = nn.functional.layer_norm(torch.tensor(x @ matrix.data).swapaxes(0, 1), [32])
    close(model(x), y.numpy() @ matrix.data)
