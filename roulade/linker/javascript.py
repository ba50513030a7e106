"""The ES module that loads a WebAssembly library, and its type declarations."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from roulade_runtime.header import functions, shape_text
from roulade_runtime.methods import FLUSH
from roulade_runtime.phases import names_of

from ..errors import InputError

_SOURCES = Path(__file__).parent / "js"
_TAKEN = {
    "dispose": "a model in JavaScript already has",
    "then": "would make `await` take the model for a promise",
}
_ARRAYS = {
    "bool": "Uint8Array",
    "float16": "Uint16Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}


def check_method_names(names: Iterable[str]) -> None:
    for name in _TAKEN.keys() & names:
        raise InputError(
            f"for wasm32 a method cannot be named {name!r}, which {_TAKEN[name]}: give it another "
            f"name, with Method(..., model=model.{name})"
        )


def companions(library: Path, description: dict[str, Any]) -> dict[Path, bytes]:
    """The files that go beside a library."""
    stem = library.name.removesuffix(".wasm") or library.name
    address = json.dumps(f"./{quote(library.name, errors='surrogateescape')}")
    loader = _filled("loader.mjs", FILE=address, FORMAT=description["format"])
    methods, state = description["methods"], description["state"]
    declarations = _filled(
        "declarations.d.mts",
        METHODS="".join(_method(verb, methods[k]) for verb, k in functions(description)),
        STATES=_fields((state[k] for k in names_of(state).values()), "  "),
    )
    return {library.parent / f"{stem}.mjs": loader, library.parent / f"{stem}.d.mts": declarations}


def _filled(source: str, **values: Any) -> bytes:
    """JavaScript's own `${...}` stay as they are."""
    return Template((_SOURCES / source).read_text()).safe_substitute(values).encode()


def _method(verb: str, method: Mapping[str, Any]) -> str:
    inputs, outputs = (_fields(method[side], "    ") for side in ("inputs", "outputs"))
    feeds = f"feeds: {{\n{inputs}  }}" if inputs else ""
    note = "  /** Ends the stream: gives the results that are still held back, and resets. */\n"
    return f'{note * (verb == FLUSH)}  "{verb}"({feeds}): {{\n{outputs}  }};\n'


def _fields(specs: Iterable[Mapping[str, Any]], indent: str) -> str:
    lines: list[str] = []
    for spec in specs:
        array = _ARRAYS.get(spec["dtype"], f"{spec['dtype'].capitalize()}Array")
        lines += f"/** {_comment(spec)} */", f"{json.dumps(spec['name'])}: Tensor<{array}>;"
    return "".join(f"{indent}{line}\n" for line in lines)


def _comment(spec: Mapping[str, Any]) -> str:
    extents = [None] * spec["rank"] if spec["shape"] is None else spec["shape"]
    shape = shape_text({"shape": [{"text": "?"} if n is None else n for n in extents]})
    written = "; it is the input that the call overwrites" * (spec.get("writes") is not None)
    shown = json.dumps(shape)[1:-1].replace("*/", "*\\/")  # A size's name is the model's.
    return f"{spec['dtype']} [{shown}]{written}"
