"""The gradient policy against round-robin, and where a trial's time goes.

    python benchmarks/scheduler.py [crnn resnet-50 minilm] [--seconds 180] [--seeds 3]

Each run starts from an empty cache. The gradient policy runs twice: with round-robin's budget, and
with half of it. Latencies are of whole models, measured in turns; figures are medians over seeds.
The last two models need `transformers`. Weights are random, so nothing is downloaded.
"""

import argparse
import json
import logging
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import torch
from torch import nn

import roulade
from roulade.runtime.report import duration, table

RUNS = [("round-robin", 1.0), ("gradient", 0.5), ("gradient", 1.0)]  # With their share of the time.
ACTIVITIES = ["proposing", "building", "running", "training"]


class Crnn(nn.Module):
    """A text recogniser: convolutions over a line's image, then a bidirectional LSTM along it."""

    def __init__(self):
        super().__init__()
        stages = [(1, 64, (2, 2)), (64, 128, (2, 2)), (128, 256, (2, 1)), (256, 256, (4, 1))]
        self.features = nn.Sequential()
        for before, after, window in stages:
            convolution = nn.Conv2d(before, after, 3, padding=1)
            self.features.extend([convolution, nn.ReLU(), nn.MaxPool2d(window)])
        self.context, self.letters = nn.LSTM(256, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, image):
        columns = self.features(image).squeeze(2).permute(2, 0, 1)
        return self.letters(self.context(columns)[0])


class HiddenState(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


def resnet():
    from transformers import ResNetConfig, ResNetModel

    return HiddenState(ResNetModel(ResNetConfig())), torch.randn(1, 3, 224, 224)


def minilm():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return HiddenState(BertModel(BertConfig(**sizes))), torch.randint(30000, (1, 128))


MODELS = {
    "crnn": lambda: (Crnn(), torch.randn(1, 1, 32, 256)),
    "resnet-50": resnet,
    "minilm": minilm,
}


def tuned(model, x, **options):
    """The compiled model, and the log of its rounds."""
    with tempfile.TemporaryDirectory() as folder:
        tuning = roulade.Tuning(log_dir=folder, early_stop=False, **options) if options else None
        compiled = roulade.compile(model, (x,), tune=tuning, cache_dir=folder)
        log = Path(folder, "rounds.jsonl")
        lines = log.read_text().splitlines() if log.exists() else []
    torch.testing.assert_close(compiled(x), model(x), atol=1e-3, rtol=1e-3)
    return compiled, [json.loads(line) for line in lines]


def in_turns(models, x, turns=15, calls=3):
    samples = defaultdict(list)
    for _ in range(turns):
        for name, model in models.items():
            model(x)  # Brings its weights back into the cache, as far as they fit.
            start = time.perf_counter()
            for _ in range(calls):
                model(x)
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: median(times) for name, times in samples.items()}


def compare(name, seconds, seeds):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    model.eval().requires_grad_(False)
    default, results, spent = tuned(model, x)[0], defaultdict(list), Counter()
    for seed in range(seeds):
        models, trials = {"default": default}, {"default": 0}
        for policy, share in RUNS:
            run = f"{policy}, {seconds * share:g} s"
            models[run], rounds = tuned(model, x, seconds=seconds * share, policy=policy, seed=seed)
            trials[run] = sum(entry["trials"] for entry in rounds)
            for entry in rounds:
                spent.update(entry["seconds"], trials=entry["trials"])
        latencies = in_turns(models, x)
        for run, latency in latencies.items():
            estimate = (models[run].report.estimated_latency or float("nan")) / latency
            results[run].append((latency, latencies["default"] / latency, estimate, trials[run]))

    medians = {run: map(median, zip(*rows, strict=True)) for run, rows in results.items()}
    rows = [
        (run, duration(latency), f"{gain:.3f}", f"{estimate:.2f}", f"{trials:g}")
        for run, (latency, gain, estimate, trials) in medians.items()
    ]
    print(table((name, "Measured", "Gain", "Estimated/measured", "Trials"), rows))
    shares = (f"{what} {spent[what] / max(1, spent['trials']):.2f} s" for what in ACTIVITIES)
    print(f"A trial: {', '.join(shares)}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS))
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)
    for name in options.models or MODELS:
        compare(name, options.seconds, options.seeds)


if __name__ == "__main__":
    main()
