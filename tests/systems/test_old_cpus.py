"""One library for every x86-64 level, on CPUs that have only the lower ones, and elsewhere."""

import copy
import subprocess

import numpy as np
import pytest
import torch
from graphs import close
from levels import LEVELS, V1, V2, V3, V4, at_level, runnable, weight_bytes
from machines import PRELUDE, needs, needs_zig, run, zig_cc
from streaming.stream_checks import assert_streams_at, streamed
from torch import nn

import roulade
from roulade.cli import main

pytestmark = needs("qemu-x86_64")
CPUS = {"qemu64": V1, "Nehalem": V2, "Haswell": V3}
CALLS = 3

# Each call is made by a clone of the last one's context, and starts from a snapshot.
PROGRAM = r"""
#include "net.h"
int main(void) {
  net_t *net = net_create();
  if (!net) return printf("%s, %s", net_error(NULL), net_cpu_level() ? "some" : "none"), 3;
  FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");
  void *x = malloc(X_BYTES), *y = malloc(Y_BYTES);
  while (fread(x, X_BYTES, 1, in)) {
    net_t *next = net_clone(net);
    int64_t bytes = net_save(next, NULL, 0);
    void *snapshot = malloc(bytes);
    net_save(next, snapshot, bytes), net_destroy(next), net_destroy(net);
    CHECK((net = net_create()) && !net_restore(net, snapshot, bytes) && !net_run(net, x, y));
    fwrite(y, Y_BYTES, 1, out), free(snapshot);
  }
  net_destroy(net), free(x), free(y);
  return printf("%s", net_cpu_level()), fclose(out);
}
"""


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(24, 150), nn.GRU(150, 136)
        self.register_buffer("h", torch.randn(1, 1, 150))
        self.register_buffer("c", torch.zeros(1, 1, 150))
        self.register_buffer("g", torch.zeros(1, 1, 136))

    def forward(self, x):
        y, (self.h, self.c) = self.lstm(x, (self.h, self.c))
        y, self.g = self.gru(y, self.g)
        return y


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4001, 128)

    def forward(self, tokens):
        return self.table(tokens).tanh() @ self.table.weight.T / 30


def convolutions():
    dense, depthwise = nn.Conv2d(64, 72, 3, padding=1), nn.Conv2d(72, 72, 3, groups=72)
    return nn.Sequential(dense, nn.ReLU(), depthwise, nn.Conv2d(72, 500, 1))


def linear(change=lambda weight: weight):
    layer = nn.Linear(700, 1000)
    layer.weight.data = change(layer.weight.data)
    return layer


def dynamically_quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(linear()))


# How to make the model, its input's shape, `weights=`, and the error to expect against eager.
MODELS = {
    "cells": (Cells, (6, 1, 24), None, 1e-4),
    "convolutions": (convolutions, (1, 64, 12, 12), None, 1e-4),
    "attention": (lambda: nn.TransformerEncoderLayer(96, 3, 512), (19, 1, 96), None, 1e-4),
    "float16": (lambda: linear(lambda w: w.half().float()), (1, 700), None, 1e-4),
    "int8": (linear, (1, 700), "int8", 2e-2),
    "int4": (linear, (2, 700), "int4", 0.2),
    "uint8 by int8": (dynamically_quantized, (3, 700), None, 1e-4),
    "sparse": (lambda: linear(lambda w: w * (torch.rand_like(w) < 0.05)), (1, 700), None, 1e-4),
    "tied": (Tied, (2,), None, 1e-4),
    "tied int8": (Tied, (2,), "int8", 2e-2),
    "tied int4": (Tied, (2,), "int4", 0.2),
}


class Case:
    def __init__(self, name, folder):
        make, shape, weights, self.tolerance = MODELS[name]
        torch.manual_seed(0)
        self.model, self.folder, self.weights = make().eval().requires_grad_(False), folder, weights
        shape = CALLS, *shape
        self.inputs = torch.randint(4001, shape) if make is Tied else torch.randn(shape)
        self.expected = torch.stack(list(map(copy.deepcopy(self.model), self.inputs)))
        (folder / "inputs").write_bytes(self.inputs.numpy().tobytes())
        sizes = (
            f"enum {{ X_BYTES = {self.inputs[0].nbytes}, Y_BYTES = {self.expected[0].nbytes} }};"
        )
        (folder / "main.c").write_text(PRELUDE + sizes + PROGRAM)

    def compile(self, target, **options):
        return roulade.compile(
            self.model, (self.inputs[0],), target=target, weights=self.weights, **options
        )

    def link(self, compiled):
        compiled.export(self.folder / "net.so")
        run(self.folder, "cc", "-Wall", "-Werror", "main.c", "./net.so", "-o", "main")

    def check(self, level, *command):
        """Returns the results."""
        assert run(self.folder, *command) == level
        got = np.fromfile(self.folder / "outputs", "float32").reshape(self.expected.shape)
        close(got, self.expected.numpy(), self.tolerance)
        return got


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("name", MODELS)
def test_each_cpu_runs_its_level_from_one_copy_of_the_weights(name, tmp_path):
    case = Case(name, tmp_path)
    case.link(compiled := case.compile(LEVELS))
    got = {
        level: case.check(level, "qemu-x86_64", "-cpu", x, "./main") for x, level in CPUS.items()
    }
    case.check(runnable()[0], "./main")
    assert weight_bytes(compiled) < 1.1 * weight_bytes(case.compile(V4, check=False))
    # A level has the schedules of a build for it alone, and so its very results.
    alone, capped = case.compile(V2, check=False), at_level(compiled, V2, tmp_path)
    assert (capped.report.tasks, capped.report.groups) == (alone.report.tasks, alone.report.groups)
    close(got[V2], np.stack([alone(x) for x in case.inputs]), 1e-6 * (name == "convolutions"))


def test_the_choice_and_the_refusals(tmp_path):
    case = Case("float16", tmp_path)
    case.link(case.compile([V4, V2, V3]))
    haswell = "qemu-x86_64", "-cpu", "Haswell", "./main"
    case.check(V2, "qemu-x86_64", "-cpu", "Haswell,-xsave", "./main")  # The system saves no YMM.
    case.check(V2, "qemu-x86_64", "-cpu", "Haswell,-f16c", "./main")
    for cap, level in (V4, V3), (V2, V2), (V1, V2), ("", V3):
        case.check(level, "env", f"ROULADE_MAX_LEVEL={cap}", *haswell)
    for command, text in (
        (("qemu-x86_64", "-cpu", "qemu64"), "the library uses sse4.2 instructions, which this CPU"),
        (("env", "ROULADE_MAX_LEVEL=v3"), "ROULADE_MAX_LEVEL must be x86-64, x86-64-v2, "),
    ):
        done = subprocess.run([*command, "./main"], cwd=tmp_path, capture_output=True, text=True)
        assert (
            done.returncode == 3 and done.stdout.startswith(text) and done.stdout.endswith("none")
        )


@needs("valgrind")
@pytest.mark.parametrize("name", ["sparse", "convolutions"])
def test_repacking_stays_within_its_memory_and_frees_it(name, tmp_path):
    case = Case(name, tmp_path)
    case.link(case.compile([V4, V3], threads=1))
    options = "-q", "--error-exitcode=9", "--leak-check=full", "--show-leak-kinds=all"
    done = subprocess.run(["valgrind", *options, "./main"], cwd=tmp_path, capture_output=True)
    assert done.stdout == V3.encode() and b"net.so" not in done.stderr, done.stderr.decode()


def test_a_static_library(tmp_path):
    case = Case("cells", tmp_path)
    case.compile([V2, V3]).export(tmp_path / "net.a", static=True)
    run(tmp_path, "cc", "main.c", "net.a", "-lm", "-pthread", "-o", "main")
    for cpu in "Nehalem", "Haswell":
        case.check(CPUS[cpu], "qemu-x86_64", "-cpu", cpu, "./main")


@needs_zig
@needs("wine")
def test_windows(wine, tmp_path):
    case = Case("convolutions", tmp_path)
    case.compile([V2, V3], system="windows").export(tmp_path / "net.dll")
    run(tmp_path, *zig_cc("x86_64-windows-gnu"), "main.c", "net.lib", "-o", "main.exe")
    for level in runnable([V2, V3]):
        case.check(level, "env", f"ROULADE_MAX_LEVEL={level}", *wine, "main.exe")


@needs_zig
def test_macos_links(tmp_path):
    case = Case("sparse", tmp_path)
    compiled = case.compile([V2, V3], system="macos")
    assert (compiled.report.levels, compiled.report.level) == ([V3, V2], None)
    compiled.export(tmp_path / "net.dylib")
    run(tmp_path, *zig_cc("x86_64-macos"), "main.c", "net.dylib", "-o", "main")


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 300)
        self.register_buffer("seen", torch.zeros(0, 300))

    def forward(self, x):
        self.seen = torch.cat([self.seen, self.layer(x)])
        return self.seen.sum(0)

    def recall(self, rows):
        return self.seen[rows] @ self.layer.weight


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_methods_share_a_state_that_grows(executor, tmp_path):
    model, x, rows = Growing().requires_grad_(False), torch.randn(2, 64), torch.tensor([1, 0])
    methods = {"recall": roulade.Method((rows,))}
    compiled = roulade.compile(model, (x,), methods=methods, target=[V1, V3], executor=executor)
    for level in runnable([V3, V1]):
        capped, eager = at_level(compiled, level, tmp_path, reserve=True), copy.deepcopy(model)
        for k in range(3):
            close(capped(x + k), eager(x + k))
            capped = capped.clone()
            close(capped.recall(rows + 2 * k), eager.recall(rows + 2 * k))
        assert all(kernel.calls == 1 for kernel in capped.recall.profile(rows))
        with pytest.raises(roulade.RouladeError, match="index 7 is out of range"):
            capped.recall(rows + 6)
        compiled.state = capped.state  # From one level to another.
        close(compiled(x), eager(x))


def test_a_stream(tmp_path):
    model = nn.Sequential(nn.Conv1d(40, 90, 3), nn.ReLU(), nn.Conv1d(90, 70, 5, padding=2))
    compiled = streamed(model, torch.randn(1, 40, 20), 2, target=[V2, V3])
    for level in runnable([V3, V2]):
        assert_streams_at([9, 41], at_level(compiled, level, tmp_path), model, (1, 40, 20), 2)


def test_loops_that_run_side_by_side(tmp_path):
    model, x = nn.GRU(96, 96, 2).requires_grad_(False), torch.randn(200, 1, 96)
    compiled = roulade.compile(model, (x,), target=[V2, V3], threads=2)
    for level in runnable([V3, V2]):
        capped = at_level(compiled, level, tmp_path)
        assert capped.report.groups[0].teams == 2
        close(capped(x), model(x))


def test_each_level_is_tuned_and_finds_its_records_again(tmp_path):
    case, levels = Case("int8", tmp_path), [V2, V1]
    tuning = roulade.Tuning(trials=4, log_dir=tmp_path / "logs")
    tuned = case.compile(levels, tune=tuning, cache_dir=tmp_path)
    assert sorted(path.name for path in (tmp_path / "logs").iterdir()) == [V1, V2]
    again = case.compile(levels, cache_dir=tmp_path)
    for level in levels:
        reports = (at_level(x, level, tmp_path).report for x in (tuned, again))
        (first,), (second,) = (report.tasks for report in reports)
        (alone,) = case.compile(level, cache_dir=tmp_path).report.tasks
        assert (first.trials, second.trials) == (2, 0)
        assert second.latency and first.latency == second.latency == alone.latency


def test_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(nn.Linear(8, 8), (torch.ones(1, 8),)), "net.pt2")
    assert not main(["compile", "net.pt2", "--target", f"{V1}, {V2}", "-o", "net.so"])
    monkeypatch.setenv("ROULADE_MAX_LEVEL", V1)
    capsys.readouterr()
    assert not main(["inspect", "net.so"])
    assert f"Levels: {V2}, {V1}. Chosen here: {V1}" in capsys.readouterr().out
