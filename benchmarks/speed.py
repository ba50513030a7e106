"""Roulade, tuned and untuned, against other engines.

A job is a workload's name, silero-vad, NAME:weights for smaller weights, or NAME:long for ten times
the sequence length. With --show, the saved results are only printed and drawn.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import results
import speed_report
import torch
from builds import Lowered
from engines import side_by_side, write_case
from speed_report import PEERS
from workloads import FEED_FORWARD, RECURRENT, WORKLOADS, silero_vad, workload

from roulade import Tuning

JOBS = [*RECURRENT, *FEED_FORWARD, "silero-vad", "lstm-1024:weights"]
JOBS += ["lstm-512:long", "bilstm-256:long", "lstm-64:long"]
# The largest error that an engine may have, if not 1e-4. The last two are only shown.
TOLERANCES = {"float16": 1e-3, "int8": 2e-2, "onnxruntime int8": np.inf, "torch.compile": np.inf}


class Job:
    def __init__(self, name, folder, options):
        self.name, self.folder, self.options = name, folder, options
        self.engines, self.facts = {}, {}

    def speed(self):
        model, x = self.peers()
        self.tuned_and_untuned(Lowered(model, x))
        if self.options.compile_seconds:
            self.engines["torch.compile"] = self.case, "torch.compile", self.name

    def weights(self):
        from onnxruntime.quantization import quantize_dynamic

        model, x = self.peers()
        quantize_dynamic(self.folder / "model.onnx", self.folder / "int8.onnx")
        self.engines["onnxruntime int8"] = self.case, "onnxruntime", self.folder / "int8.onnx"
        for storage in None, "float16", "int8":
            self.add(storage or "float32", Lowered(model, x, storage))

    def long(self):
        model, x = workload(self.name)
        for label, frames in ("short", x), ("long", torch.randn(10 * len(x), *x.shape[1:])):
            self.case = write_case(self.folder / f"{label}.npz", [frames], model(frames))
            self.add(label, lowered := Lowered(model, frames))
            self.facts[label] = {"steps": len(frames), "activations": lowered.activation_bytes()}

    def chunk(self):
        import onnxruntime

        path, random = silero_vad(self.folder), np.random.default_rng(0)
        shapes, constants = {"input": (1, 576), "state": (2, 1, 128)}, {"sr": np.array(16000)}
        feeds = {k: random.normal(0, 0.1, shape).astype("f") for k, shape in shapes.items()}
        expected = onnxruntime.InferenceSession(path).run(None, feeds := feeds | constants)
        self.case = write_case(self.folder / "case.npz", feeds.values(), expected)
        self.engines["onnxruntime"] = self.case, "onnxruntime", path
        self.engines["onnxruntime, 1 thread"] = self.case, "onnxruntime", path, 1
        self.tuned_and_untuned(Lowered(path, shapes=shapes, constants=constants))

    def peers(self):
        (model, x), path = workload(self.name), self.folder / "model.onnx"
        self.case = write_case(self.folder / "case.npz", [x], model(x))
        # The older exporter is the one that keeps a recurrent layer as one ONNX node.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), path, dynamo=False, opset_version=17)
        self.engines |= {k: (self.case, k, self.name if k == "eager" else path) for k in PEERS}
        return model, x

    def tuned_and_untuned(self, lowered):
        self.add("untuned", lowered)
        budget = self.options.large_seconds if self.name in FEED_FORWARD else self.options.seconds
        if budget:
            start, (compiled, _) = time.monotonic(), lowered.tune(Tuning(seconds=budget))
            self.facts |= {"budget": budget, "tuning": time.monotonic() - start}
            self.facts["estimate"] = compiled.report.estimated_latency
            self.add("tuned", lowered, compiled)
        self.facts["limit"] = lowered.limit()

    def add(self, label, lowered, compiled=None):
        path = self.folder / f"{label}.so"
        (compiled or lowered.build(lowered.defaults())).export(path)
        self.engines[label] = self.case, "roulade", path


def measure(job, options):
    name, _, kind = job.partition(":")
    kind, start = kind or ("chunk" if name == "silero-vad" else "speed"), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        getattr(work := Job(name, Path(folder), options), kind)()
        patience = {"torch.compile": options.compile_seconds}
        engines = side_by_side(work.engines, options.rounds, patience)
    errors = {label: engine["error"] for label, engine in engines.items()}
    assert all(e <= TOLERANCES.get(k, 1e-4) for k, e in errors.items()), f"wrong results: {errors}"
    row = {"name": name, "kind": kind, "engines": engines} | work.facts
    results.save(options.results, job, row)
    results.show(f"{job}, in {time.monotonic() - start:.0f} s", speed_report.lines(row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=JOBS, help=" ".join(JOBS))
    add("--seconds", type=float, default=120, help="of tuning for each workload; 0 for none")
    add("--large-seconds", type=float, default=600, help=f"the same for {', '.join(FEED_FORWARD)}")
    add("--compile-seconds", type=float, default=90, help="to wait for torch.compile; 0 for none")
    add("--rounds", type=int, default=7)
    add("--results", type=Path, default=results.FOLDER / "speed.json")
    add("--chart", type=Path, default=Path(__file__).parents[1] / "docs/speed.svg")
    add("--show", action="store_true")
    options = parser.parse_args()
    known = {*JOBS, *WORKLOADS, *(f"{k}:weights" for k in WORKLOADS)}
    if unknown := set(options.jobs) - known - {f"{name}:long" for name in RECURRENT}:
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)
    failed = results.each(lambda job: measure(job, options), [] if options.show else options.jobs)
    saved = results.load(options.results)
    rows = [saved[job] for job in dict.fromkeys([*JOBS, *saved]) if job in saved]
    speed_report.tables(rows)
    speed_report.chart(rows, options.chart)
    return failed


if __name__ == "__main__":
    sys.exit(main())
