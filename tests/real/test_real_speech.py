"""Piper, a speech synthesiser that draws noise, from Python and from C. Whisper listens to it."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scipy.signal
import transformers
from huggingface_hub import hf_hub_download

import roulade

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ɡˈʊd mˈɔːɹnɪŋ, hˈaʊ ɑːɹ juː tədˈeɪ?"  # noqa: RUF001
SCALES = np.float32([0.667, 1.0, 0.8])  # Of the noise, the durations, and their noise.

SPEAK = r"""
#include <stdio.h>
#include "piper.h"
int main(void) {
  int64_t ids[512], count = (int64_t)fread(ids, 8, 512, stdin), shape[4];
  const float scales[] = {0.667f, 1.0f, 0.8f}, *audio;
  piper_t *piper = piper_create();
  piper_seed(piper, 5);
  if (piper_run(piper, 1, count, ids, &count, scales, &audio, shape))
    return fputs(piper_error(piper), stderr), 1;
  fwrite(audio, 4, (size_t)shape[3], stdout);
  piper_destroy(piper);
}
"""


@pytest.fixture(scope="module")
def voice():
    """The file, the compiled model, and the inputs but for the scales."""
    path, settings = (hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json"))
    numbers = json.loads(Path(settings).read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = np.array([[numbers[x][0] for x in f"^_{'_'.join(PHONEMES)}_$"]])
    return path, roulade.compile(path), {"input": ids, "input_lengths": np.array([ids.size])}


def test_without_noise_it_says_what_onnx_runtime_does(voice):
    path, compiled, feeds = voice
    feeds = feeds | {"scales": np.float32([0, 1, 0])}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(compiled(**feeds), expected, atol=2e-3)


def test_it_speaks_from_c(voice, tmp_path):
    _, compiled, feeds = voice
    compiled.export(tmp_path / "piper.so")
    (tmp_path / "speak.c").write_text(SPEAK)
    subprocess.run(["cc", "speak.c", "./piper.so", "-o", "speak"], cwd=tmp_path, check=True)
    raw = subprocess.check_output("./speak", cwd=tmp_path, input=feeds["input"].tobytes())
    audio = np.frombuffer(raw, np.float32)
    compiled.seed(5)
    np.testing.assert_array_equal(compiled(**feeds, scales=SCALES).ravel(), audio)

    listen = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    heard = listen(scipy.signal.resample_poly(audio, 16000, 22050))["text"].lower()
    assert "good morning" in heard and "how are you today" in heard
