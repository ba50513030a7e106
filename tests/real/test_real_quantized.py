"""Published int8 files against ONNX Runtime. Needs `huggingface_hub` and a network."""

import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download

import roulade

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = [
    "The river rose overnight, and by morning the lower bridge was closed to traffic.",
    "A compiler turns a graph of operators into loops over memory.",
    "She planted tomatoes along the south wall, where the bricks stay warm until evening.",
    "Is there a train to Lisbon after nine?",
]


@pytest.fixture
def segments(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("segments")


def int8(repository):
    return hf_hub_download(repository, "onnx/model_quantized.onnx")


def sentences():
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))


def phonemes():
    return {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }


def test_minilm_agrees_between_its_roundings(segments):
    errors, _ = segments.errors(int8(MINILM), sentences())
    assert len(errors) == 25 and max(errors.values()) < 2e-6


def test_minilm_is_as_near_to_the_float_model_as_onnx_runtime_is():
    feeds, paths = sentences(), (hf_hub_download(MINILM, "onnx/model.onnx"), int8(MINILM))
    exact, theirs = (onnxruntime.InferenceSession(path).run(None, feeds)[0] for path in paths)
    ours = roulade.compile(paths[1])(**feeds)
    errors = [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (ours, theirs)]
    print(f"Of the float model's norm: {errors[0]:.3f}, and ONNX Runtime {errors[1]:.3f}")
    assert errors[0] < 1.1 * errors[1]


def test_kokoro_agrees_between_its_roundings(segments):
    errors, _ = segments.errors(int8(KOKORO), phonemes(), segments.KOKORO)
    assert len(errors) > 140 and max(errors.values()) < segments.TOLERANCE


def test_kokoro_stores_its_shared_layers_once(tmp_path):
    path = Path(int8(KOKORO))
    roulade.compile(path, kwargs=phonemes()).export(tmp_path / "kokoro.so")
    assert (tmp_path / "kokoro.so").stat().st_size < 1.1 * path.stat().st_size
