"""Finds the speech in a recording with Silero VAD, 32 ms at a time.

    pip download --no-deps silero-vad==6.2.0
    unzip -j silero_vad-6.2.0-*.whl '*/silero_vad.onnx'
    python examples/streaming_vad.py silero_vad.onnx recording.wav

The recording must be mono, with 16 bits at 16 kHz. With `--export vad.so` in its place, this
writes the library that streaming_vad.c uses.
"""

import argparse
import wave
from collections.abc import Iterable, Iterator

import numpy as np

import roulade

RATE = 16000
CHUNK = 512  # The new samples of each call.
CONTEXT = 64  # The samples before them, which the model sees again.
# Speech starts above the first probability, and ends below the second.
START, END = 0.5, 0.35


def chunks(path: str) -> Iterator[np.ndarray]:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} must be mono, with 16 bits at {RATE} Hz")
        while data := file.readframes(CHUNK):
            samples = np.frombuffer(data, "<i2").astype(np.float32) / 32768
            yield np.pad(samples, (0, CHUNK - samples.size))


def detector(model: str) -> roulade.Model:
    # With the rate and the shapes fixed, all of the model's branches are settled while compiling.
    return roulade.compile(
        model,
        shapes={"input": (1, CONTEXT + CHUNK), "state": (2, 1, 128)},
        constants={"sr": RATE},
    )


def probabilities(model: str, audio: Iterable[np.ndarray]) -> Iterator[float]:
    detect = detector(model)
    window, state = np.zeros(CONTEXT, np.float32), np.zeros((2, 1, 128), np.float32)
    for chunk in audio:
        window = np.concatenate([window[-CONTEXT:], chunk])
        probability, state = detect(window[None], state)
        yield probability.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("recording", nargs="?")
    job.add_argument("--export", metavar="LIBRARY")
    options = parser.parse_args()
    if options.export:
        detector(options.model).export(options.export)
        return
    speaking = False
    for k, probability in enumerate(probabilities(options.model, chunks(options.recording))):
        if probability < END if speaking else probability > START:
            speaking = not speaking
            print(f"{k * CHUNK / RATE:7.2f} s  speech {'starts' if speaking else 'ends'}")


if __name__ == "__main__":
    main()
