"""Builds the library: kernels, entry code, weights, and the description that a caller reads."""

import json
from pathlib import Path
from typing import Any

from ..codegen import Target, link
from ..errors import UnsupportedError
from ..ir import Expr, Node, Program, Require, Size, Symbol, Value
from ..ir.sizes import stride, substitute, symbols
from ..partition import Kernel, Task
from ..runtime.cache import Builds
from ..runtime.library import FORMAT
from ..schedules import Knobs, Template
from .executors import Blocks, bytecode, native
from .fingerprint import fingerprint
from .memory import Constants
from .standalone import standalone
from .steps import Step, Steps, kernel_name

_MEASURED_BYTES = 64  # The most by which another compile's measurements of a task are longer.


def choose_executor(program: Program, asked: str) -> tuple[str, str]:
    """The executor, and why."""
    node = next((node for node in program.graph.walk() if node.op.defines()), None)
    if node is None:
        return (
            ("vm", "asked for") if asked == "vm" else ("graph", "all sizes follow from the inputs'")
        )
    reason = f"{node.origin or node.op.name} gives a size that depends on data"
    if asked == "graph":
        raise UnsupportedError(f'the graph executor cannot run this model: {reason}. Use "vm".')
    return "vm", reason


def build(
    folder: Path,
    program: Program,
    schedules: dict[Task, tuple[Template, Knobs]],
    target: Target,
    executor: str,
    report: dict[str, Any],
    builds: Builds,
) -> Path:
    """A library that is found in `builds` has the measurements of an earlier report."""
    with (folder / "constants.bin").open("wb") as file:
        steps = Steps(program, schedules, Constants(file), planned=executor == "graph")
    blocks, inputs = Blocks(), program.graph.inputs[: len(program.input_names)]
    outputs = program.graph.outputs[: len(program.output_names)]
    description: dict[str, Any] = {
        "format": FORMAT,
        "architecture": target.architecture,
        "features": list(target.feature_tests),
        "device": target.device,
        "standalone": steps.planned and not target.device,
        "threads": max((knobs.get("threads", 1) for _, knobs in schedules.values()), default=1),
        "sizes": [
            {"name": s.name, "low": s.low, "high": s.high, "typical": n}
            for s, n in program.sizes.items()
        ],
        "inputs": [
            {
                "name": name,
                "dtype": x.dtype,
                "shape": [_extent(n, list(program.sizes)) for n in x.shape],
            }
            for name, x in zip(program.input_names, inputs, strict=True)
        ],
        "outputs": [
            {
                "name": name,
                "dtype": x.dtype,
                "rank": x.rank,
                "shape": [n if isinstance(n, int) else {"text": str(n)} for n in x.shape]
                if steps.planned  # Sizes from data have names that differ between compiles.
                else None,
            }
            for name, x in zip(program.output_names, outputs, strict=True)
        ],
        "state": [{"dtype": x.dtype.name, "shape": x.shape} for x in program.state],
        "signature": program.signature.to_json(),
        "sites": [_site(node) for node in steps.sites],
        "bytecode": None if steps.planned else bytecode(steps.steps, blocks),
        "report": report,
    }
    source = _source(program, steps, blocks, outputs, target)
    if description["standalone"]:
        source += standalone(description, steps, inputs + outputs)
    key = fingerprint(source, folder / "constants.bin", description, schedules.values(), target)
    if builds.fetch(key, folder / "cached.so"):
        return folder / "cached.so"
    room = " " * _MEASURED_BYTES * len(schedules)
    (folder / "description.json").write_text(json.dumps(description) + room)
    kernels = [
        template.build(knobs, kernel_name(task)) for task, (template, knobs) in schedules.items()
    ]
    library = link(folder, kernels, source, target, [Path(__file__).parent / "c"])
    builds.keep(key, library)
    return library


def _extent(extent: Size, sizes: list[Symbol]) -> int | dict[str, Any]:
    if not isinstance(extent, Expr):
        return extent
    (symbol,) = symbols(extent)
    scale, offset = stride(extent, symbol), substitute(extent, {symbol: 0})
    assert isinstance(scale, int), f"an input's extent, {extent}, is not linear"
    return {"size": sizes.index(symbol), "scale": scale, "offset": offset, "text": str(extent)}


def _site(node: Node) -> dict[str, Any]:
    if isinstance(node.op, Kernel):
        return {"origin": node.origin, "kernel": node.op.task.name, "task": node.op.task.key}
    rule = node.op.message if isinstance(node.op, Require) else "a size cannot be negative"
    return {"origin": node.origin, "rule": rule}


def _source(
    program: Program, steps: Steps, blocks: Blocks, outputs: list[Value], target: Target
) -> str:
    needs: list[Step] = [
        f"NEED({slot}, {steps.size(nbytes)});"
        for slot, sizes in enumerate(steps.slots.needs)
        for nbytes in sizes
    ]
    extents = [extent for x in outputs for extent in x.shape]
    measures = "".join(f"n[{k}] = most({steps.size(n)}, 0);\n" for k, n in enumerate(extents))
    table = ", ".join(f"block_{k}" for k in range(len(blocks.functions))) or "NULL"
    functions = {
        "execute": steps.steps if steps.planned else [],
        "measure_slots": needs if steps.planned else [],
        "reset_state": list[Step](steps.resets),
    }
    bodies = {name: native(body, blocks) for name, body in functions.items()}
    counts = {
        "DEVICE": int(bool(target.device)),
        "CONSTANT_BYTES": steps.constants.nbytes,
        "PLANNED": int(steps.planned),
        "GIVEN_SIZES": len(program.sizes),
        "SIZES": len(steps.sizes),
        "INPUTS": len(program.input_names),
        "TENSORS": len(program.input_names) + len(outputs),
        "LOOPS": steps.loops,
        "POINTERS": steps.pointers,
        "SLOTS": len(steps.slots.needs),
        "STATE_BYTES": steps.state_bytes,
    }
    checks = "".join(
        f'if (!({test})) return "{name}";\n' for name, test in target.feature_tests.items()
    )
    parts = [
        *(f"#define {name} {number}" for name, number in counts.items()),
        '#include "context.h"',
        *(prototype(task) for task in steps.schedules),
        *blocks.functions,
        f"static int (*const blocks[])(context *) = {{{table}}};",
        *(
            f"static int {name}(context *f) {{\n{body}return 1;\n}}"
            for name, body in bodies.items()
        ),
        f"static int extents(context *f, int64_t *n) {{\n{measures}return {len(extents)};\n}}",
        f"const char *roulade_missing_feature(void) {{\n{checks}return NULL;\n}}",
        '#include "interface.h"\n',
    ]
    return "\n".join(parts)


def prototype(task: Task) -> str:
    """The C declaration of a task's kernel."""
    pointers = ["char *"] * (len(task.graph.inputs) + len(task.graph.outputs))
    return (
        f"int {kernel_name(task)}({', '.join(pointers + ['int64_t'] * (len(task.symbols) + 1))});"
    )
