"""Times engines side by side: each in a process of its own, taking turns, outputs checked.

Run as a script, this is one such process. It answers each line that it reads with a time.
"""

import importlib
import json
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

THREADS = len(os.sched_getaffinity(0))
TURN_SECONDS = 0.3


def write_case(path, inputs, result):
    """The inputs of a call, and the first output that it must give."""
    np.savez(path, *inputs, expected=first_output(result))
    return path


def side_by_side(engines, rounds, patience=None):
    """For each engine: its median `times` by round, largest `error` over 1 + |y|, and `memory`.

    An engine is a file of `write_case`, and then the arguments of `open_engine`. One that has
    seconds in `patience` is left out if it fails, or is not ready by then.
    """
    patience, start = patience or {}, time.monotonic()
    with ExitStack() as stack:
        processes, found = {}, {}
        for label, arguments in engines.items():
            command = [sys.executable, __file__, *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[label] = subprocess.Popen(command, start_new_session=True, **pipes)
            stack.callback(_end, processes[label])
        for label, process in processes.items():
            left = max(0, start + patience[label] - time.monotonic()) if label in patience else None
            answered = select.select([process.stdout], [], [], left)[0]
            if answered and (line := process.stdout.readline()):
                found[label] = json.loads(line) | {"times": []}
            elif label in patience:
                print(f"Leaving out {label}: it {'failed' if answered else 'took too long'}.")
                _end(process)
            else:
                raise RuntimeError(f"{label} failed")
        for _ in range(rounds):
            for label, engine in found.items():
                time.sleep(0.2)  # The last engine's threads stop spinning.
                print(file=processes[label].stdin, flush=True)
                engine["times"].append(float(processes[label].stdout.readline()))
    return found


def ratio(other, ours):
    """The median over the rounds of one engine's time over another's."""
    return statistics.median(a / b for a, b in zip(other["times"], ours["times"], strict=True))


def _end(process):
    """With any compilers that it has started."""
    if process.returncode is None:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def open_engine(inputs, kind, model, threads=THREADS):
    """A function that runs the model. Any other `kind` than those below is a checkout of Roulade.

    `model` is a file. For torch it is a workload's name, or MODULE:NAME for that module's `case`.
    """
    if kind in ("eager", "torch.compile"):
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or a pool of processes stays behind.
        import torch
        from workloads import workload

        torch.set_num_threads(int(threads))
        torch.set_grad_enabled(False)
        script, _, name = model.rpartition(":")
        module = (importlib.import_module(script).case if script else workload)(name)[0]
        tensors = list(map(torch.from_numpy, inputs))
        if kind == "eager":
            return lambda: module(*tensors)
        # Otherwise it would silently run the recurrent layers as eager does.
        torch._dynamo.config.allow_rnn = True
        whole = torch.compile(lambda x: module(x), fullgraph=True, options={"freezing": True})
        return lambda: whole(*tensors)
    if kind == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = int(threads), 3
        session = onnxruntime.InferenceSession(model, options)
        feeds = {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feeds)
    if kind == "openvino":
        import openvino

        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(threads)}
        request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
    if kind.startswith("x86-64"):  # Roulade, at no higher a level.
        os.environ["ROULADE_MAX_LEVEL"] = kind
    elif kind != "roulade":
        sys.path.insert(0, kind)
    import roulade

    library = roulade.load(model)
    inputs = inputs[: len(library.input_names)]  # The rest were compiled in.
    return lambda: library(*inputs)


def first_output(result):
    return np.asarray(result[0] if isinstance(result, tuple | list) else result)


def peak_memory():
    """Unlike getrusage's, this is not inherited from the parent."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def serve(case, *engine):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What an engine prints is no answer.
    arrays = np.load(case)
    run = open_engine([arrays[name] for name in arrays if name != "expected"], *engine)
    output, memory, expected = first_output(run()), peak_memory(), arrays["expected"]
    error = float((np.abs(output - expected) / (1 + np.abs(expected))).max())
    print(json.dumps({"error": error, "memory": memory}), file=answers)
    for _ in sys.stdin:
        times, end = [], time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        # The first call warms the caches, unless it is so long that they hardly matter.
        print(statistics.median(times[1:] or times), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
