"""Quantised files against ONNX Runtime on the same file, and int4 weights against our float32.

All are untuned. The files are made in `--folder`, once. DTLN is left out unless its files are
there: see published.py. For SmolLM2 against llama.cpp, run `generation.py smollm2 --weights int4`.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs
import results
import segments
import torch
from engines import first_output, open_engine, ratio, side_by_side, write_case
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from workloads import workload

import roulade

RANDOM = np.random.default_rng(0)


def exported(name, folder):
    if not (path := folder / f"{name}.onnx").exists() and not name.startswith("dtln"):
        model, x = workload(name)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model, (x,), path.with_suffix(".partial"), dynamo=False, opset_version=17
            )
        path.with_suffix(".partial").replace(path)
    return path


def feeds_of(path):
    feeds = {}
    for spec in onnx.load(path).graph.input:
        tensor = spec.type.tensor_type
        shape = [n.dim_value or (128 if "sequence" in n.dim_param else 1) for n in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = RANDOM.integers(1000, size=shape) if dtype.kind == "i" else RANDOM.random(shape)
        feeds[spec.name] = drawn.astype(dtype)
    return feeds


def sentence(path):
    feeds = feeds_of(path)
    return feeds | {
        "attention_mask": feeds["input_ids"] * 0 + 1,
        "token_type_ids": feeds["input_ids"] * 0,
    }


def phonemes(path):
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]])
    style = RANDOM.normal(0, 0.1, (1, 256)).astype("f")
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def statically(source, path):
    class Examples(quantization.CalibrationDataReader):
        feeds = iter([feeds_of(source)])

        def get_next(self):
            return next(self.feeds, None)

    # Activations in uint8 are what ONNX Runtime is fastest with on x86.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, path, Examples(), per_channel=True, activation_type=unsigned
    )


def in_four_bits(source, path, level=None):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, accuracy_level=level)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


class Case(NamedTuple):
    source: str  # A repository of Hugging Face, or a workload for `quantize`.
    quantize: Callable | None
    target: float = 1.0
    # Of the norm. A sum that is rounded the other way moves all that follows, by about a step.
    # Where two runs of ONNX Runtime end far apart, the segments between roundings are compared.
    tolerance: float = 0.1
    feeds: Callable = feeds_of
    cuts: tuple[str, ...] | None = None  # Where else than at roundings a segment ends.


CASES = {
    "minilm-int8": Case("Xenova/all-MiniLM-L6-v2", None, 1.0, segments.TOLERANCE, sentence, ()),
    "kokoro-int8": Case(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        None,
        1.0,
        segments.TOLERANCE,
        phonemes,
        segments.KOKORO,
    ),
    "resnet-50-qdq": Case("resnet-50", statically),
    "minilm-int4": Case("minilm", in_four_bits, tolerance=1e-3),
    "minilm-int4-int8": Case("minilm", partial(in_four_bits, level=4)),
    "dtln1-dynamic": Case("dtln1", quantization.quantize_dynamic, 1.3),
    "dtln2-dynamic": Case("dtln2", quantization.quantize_dynamic, 1.3),
    "lstm-1024-dynamic": Case("lstm-1024", quantization.quantize_dynamic),
}


def distance(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def timed(engines, target, rounds):
    theirs, ours = side_by_side(engines, rounds).values()
    return {
        "Theirs": results.milliseconds(statistics.median(theirs["times"])),
        "Ours": results.milliseconds(statistics.median(ours["times"])),
        "Ratio": f"{ratio(theirs, ours):.2f}x",
        "Target": f"{target}x",
    }


def against_onnxruntime(name, scratch, options):
    case, path = CASES[name], options.folder / f"{name}.onnx"
    if case.quantize is None:
        path = Path(hf_hub_download(case.source, "onnx/model_quantized.onnx"))
    elif not path.exists():
        if not (source := exported(case.source, options.folder)).exists():
            print(f"Leaving out {name}: there is no {source}.")
            return None
        case.quantize(source, path.with_suffix(".partial.onnx"))
        path.with_suffix(".partial.onnx").replace(path)
    feeds = case.feeds(path)
    inputs = list(feeds.values())
    compiled = roulade.compile(path, tuple(inputs), check=False)
    compiled.export(library := scratch / "model.so")
    want, got = (
        first_output(open_engine(inputs, "onnxruntime", path)()),
        first_output(compiled(*inputs)),
    )
    if case.cuts is None:
        error = distance(got, want)
    else:
        errors, checked = segments.errors(path, feeds, case.cuts)
        error = max(errors.values())
        # The library that is timed gives fewer tensors, so it may fuse and round otherwise.
        assert 0.5 < got.std() / checked.std() < 2, f"{name} has another level than when checked"
    assert error <= case.tolerance, f"{name} differs from ONNX Runtime by {error:.2g}"
    if options.profile:
        print(f"\n{name}\n{compiled.profile(*inputs)}")
    size = library.stat().st_size / path.stat().st_size
    row = {"Model": name, "Error": f"{error:.1g}", "Size": f"{size:.2f}x"}
    if options.check:
        return row
    engines = {
        "theirs": (write_case(scratch / "theirs.npz", inputs, want), "onnxruntime", path),
        "ours": (write_case(scratch / "ours.npz", inputs, got), "roulade", library),
    }
    return row | timed(engines, case.target, options.rounds)


def against_float32(name, scratch, options):
    (model, x), engines, outputs = workload("lstm-1024"), {}, []
    case = write_case(scratch / "case.npz", [x], model(x))
    for weights in None, "int4":
        compiled = roulade.compile(model, (x,), weights=weights, check=False)
        compiled.export(library := scratch / f"{weights}.so")
        engines[weights] = case, "roulade", library
        outputs.append(first_output(compiled(x)))
    error = distance(*outputs[::-1])
    assert error <= 0.2, f"{name} differs from float32 by {error:.2g}"
    size = engines["int4"][2].stat().st_size / engines[None][2].stat().st_size
    row = {"Model": name, "Error": f"{error:.1g}", "Size": f"{size:.2f}x"}
    return row if options.check else row | timed(engines, 4.0, options.rounds)


def main():
    jobs = dict.fromkeys(CASES, against_onnxruntime) | {"lstm-1024-int4": against_float32}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(jobs)}; by default all")
    default = platformdirs.user_cache_path("roulade-benchmarks")
    parser.add_argument("--folder", type=Path, default=default, help="of the ONNX files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="prints the time of each kernel")
    parser.add_argument("--check", action="store_true", help="only compares outputs and sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(jobs):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)  # ONNX Runtime's tools log each node.
    torch.set_grad_enabled(False)
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []

    def measure(name):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(jobs[name](name, Path(scratch), options))

    failed = results.each(measure, options.names or jobs)
    title = "Milliseconds a call, their time over ours, and the size of our file over theirs."
    results.show(title, [*filter(None, rows)])
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
