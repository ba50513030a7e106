"""Finds and runs a C compiler: the system's own for Linux, and otherwise zig's."""

import os
import platform as host
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..errors import RouladeError
from .platforms import WASM, Platform

_INSTALL = "`pip install 'roulade[cross]'`, or `pip install '.[cross]'` in Roulade's source"


class Compiler(NamedTuple):
    command: tuple[str, ...]  # With the options that all of our C takes.
    is_zig: bool

    @property
    def openmp(self) -> tuple[str, ...]:
        """The options for threads, in what runs on this system. zig has no OpenMP."""
        return ("-pthread",) if self.is_zig else ("-fopenmp",)

    def run(self, folder: Path, *arguments: str) -> None:
        run_tool([*self.command, *arguments], folder)


def compiler(platform: Platform) -> Compiler:
    """For Linux: $CC, or the first of the usual ones that is installed, or else zig."""
    if platform.system != "linux":
        return _zig_cc(platform, zig(f"building for {platform.facts.title}"))
    architecture = platform.architecture
    if architecture == host.machine():
        variable, usual, package, which = "CC", ["cc", "gcc", "clang"], "gcc", ""
    else:
        variable, usual = f"CC_{architecture}", [f"{architecture}-linux-gnu-gcc"]
        package = f"Debian's gcc-{architecture.replace('_', '-')}-linux-gnu"
        which = f" for {architecture}"
    named = shlex.split(os.environ.get(variable, ""))
    # Some systems' gcc assumes a later level, but our C asks the CPU what it has.
    oldest = ["-march=x86-64"] if architecture == "x86_64" else []
    for command in [named] if named else [[name] for name in usual]:
        if shutil.which(command[0]):
            return Compiler((*command, *oldest, "-std=gnu11", "-fPIC"), is_zig=False)
    if not named and (program := _find_zig()):
        return _zig_cc(platform, program)
    tried = f"{variable} is {named[0]!r}" if named else f"tried {', '.join(usual)}"
    raise RouladeError(
        f"no C compiler{which} was found ({tried}). Install {package}, or set {variable} to one "
        f"with OpenMP, or leave {variable} unset and install zig's: {_INSTALL}."
    )


def zig(purpose: str) -> Path:
    """The program of the `ziglang` wheel. `purpose` begins the error that says to install it."""
    if (program := _find_zig()) is None:
        raise RouladeError(f"{purpose} needs zig, from the extra `cross`: {_INSTALL}")
    return program


def run_tool(command: Sequence[str | Path], folder: Path) -> None:
    # zig's cache does not know what `.incbin` reads. A shared one would give stale weights.
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "zig"), "TMPDIR": str(folder)}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise RouladeError(f"cannot run {str(command[0])!r}: {error.strerror}") from error
    if done.returncode:
        raise RouladeError(f"the C compiler {str(command[0])!r} failed:\n{done.stderr[-2000:]}")


def _find_zig() -> Path | None:
    package = find_spec("ziglang")
    program = Path(package.origin).with_name("zig") if package and package.origin else None
    return program if program and program.is_file() else None


def _zig_cc(platform: Platform, program: Path) -> Compiler:
    command = [str(program), "cc", "-target", platform.zig_triple, "-std=gnu11", "-g0"]
    command += ["-fno-PIC", "-msimd128"] if platform == WASM else ["-fPIC"]
    command += ["-mcpu=generic+reserve_x18"] * platform.reserves_x18
    return Compiler(tuple(command), is_zig=True)
