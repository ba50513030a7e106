"""Each level of one library for several x86-64 levels, against a build for that level alone.

Only the levels that this machine has are run. Loading includes the repacking of the weights.
"""

import argparse
import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import results
from engines import ratio, side_by_side, write_case
from workloads import WORKLOADS, workload

import roulade
from roulade.codegen import make_target

NAMES = ["lstm-64", "gru-256", "bilstm-256", "lstm-512", "lstm-1024", "resnet-50", "minilm"]
LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


def load_seconds(library, level):
    """Of a copy, since a process chooses once for each file."""
    copy = shutil.copy(library, library.with_name(f"copy-{level}.so"))
    with patch.dict(os.environ, ROULADE_MAX_LEVEL=level):
        start, model = time.perf_counter(), roulade.load(copy)
    assert model.report.level == level
    return time.perf_counter() - start


def compare(folder, name, levels, weights, rounds):
    """A row for each level. With no `rounds`, results are checked and nothing is timed."""
    model, x = workload(name)
    case, whole = write_case(folder / "case.npz", (x,), model(x)), folder / "all.so"
    options = {"weights": weights, "check": False, "cache_dir": folder}
    roulade.compile(model, (x,), target=levels, **options).export(whole)
    for level in (level for level in levels if not make_target(level).lacking):
        roulade.compile(model, (x,), target=level, **options).export(alone := folder / "alone.so")
        found = side_by_side({"alone": (case, level, alone), "all": (case, level, whole)}, rounds)
        errors = [found[label]["error"] for label in ("alone", "all")]
        assert errors[1] <= 2 * errors[0] + 1e-5 and (weights or errors[0] <= 1e-3), errors
        sizes = {"File alone": alone.stat().st_size, "File of all": whole.stat().st_size}
        row = {"Workload": name, "Level": level} | {k: f"{n / 1e6:.2f}" for k, n in sizes.items()}
        if rounds:
            times = {label: statistics.median(engine["times"]) for label, engine in found.items()}
            times["load"] = load_seconds(whole, level)
            row |= {label.capitalize(): results.milliseconds(t) for label, t in times.items()}
            row["All over alone"] = f"{ratio(found['all'], found['alone']):.2f}x"
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(WORKLOADS))
    parser.add_argument("--levels", nargs="+", default=LEVELS)
    parser.add_argument("--weights", choices=("float16", "int8", "int4"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--check", action="store_true", help="check results, and time nothing")
    options, rows = parser.parse_args(), []
    logging.getLogger("roulade").setLevel(logging.WARNING)
    rounds = 0 if options.check else options.rounds

    def measure(name):
        with tempfile.TemporaryDirectory() as folder:
            rows.extend(compare(Path(folder), name, options.levels, options.weights, rounds))

    failed = results.each(measure, options.names or (NAMES[:1] if options.check else NAMES))
    results.show("Megabytes and milliseconds", rows)
    sys.exit(failed)


if __name__ == "__main__":
    main()
