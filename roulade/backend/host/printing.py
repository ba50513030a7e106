"""Prints a host program as C, in the terms of c/context.h.

The text is the same for a GPU, where a call launches its kernel and a copy joins the queue.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, assert_never

import numpy as np

from roulade_runtime.methods import FLUSH

from ...codegen import Target
from ...ir import Size, Symbol, Value
from ...ir.sizes import at_most, symbols
from ...partition import Task
from . import statements as st
from .arithmetic import Arithmetic
from .blocks import Block, Functions, Instruction, bytecode, dispatch, native
from .reserving import bound_buffers

_REGIONS = {
    st.Region.CONSTANTS: "constants",
    st.Region.ZEROS: "ctx->zeros",
    st.Region.STATE: "ctx->state",
    st.Region.REPACKED: "repacked",
}
_OWN = "arena_of", "state_tensors", "methods", "bound_buffers"  # What each level has its own of.


class Source(NamedTuple):
    text: str
    bytecode: list[Instruction] | None


def kernel_name(task: Task, level: int) -> str:
    return f"kernel_{task.digest}" + f"_{level}" * bool(level)


def c_source(hosts: Sequence[st.HostLibrary], targets: Sequence[Target], for_vm: bool) -> Source:
    """All the C that c/interface.h builds on, which it includes last. Each level has a host."""
    strands, defined = list[str](), list[str]()
    levels = [_Level(host, k, strands, defined) for k, host in enumerate(hosts)]
    bodies = dispatch([dispatch(x.bodies, "ctx->method") for x in levels], "level")
    code = bytecode(bodies, levels[0].functions) if for_vm else None
    blocks = ", ".join(f"block_{k}" for k in range(len(defined) if for_vm else 0)) or "NULL"
    counts = {name: max(x.counts[name] for x in levels) for name in levels[0].counts}
    counts |= {"DEVICE": int(bool(targets[0].device)), "LIMIT": st.LIMIT, "LEVELS": len(levels)}
    first_extents = _array(str(n) for x in hosts[0].state for n in x.first_shape)
    tests = by_level([_first_missing(target) for target in targets])
    parts = [
        *(f"#define {name} {n}" for name, n in counts.items()),
        '#include "context.h"',
        *['#include "repacking.h"'] * (len(levels) > 1),
        *(line for x in levels for line in x.prototypes()),
        *strands,
        *defined,
        f"static int (*const blocks[])(context *) = {{{blocks}}};",
        f"static const int64_t first_extents[] = {first_extents};",
        *(line for x in levels for line in x.tables(counts["BUFFERS"])),
        *(f"#define {x} {by_level([f'{x}_{k}' for k in range(len(levels))])}" for x in _OWN),
        f"static const char *missing_feature(int level) {{ return {tests}; }}",
        *(_choice(hosts, targets) if len(levels) > 1 else ()),
        '#include "levels.h"',
        '#include "interface.h"\n',
    ]
    return Source("\n".join(parts), code)


def by_level(texts: Sequence[object]) -> str:
    """A C expression that is the chosen level's own."""
    others = "".join(f"level == {k} ? {text} : " for k, text in enumerate(texts[:-1]))
    return f"({others}{texts[-1]})"


def _first_missing(target: Target) -> str:
    tests = (f'\n  !({test}) ? "{name}" :' for name, test in target.feature_tests.items())
    return f"({''.join(tests)} NULL)"


def _choice(hosts: Sequence[st.HostLibrary], targets: Sequence[Target]) -> Iterator[str]:
    """What c/levels.h builds on."""
    rows = ""
    for k, (host, target) in enumerate(zip(hosts, targets, strict=True)):
        own = host.repacking
        head = f"static void repack_{k}(char *scratch) {{\n  __attribute__((unused)) char *to;"
        yield "\n  ".join([head, *own.lines]) + "\n}"
        rows += f'{{"{target.level}", repack_{k}, {own.nbytes}, {own.scratch_bytes}}}, '
    yield f"static const level_entry levels[] = {{{rows}}};"


class _Level:
    """Prints the functions of one host, and adds them to those of the others."""

    def __init__(
        self, host: st.HostLibrary, number: int, strands: list[str], defined: list[str]
    ) -> None:
        self.host, self.number = host, number
        printers = [_Printer(method.sizes, strands, number) for method in host.methods.values()]
        self.bodies, self.texts, self.table = list[list[Block]](), list[str](), ""
        for (name, method), printer in zip(host.methods.items(), printers, strict=True):
            self.functions = Functions(printer.statement, printer.condition, defined)
            k, body = f"{number}_{len(self.bodies)}", self.functions.cut(method.body)
            plan, tensors = self.functions.cut(method.plan), method.inputs + method.results
            self.bodies.append(body)
            self.texts += (
                f"static int execute_{k}(context *ctx) {{\n{native(body)}return 1;\n}}",
                f"static int measure_{k}(context *ctx) {{\n{native(plan)}return 1;\n}}",
                printer.measures(f"extents_{k}", (n for x in method.results for n in x.shape)),
                printer.measures(f"tensor_bytes_{k}", (Value(*x).nbytes for x in tensors)),
            )
            self.table += (
                f"{{{len(method.sizes)}, {len(method.inputs)}, {len(tensors)}, "
                f"{int(name == FLUSH)}, {printer.state_sizes(method, host.state)}, "
                f"execute_{k}, measure_{k}, extents_{k}, tensor_bytes_{k}}},\n"
            )
        self.counts = _counts(host, printers)

    def prototypes(self) -> Iterator[str]:
        return (_prototype(template.task, self.number) for template, _ in self.host.kernels)

    def tables(self, buffers: int) -> Iterator[str]:
        """Its own of `_OWN`. A context has `buffers`, which another level may need."""
        host, level = self.host, self.number
        arenas = [
            str(k if host.buffers[number].in_arena else -1)
            for k, method in enumerate(host.methods.values())
            for number in method.buffers
        ]
        arenas += ["-1"] * (buffers - len(arenas))
        state = "".join(map(_state_tensor, host.state, _first_extents(host.state)))
        yield f"static const int arena_of_{level}[] = {_array(arenas)};"
        yield f"static const state_tensor state_tensors_{level}[] = {{\n{state}{{0}}}};"
        yield from self.texts
        yield f"static const method methods_{level}[] = {{\n{self.table}}};"
        yield bound_buffers(host, f"bound_buffers_{level}")


def _counts(host: st.HostLibrary, printers: list["_Printer"]) -> dict[str, int]:
    """Where methods differ, the most that any has."""
    methods = host.methods.values()
    logged = [x.tensor for m in methods for x in st.walk(m.body) if isinstance(x, st.Remember)]
    return {
        **{f"{region.name}_BYTES": nbytes for region, nbytes in host.region_bytes.items()},
        "METHODS": len(methods),
        "GIVEN_SIZES": max(len(m.sizes) for m in methods),
        "SIZES": max(len(printer.places) for printer in printers),
        "INPUTS": max(len(m.inputs) for m in methods),
        "TENSORS": max(len(m.inputs) + len(m.results) for m in methods),
        "STATE_TENSORS": len(host.state),
        "STATE_EXTENTS": _first_extents(host.state)[-1],
        "LOGGED": max(logged, default=-1) + 1,
        "POINTERS": max(m.pointers for m in methods),
        "BUFFERS": len(host.buffers),
    }


def _first_extents(state: list[st.State]) -> list[int]:
    """Where each tensor's begin among all of them, and then where they end."""
    return list(accumulate((len(x.shape) for x in state), initial=0))


def _state_tensor(x: st.State, first_extent: int) -> str:
    fields = {
        "rank": len(x.shape),
        "outermost": x.outermost,
        "itemsize": np.dtype(x.dtype).itemsize,
        "buffer": x.address.base.number if isinstance(x.address.base, st.Buffer) else -1,
        "offset": x.address.offset,
        "first": x.first.offset if x.first.base is st.Region.CONSTANTS else -1,
        "extents": first_extent,
    }
    return "{" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "},\n"


def _prototype(task: Task, level: int) -> str:
    pointers = ["char *"] * (len(task.graph.inputs) + len(task.graph.outputs))
    parameters = ", ".join(pointers + ["int64_t"] * (len(task.symbols) + 1))
    return f"int {kernel_name(task, level)}({parameters});"


def _array(items: Iterable[str]) -> str:
    """It ends with a spare 0, since C has no empty arrays."""
    return "{" + "".join(f"{item}, " for item in items) + "0}"


class _Printer(Arithmetic):
    def __init__(self, given: Sequence[Symbol], strands: list[str], level: int) -> None:
        super().__init__(given)
        self.level = level
        self.strands = strands  # Their functions, of all methods.

    def statement(self, x: st.Simple) -> str:
        """One line, or "" if there is nothing to do."""
        at, size = self.address, self.plain
        match x:
            case st.Reserve(buffer, nbytes):
                needed = self.checked(nbytes).text
                return f"{'NEED' if buffer.in_arena else 'RESERVE'}({buffer.number}, {needed});"
            case st.Swap(first, second):
                return f"swap(ctx, {first.number}, {second.number});"
            case st.Limit(limited, most):
                found = self.checked(
                    limited, limited=not any(limited == n.size for n in self.given)
                )
                return f"AT_MOST({found.text}, {most}LL);" if found.bound > most else ""
            case st.Check(guard, site):
                return f"REQUIRE({site}, {self.checked(guard).text});"
            case st.Assign(variables, values):
                return self._assign(list(map(size, variables)), list(map(size, values)))
            case st.ReadSize(variable, source):
                return f"{size(variable)} = READ(int64_t, {at(source)}); SYNCHRONIZE;"
            case st.Point(pointer, to):
                return f"{self._base(pointer)} = {at(to)};"
            case st.PointToOther(pointer, avoided, a, b):
                other = f"{self._base(avoided)} == {at(a)} ? {at(b)} : {at(a)}"
                return f"{self._base(pointer)} = {other};"
            case st.Copy(to, source, nbytes):
                return f"COPY({at(to)}, {at(source)}, {size(nbytes)});"
            case st.Call():
                return self._call(x)
            case st.Remember():
                return self._remember(x)
            case st.Synchronize():
                return "SYNCHRONIZE;"
            case st.Strands(teams, width, strands):
                table = f"(roulade_strand[]){{{', '.join(map(self._strand, strands))}}}"
                sharing = f"ctx->profile ? 1 : {teams}, {width}"  # Kernels are timed one by one.
                return f"roulade_run_strands({table}, {len(strands)}, {sharing}, ctx);"
        assert_never(x)

    def condition(self, x: st.Condition) -> str:
        tests = [" < ".join(map(self.plain, x.below))] if x.below else []
        return " && ".join(tests + ([f"READ(char, {self.address(x.flag)})"] if x.flag else []))

    def address(self, x: st.Address) -> str:
        base = self._base(x.base)
        return base if x.offset == 0 else f"({base} + {self.plain(x.offset)})"

    def measures(self, name: str, sizes: Iterable[Size]) -> str:
        """A function that writes sizes, and returns how many. It may run before any check has."""
        texts = [self.checked(size, limited=False).text for size in sizes]
        lines = "".join(f"n[{k}] = saturated({text});\n" for k, text in enumerate(texts))
        return f"static int {name}(context *ctx, int64_t *n) {{\n{lines}return {len(texts)};\n}}"

    def state_sizes(self, method: st.HostProgram, state: list[st.State]) -> str:
        """An array of the `state_size`s of c/context.h."""
        firsts, known, rows = _first_extents(state), set(self.given), ""
        for k, x in method.state.items():
            for extent, symbol in enumerate(map(_variable, x.shape), firsts[k]):
                if symbol is not None:
                    low, high = (int(min(n, st.LIMIT)) for n in symbol.interval)
                    defines = int(symbol not in known)
                    rows += f"{{{k}, {extent}, {self.places[symbol]}, {defines}, {low}, {high}}}, "
                    known.add(symbol)
        return f"(const state_size[]){{{rows}{{-1}}}}"

    def _base(self, x: st.Buffer | st.Argument | st.Pointer | st.Region) -> str:
        if isinstance(x, st.Buffer):
            return f"ctx->buffer[{x.number}].data"
        if isinstance(x, st.Region):
            return _REGIONS[x]
        if x in self.locals:
            return self.locals[x]
        return f"ctx->{'tensor' if isinstance(x, st.Argument) else 'pointer'}[{x.number}]"

    def _strand(self, x: st.Strand) -> str:
        """Writes its function, and returns its `roulade_strand`.

        The variables that it sets are local. In the context, cores would fight over their lines.
        """
        inner, number = list(st.walk(x.body)), len(self.strands)
        sizes = (n for y in inner if isinstance(y, st.Assign) for n in symbols(*y.variables))
        pointers = (y.pointer for y in inner if isinstance(y, st.Point | st.PointToOther))
        homes: dict[object, str] = {n: self.plain(n.size) for n in sizes}
        homes |= {pointer: self._base(pointer) for pointer in pointers}
        names = {variable: f"v{k}" for k, variable in enumerate(homes)}
        self.locals = names | {_variable(x.done): "done", _variable(x.rows): "rows"}
        lines = [
            f"static void strand_{number}(void *shared, int64_t done, int64_t rows) {{",
            "context *ctx = shared;",
            *(f"__auto_type {names[variable]} = {home};" for variable, home in homes.items()),
            *self._lines(x.body),
            *(f"{home} = {names[variable]};" for variable, home in homes.items()),
        ]
        self.strands.append("\n  ".join(lines) + "\n}")
        self.locals, after = {}, sum(1 << k for k in x.after)
        trips, steps = self.plain(x.trips), self.plain(x.steps)
        return f"{{strand_{number}, {trips}, {steps}, {after}ULL, {x.team}}}"

    def _lines(self, statements: Sequence[st.Statement]) -> Iterator[str]:
        for x in statements:
            assert not isinstance(x, st.Branch)
            if isinstance(x, st.While):
                yield from (f"while ({self.condition(x.condition)}) {{", *self._lines(x.body), "}")
            else:
                yield self.statement(x)

    def _assign(self, variables: list[str], values: list[str]) -> str:
        if len(variables) <= 1:
            return "".join(f"{a} = {b};" for a, b in zip(variables, values, strict=True))
        sets = "".join(f"{variable} = n[{k}]; " for k, variable in enumerate(variables))
        return f"{{ int64_t n[] = {_array(values)}; {sets}}}"

    def _call(self, x: st.Call) -> str:
        arguments = ", ".join([*map(self.address, x.tensors), *map(self.plain, x.sizes)])
        guard = "" if at_most(1, x.elements) else f"if ({self.plain(x.elements)} > 0) "
        check = f"\nCHECK({x.site});" if x.task.fallible else ""
        counts = "1" if x.done == 0 else f"!{self.plain(x.done)}"
        kernel = kernel_name(x.task, self.level)
        return f"{guard}CALL({x.site}, {counts}, {kernel}({arguments}));{check}"

    def _remember(self, x: st.Remember) -> str:
        size, part = self.plain, "NULL"
        if x.part:
            start, offsets, number, extents, strides, itemsize = x.part
            arrays = (f"(int64_t[]){_array(map(size, sizes))}" for sizes in (extents, strides))
            numbers = size(start), size(number), str(itemsize), str(len(extents))
            fields = self.address(offsets) if offsets else "NULL", *numbers, *arrays
            part = f"&(tensor_part){{{', '.join(fields)}}}"
        place = f"&{self._base(x.address.base)}, {size(x.address.offset)}"
        return f"if (!remember(ctx, {x.tensor}, {place}, {size(x.nbytes)}, {part})) return 0;"


def _variable(extent: Size) -> Symbol | None:
    return next(iter(symbols(extent)), None)
