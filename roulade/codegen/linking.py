"""Compiles kernels with TVM's LLVM, and for Linux links them with C code into a shared library."""

import os
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from roulade_runtime.destination import identifier

from ..linker.linking import SOURCES as SOURCES
from ..linker.linking import link_for_linux
from ..linker.symbols import defined_symbols, rename_symbols
from .devices import write_launches
from .scratch import scratch_source
from .target import Target


def link(
    folder: Path,
    kernels: Sequence[Any],
    source: str,
    target: Target,
    lower_levels: Sequence[tuple[Sequence[Any], Target]] = (),
) -> Path:
    """Writes the parts `entry.c` and `kernels.o` in `folder`, where `source` may `.incbin` files.

    Returns the path of the shared library, which is built only for Linux. Another system's is
    linked when it is exported, since it cannot run here and needs its name.
    """
    others = [kernel for own, _ in lower_levels for kernel in own]
    (folder / "entry.c").write_text(source + scratch_source([*kernels, *others]))
    if lower_levels:
        for own, level in (x for x in [(kernels, target), *lower_levels] if x[0]):
            _write_level(folder / f"{level.level}.o", own, level)
    elif target.device:
        write_launches(folder, kernels, target.device, target.tvm.attrs.get("arch"))
    elif kernels:
        write_kernels(folder / "kernels.o", kernels, target)
    if target.system == "linux":
        link_for_linux(folder, target.platform)
    return folder / "library.so"


def _write_level(path: Path, kernels: Sequence[Any], target: Target) -> None:
    """TVM adds weak functions, such as __extendhfsf2, of which all levels would get one level's."""
    write_kernels(path, kernels, target)
    if target.system == "macos":  # They are wrong there, and those of c/builtins.h replace them.
        return
    helpers = (x for x in defined_symbols(path) if not x.startswith(("kernel_", "__TVM")))
    rename_symbols(path, {name: f"{name}_{identifier(target.level)}" for name in helpers})


def write_kernels(path: Path, kernels: Sequence[Any], target: Target) -> None:
    """As an object file."""
    functions = {f.attrs["global_symbol"]: f.with_attr("target", target.tvm) for f in kernels}
    module = tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), target.tvm)
    # LLVM ends the process if a write fails, so it writes to memory, and Python to the disk.
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        # That limit binds a file in memory too. Where the code fits as text, it fits.
        path.write_text(module.inspect_source("s"))
    with os.fdopen(os.memfd_create(path.name), "rb") as memory:
        module.write_to_file(f"/proc/self/fd/{memory.fileno()}", "o")
        path.write_bytes(memory.read())
