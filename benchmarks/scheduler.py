"""The gradient policy against round-robin, and where a trial's time goes.

Each run starts from an empty cache and spends its whole budget. The gradient policy is also judged
by what it had found in half of round-robin's time. Latencies are of whole models, which take turns
in one process. With --show, the saved results are only printed.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import results
from builds import Lowered
from engines import first_output
from results import milliseconds
from workloads import WORKLOADS, workload

from roulade import Tuning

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


def tune(lowered, policy, seed, seconds, earlier):
    """The choices by the name of the run, the last run's name, and what the rounds took."""
    with tempfile.TemporaryDirectory() as folder:
        tuning = Tuning(seconds=seconds, policy=policy, seed=seed, log_dir=folder, early_stop=False)
        found = lowered.tune(tuning, earlier)
        log, spent = Path(folder, "rounds.jsonl"), Counter()
        for entry in map(json.loads, log.read_text().splitlines() if log.exists() else []):
            spent.update(entry["seconds"], trials=entry["trials"])
    names = [f"{policy}, {time:g} s" for time in (*earlier, seconds)]
    return dict(zip(names, found, strict=True)), names[-1], spent


def compare(name, options):
    model, x = workload(name)
    lowered, expected, x = Lowered(model, x), first_output(model(x)), x.numpy()
    default = lowered.build(lowered.defaults())
    for seed in options.seeds:
        baseline, robin, spent = tune(lowered, "round-robin", seed, options.baseline, [])
        ours, best, more = tune(lowered, "gradient", seed, options.seconds, [options.baseline / 2])
        models = {"default": default} | {k: lowered.build(v) for k, v in (baseline | ours).items()}
        for compiled in models.values():
            np.testing.assert_allclose(first_output(compiled(x)), expected, atol=1e-4, rtol=1e-4)
        times, runs = in_turns(models, x, options.timing), {}
        for run, compiled in models.items():
            runs[run] = {
                "latency": np.median(times[run]),
                "gain": np.median(times["default"] / times[run]),
                "lead": np.median(times[robin] / times[run]),
                "estimate": compiled.report.estimated_latency,
                "trials": sum(task.trials for task in compiled.report.tasks),
            }
        row = {"model": name, "seconds": options.seconds, "seed": seed, "runs": runs}
        row |= {"limit": lowered.limit(), "spent": spent + more}
        row["schedules"] = {task.key: [c.knobs, c.latency] for task, c in ours[best].items()}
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
        own = [seed["runs"][run] | {"limit": seed["limit"]} for seed in seeds]
        row = {"Model": seeds[0]["model"], "Seeds": str(len(seeds)), "Schedules": run}
        row["ms"] = milliseconds(median(x["latency"] for x in own))
        row |= {"vs default": ratio(run, "gain"), "vs round-robin": ratio(run, "lead")}
        row["Of the limit"] = f"{median(x['limit'] / x['latency'] for x in own):.0%}"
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
    add("models", nargs="*", default=["crnn", "resnet-50", "minilm"], help="crnn resnet-50 minilm")
    add("--seconds", type=float, default=180, help="of the gradient policy, for each seed")
    add("--baseline", type=float, default=90, help="the same of round-robin")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--timing", type=float, default=8, help="seconds of measuring for each model and seed")
    add("--results", type=Path, default=results.FOLDER / "scheduler.json")
    add("--show", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.models) - set(WORKLOADS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging.getLogger("roulade").setLevel(logging.WARNING)
    failed = results.each(lambda m: compare(m, options), [] if options.show else options.models)
    summarise(results.load(options.results))
    return failed


if __name__ == "__main__":
    sys.exit(main())
