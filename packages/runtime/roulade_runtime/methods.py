"""What is known of each of a library's entry points. All clones share it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .errors import InputError

MAIN, FLUSH = "", "flush"  # The plain call, and the method that ends a stream.
# What the C interface, a compiled model or TVM's VM already has.
_TAKEN = {
    *("create", "create_with", "run", "error", "reset", "destroy", "clone", "flush", "seed", "t"),
    *("get_state", "set_state", "save", "restore", "options_t", "main", "execute", "export"),
    *(
        "state",
        "report",
        "profile",
        "profile_feeds",
        "method",
        "methods",
        "contexts",
        "description",
    ),
    *("latest", "missing", "input_names", "output_names", "is_callable"),
}


class Plan(NamedTuple):
    """For calls with the same shapes."""

    sizes: list[int]
    results: list[tuple[tuple[int, ...], Any]]  # Shapes and dtypes: a scalar where none is written.
    pack: Callable[..., bytes]  # From the tensors' addresses to the native call's arguments.


class EntryPoint:
    def __init__(self, library: dict[str, Any], number: int) -> None:
        self.description = library | library["methods"][number]
        self.name: str = self.description["name"]
        self.prefix = [number] if library["format"] >= 3 else []  # What a native call begins with.
        outputs = list(enumerate(self.description["outputs"]))
        # The results that lie in the context's memory, and those that overwrite an input.
        self.owned = [k for k, spec in outputs if spec["shape"] is None]
        self.written = {k: s["writes"] for k, s in outputs if s["writes"] is not None}
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.dtypes = [np.dtype(spec["dtype"]) for spec in self.description["inputs"]]
        self.input_names, self.output_names = (
            [spec["name"] for spec in self.description[side]] for side in ("inputs", "outputs")
        )
        # Whether a call is one native call, on the caller's arrays and on results made beforehand.
        is_native = self.prefix and not (library["device"] or library["bytecode"])
        self.is_direct = bool(is_native) and not (self.owned or self.written)
        self.takes_torch_directly = not self.description["signature"].get("bfloat16")


def main_of(names: Any) -> str | None:
    """The method that a plain call runs."""
    return next((name for name in (MAIN, "forward") if name in names), None)


def check_method_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise InputError(
            f"a method's name must be up to 100 of C's letters, digits and _, got {name!r}"
        )
    if name in _TAKEN:
        raise InputError(
            f"a method cannot be named {name!r}, which a compiled model already has: give it "
            f"another name, with Method(..., model=model.{name})"
        )
