"""Links the parts in a folder: its object files and its C files, which may `.incbin` the others."""

import shutil
from collections.abc import Collection
from functools import cache
from pathlib import Path

from roulade_runtime.destination import Destination
from roulade_runtime.elf import NAME_LIMIT
from roulade_runtime.files import temporary_folder
from roulade_runtime.library import FUNCTIONS

from .platforms import Platform
from .symbols import defined_symbols, hide_symbols, rename_symbols
from .tools import Compiler, compiler, run_tool, zig

SOURCES = Path(__file__).parents[1] / "codegen" / "c"
# What C has for NAME in NAME_run. It is as long as any name, so that one can be written over it.
PLACEHOLDER = "roulade_".ljust(NAME_LIMIT, "x")
IMPORT_LIBRARY = "imports.lib"

INCLUDES = f"-I{SOURCES}", f"-I{Path(__file__).parents[1] / 'backend' / 'c'}"
_VISIBLE = "roulade_*; __tvm_ffi_roulade_*; __tvm_ffi__library_*"  # Ours, and for TVM's loader.
_FOR_PYTHON = {f"roulade_{name}" for name in (*FUNCTIONS, "level")}
_SHARED = "-shared", "-O2", "-s"  # Without -O, zig builds and links its sanitizer.
# Otherwise some systems' gcc calls functions that only glibc or libgcc has.
_ANY_LIBC = "-U_FORTIFY_SOURCE", "-fno-stack-protector"


def link_for_linux(folder: Path, platform: Platform) -> Path:
    """Builds `library.so`, which has no name yet.

    Only its symbols that begin with `roulade_` are visible, and two libraries never share them.
    """
    cc, parts = compiler(platform), _files(folder, "*.[co]")
    (folder / "runtime.obj").write_bytes(_runtime(cc, cc.openmp))
    (folder / "visible").write_text(f"{{ global: {_VISIBLE}; local: *; }};")
    linker = "-Wl,--version-script=visible,-Bsymbolic,--no-undefined,--strip-debug,-z,noexecstack"
    hashing = "-Wl,--hash-style=sysv"  # The table that roulade_runtime/elf.py rewrites.
    files = *parts, "runtime.obj", "-lm", "-ldl", "-olibrary.so"
    cc.run(folder, *cc.openmp, "-O1", "-shared", *INCLUDES, linker, hashing, *files)
    return folder / "library.so"


def link_archive(folder: Path, platform: Platform, to: Destination) -> Path:
    """Every symbol begins with NAME, so that any number of models link into one program."""
    objects = _objects(folder, platform)
    own = set().union(*(defined_symbols(folder / x) for x in objects))
    public = _public(own, to.name)
    for file in objects:
        hide_symbols(folder / file, own - public.keys())
        rename_symbols(folder / file, {x: f"{to.name}__{x}" for x in own} | public)
    if not compiler(platform).is_zig and shutil.which("ar"):
        command = ["ar"]
    else:
        layout = {"windows": "coff", "macos": "darwin", "ios": "darwin"}.get(platform.system, "gnu")
        command = [str(zig("without binutils' ar, a static library")), "ar", f"--format={layout}"]
    run_tool([*command, "rcsD", "library.a", *objects], folder)
    return folder / "library.a"


def link_dll(folder: Path, platform: Platform, to: Destination) -> Path:
    """It writes IMPORT_LIBRARY too, which holds the name of the DLL's file."""
    objects, exports = _exporting(folder, platform, to.name)
    (folder / "exports.def").write_text("\n".join(["EXPORTS", *exports]))
    # A DLL holds the name that it is linked under, which MinGW takes if given no import library.
    dll = folder / "dll" / (to.path.name if to.path.suffix == ".dll" else "library.dll")
    dll.parent.mkdir()
    compiler(platform).run(folder, *_SHARED, *objects, "exports.def", "-o", str(dll))
    machine = {"x86_64": "i386:x86-64", "aarch64": "arm64"}[platform.architecture]
    options = "-m", machine, "-d", "exports.def", f"-D{to.path.name}", "-l", IMPORT_LIBRARY
    run_tool([zig("a DLL"), "dlltool", *options], folder)
    return dll


def link_dylib(folder: Path, platform: Platform, to: Destination) -> Path:
    objects, _ = _exporting(folder, platform, to.name)
    options = "-install_name", f"@rpath/{to.path.name}"
    compiler(platform).run(folder, *_SHARED, *options, *objects, "-o", "library.dylib")
    return folder / "library.dylib"


def _exporting(folder: Path, platform: Platform, name: str) -> tuple[list[str], list[str]]:
    """The object files, and the symbols that a shared library of them exports."""
    objects = _objects(folder, platform)
    own = set().union(*(defined_symbols(folder / x) for x in objects))
    exported = _public(own, name) | {x: x for x in own & _FOR_PYTHON}
    for file in objects:
        hide_symbols(folder / file, own - exported.keys())
        rename_symbols(folder / file, exported)
    return objects, sorted(exported.values())


def _objects(folder: Path, platform: Platform) -> list[str]:
    """Compiles the C files, with the system's own threads."""
    cc = compiler(platform)
    options: tuple[str, ...] = _ANY_LIBC
    if platform.architecture == "aarch64":  # zig would keep the plain option from clang.
        options += ("-Xarch_host",) * cc.is_zig + ("-mno-outline-atomics",)
    for source in _files(folder, "*.c"):
        cc.run(folder, *options, "-O1", *INCLUDES, "-c", source, "-o", f"{source[:-2]}.o")
    (folder / "runtime.o").write_bytes(_runtime(cc, options))
    return _files(folder, "*.o")


def _public(symbols: Collection[str], name: str) -> dict[str, str]:
    """The functions of the header. In C, a name such as `copy` would clash with our own."""
    return {x: name + x.removeprefix(PLACEHOLDER) for x in symbols if x.startswith(PLACEHOLDER)}


def _files(folder: Path, pattern: str) -> list[str]:
    return sorted(path.name for path in folder.glob(pattern))


@cache
def _runtime(cc: Compiler, options: tuple[str, ...]) -> bytes:
    with temporary_folder() as folder:
        cc.run(folder, *options, "-O2", "-c", str(SOURCES / "runtime.c"), "-o", "runtime.o")
        return (folder / "runtime.o").read_bytes()
