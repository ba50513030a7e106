"""Published ONNX models against ONNX Runtime. Needs `huggingface_hub`, pip and a network."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import platformdirs
import pytest
from huggingface_hub import hf_hub_download

import roulade


@pytest.fixture(scope="module")
def silero():
    folder = platformdirs.user_cache_path("roulade-tests", ensure_exists=True)
    if not any(folder.glob("silero_vad-6.2.0-*.whl")):
        command = "-m", "pip", "download", "--no-deps", "--dest", folder, "silero-vad==6.2.0"
        subprocess.run([sys.executable, *command], check=True)
    with zipfile.ZipFile(next(folder.glob("silero_vad-6.2.0-*.whl"))) as wheel:
        return wheel.extract("silero_vad/data/silero_vad.onnx", folder)


def chunks(rate, count=40):
    """Noise, then a vowel-like buzz. Each chunk repeats the end of the one before."""
    step, context = (512, 64) if rate == 16000 else (256, 32)
    time = np.arange(context + count * step) / rate
    phase = 2 * np.pi * (130 * time + 3 * np.sin(2 * np.pi * 2 * time))
    gains = {k: sum(1 / (1 + ((130 * k - f) / 90) ** 2) for f in (700, 1200)) for k in range(1, 25)}
    buzz = sum(gain * np.sin(k * phase) for k, gain in gains.items()) * (time > time[-1] / 2)
    audio = (0.1 * buzz + np.random.default_rng(0).normal(0, 0.005, time.size)).astype(np.float32)
    return [audio[None, k * step : (k + 1) * step + context] for k in range(count)]


def stream(run, rate):
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for chunk in chunks(rate):
        probability, state = run({"input": chunk, "state": state})
        probabilities.append(probability.item())
    return np.array(probabilities), state


def assert_streams_alike(silero, run, rate):
    session = onnxruntime.InferenceSession(silero)
    expected = stream(lambda feeds: session.run(None, feeds | {"sr": np.array(rate)}), rate)
    assert np.ptp(expected[0]) > 0.3
    for result, wanted in zip(stream(run, rate), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_silero_vad_at_a_fixed_rate(silero, executor):
    shapes, constants = {"input": (1, 576), "state": (2, 1, 128)}, {"sr": np.array(16000)}
    compiled = roulade.compile(silero, shapes=shapes, constants=constants, executor=executor)
    assert_streams_alike(silero, lambda feeds: compiled.run(feeds).values(), 16000)


def test_silero_vad_with_no_options(silero):
    compiled = roulade.compile(silero)
    for rate in 16000, 8000:
        assert_streams_alike(silero, lambda f, sr=rate: compiled(**f, sr=np.array(sr)), rate)


def test_minilm_at_several_lengths_from_one_library(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    roulade.compile(path, executor="graph").export(tmp_path / "minilm.so")
    loaded, session = roulade.load(tmp_path / "minilm.so"), onnxruntime.InferenceSession(path)
    for shape in (1, 1), (1, 7), (3, 33), (1, 128), (1, 512):
        ids = np.random.default_rng(shape).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) <= shape[1] // (1 + np.arange(shape[0]))[:, None]).astype(int)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        np.testing.assert_allclose(loaded(**feeds), session.run(None, feeds)[0], atol=2e-4)
    with pytest.raises(roulade.InputError):
        loaded(**feeds | {"input_ids": ids + 30522})


def test_kokoro_whose_length_depends_on_data():
    """The model takes the phase of a spectrum, which in an empty bin is rounding noise alone.

    That noise changes the waveform, so the spectrum is compared, and then both go on from ONNX
    Runtime's phase.
    """
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    feeds = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    spectrum, phase = (f"/decoder/decoder/generator/{n}_output_0" for n in ("STFT", "Where_1"))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (spectrum, phase))
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (reader,) = [node for node in model.graph.node if phase in node.input]
    reader.input[list(reader.input).index(phase)] = "phase"
    declared = onnx.helper.make_tensor_value_info("phase", onnx.TensorProto.FLOAT, (1, 11, "F"))
    model.graph.input.append(declared)
    compiled = roulade.compile(model, kwargs=feeds | {"phase": expected[2]})
    assert compiled.report.executor == "graph"
    for result, wanted in zip(compiled(**feeds, phase=expected[2])[:2], expected, strict=False):
        assert result.shape == wanted.shape
        assert np.linalg.norm(result - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("weights", "tolerance"), [("float16", 2e-3), ("bfloat16", 1e-2), ("int8", 5e-2), ("int4", 0.5)]
)
def test_smaller_weights_on_silero_vad(silero, weights, tolerance):
    options = {
        "shapes": {"input": (1, 576), "state": (2, 1, 128)},
        "constants": {"sr": np.array(16000)},
    }
    runs = (roulade.compile(silero, weights=kind, **options).run for kind in (None, weights))
    exact, small = (stream(lambda feeds, run=run: run(feeds).values(), 16000)[0] for run in runs)
    error = np.abs(small - exact).max()
    print(f"Silero VAD in {weights}: probabilities differ by up to {error:.1e}")
    assert ((small > 0.5) == (exact > 0.5)).sum() >= (38 if weights == "int4" else 40)
    assert 0 < error < tolerance
