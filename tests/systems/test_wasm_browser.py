"""WebAssembly in Chromium, and the example's page. Silero VAD's wheel is downloaded."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import threading
import wave
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from machines import needs, needs_zig, run

import roulade

ROOT = Path(__file__).parents[2]
pytestmark = [needs("node", "chromium", str(ROOT / "node_modules/.bin/playwright-core")), needs_zig]
RATE = 16000


def visit(url, folder, *files):
    script, browser = Path(__file__).with_name("in_browser.mjs"), shutil.which("chromium")
    seen = json.loads(run(folder, "node", script, browser, url, "page.png", *files))
    assert not seen["errors"]
    return seen


@contextmanager
def served(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


_FILES = {
    "call.mjs": """
        import load from "./model.mjs";
        const x = { data: new Float32Array([1, 2, 3]), dims: [3] };
        export async function call(source) {
          const model = await load(source);
          const refused = await Promise.resolve().then(() => model.state.get("é")).catch(String);
          return [[...model.run({ x }).y.data], refused];
        }""",
    "worker.mjs": """
        import { call } from "./call.mjs";
        onmessage = ({ data }) => call(data).catch(String).then(postMessage);""",
    "processor.mjs": """
        import { call } from "./call.mjs";
        registerProcessor("model", class extends AudioWorkletProcessor {
          constructor({ processorOptions }) {
            super();
            call(processorOptions.source).catch(String).then((x) => this.port.postMessage(x));
          }
          process() { return true; }
        });""",
    "index.html": """<script type="module">
        import { call } from "./call.mjs";
        const answer = (port) => new Promise((resolve) => port.onmessage = (e) => resolve(e.data));
        globalThis.outcome = (async () => {
          const bytes = await (await fetch("model.wasm")).arrayBuffer();
          const [found, audio] = [[await call()], new AudioContext()];
          await audio.audioWorklet.addModule("processor.mjs");
          for (const source of [bytes, await WebAssembly.compile(bytes)]) {
            const worker = new Worker("worker.mjs", { type: "module" });
            worker.postMessage(source);
            found.push(await answer(worker));
            const node = new AudioWorkletNode(audio, "model", { processorOptions: { source } });
            found.push(await answer(node.port));
          }
          return found;
        })();</script>""",
}


def test_a_page_a_worker_and_an_audio_worklet(tmp_path):
    layer, x = torch.nn.Linear(3, 5).requires_grad_(False), torch.tensor([1.0, 2, 3])
    roulade.compile(lambda x: {"y": layer(x)}, (x,), target="wasm32").export(
        tmp_path / "model.wasm"
    )
    for name, text in _FILES.items():
        (tmp_path / name).write_text(text.replace("é", r"\u00e9"))
    with served(tmp_path) as url:
        outcomes = visit(url, tmp_path)["outcome"]
    assert [len(outcome) for outcome in outcomes] == [2] * 5, outcomes
    for y, refused in outcomes:
        torch.testing.assert_close(torch.tensor(y), layer(x))
        assert refused.startswith('RouladeError: the state has no tensor "é"')


@pytest.fixture(scope="module")
def silero(tmp_path_factory):
    fetch = runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["silero_vad"]
    return fetch(tmp_path_factory.mktemp("silero"))


def recording(folder):
    """Two sentences, with noise around them and a loud tone between them."""
    parts, random = [np.zeros(RATE)], np.random.default_rng(0)
    for text in "The quick brown fox jumps over the lazy dog", "Now is the time for all good men":
        run(folder, "espeak-ng", "-w", "said.wav", text)
        with wave.open(str(folder / "said.wav")) as file:
            said, step = np.frombuffer(file.readframes(-1), "<i2"), file.getframerate() / RATE
        parts += np.interp(np.arange(0, said.size, step), range(said.size), said), np.zeros(RATE)
    parts[3:3] = 9000 * np.sin(np.arange(RATE) / 6), np.zeros(RATE)
    samples = np.concatenate(parts)
    samples = (0.8 * samples + random.normal(0, 100, samples.size)).astype("<i2")
    with wave.open(str(folder / "<b>speech.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return samples.astype("float32") / 32768


def turns_by_onnx_runtime(silero, samples):
    """The seconds at which speech starts and ends, in turn, but for brief pauses and sounds."""
    session, state = onnxruntime.InferenceSession(silero), np.zeros((2, 1, 128), "float32")
    padded, turns = np.pad(samples, (64, 512))[None], []
    for start in range(0, samples.size, 512):
        feeds = {"input": padded[:, start : start + 576], "state": state, "sr": np.array(RATE)}
        probability, state = session.run(None, feeds)
        if probability < 0.35 if len(turns) % 2 else probability > 0.5:
            resumes = turns and len(turns) % 2 == 0 and start / RATE - turns[-1] < 0.2
            turns = turns[:-1] if resumes else [*turns, start / RATE]
    segments = np.reshape(turns, (-1, 2))
    return segments[np.diff(segments)[:, 0] >= 0.2].ravel()


@needs("espeak-ng")
def test_the_example_finds_and_draws_the_speech(silero, tmp_path):
    samples = recording(tmp_path)
    (tmp_path / "text.wav").write_text("This is no sound.")
    command = sys.executable, ROOT / "examples/browser_vad.py", silero
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            seen = visit(url, tmp_path, tmp_path / "text.wav", tmp_path / "<b>speech.wav")
        finally:
            server.terminate()
    wrong, speech = seen["files"]
    assert wrong["status"].startswith("Cannot read text.wav") and not wrong["segments"]
    turns = turns_by_onnx_runtime(silero, samples)
    assert len(turns) == 4
    shown = [float(x) for x in re.findall(r"\d+\.\d+", " ".join(speech["segments"]))]
    np.testing.assert_allclose(shown, turns, atol=0.006)
    drawn = np.flatnonzero(np.diff(speech["marked"])) / len(speech["marked"]) * samples.size / RATE
    np.testing.assert_allclose(drawn, turns, atol=0.03)


def test_under_200_kb_are_downloaded_besides_the_weights(silero, tmp_path):
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    compiled = roulade.compile(silero, shapes=shapes, target="wasm32", check=False)
    compiled.export(tmp_path / "vad.wasm")
    download = sum((tmp_path / name).stat().st_size for name in ("vad.wasm", "vad.mjs"))
    assert 0 < download - sum(weight.nbytes for weight in compiled.report.weights) < 200e3
