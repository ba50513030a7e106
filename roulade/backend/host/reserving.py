"""Prints the C function that bounds every buffer, so that a context can reserve them all at once.

A buffer need not be largest at the largest sizes: padding to a multiple is not. So each size is
evaluated on ranges, in the terms of c/ranges.h.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from ...ir import Size, Symbol
from ...ir.sizes import fold, symbols
from . import statements as st

_OPERATORS = {
    operator: f"range_{name}({{}}, {{}})".format
    for operator, name in [
        *(("+", "add"), ("*", "multiply"), ("//", "quotient"), ("%", "modulo")),
        *(("min", "least"), ("max", "most")),
    ]
}


def bound_buffers(host: st.HostLibrary, name: str) -> str:
    """`largest` is as `reserve_all` of c/planning.h takes it."""
    lines, first, swaps = list[str](), 1, dict[st.Swap, None]()
    for method in host.methods.values():
        statements = list(st.walk([*method.plan, *method.body]))
        ranges = _Ranges(method, statements, first)
        needs = dict.fromkeys(_needs(host, method, statements))
        widened = [f"widen(&{place}, {ranges.of(size)});" for place, size in needs]
        lines += "{", *ranges.lines, *widened, "}"
        first += len(method.sizes)
        swaps |= {x: None for x in statements if isinstance(x, st.Swap)}
    # Memory passes from swap to swap, and all spares of one tensor are one swap from it.
    for a, b in [*swaps, *reversed(swaps), *swaps]:
        x, y = f"bytes[{a.number}]", f"bytes[{b.number}]"
        lines.append(f"{x} = {y} = most({x}, {y});")
    head = f"static void {name}(const int64_t *largest, int64_t *bytes, int64_t *logged)"
    return f"{head} __attribute__((cold));\n{head} {{\n" + "\n".join(lines) + "\n}"


def _needs(
    host: st.HostLibrary, method: st.HostProgram, statements: list[st.Simple]
) -> Iterator[tuple[str, Size]]:
    for x in statements:
        if isinstance(x, st.Reserve):
            yield f"bytes[{x.buffer.number}]", x.nbytes
        elif isinstance(x, st.Remember):
            yield f"logged[{x.tensor}]", x.nbytes
    for k, value in method.state.items():
        if isinstance(buffer := host.state[k].address.base, st.Buffer):
            yield f"bytes[{buffer.number}]", value.nbytes


class _Ranges:
    """A variable's range is its own, or that of all that it is set to, or else the longest axis."""

    def __init__(self, method: st.HostProgram, statements: list[st.Simple], first: int) -> None:
        self.lines: list[str] = []
        self._names: dict[Size, str] = {
            symbol.size: f"between({symbol.low}, largest[{k}])"
            for k, symbol in enumerate(method.sizes, first)
        }
        values = defaultdict[Size, list[Size]](list)
        for x in statements:
            if isinstance(x, st.Assign):
                for variable, value in zip(x.variables, x.values, strict=True):
                    values[variable].append(value)
        for tensor in method.state.values():  # It may have been set to anything.
            for extent in tensor.shape:
                values.pop(extent, None)
        for variable, own in list(values.items()):
            (symbol,) = symbols(variable)
            if symbol.high is None and not any(s.size in values for s in symbols(*own)):
                self._name(variable, reduce("range_hull({}, {})".format, map(self.of, own)))
            del values[variable]

    def of(self, size: Size) -> str:
        if isinstance(size, int):
            return self._leaf(size)
        return self._names.get(size) or self._name(size, fold(size, self._leaf, _OPERATORS))

    def _leaf(self, x: int | Symbol) -> str:
        if isinstance(x, int):
            return f"between({x}., {x}.)"
        if x.size not in self._names:
            high = "largest[0]" if x.high is None else f"{self.of(x.high)}.high"
            self._name(x.size, f"between({self.of(x.low)}.low, {high})")
        return self._names[x.size]

    def _name(self, size: Size, text: str) -> str:
        self._names[size] = f"r{len(self.lines)}"
        self.lines.append(f"BOUND {self._names[size]} = {text};")
        return self._names[size]
