"""Small tasks to tune, and ways to make chosen schedules misbehave."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

from graphs import normal, program_of

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.scheduler import Tuning, choose_schedules
from roulade.scheduler.records import Store, cpu_model, new_record
from roulade.scheduler.space import Space
from roulade.schedules import template_for

# The oldest CPU and one thread, so that spaces and defaults are the same on every machine.
TARGET = make_target(
    {"kind": "llvm", "mcpu": "x86-64"} if platform.machine() == "x86_64" else "cpu", 1
)
PATIENCE = 300  # Seconds, for what must happen in the end.

CRASH = "*(volatile int *)0 = 0;"
HANG = "for (volatile int i = 0;; i++) continue;"


def dense(rows=12, k=32, columns=64, typical=20):
    weight = ops.constant(normal(k, columns))
    program = program_of(lambda x: ops.matmul(x, weight), (rows, k), typical=typical)
    (task,) = pipeline.lower(program)
    return template_for(task, TARGET)


def only_task(function, *inputs):
    (task,) = pipeline.lower(program_of(function, *inputs))
    return template_for(task, TARGET)


def choose(*templates, **tuning):
    """Tunes if there are options. Returns a choice for each template, or the only one."""
    tasks = [template.task for template in templates]
    choices = choose_schedules(tasks, TARGET, Tuning(**tuning) if tuning else None, None)
    return choices[tasks[0]] if len(tasks) == 1 else list(choices.values())


def others(template):
    space = Space(template)
    return [space.knobs(point) for point in space.neighbours(space.point(template.default()))[0]]


def save(template, knobs, speedup=2.0, confirmed=True, target=TARGET, cpu=None):
    record = new_record(template, knobs, latency=1 / speedup, speedup=speedup, confirmed=confirmed)
    Store(None, target, cpu or cpu_model()).add(template.task, [record])


def inject(patch, statement):
    """Runs the C code `statement(knobs)` after each call of a candidate's kernel."""
    from roulade.scheduler import candidates  # A test looks at what is imported without it.

    entry = getattr(candidates._entry, "plain", candidates._entry)

    def with_statement(candidate):
        code = statement(candidate.knobs) if candidate.knobs else ""  # The probes have no knobs.
        candidate.hangs = HANG in code
        return f"#include <stdlib.h>\n{entry(candidate).rstrip().removesuffix('}')}{code}\n}}"

    with_statement.plain = entry
    patch(candidates, "_entry", with_statement)


def timed(patch, seconds):
    """Kernels run as ever, but their workers report `seconds(knobs)`, and an idle machine."""
    from roulade.scheduler.workers import Worker

    ask = getattr(Worker.ask, "plain", Worker.ask)

    def answer(worker, command, real):
        verb, slot, *_ = command.split()
        if verb in ("run", "time") and (knobs := worker.slots[int(slot)].knobs):
            return seconds(knobs)
        return 1.0 if verb == "cores" else real

    def scripted(worker, commands, timeout):
        pairs = zip(commands, ask(worker, commands, timeout), strict=True)
        return [answer(worker, *pair) for pair in pairs]

    scripted.plain = ask
    patch(Worker, "ask", scripted)


def slow_default(patch, template):
    default = template.default()
    timed(patch, lambda knobs: 2e-3 if knobs == default else 1e-3)


def record_files():
    return sorted(Path(os.environ["ROULADE_CACHE"]).rglob("*.jsonl"))


def stored():
    return [json.loads(line) for path in record_files() for line in path.read_text().splitlines()]


def script(folder, code):
    """Starts a script with no `__main__` guard, in which this module's names are known."""
    path = folder / "script.py"
    path.write_text(f"import roulade\nroulade.import_tvm()\nfrom tuning_cases import *\n{code}")
    here = Path(__file__).parent
    return subprocess.Popen(
        [sys.executable, path],
        env=os.environ
        | {"PYTHONPATH": f"{here}:{here.parent}:{here.parents[1]}", "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def workers_of(pid):
    """The process ids of the workers that a process has started."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in _read(path).split()]
    return [child for child in children if _read(Path(f"/proc/{child}/comm")) == "worker\n"]


def alive(pid):
    return _read(Path(f"/proc/{pid}/stat")).rpartition(") ")[2][:1] not in ("", "Z")


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return result


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""
