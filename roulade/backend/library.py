"""Builds the library: kernels, entry code, weights, and the description that a caller reads."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roulade_runtime.checksum import UNSEALED
from roulade_runtime.description import FORMAT
from roulade_runtime.methods import MAIN

from ..cache import Builds, checksum
from ..codegen import Target, link
from ..ir import Expr, Node, Program, Require, Size, Symbol
from ..ir.sizes import stride, substitute, symbols
from ..linker import Compiled, compiler
from ..linker.compiled import DESCRIPTION, LIBRARY, WEIGHTS, append_code, take_code
from ..partition import Kernel, Task
from ..schedules import Knobs, Template
from .fingerprint import fingerprint
from .host import Constants, HostLibrary, HostProgram, LevelConstants, c_source, kernel_name, lower
from .relax import relax_modules, relax_source
from .standalone import standalone

_MEASURED_BYTES = 64  # The most by which another compile's measurements of a task are longer.


def choose_executor(programs: Program | Mapping[str, Program], asked: str) -> tuple[str, str]:
    """The executor, and why."""
    if asked == "vm":
        return "vm", "asked for"
    methods = methods_of(programs).values()
    if any(x.time for x in methods):
        return "graph", "it is a stream"
    node = next((node for x in methods for node in x.graph.walk() if node.op.defines()), None)
    if node is not None:
        return "graph", f"{node.origin or node.op.name} gives a size that depends on data"
    if any(symbols(*y.shape) for x in methods for y in x.graph.inputs[len(x.input_names) :]):
        return "graph", "the state's sizes change from call to call"
    return "graph", "all sizes follow from the inputs'"


def methods_of(programs: Program | Mapping[str, Program]) -> Mapping[str, Program]:
    return {MAIN: programs} if isinstance(programs, Program) else programs


class Level(NamedTuple):
    """A model as it runs on one target. Only a list of x86-64 levels gives a library several."""

    programs: Mapping[str, Program]
    schedules: dict[Task, tuple[Template, Knobs]]
    target: Target

    @property
    def threads(self) -> int:
        return max((knobs.get("threads", 1) for _, knobs in self.schedules.values()), default=1)


def build(
    folder: Path,
    levels: Sequence[Level],
    executor: str,
    about: dict[str, Any],
    builds: Builds,
) -> Compiled:
    """`levels` come from the best down, and `about` ends the description."""
    targets, (programs, _, target), sites = [x.target for x in levels], levels[0], list[Node]()
    with (weights := folder / WEIGHTS).open("wb") as file:
        constants = LevelConstants(file) if len(levels) > 1 else Constants(file)
        host, *_ = hosts = [lower(x.programs, x.schedules, constants, sites) for x in levels]
    source, bytecode = c_source(hosts, targets, for_vm=executor == "vm")
    description: dict[str, Any] = {
        "format": FORMAT,
        "checksum": UNSEALED,
        "system": target.system,
        "levels": list(map(_level, levels, hosts)) if len(levels) > 1 else [],
        "architecture": target.architecture,
        "features": list(targets[-1].feature_tests),
        "openmp": not compiler(target.platform).is_zig,
        "device": target.device,
        "standalone": not target.device,
        "threads": max(level.threads for level in levels),
        "methods": [_method(name, x, host.methods[name]) for name, x in programs.items()],
        "state": _state(programs, host),
        "sites": [_site(node) for node in sites],
        "weights": {"bytes": weights.stat().st_size, "digest": checksum(weights)},
        "bytecode": bytecode,
        **about,
    }
    for_tvm = executor == "vm" and not target.device and target.system == "linux"
    source += standalone(description, sites) if description["standalone"] else ""
    source += relax_source(description) if for_tvm else ""
    called = [kernel for host in hosts for kernel in host.kernels]
    key = fingerprint(source, description, called, targets)
    room = " " * _MEASURED_BYTES * sum(len(level.schedules) for level in levels)
    (folder / DESCRIPTION).write_text(json.dumps(description) + room)
    if for_tvm:
        (folder / "modules.bin").write_bytes(relax_modules(description))
    if not builds.fetch(key, entry := folder / LIBRARY):
        kernels, *others = (
            [template.build(knobs, kernel_name(template.task, k)) for template, knobs in x.kernels]
            for k, x in enumerate(hosts)
        )
        link(folder, kernels, source, target, list(zip(others, targets[1:], strict=True)))
        append_code(folder, entry)
        builds.keep(key, entry)
    take_code(folder, entry)
    return Compiled(folder, description)


def _level(level: Level, host: HostLibrary) -> dict[str, Any]:
    return {
        "name": level.target.level,
        "features": list(level.target.feature_tests),
        "threads": level.threads,
        "own_sites": [[x.sites.start, x.sites.stop] for x in host.methods.values()],
    }


def _method(name: str, program: Program, host: HostProgram) -> dict[str, Any]:
    sizes, leaders = list(program.sizes), {s: first.size for s, first in program.follows.items()}
    return {
        "name": name,
        "sizes": [
            {
                "name": s.name,
                "low": s.low,
                "high": s.high,
                "typical": n,
                "follows": sizes.index(program.follows[s]) if s in program.follows else None,
            }
            for s, n in program.sizes.items()
        ],
        "inputs": [
            {"name": name, "dtype": x.dtype, "shape": [_extent(n, sizes) for n in x.shape]}
            for name, x in zip(program.input_names, host.inputs, strict=True)
        ],
        "outputs": [
            {
                "name": name,
                "dtype": x.dtype,
                "rank": len(x.shape),
                "shape": None if host.owned[k] else [_in_header(n, leaders) for n in x.shape],
                "writes": program.written.get(k),
            }
            for k, (name, x) in enumerate(zip(program.output_names, host.results, strict=True))
        ],
        "signature": program.signature.to_json(),
        "own_sites": [host.sites.start, host.sites.stop],
    }


def _state(programs: Mapping[str, Program], host: HostLibrary) -> list[dict[str, Any]]:
    phases = {name: held for x in programs.values() for name, held in x.state_phases.items()}
    return [
        {"dtype": x.dtype, "shape": list(x.shape), "name": x.name}
        | ({"phases": phases[x.name]} if x.name in phases else {})
        for x in host.state
    ]


def _extent(extent: Size, sizes: list[Symbol]) -> int | dict[str, Any]:
    if not isinstance(extent, Expr):
        return extent
    (symbol,) = symbols(extent)
    scale, offset = stride(extent, symbol), substitute(extent, {symbol: 0})
    assert isinstance(scale, int), f"an input's extent, {extent}, is not linear"
    return {"size": sizes.index(symbol), "scale": scale, "offset": offset, "text": str(extent)}


def _in_header(extent: Size, leaders: Mapping[Symbol, Size]) -> int | dict[str, Any]:
    """In terms of the sizes that C passes."""
    extent = substitute(extent, leaders)
    return extent if isinstance(extent, int) else {"text": str(extent)}


def _site(node: Node) -> dict[str, Any]:
    if isinstance(node.op, Kernel):
        return {"origin": node.origin, "kernel": node.op.task.name, "task": node.op.task.key}
    rule = node.op.message if isinstance(node.op, Require) else "a size cannot be negative"
    # Sizes from data and loops' indices are numbered, and each compile counts on.
    return {"origin": node.origin, "rule": re.sub(r"(?<=\?)\d+|(?<=trip)@\d+", "", rule)}
