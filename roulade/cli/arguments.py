"""The commands and their options."""

import json
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from ..errors import InputError
from ..linker import SYSTEMS

_EPILOG = """examples:
  roulade inspect model.onnx --html graph.html
  roulade compile model.onnx -o model.so --shape x=1,T,40 --size T=316 --tune 60
  roulade compile model.onnx -o model.dll --system windows
  roulade verify model.onnx model.so
  roulade verify model.so
  roulade run model.so --inputs in.npz -o out.npz

exit codes: 0 done, 1 results differ, 2 wrong arguments or inputs, 3 broken file,
4 unsupported model, 5 other failure"""
_FLAGS = {"shapes=": "--shape", "sizes=": "--size", "constants=": "--constant"}
_FLAGS |= {"state=": "--state", "stream=": "--stream", "system=": "--system "}
_FLAGS |= {"static=True": "--static"}
_FLAGS |= {"roulade.verify(model, compiled, args)": "`roulade verify`"}
_MODEL = "an .onnx or .pt2 file"
_EITHER = f"a library, or {_MODEL} to compile first"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parser() -> ArgumentParser:
    top = _Parser(
        prog="roulade",
        description="Compiles PyTorch and ONNX models to native libraries.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"roulade {version('roulade')}")
    top.add_argument("--json", action="store_true", help="print one JSON object")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(handler: str, purpose: str, file: str | None = None) -> Callable[..., Any]:
        name = handler.partition(":")[2]
        own = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        own.set_defaults(handler=handler)
        own.add_argument("--json", action="store_true", help="print one JSON object")
        own.add_argument("--cache-dir", type=Path, metavar="FOLDER", help="default: $ROULADE_CACHE")
        if file:
            own.add_argument("file", type=Path, metavar="FILE", help=file)
            _add_model_options(own)
        return own.add_argument

    add = command(
        "inspection:inspect", "show inputs, loops, kernels and tasks", f"{_MODEL}, or a library"
    )
    add("--html", type=Path, nargs="?", const=True, metavar="PAGE", help="draw the graph")

    add = command("commands:compile", "write a library, with its files for C", _MODEL)
    add("-o", "--output", type=Path, required=True, metavar="OUT.so")
    add("--static", action="store_true", help="write an archive, to link into a program")
    add("--tune", type=_number(float, 0), metavar="SECONDS", help="search for faster schedules")
    add("--trials", type=_number(int, 0), metavar="N", help="tune, for at most so many trials")
    add("--log-dir", type=Path, metavar="FOLDER", help="for the logs of tuning")
    add("--rpc", metavar="HOST:PORT/KEY", help="a TVM tracker, to tune on its servers")

    add = command("commands:run", "make one call, and store its results", _EITHER)
    add("-o", "--output", type=Path, metavar="OUT.npz")

    add = command(
        "integrity:verify",
        "compare with ONNX Runtime or PyTorch, or test a library's checksum",
        f"{_MODEL}, or a library alone",
    )
    add("library", type=Path, nargs="?", metavar="LIB", help="default: compile the model")
    add("--rtol", type=_number(float, 0), help="default: 1e-3, or 1e-2 for float16")
    add("--atol", type=_number(float, 0), help="default: 1e-4, or 1e-2 for float16")

    add = command("commands:bench", "time whole calls", _EITHER)
    add("--seconds", type=_number(float, 0), default=2.0, help="default: 2")
    add("--runs", type=_number(int, 1), metavar="N", help="time so many calls instead")

    add = command("commands:profile", "time each kernel", _EITHER)
    add("--runs", type=_number(int, 1), default=10, metavar="N", help="default: 10")

    add = command("caching:cache", "show or clear stored builds and tuning records")
    add("action", nargs="?", choices=("show", "clear"), default="show")
    add("--records", action="store_true", help="clear the tuning records too")
    return top


def in_flags(message: str) -> str:
    """A message about the keywords of `compile`, in the command's words."""
    return re.sub(
        rf"\b({'|'.join(map(re.escape, _FLAGS))})", lambda found: _FLAGS[found[0]], message
    )


def _add_model_options(own: ArgumentParser) -> None:
    add = own.add_argument_group("inputs").add_argument
    add("-i", "--inputs", type=Path, metavar="IN.npz", help="arrays by input name")
    each: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--size",
        type=_named(_number(int, 1)),
        metavar="T=316",
        help="a size's typical value",
        **each,
    )
    add("--method", metavar="NAME", help="which of a library's methods")
    add = own.add_argument_group("compiling").add_argument
    add("--shape", type=_named(_shape), metavar="x=1,T,40", help="ONNX: an input's shape", **each)
    add("--constant", type=_named(_json), metavar="sr=16000", help="ONNX: fix an input", **each)
    add("--state", type=_named(str), metavar="h=hn", help="ONNX: feed an input an output", **each)
    add("--stream", metavar="T", help="the symbolic size that arrives in chunks")
    add(
        "--target",
        type=_target,
        help="cpu (default), wasm32, cuda, opencl, a TVM target as JSON, or levels such as "
        "x86-64-v2,x86-64-v3",
    )
    add("--system", choices=SYSTEMS, help="default: linux. The others need roulade[cross]")
    add("--executor", choices=("auto", "graph", "vm"))
    add(
        "--weights",
        choices=("float16", "bfloat16", "int8", "int4"),
        help="store large matrices smaller",
    )
    add(
        "--no-check",
        dest="check",
        action="store_false",
        help="do not compare the library with the model once it is built",
    )
    add("--threads", type=_number(int, 1), metavar="N", help="default: all cores")


def _number(kind: type, low: int) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if low <= (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        expected = "an integer" if kind is int else "a number"
        raise ArgumentTypeError(f"expected {expected} from {low} up, got {text!r}")

    return read


def _named(read: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def pair(text: str) -> tuple[str, Any]:
        name, _, value = text.rpartition("=")
        if not name:
            raise ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
        return name.strip(), read(value)

    return pair


def _shape(text: str) -> tuple[int | str | None, ...]:
    def extent(word: str) -> int | str | None:
        if word in ("?", "-1", "None"):
            return None
        if not re.fullmatch(r"[0-9]+|[^\W\d].*", word):
            raise ArgumentTypeError(f"expected numbers and names, as in 1,T,40, got {text!r}")
        return int(word) if word.isdigit() else word

    words = text.strip("()[], ")
    return tuple(extent(word.strip("'\" ")) for word in words.split(",")) if words else ()


def _json(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _target(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")):
        return _json(text)
    return [level.strip() for level in text.split(",")] if "," in text else text
