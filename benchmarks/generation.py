"""Generation, untuned: SmolLM2-135M and the Mamba-130M shape against llama.cpp and the memory's
bandwidth, and Whisper-tiny against `transformers`.

Each model's whole loop is one library. A step's time is the difference between a call with steps
and one without. Libraries are kept in `--folder` for as long as Roulade's source stays the same.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import llama_cpp
import platformdirs
import results
import torch
import transcription
import transformers
import xxhash
from engines import THREADS, ratio, side_by_side, write_case

import roulade

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, DEPTH, STEPS = 256, 8, 64  # The steps follow a prompt of DEPTH tokens.
COMPARED = 8  # Tokens, with PyTorch's.


def smollm2(**layers):
    return transformers.LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, **layers)


def mamba(**layers):
    torch.manual_seed(0)
    shape = {"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 24} | layers
    return transformers.MambaForCausalLM(transformers.MambaConfig(**shape))


LANGUAGE_MODELS = {"smollm2": smollm2, "mamba": mamba}


def greedy(model):
    """With no end token, as in llama-bench. Also gives the last logits, to compare."""

    def generate(ids, steps):
        output = model(ids, use_cache=True)
        logits, cache = output.logits[:, -1], output.cache
        for _ in range(steps):
            output = model(logits.argmax(-1, keepdim=True), cache=cache, use_cache=True)
            logits, cache = output.logits[:, -1], output.cache
        return logits

    return generate


def kept(name, options, compile_):
    """The path of a library, which is compiled unless this source of Roulade has done so."""
    files = sorted(Path(roulade.__file__).parent.rglob("*"))
    source = b"".join(x.read_bytes() for x in files if x.suffix in (".py", ".c", ".h"))
    path = options.folder / f"{name}-{THREADS}-{xxhash.xxh64_hexdigest(source)}.so"
    earlier = sorted(options.folder.glob(f"{name}-{THREADS}-*.so"))
    if options.reuse and earlier:
        return earlier[0]
    if not path.exists():
        start = time.perf_counter()
        compile_(weights=options.weights, check=False).export(path)
        print(f"Compiled {name} in {time.perf_counter() - start:.0f} s.")
        for stale in earlier:
            stale.unlink()
            stale.with_suffix(".h").unlink(missing_ok=True)
    return path


def bandwidth(size, folder):
    program, compiler = folder / "bandwidth", os.environ.get("CC", "cc")
    flags = "-O2", "-march=native", "-fopenmp", "-o", program
    subprocess.run([compiler, *flags, HERE / "bandwidth.c"], check=True)
    return float(subprocess.check_output([program, str(size), str(THREADS)]).split()[0])


def seconds(library, ids, steps):
    start = time.perf_counter()
    library(ids, torch.tensor(steps))
    return time.perf_counter() - start


def language_model(name, options):
    model = LANGUAGE_MODELS[name](**{"num_hidden_layers": 1} if options.check else {}).eval()
    generate, label = greedy(model), f"{name}{'-small' * options.check}-{options.weights or 'f32'}"
    ids = torch.randint(1000, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    example, shapes = (ids, torch.tensor(2)), {"ids": {1: torch.export.Dim("T", min=DEPTH)}}
    path = kept(
        label, options, lambda **x: roulade.compile(generate, example, dynamic_shapes=shapes, **x)
    )
    # Smaller weights may pick another token, and all that follows then differs.
    library, call = (
        roulade.load(path),
        (ids[:, :33], torch.tensor(0 if options.weights else COMPARED)),
    )
    want = generate(*call)
    error = float((library(*call) - want).norm() / want.norm())
    assert error < {None: 1e-3, "int4": 0.8}.get(options.weights, 0.2), f"an error of {error:.2g}"
    if not (theirs := options.folder / f"{label}.gguf").exists():
        llama_cpp.write_model(theirs, model.config, options.weights)

    size, rounds = path.stat().st_size, []
    for _ in range(options.rounds):
        seconds(library, ids, 1)
        step = seconds(library, ids[:, :DEPTH], STEPS) - seconds(library, ids[:, :DEPTH], 0)
        ours = {"prompt": seconds(library, ids, 0), "steps": step}
        rounds.append(
            ours
            | {
                "their prompt": llama_cpp.seconds(theirs, THREADS, prompt=PROMPT),
                "their steps": llama_cpp.seconds(theirs, THREADS, steps=STEPS, depth=DEPTH),
                "reading": STEPS * size / bandwidth(size, options.folder),
            }
        )

    def over(a, b):
        return statistics.median(x.get(a, a) / x[b] for x in rounds)

    sizes = f"{size / 1e6:.0f} MB, against {theirs.stat().st_size / 1e6:.0f} MB"
    print(f"{label}: {sizes}; the logits differ from PyTorch's by {error:.1e}")
    for part, tokens in ("prompt", PROMPT), ("steps", STEPS):
        rates = f"{over(tokens, part):.1f} tokens/s, llama.cpp {over(tokens, f'their {part}'):.1f}"
        print(f"  {part}: {rates}: {over(f'their {part}', part):.2f}x")
    print(
        f"  steps: {over('reading', 'steps'):.0%} of {over(STEPS * size / 1e9, 'reading'):.1f} GB/s"
    )


def whisper(name, options):
    audio, label = transcription.speech(), f"{name}-{options.weights or 'f32'}"
    path = kept(label, options, lambda **x: transcription.compiled(audio, **x))
    want, got = transcription.Generate()(audio), roulade.load(path)(audio)
    is_same = torch.equal(got, want)
    assert is_same or options.weights, f"{got} are not {want}"
    engines = {
        "transformers": (want, "eager", "transcription:whisper"),
        "roulade": (got, "roulade", path),
    }
    found = side_by_side(
        {
            key: (write_case(options.folder / f"{key}.npz", [audio], tokens), *engine)
            for key, (tokens, *engine) in engines.items()
        },
        options.rounds,
    )
    times = ", ".join(f"{k} {1e3 * statistics.median(x['times']):.0f} ms" for k, x in found.items())
    tokens = f"{'the same' if is_same else 'other'} {len(got)} tokens"
    print(f"{label}: {tokens}; {times}: {ratio(*found.values()):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = dict.fromkeys(LANGUAGE_MODELS, language_model) | {"whisper": whisper}
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(cases)}")
    parser.add_argument("--weights", choices=[x for x in llama_cpp.TYPES if x])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--folder", type=Path, default=platformdirs.user_cache_path("roulade-benchmarks")
    )
    parser.add_argument("--reuse", action="store_true", help="take libraries of another source too")
    parser.add_argument("--check", action="store_true", help="one layer and one round: no figures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(cases):
        parser.error(f"there is no model {', '.join(unknown)}")
    if options.names != ["whisper"] and not shutil.which("llama-bench"):
        parser.error("llama.cpp's llama-bench is not on PATH")
    options.rounds = 1 if options.check else options.rounds
    options.folder.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    raise SystemExit(results.each(lambda name: cases[name](name, options), options.names or cases))


if __name__ == "__main__":
    main()
