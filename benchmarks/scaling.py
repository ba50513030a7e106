"""How compiling and running scale: with the weights, the length, and the size of the graph."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import torch
from engines import THREADS, side_by_side, write_case
from torch.export import Dim
from workloads import workload

import roulade
from roulade import pipeline
from roulade.frontend import open_model
from roulade.frontend.source import Call


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def cold_compile():
    """Must run first: peak memory never goes down."""
    assert callable(roulade.compile)  # Which imports it.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model, x = workload("rnnt-encoder")
    compiled, seconds = timed(roulade.compile, model, (x,))
    compiled(x)
    ours = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    weights = sum(p.nbytes for p in model.parameters()) / 1024
    print(f"rnnt-encoder: a cold compile takes {seconds:.1f} s, after the imports")
    print(f"  peak memory to make, compile and run it: {ours / weights:.2f} times its weights")


def length():
    model, x = workload("bilstm-256")
    for steps in 32, 32, 3200:  # The first one warms up.
        compiled, seconds = timed(roulade.compile, model, (x.new_zeros(steps, *x.shape[1:]),))
        print(
            f"bilstm-256, {steps} steps: {len(compiled.report.kernels)} kernels in {seconds:.2f} s"
        )


def symbolic():
    for name in "lstm-512", "bilstm-256", "lstm-64", "gru-256", "lstm-batch-32":
        model, x = workload(name)
        with tempfile.TemporaryDirectory() as folder:
            case = write_case(Path(folder, "case.npz"), [x], model(x))
            free = {
                "fixed": None,
                "length": ({0: Dim("T")},),
                "both": ({0: Dim("T"), 1: Dim("B")},),
            }
            engines = {label: (case, "roulade", Path(folder, f"{label}.so")) for label in free}
            for label, shapes in free.items():
                roulade.compile(model, (x,), dynamic_shapes=shapes).export(engines[label][2])
            found = side_by_side(engines, 15).values()
        assert all(engine["error"] <= 1e-4 for engine in found)
        fixed, any_length, any_batch = (statistics.median(engine["times"]) for engine in found)
        print(
            f"{name}: a symbolic length takes {any_length / fixed:.2f} times as long, "
            f"and with a symbolic batch {any_batch / fixed:.2f}"
        )


def busy():
    """Every core also has a program that never sleeps. Means count, since stalls are rare."""
    for name in "lstm-64", "gru-256", "lstm-512":
        model, x = workload(name)
        models, x = [roulade.compile(model, (x,), threads=n) for n in (THREADS, 1)], x.numpy()
        spin, calls = [sys.executable, "-c", "while True: pass"], np.zeros(2)
        with ExitStack() as stack:
            for _ in range(THREADS):
                stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
            for turn in range(8):
                end = time.perf_counter() + 0.5
                while time.perf_counter() < end:
                    models[turn % 2](x)
                    calls[turn % 2] += 1
        print(f"{name}, with no free core: {calls[1] / calls[0]:.2f} times one thread's time")


def onnx_chain(nodes):
    lines = []
    for k in range(nodes // 4):
        lines += [f"a{k} = MatMul(x{k}, w{k})", f"b{k} = Tanh(a{k})", f"c{k} = Softmax(b{k})"]
        lines.append(f"x{k + 1} = Add(c{k}, x{k})")
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18]> g (float[4, 8] x0) => (float[4, 8] x{k + 1})'
        f"{{ {' '.join(lines)} }}"
    )
    weights = np.random.default_rng(0).standard_normal((nodes // 4, 8, 8), "float32")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w, f"w{k}") for k, w in enumerate(weights)
    )
    return model, None


def torch_chain(nodes):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().softmax(-1) + x

    model = torch.nn.Sequential(*(Block(8, 8, False) for _ in range(nodes // 4)))
    return model.eval(), Call((torch.ones(4, 8),), {})


def graph_size():
    for chain in onnx_chain, torch_chain:
        for nodes in 2_000, 20_000:
            model, example = chain(nodes)
            program, importing = timed(lambda: open_model(model, example, {}).convert(None))  # noqa: B023
            _, lowering = timed(pipeline.lower, program)
            print(
                f"{chain.__name__}, {nodes:,} nodes: import {importing:.1f} s, "
                f"passes and partition {lowering:.1f} s"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cold_compile, length, symbolic, busy, graph_size)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as empty:
            os.environ |= {"ROULADE_CACHE": empty, "ROULADE_CACHE_LIMIT": "0"}
            parts[name]()
