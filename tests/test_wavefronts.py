"""Groups of loops: which loops form one, and that each of its schedules gives the same results."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from graphs import B, T, close, normal, program_of
from torch import nn

import roulade
from roulade import ops, pipeline
from roulade.backend import choose_executor
from roulade.cache import Builds
from roulade.codegen import make_target
from roulade.frontend import open_model
from roulade.frontend.source import Call
from roulade.partition import groups_of
from roulade.scheduler import Choice
from roulade.schedules import Wavefront, template_for
from roulade.schedules.cpu.wavefront import IN_TURNS, Hoisting

WIDTH = 16
WEIGHTS = [normal(WIDTH, WIDTH, seed=k) / 5 for k in range(8)]
pytestmark = pytest.mark.skipif("config.getoption('target')", reason="a GPU's loops take turns")


def layer(x, k, reverse=False, first=None):
    """Gives the last state, and all of them."""

    def step(carried, rows):
        mixed = ops.matmul(rows[0], ops.constant(WEIGHTS[2 * k]))
        h = ops.tanh(mixed + ops.matmul(carried[0], ops.constant(WEIGHTS[2 * k + 1])))
        return [h], [h]

    first = ops.full(x.shape[1:], 0, "float32") if first is None else first
    (last,), (states,) = ops.scan(step, [first], [x], x.shape[0], reverse)
    return last, states


def eager(x, k, reverse=False):
    h, states = np.zeros(x.shape[1:], "float32"), np.empty_like(x)
    for t in range(len(x))[:: -1 if reverse else 1]:
        h = states[t] = np.tanh(x[t] @ WEIGHTS[2 * k] + h @ WEIGHTS[2 * k + 1])
    return h, states


def network(x, layer):
    """Two stacks of two layers, one each way. Results leave from their ends and their middles."""
    _, up = layer(x, 0)
    _, down = layer(x, 1, True)
    return (*layer(up + x, 2), *layer(down, 3, True), down)


def groups(function, *inputs):
    return groups_of(pipeline.lower(program_of(function, *inputs)))


def built(function, inputs, knobs, threads=2, executor="auto"):
    program, machine = program_of(function, *inputs), make_target("cpu", threads)
    tasks = pipeline.lower(program)
    choices = {task: Choice(template_for(task, machine).default()) for task in tasks}
    choices |= dict.fromkeys(groups_of(tasks), Choice(knobs))
    runs_on = choose_executor(program, executor)
    return pipeline.build(program, choices, machine, runs_on, Builds(None))


def schedule(threads, teams, steps, hoisting):
    return {"threads": threads, "teams": teams, "steps": steps, "hoisting": hoisting.value}


@pytest.mark.parametrize(
    ("knobs", "executor"),
    [
        (schedule(2, 2, 4, Hoisting.FIRST), "vm"),
        (schedule(2, 2, 8, Hoisting.WITH_LOOP), "graph"),
        (schedule(2, 1, 4, Hoisting.WITH_LOOP), "graph"),
        (schedule(8, 4, 4, Hoisting.AHEAD), "graph"),
    ],
)
def test_any_number_of_threads_gives_the_same_bits_at_any_size(knobs, executor):
    model = built(lambda x: network(x, layer), [(T, B, WIDTH)], knobs, knobs["threads"], executor)
    assert [group.loops for group in model.report.groups] == [4]
    for length, batch in (37, 3), (1, 1), (2, 5), (8, 1), (300, 2):
        x, results = normal(length, batch, WIDTH), []
        for threads in 1, 2, 3, 8:  # More than there are cores, too.
            model.contexts.threads = threads
            results.append(model(x))
            close(results[-1], results[0], 0)
        close(results[0], network(x, eager))


def test_a_group_inside_a_loop():
    def outer(x, layer):
        return layer(layer(x, 0)[1], 1)[1] + layer(x, 2, True)[1]

    def repeated(x):
        return ops.for_loop(lambda _, carried: ([outer(carried[0], layer)], []), [x], 3)[0][0]

    model = built(repeated, [(10, 2, WIDTH)], schedule(2, 2, 4, Hoisting.WITH_LOOP))
    expected = x = normal(10, 2, WIDTH)
    for _ in range(3):
        expected = outer(expected, eager)
    assert [group.loops for group in model.report.groups] == [3]
    close(model(x), expected)


@pytest.mark.parametrize(
    ("second", "loops"),
    [
        (lambda last, rows: layer(ops.tanh(rows), 1), [2]),
        (lambda last, rows: layer(rows, 1, reverse=True), [1, 1]),
        (lambda last, rows: layer(rows, 1, first=last), [1, 1]),
        (lambda last, rows: layer(rows + last, 1), [1, 1]),
        (lambda last, rows: layer(ops.softmax(rows, 2), 1), [2]),
        (lambda last, rows: layer(ops.softmax(rows, 0), 1), [1, 1]),
    ],
)
def test_a_loop_joins_the_one_before_only_if_it_needs_no_later_row(second, loops):
    found = groups(lambda x: second(*layer(x, 0)), (WIDTH, WIDTH, WIDTH))
    assert [len(group.stages) for group in found] == loops


def default_for(model, shape, threads):
    source = open_model(model, Call((torch.ones(shape),), {}), {})
    (group,) = groups_of(pipeline.lower(source.convert(None)))
    machine = make_target("x86-64-v4", threads[0])
    return [Wavefront(group, replace(machine, threads=n)).default() for n in threads]


def test_the_default_has_teams_for_small_layers_only():
    (small,) = default_for(nn.LSTM(64, 128, bidirectional=True), (400, 1, 64), [2])
    assert (small["teams"], small["threads"]) == (2, 2)
    assert default_for(nn.LSTM(64, 256, bidirectional=True), (400, 1, 64), [2]) == [IN_TURNS]
    assert default_for(nn.GRU(40, 40, 2), (3, 1, 40), [2]) == [IN_TURNS]


def test_the_default_has_more_teams_on_more_cores():
    found = default_for(nn.GRU(64, 64, 6), (1000, 1, 64), [1, 2, 4, 6])
    assert [knobs["teams"] for knobs in found] == [1, 2, 4, 6]


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.state = nn.LSTM(40, 40, 2), (torch.zeros(2, 1, 40),) * 2

    def forward(self, x):
        y, self.state = self.layers(x, self.state)
        return y


@torch.no_grad()
def test_a_wavefront_keeps_state_and_shows_in_the_report_and_the_profile(tmp_path):
    model, shapes = Stream(), ({0: torch.export.Dim.DYNAMIC},)
    x = torch.randn(500, 1, 40)
    compiled = roulade.compile(copy.deepcopy(model), (x,), dynamic_shapes=shapes, threads=2)
    compiled.export(tmp_path / "stream.so")
    alone = roulade.load(tmp_path / "stream.so", threads=1)
    (group,) = alone.report.groups
    assert (group.loops, group.teams, group.source) == (2, 2, "default")
    assert f"Group: {group.name}, 2 team(s) of 1 thread(s), blocks of" in repr(alone.report)
    for length in 77, 2, 1001:
        chunk = torch.randn(length, 1, 40)
        close(y := compiled(chunk).numpy(), model(chunk).numpy())
        close(alone(chunk.numpy()), y, 0)
    calls = sum(kernel.calls for kernel in compiled.profile(x))
    assert calls == sum(task.weight for task in compiled.report.tasks)
