"""What lets TVM itself load a library for the VM, and run it with no Roulade.

The library holds a Relax executable, whose functions call those of c/relax.h:

    main(*inputs)            checks the inputs, runs `execute`, and returns the results
    NAME(*inputs)            the same for each method
    execute(block, context)  the model's loops and branches
    reset()                  puts the state back to its first values
"""

from importlib import import_module
from typing import Any

import tvm

from roulade_runtime.header import functions, shape_text
from roulade_runtime.report import printable
from roulade_runtime.vm import emit_execute

from .standalone import including, listed, literal


def relax_source(description: dict[str, Any]) -> str:
    """C code, which follows that of standalone.py. An archive leaves it out: TVM loads none."""
    text = including("relax.h", {"METHOD_TYPES": listed(map(_types, description["methods"]))})
    return f'#if __has_include("modules.bin")\n{text}#endif\n'


def _types(description: dict[str, Any]) -> str:
    types = [
        f"{{{_dtype(spec)}, {literal(shape_text(spec))}, "
        f"(const extent_rule[]){{{listed(map(_extent_rule, spec['shape']))}{{0}}}}}}"
        for spec in description["inputs"]
    ]
    types += (f"{{{_dtype(spec)}}}" for spec in description["outputs"])
    return f"(const tensor_type[]){{{listed(types)}{{{{0}}}}}}"


def relax_modules(description: dict[str, Any]) -> bytes:
    """What TVM's loader reads: the executable, and the place of the library, which it imports."""
    executable = _executable(description).mod
    executable.import_module(tvm.get_global_func("runtime.CSourceModuleCreate")("", "c", [], []))
    return tvm.get_global_func("runtime.ModulePackImportsToTensor")(executable).numpy().tobytes()


def _executable(description: dict[str, Any]) -> Any:
    builder = import_module("tvm.relax").ExecBuilder()
    emit_execute(builder, description["bytecode"])
    builder.declare_function("roulade_block")
    for verb, number in functions(description):
        _emit_method(builder, "main" if verb == "run" else verb, number, description)
    with builder.function("reset"):
        builder.emit_call("roulade_reset_model", [builder.f("execute")], builder.r(0))
        builder.emit_ret(builder.r(0))
    return builder.get()


def _emit_method(builder: Any, name: str, number: int, description: dict[str, Any]) -> None:
    method = description["methods"][number]
    names = [printable(spec["name"]) for spec in method["inputs"]]
    with builder.function(name, len(names), names):
        *inputs, result = map(builder.r, range(len(names) + 1))
        own = builder.vm_state(), builder.f("execute"), builder.f("roulade_block")
        builder.emit_call("roulade_call_model", [*own, builder.imm(number), *inputs], result)
        if sum(spec["writes"] is None for spec in method["outputs"]) == 1:
            builder.emit_call("vm.builtin.tuple_getitem", [result, builder.imm(0)], result)
        builder.emit_ret(result)


def _dtype(spec: dict[str, Any]) -> str:
    dtype = tvm.DataType(spec["dtype"])
    return f"{{{int(dtype.type_code)}, {dtype.bits}, 1}}"


def _extent_rule(extent: int | dict[str, Any]) -> str:
    if isinstance(extent, int):
        return f"{{-1, 0, {extent}}}"
    return f"{{{extent['size']}, {extent['scale']}, {extent['offset']}}}"
