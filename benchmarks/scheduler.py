"""The gradient policy against round-robin, and where a trial's time goes.

Each run starts with no records and spends its whole budget. The gradient policy gets half of
round-robin's time. Latencies are of whole models, which take turns in one process. With --show, the
saved results are only printed.
"""

import argparse
import json
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import results
from results import milliseconds
from workloads import WORKLOADS, workload

import roulade
from roulade.checking.inputs import typical

MODELS = ["mobilenet-v2", "resnet-50"]
ACTIVITIES = ["proposing", "building", "running", "training"]


def in_turns(models, x, seconds):
    """For each model, the time of a call in each turn."""
    samples, names, end = defaultdict(list), list(models), time.perf_counter() + seconds
    while len(samples[names[0]]) < 11 or time.perf_counter() < end:
        names.reverse()
        for name in names:
            models[name](x)  # Brings its weights back into the cache, as far as they fit.
            start = time.perf_counter()
            models[name](x)
            samples[name].append(time.perf_counter() - start)
    return {name: np.array(times) for name, times in samples.items()}


def tune(compile_, cache, tuning):
    """The model tuned from no records, and what the rounds took. Only builds stay in the cache."""
    shutil.rmtree(cache / "records", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_(tune=replace(tuning, log_dir=folder))
        log, spent = Path(folder, "rounds.jsonl"), Counter()
        for entry in map(json.loads, log.read_text().splitlines() if log.exists() else []):
            spent.update(entry["seconds"], trials=entry["trials"])
    return compiled, spent


def compare(name, cache, options):
    model, *args = workload(name) if name in WORKLOADS else [name]
    compile_ = partial(roulade.compile, model, args or None, cache_dir=cache, check=False)
    default, name = compile_(), Path(name).stem
    feeds = typical(default.description, None)
    budgets = {"round-robin": options.seconds, "gradient": options.seconds / 2}
    for seed in options.seeds:
        models, spent = {"default": default}, Counter()
        for policy, seconds in budgets.items():
            tuning = roulade.Tuning(seconds=seconds, policy=policy, seed=seed, early_stop=False)
            models[f"{policy}, {seconds:g} s"], more = tune(compile_, cache, tuning)
            spent += more
        for compiled in models.values():
            pairs = zip(compiled.run(feeds).values(), default.run(feeds).values(), strict=True)
            for got, expected in pairs:
                np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)
        times, runs = in_turns({k: x.run for k, x in models.items()}, feeds, options.timing), {}
        for run, compiled in models.items():
            runs[run] = {
                "latency": np.median(times[run]),
                "gain": np.median(times["default"] / times[run]),
                "lead": np.median(times[f"round-robin, {options.seconds:g} s"] / times[run]),
                "estimate": compiled.report.estimated_latency,
                "trials": sum(task.trials for task in compiled.report.tasks),
            }
        row = {"model": name, "tasks": len(default.report.tasks), "seconds": options.seconds}
        row |= {"seed": seed, "runs": runs, "spent": spent}
        results.save(options.results, f"{name}, {options.seconds:g} s, seed {seed}", row)
        results.show(f"Seed {seed}", latencies([row]))


def latencies(seeds):
    def ratio(run, key):
        values = [seed["runs"][run][key] for seed in seeds]
        return f"{median(values):.3f}" + f" ({min(values):.2f}-{max(values):.2f})" * bool(seeds[1:])

    rows = []
    for run in seeds[0]["runs"]:
        if not all(run in seed["runs"] for seed in seeds):
            continue
        own = [seed["runs"][run] for seed in seeds]
        row = {"Model": seeds[0]["model"], "Tasks": str(seeds[0]["tasks"])}
        row |= {"Seeds": str(len(seeds)), "Schedules": run}
        row["ms"] = milliseconds(median(x["latency"] for x in own))
        row |= {"vs default": ratio(run, "gain"), "vs round-robin": ratio(run, "lead")}
        if all(x["estimate"] for x in own):
            row["Estimate/measured"] = f"{median(x['estimate'] / x['latency'] for x in own):.2f}"
        if trials := median(x["trials"] for x in own):
            row["Trials"] = f"{trials:g}"
        rows.append(row)
    return rows


def trial(seeds):
    spent = sum((Counter(seed["spent"]) for seed in seeds), Counter())
    spent["all but running"] = sum(spent[what] for what in ACTIVITIES) - spent["running"]
    parts, trials = [*ACTIVITIES, "all but running"], max(1, spent["trials"])
    cells = {what.capitalize(): f"{spent[what] / trials:.2f}" for what in parts}
    return {"Model": seeds[0]["model"], "Trials": str(spent["trials"])} | cells


def summarise(rows):
    groups = defaultdict(list)
    for row in rows.values():
        groups[row["model"], row["seconds"]].append(row)
    title = "Medians over the seeds, with their range. A ratio is the other's time over this one's."
    results.show(title, [row for seeds in groups.values() for row in latencies(seeds)])
    results.show("Seconds a trial.", [trial(seeds) for seeds in groups.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help=f"ONNX files, or of {' '.join(WORKLOADS)}")
    add("--seconds", type=float, default=60, help="of round-robin, for each seed")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--timing", type=float, default=3, help="seconds of measuring for each model and seed")
    add("--results", type=Path, default=results.FOLDER / "scheduler.json")
    add("--show", action="store_true")
    options = parser.parse_args()
    if unknown := {x for x in options.models if x not in WORKLOADS and not Path(x).is_file()}:
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)

    def measure(name):
        with tempfile.TemporaryDirectory() as cache:
            compare(name, Path(cache), options)

    failed = results.each(measure, [] if options.show else options.models)
    summarise(results.load(options.results))
    return failed


if __name__ == "__main__":
    sys.exit(main())
