"""Compiles kernels with TVM's LLVM, and links them with C code into a shared library."""

import os
import platform
import resource
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from roulade_runtime.files import temporary_folder

from ..errors import RouladeError
from .devices import write_launches
from .target import Target

SOURCES = Path(__file__).parent / "c"
_VISIBLE = "roulade_*; __tvm_ffi_roulade_*; __tvm_ffi__library_bin"  # Ours, and for TVM's loader.


def link(
    folder: Path, kernels: Sequence[Any], source: str, target: Target, headers: Sequence[Path] = ()
) -> Path:
    """Builds `library.so` in `folder`, where `source` may `.incbin` files.

    The source may include `runtime.h`, and what is in the folders `headers`. Only its symbols
    that begin with `roulade_` are visible, and two libraries never share them.
    """
    command = tuple(compiler(target))
    (folder / "runtime.o").write_bytes(_runtime(command))
    (folder / "entry.c").write_text(source)
    (folder / "visible").write_text(f"{{ global: {_VISIBLE}; local: *; }};")
    objects = ["runtime.o"]
    if target.device:
        objects.append(write_launches(folder, kernels, target.device, target.tvm.attrs.get("arch")))
    elif kernels:
        functions = {f.attrs["global_symbol"]: f.with_attr("target", target.tvm) for f in kernels}
        module = tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), target.tvm)
        _write_object(module, folder / "kernels.o")
        objects.append("kernels.o")
    includes = [f"-I{path}" for path in (SOURCES, *headers)]
    linker = "-Wl,--version-script=visible,-Bsymbolic,--no-undefined,--strip-debug,-z,noexecstack"
    hashing = "-Wl,--hash-style=sysv"  # The table that roulade_runtime/elf.py rewrites.
    files = "entry.c", *objects, "-lm", "-ldl", "-olibrary.so"
    _compile(command, folder, "-O1", "-shared", *includes, linker, hashing, *files)
    return folder / "library.so"


def _write_object(module: Any, path: Path) -> None:
    """LLVM ends the process if a write fails, so it writes to memory, and Python to the disk."""
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        # That limit binds a file in memory too. Where the code fits as text, it fits.
        path.write_text(module.inspect_source("s"))
    with os.fdopen(os.memfd_create(path.name), "rb") as memory:
        module.write_to_file(f"/proc/self/fd/{memory.fileno()}", "o")
        path.write_bytes(memory.read())


def compiler(target: Target | None = None) -> list[str]:
    """The C compiler's command: $CC, or the first of the usual ones that is installed."""
    if target is not None and target.architecture != platform.machine():
        return _cross_compiler(target.architecture)
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    tried = f"CC is {named[0]!r}" if named else "tried cc, gcc and clang"
    raise RouladeError(
        f"no C compiler was found ({tried}). Roulade needs one, with OpenMP, to link a library: "
        "install gcc, or set CC."
    )


def _cross_compiler(architecture: str) -> list[str]:
    variable, usual = f"CC_{architecture}", f"{architecture}-linux-gnu-gcc"
    command = shlex.split(os.environ.get(variable, "")) or [usual]
    if not shutil.which(command[0]):
        raise RouladeError(
            f"no C compiler for {architecture} was found (tried {command[0]!r}): install one, such "
            f"as Debian's gcc-{architecture.replace('_', '-')}-linux-gnu, or set {variable}."
        )
    return command


@cache
def _runtime(command: tuple[str, ...]) -> bytes:
    with temporary_folder() as folder:
        _compile(command, folder, "-O2", "-c", str(SOURCES / "runtime.c"))
        return (folder / "runtime.o").read_bytes()


def _compile(command: Sequence[str], folder: Path, *arguments: str) -> None:
    command = [*command, "-std=gnu11", "-fPIC", "-fopenmp", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RouladeError(f"the C compiler {command[0]!r} failed:\n{done.stderr[-2000:]}")
