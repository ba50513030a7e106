"""Published models against ONNX Runtime, on the same ONNX file, untuned.

Whisper and wav2vec2 are exported from Hugging Face's weights into `--folder`, once. DTLN
(breizhn/DTLN: model_1.onnx as dtln1.onnx, model_2.onnx as dtln2.onnx) and GTCRN
(Xiaobin-Rong/gtcrn: gtcrn_simple.onnx) are left out unless their files are put there.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs
import results
import torch
from engines import open_engine, side_by_side, write_case
from results import milliseconds

import roulade

WHISPER = "openai/whisper-tiny"
TOLERANCE = 2e-3  # Of the error over 1 + |y|.


class Function(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model.eval(), function

    def forward(self, *inputs):
        return self.function(*inputs)


def whisper_encoder():
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(WHISPER).encoder
    model = Function(encoder, lambda mels: encoder(mels).last_hidden_state)
    return model, {"mels": torch.randn(1, 80, 3000)}, {}


def whisper_step():
    """One token. Each layer's caches go in, and those of self-attention come out one longer."""
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    config, inputs = whisper.config, {"token": torch.tensor([[50258]])}
    heads, frames = config.decoder_attention_heads, config.max_source_positions
    for layer in range(config.decoder_layers):
        for name, length in ("past", 20), ("cross", frames):
            for part in "keys", "values":
                shape = 1, heads, length, config.d_model // heads
                inputs[f"{name}_{part}_{layer}"] = torch.randn(shape)

    def step(token, *caches):
        own, cross = DynamicCache(), DynamicCache()
        for layer in range(config.decoder_layers):
            for cache, k in (own, 4 * layer), (cross, 4 * layer + 2):
                cache.update(*caches[k : k + 2], layer)
                cache.layers[layer].keys, cache.layers[layer].values = caches[k : k + 2]
        logits = whisper(
            encoder_outputs=(torch.zeros(1, frames, config.d_model),),  # Only its caches are read.
            decoder_input_ids=token,
            past_key_values=EncoderDecoderCache(own, cross),
        ).logits
        return logits, *(x for layer in own.layers for x in (layer.keys, layer.values))

    return Function(whisper, step), inputs, {n: {2: "past"} for n in inputs if "past" in n}


def wav2vec2():
    from transformers import Wav2Vec2ForCTC

    network = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    model = Function(network, lambda audio: network(audio).logits)
    return model, {"audio": torch.randn(1, 16000)}, {"audio": {1: "samples"}}


class Case(NamedTuple):
    file: str
    target: float  # ONNX Runtime's time over ours.
    export: Callable | None = None  # Gives a module, its inputs by name, and their dynamic axes.
    sizes: tuple[tuple[str, int], ...] = ()  # Any other named dimension is 1.


CASES = {
    "dtln1": Case("dtln1.onnx", 1.2),
    "dtln2": Case("dtln2.onnx", 1.2),
    "gtcrn": Case("gtcrn_simple.onnx", 1.2),
    "whisper-encoder": Case("whisper_encoder.onnx", 1.1, whisper_encoder),
    "whisper-step": Case("whisper_step.onnx", 1.2, whisper_step, (("past", 50),)),
    "whisper-step-long": Case("whisper_step.onnx", 1.2, whisper_step, (("past", 400),)),
    "wav2vec2": Case("wav2vec2.onnx", 1.1, wav2vec2, (("samples", 80000),)),
}


def export(case, path):
    model, inputs, axes = case.export()
    partial, names = path.with_suffix(".partial"), list(inputs)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(model, tuple(inputs.values()), partial, dynamo=False, **options)
    partial.replace(path)


def feeds_of(case, path):
    random, sizes, feeds = np.random.default_rng(0), dict(case.sizes), {}
    for spec in onnx.load(path).graph.input:
        tensor = spec.type.tensor_type
        shape = [n.dim_value or sizes.get(n.dim_param, 1) for n in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = random.integers(1000, size=shape) if dtype.kind == "i" else random.random(shape)
        feeds[spec.name] = drawn.astype(dtype)
    return feeds


def measure(name, options):
    case = CASES[name]
    path = options.folder / case.file
    if not path.exists():
        if not case.export:
            print(f"Leaving out {name}: there is no {path}.")
            return None
        export(case, path)
    inputs = list(feeds_of(case, path).values())
    compiled = roulade.compile(path, tuple(inputs), cache_dir=options.cache_dir, check=False)
    expected, outputs = open_engine(inputs, "onnxruntime", path)(), compiled(*inputs)
    pairs = zip(outputs if len(expected) > 1 else [outputs], expected, strict=True)
    error = np.max([(np.abs(got - want) / (1 + np.abs(want))).max() for got, want in pairs])
    if not error <= TOLERANCE:
        raise AssertionError(f"{name} differs from ONNX Runtime by {error:.2g}")
    row = {"Model": name, "Kernels": str(len(compiled.report.kernels)), "Error": f"{error:.1g}"}
    if options.profile:
        print(f"\n{name}\n{compiled.profile(*inputs)}")
    if options.check:
        return row
    with tempfile.TemporaryDirectory() as folder:
        saved, library = write_case(Path(folder, "case.npz"), inputs, expected), f"{folder}/m.so"
        compiled.export(library)
        engines = {"theirs": (saved, "onnxruntime", path), "ours": (saved, "roulade", library)}
        found = side_by_side(engines, options.rounds)
    theirs, ours = (np.array(found[engine]["times"]) for engine in engines)
    return row | {
        "ONNX Runtime": milliseconds(statistics.median(theirs)),
        "Roulade": milliseconds(statistics.median(ours)),
        "Ratio": f"{statistics.median(theirs / ours):.2f}x",
        "Target": f"{case.target}x",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    default = platformdirs.user_cache_path("roulade-benchmarks")
    parser.add_argument("--folder", type=Path, default=default, help="of the ONNX files")
    parser.add_argument("--cache-dir", help="of Roulade's builds and records")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="prints the time of each task")
    parser.add_argument("--check", action="store_true", help="only compares the outputs")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CASES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    failed = results.each(lambda name: rows.append(measure(name, options)), options.models or CASES)
    timed = "" if options.check else " Milliseconds a call, and ONNX Runtime's time over ours."
    results.show(f"The largest error over 1 + |y|.{timed}", [*filter(None, rows)])
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
