"""Runs a library's bytecode on TVM's Relax VM. backend/host/blocks.py describes the instructions.

They are read from the description, and not from the executable that the library holds for TVM's own
loader, so that this does not depend on TVM's version.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any

from .errors import RouladeError

_DRIVER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


def import_tvm() -> Any:
    """TVM imports torch wherever that is installed. This keeps it from being the first to."""
    hiding = "torch" not in sys.modules
    if hiding:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return import_module("tvm")
    except (ImportError, OSError, RuntimeError) as error:  # The last: a native library is missing.
        raise RouladeError(
            f"cannot import TVM, which the compiler and the VM need: {error}. "
            "Install `roulade` with its dependencies, or only `apache-tvm` to load a library."
        ) from error
    finally:
        if hiding:
            del sys.modules["torch"]


class Machine:
    def __init__(self, bytecode: Sequence[tuple[str, int, int]], block: Any) -> None:
        self._tvm = import_tvm()
        address = ctypes.cast(block, ctypes.c_void_p).value
        self._block = import_module("tvm_ffi").Function.__from_extern_c__(address)
        builder = import_module("tvm.relax").ExecBuilder()
        emit_execute(builder, bytecode)
        self._executable = builder.get()
        self._idle: list[Any] = []  # A VM has a stack, and so serves one call at a time.

    def drive(self, run: Callable[[Any], int]) -> int:
        """Calls `run` with a C function that runs the bytecode on a context."""
        try:
            vm = self._idle.pop()
        except IndexError:
            vm = self._tvm.relax.VirtualMachine(self._executable, self._tvm.cpu())
        errors: list[BaseException] = []

        def driver(context: int) -> int:
            try:
                vm["execute"](self._block, context)
            except BaseException as error:  # It cannot pass through C, so it waits here.
                errors.append(error)
            return 0

        code = run(_DRIVER(driver))
        if errors:
            raise errors[0]
        self._idle.append(vm)
        return code


def emit_execute(builder: Any, bytecode: Sequence[tuple[str, int, int]]) -> None:
    """Gives an `ExecBuilder` the function `execute(block, context)`."""
    starts = list(accumulate((1 if kind == "jump" else 2 for kind, _, _ in bytecode), initial=0))
    with builder.function("execute", num_inputs=2):
        block, context, result = map(builder.r, range(3))
        for k, (kind, number, offset) in enumerate(bytecode):
            target = starts[-1] + 1 if kind == "run" else starts[k + offset]
            if kind == "jump":
                builder.emit_goto(target - starts[k])
                continue
            arguments = [builder.vm_state(), block, context, builder.imm(number)]
            builder.emit_call("vm.builtin.invoke_closure", arguments, dst=result)
            builder.emit_if(result, target - starts[k] - 1)
        builder.emit_goto(1)  # TVM refuses an `if` that skips nothing.
        builder.emit_ret(context)
