"""Links a WebAssembly library: a module that imports nothing, and two custom sections behind it.

An engine keeps the bytes that it has compiled, so weights in a data segment would be in memory
twice. In a section at the end, the loader can leave them out of what it compiles.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roulade_runtime.binary import Span
from roulade_runtime.files import temporary_folder
from roulade_runtime.library import exporting

from ..errors import UnsupportedError
from .javascript import check_method_names, companions
from .linking import INCLUDES, SOURCES
from .platforms import WASM
from .tools import compiler

_MEMORY_BYTES = 1 << 31  # So that no address is negative, in C's intptr_t or in JavaScript.
_STACK_BYTES = 1 << 20
_ROOM_BYTES = 1 << 26  # That the weights must leave.
_LINKER = (
    "-mexec-model=reactor",
    "-s",
    # zig puts the stack first, so that an overflow traps and does not overwrite data.
    f"-Wl,-z,stack-size={_STACK_BYTES},--max-memory={_MEMORY_BYTES}",
)


def check_for_wasm(description: dict[str, Any]) -> None:
    """Refuses, while compiling, what could not be exported."""
    check_method_names(method["name"] for method in description["methods"])
    if (nbytes := description["weights"]["bytes"]) > _MEMORY_BYTES - _ROOM_BYTES:
        raise UnsupportedError(
            f"the weights take {nbytes:,} bytes, but a wasm32 library has 2 GiB for all that it "
            'holds: try weights="int8"'
        )


def export_wasm(
    code: Mapping[str, bytes], description: dict[str, Any], weights: Span, path: Path
) -> None:
    """`code` is the C and the object files, by name."""
    module = _linked(code)
    text = json.dumps(description, separators=(",", ":")).encode()
    with exporting(path, companions(path, description)) as file:
        file.write(module)
        file.write(_custom_section(b"roulade", len(text)) + text)
        file.write(_custom_section(b"roulade.weights", weights.size))
        file.writelines(weights.chunks())


def _linked(code: Mapping[str, bytes]) -> bytes:
    with temporary_folder() as folder:
        for name, content in code.items():
            (folder / name).write_bytes(content)
        parts = *sorted(code), str(SOURCES / "runtime.c")
        compiler(WASM).run(folder, "-O2", *INCLUDES, *_LINKER, *parts, "-o", "module.wasm")
        return (folder / "module.wasm").read_bytes()


def _custom_section(name: bytes, nbytes: int) -> bytes:
    """What goes in front of its content."""
    named = _leb128(len(name)) + name
    return b"\0" + _leb128(len(named) + nbytes) + named


def _leb128(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([128 + low]) + _leb128(rest) if rest else bytes([low])
