"""Prints scalar TIR as the one text that is both CUDA and OpenCL C, given c/dialects.h.

TVM's own printers cut floats to 7 digits, let narrow integers grow beyond their width, and need an
OpenCL extension for float16. Here a float16 is held as its bits, and computed in float32.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tvm import tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from ..errors import UnsupportedError
from ..ir import DTYPES
from ..ops.terms import bits, is_float

# Terms are widened to int128 only in order to wrap, and are then cut to 64 bits.
_TYPES = {name: f"{name[0]}{bits(name)}" for name in DTYPES} | {"bool": "bool", "int128": "u64"}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%"}
_ARITHMETIC |= {"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_ARITHMETIC |= {"LShift": "<<", "RShift": ">>"}
_TESTS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "And": "&&", "Or": "||"}
_INTRINSICS = {"fmuladd": "fma", "roundeven": "rint"}  # The others have C's names.


class Printer:
    """For one function of a `GridBuilder`."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, str(function.attrs["global_symbol"])
        self.items = int(function.attrs["items"])
        self._names: dict[int, str] = {}
        self._shared: list[str] = []
        self.pointers = [p for p in function.params if hasattr(p.ty, "element_type")]
        self.sizes = list(function.params)[len(self.pointers) :]
        self.fallible = False  # Known once the kernel is printed.

    def kernel(self) -> str:
        inputs = int(self.function.attrs["inputs"])
        parameters = [
            f"{'IN' if k < inputs else 'OUT'}({_TYPES[str(p.ty.element_type.dtype)]}) {self.var(p)}"
            for k, p in enumerate(self.pointers)
        ]
        parameters += ["OUT(i64) fault", *(f"i64 {self.var(p)}" for p in self.sizes), "i64 site"]
        body = list(self.lines(self.function.body))
        head = f"KERNEL({self.items}) on_{self.name}({', '.join(parameters)}) {{"
        return "\n".join([head, *_indented([*self._shared, *body]), "}\n"])

    def var(self, variable: Any) -> str:
        return self._names.setdefault(variable.__chandle__(), f"v{len(self._names)}")

    def lines(self, node: Any) -> Iterator[str]:
        if isinstance(node, tirx.SeqStmt):
            for statement in node.seq:
                yield from self.lines(statement)
        elif isinstance(node, tirx.BufferStore):
            yield f"{self._element(node.buffer, node.indices)} = {self.expr(node.value)};"
        elif isinstance(node, tirx.AllocBuffer):
            buffer = node.buffer
            text = f"{_TYPES[str(buffer.dtype)]} {self.var(buffer)}[{int(buffer.shape[0])}]"
            if buffer.scope() == "shared":  # OpenCL wants these outermost.
                self._shared.append(f"SHARED({text});")
            else:
                yield f"{text};"
        elif isinstance(node, tirx.DeclBuffer):
            self._names[node.buffer.__chandle__()] = self.var(node.data)
        elif isinstance(node, tirx.For):
            i = self.var(node.loop_var)
            if "unroll" in node.annotations:
                yield f"#pragma unroll {int(node.annotations['unroll'])}"
            yield f"for (i64 {i} = 0; {i} < {self.expr(node.extent)}; {i}++) {{"
            yield from _indented(self.lines(node.body))
            yield "}"
        elif isinstance(node, tirx.While):
            yield f"while ({self.expr(node.condition)}) {{"
            yield from _indented(self.lines(node.body))
            yield "}"
        elif isinstance(node, tirx.IfThenElse):
            yield f"if ({self.expr(node.condition)}) {{"
            yield from _indented(self.lines(node.then_case))
            if node.else_case is not None and (lines := _indented(self.lines(node.else_case))):
                yield from ("} else {", *lines)
            yield "}"
        elif not isinstance(node, tirx.Evaluate):
            raise _refusal(type(node).__name__)
        elif not isinstance(node.value, tirx.IntImm):
            yield f"{self.expr(node.value)};"

    def expr(self, node: Any) -> str:
        kind = type(node).__name__
        if kind == "Var":
            return self.var(node)
        if kind == "TensorLoad":
            return self._element(node.source, node.indices)
        dtype = str(node.ty.dtype)
        if kind in ("IntImm", "FloatImm"):
            return _literal(node.value, dtype)
        if kind == "Call":
            return self._call(node, dtype)
        if kind == "Cast":
            wide = str(node.value.ty.dtype) == "float64"
            return _as(dtype, self._number(node.value), wide)
        if kind == "Select":
            parts = map(self.expr, (node.condition, node.true_value, node.false_value))
            return "({} ? {} : {})".format(*parts)
        if kind in ("Not", "BitwiseNot"):
            return _as(dtype, f"{'!' if kind == 'Not' else '~'}{self.expr(node.a)}")
        if kind not in (*_ARITHMETIC, *_TESTS, "Min", "Max"):
            raise _refusal(kind)
        a, b = self._number(node.a), self._number(node.b)
        if kind in ("Min", "Max"):
            return _as(dtype, f"({a} {'<' if kind == 'Min' else '>'} {b} ? {a} : {b})")
        if kind in _TESTS:
            return f"({a} {_TESTS[kind]} {b})"
        if dtype in ("float16", "int8", "uint8", "int16", "uint16"):
            # C computes these as ints, in which a product of two uint16 can overflow.
            a = f"(u32){a}" if dtype == "uint16" else a
            return _as(dtype, f"({a} {_ARITHMETIC[kind]} {b})")
        return f"({a} {_ARITHMETIC[kind]} {b})"

    def _number(self, node: Any) -> str:
        text = self.expr(node)
        return f"from_f16({text})" if str(node.ty.dtype) == "float16" else text

    def _element(self, buffer: Any, indices: Any) -> str:
        (index,) = indices
        place = index.value if isinstance(index, tirx.IntImm) else self.expr(index)
        return f"{self.var(buffer)}[{place}]"

    def _call(self, node: Any, dtype: str) -> str:
        op, (first, *rest) = node.op.name.rpartition(".")[2], node.args
        if op == "reinterpret":
            source, text = str(first.ty.dtype), self.expr(first)
            if bits(dtype) > 16 and is_float(dtype) != is_float(source):
                text = f"as_{'f' if is_float(dtype) else 'u'}{bits(dtype)}({text})"
            return f"(({_TYPES[dtype]}){text})"
        if op == "call_llvm_pure_intrin":
            name = llvm_get_intrinsic_name(first.value).removeprefix("llvm.")
            arguments = ", ".join(map(self._number, rest))
            return _as(dtype, f"{_INTRINSICS.get(name, name)}({arguments})")
        if op != "call_extern":
            raise _refusal(op)
        self.fallible |= first.value == "roulade_fail"
        name = first.value.removesuffix("f") if dtype == "float32" else first.value  # Overloaded.
        return f"{name}({', '.join(map(self.expr, rest))})"


def _as(dtype: str, number: str, wide: bool = False) -> str:
    if dtype == "float16":
        return f"f64_to_f16({number})" if wide else f"to_f16((f32){number})"
    return f"(({_TYPES[dtype]}){number})"


def _literal(value: Any, dtype: str) -> str:
    if not is_float(dtype):
        number = int(value)
        return f"(({_TYPES[dtype]}){number if number > -(2**63) else f'({number + 1}L - 1)'})"
    pattern = int(np.array(value, dtype).view(f"uint{bits(dtype)}"))
    if dtype == "float16":
        return f"((f16){pattern:#x})"
    if not np.isfinite(value):
        return f"as_f{bits(dtype)}({pattern:#x})"
    return f"({float(value)!r}{'f' * (dtype == 'float32')})"


def _indented(lines: Any) -> list[str]:
    return [f"  {line}" for line in lines]


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"a kernel for a GPU cannot hold TIR's {what}")
