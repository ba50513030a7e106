"""Calls exported WebAssembly under node."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np

_SPECIAL = {"bool": "Uint8", "float16": "Uint16", "int64": "BigInt64", "uint64": "BigUint64"}
_PRELUDE = """
import assert from "node:assert/strict";
import fs from "node:fs";
import load, { RouladeError } from "./model.mjs";
const floats = (data, ...dims) => ({ data: new Float32Array(data), dims });
const refuses = (call, message) => assert.throws(call, { name: "RouladeError", message });
"""


class Failure(Exception):
    pass


class InNode:
    """A compiled model, in a process that lasts as long as a `with`."""

    def __init__(self, compiled, folder):
        self.compiled, self.folder = compiled, folder

    def __enter__(self):
        self.compiled.export(self.folder / "model.wasm")
        command = "node", Path(__file__).with_suffix(".mjs"), self.folder / "model.mjs"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, **pipes)
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def __call__(self, *tensors, method=""):
        """The results, as a list of arrays."""
        description = self.compiled.method(method).description
        names = (spec["name"] for spec in description["inputs"])
        feeds = {name: _encoded(np.asarray(x)) for name, x in zip(names, tensors, strict=True)}
        results = self.ask(method or "run", feeds)
        return [_decoded(results[spec["name"]], spec["dtype"]) for spec in description["outputs"]]

    def ask(self, verb, feeds=None, seed=None):
        request = {"verb": verb, "feeds": feeds or {}, "seed": None if seed is None else str(seed)}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if "error" in (answer := json.loads(self.process.stdout.readline())):
            raise Failure(answer["error"])
        return answer["results"]


def run_script(folder, script, **values):
    """Runs JavaScript beside model.mjs. It has each of `values` as a constant."""
    constants = "".join(f"const {name} = {json.dumps(x)};\n" for name, x in values.items())
    (folder / "script.mjs").write_text(_PRELUDE + constants + script)
    command = "node", "--expose-gc", "script.mjs"
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-3000:]


def _array_of(dtype):
    return f"{_SPECIAL.get(dtype, dtype.capitalize())}Array"


def _encoded(x):
    text = base64.b64encode(x.tobytes()).decode()
    return {"type": _array_of(x.dtype.name), "bytes": text, "dims": x.shape}


def _decoded(tensor, dtype):
    assert tensor["type"] == _array_of(dtype)
    return np.frombuffer(base64.b64decode(tensor["bytes"]), dtype).reshape(tensor["dims"])
