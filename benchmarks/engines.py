"""Times engines side by side: each in a process of its own, taking turns, outputs checked.

Run as a script, this is one such process. It answers each line that it reads with a time.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
TURN_SECONDS = 0.4


def side_by_side(folder, engines, rounds):
    """For each engine, its median seconds in each round and its largest error over 1 + |y|.

    An engine is the arguments of `open_engine`. `folder` holds input.npy and expected.npy.
    """
    with ExitStack() as stack:
        processes, errors = {}, {}
        for label, arguments in engines.items():
            command = [sys.executable, __file__, folder, *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[label] = stack.enter_context(subprocess.Popen(command, **pipes))
            errors[label] = float(processes[label].stdout.readline())
        times = {label: [] for label in engines}
        for _ in range(rounds):
            for label, process in processes.items():
                time.sleep(0.25)  # The last engine's threads stop spinning.
                print(file=process.stdin, flush=True)
                times[label].append(float(process.stdout.readline()))
    return times, errors


def open_engine(x, kind, model):
    """A function that runs the model on `x`. `model` is a file, or for torch a workload's name."""
    if kind == "eager":
        import torch
        from workloads import workload

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        module, tensor = workload(model)[0], torch.from_numpy(x)
        return lambda: module(tensor)
    if kind == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        session = onnxruntime.InferenceSession(model, options)
        feeds = {session.get_inputs()[0].name: x}
        return lambda: session.run(None, feeds)
    if kind == "openvino":
        import openvino

        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
        request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
        return lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()
    import roulade

    library = roulade.load(model)
    return lambda: library(x)


def first_output(result):
    return np.asarray(result[0] if isinstance(result, tuple | list) else result)


def serve(folder, *engine):
    run = open_engine(np.load(Path(folder, "input.npy")), *engine)
    expected = np.load(Path(folder, "expected.npy"))
    print((np.abs(first_output(run()) - expected) / (1 + np.abs(expected))).max(), flush=True)
    for _ in sys.stdin:
        run()
        times, end = [], time.perf_counter() + TURN_SECONDS
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
