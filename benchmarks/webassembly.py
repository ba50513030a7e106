"""WebAssembly against onnxruntime-web, on one thread under node, untuned.

Each engine has a process of its own, and they take turns. A call's time includes its JavaScript.
DTLN is left out unless its files are in `--folder`: see published.py.
"""

import argparse
import json
import logging
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs
import results
from results import milliseconds
from workloads import silero_vad

import roulade

ENGINE = Path(__file__).with_suffix(".mjs")
TOLERANCE = 1e-3  # Of the error over 1 + |y|.
CHUNKS = 20
WARMING_TURNS = 2  # V8 compiles a function well only once it has run for a while.


class Case(NamedTuple):
    """Its first input is a chunk, and its second is the state, which its second output renews."""

    shapes: tuple[tuple[int, ...], ...]
    constants: tuple[tuple[str, int], ...] = ()


CASES = {
    "silero": Case(((1, 576), (2, 1, 128)), (("sr", 16000),)),
    "dtln1": Case(((1, 1, 257), (1, 2, 128, 2))),
    "dtln2": Case(((1, 1, 512), (1, 2, 128, 2))),
}


def prepare(case, path, folder):
    """Exports the model, and writes the stream that both engines run. Gives its weights' bytes."""
    graph, random = onnx.load(path).graph, np.random.default_rng(0)
    chunk, state = (spec.name for spec in graph.input[:2])
    shapes, constants = dict(zip((chunk, state), case.shapes, strict=True)), dict(case.constants)
    compiled = roulade.compile(path, shapes=shapes, constants=constants, target="wasm32")
    compiled.export(folder / "model.wasm")

    def tensor(x):
        return {"data": x.ravel().tolist(), "dims": x.shape}

    stream = {
        "chunks": [{chunk: tensor(random.random(shapes[chunk]) / 4)} for _ in range(CHUNKS)],
        "first": {state: tensor(np.zeros(shapes[state]))},
        "state": {state: graph.output[1].name},
        "constants": constants,
    }
    (folder / "case.json").write_text(json.dumps(stream))
    return sum(weight.nbytes for weight in compiled.report.weights)


def turn(engine):
    print(file=engine.stdin, flush=True)
    return float(engine.stdout.readline())


def largest_error(got, wanted):
    pairs = ((a[name], b[name]) for a, b in zip(got, wanted, strict=True) for name in b)
    return np.max([(np.abs(np.subtract(a, b)) / (1 + np.abs(b))).max() for a, b in pairs])


def measure(name, options):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = silero_vad(folder) if name == "silero" else options.folder / f"{name}.onnx"
        if not Path(path).exists():
            print(f"Leaving out {name}: there is no {path}.")
            return None
        weights = prepare(CASES[name], path, folder)
        download = sum((folder / file).stat().st_size for file in ("model.wasm", "model.mjs"))

        def start(*engine):
            command = "node", ENGINE, *engine, folder / "case.json"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            return process, json.loads(process.stdout.readline())

        theirs, wanted = start("onnxruntime-web", path)
        ours, got = start("roulade", folder / "model.mjs")
        if not (error := largest_error(got, wanted)) <= TOLERANCE:
            raise AssertionError(f"{name} differs from onnxruntime-web by {error:.2g}")
        row = {"Model": name, "Error": f"{error:.1g}"}
        row["KB besides the weights"] = f"{(download - weights) / 1000:.0f}"
        if options.check:
            return row
        turns = [(turn(theirs), turn(ours)) for _ in range(WARMING_TURNS + options.rounds)]
    other, own = np.array(turns[WARMING_TURNS:]).T
    return row | {
        "onnxruntime-web": milliseconds(statistics.median(other)),
        "Roulade": milliseconds(statistics.median(own)),
        "Ratio": f"{statistics.median(other / own):.2f}x",
        "Target": "1.5x",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    default = platformdirs.user_cache_path("roulade-benchmarks")
    parser.add_argument("--folder", type=Path, default=default, help="of DTLN's files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="only compares the outputs")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CASES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)
    rows = []
    failed = results.each(lambda name: rows.append(measure(name, options)), options.models or CASES)
    timed = "" if options.check else " Milliseconds a call, and onnxruntime-web's time over ours."
    results.show(f"The largest error over 1 + |y|.{timed}", [*filter(None, rows)])
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
