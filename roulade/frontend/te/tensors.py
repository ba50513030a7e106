"""Walks the operations behind some tensors, and emits each. A `te.scan` becomes a `Loop`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from tvm import te, tirx

from ... import ops
from ...errors import ModelError, UnsupportedError, within
from ...ir import Shape, Size, Value, originating
from ...ir import sizes as sz
from ...ir.indexing import is_axis
from ...ops.expressions import Apply, Expression, Integer, Load, Reduction, Sized, axis
from .computes import Box, Irregular, compute
from .parsing import Parser, children, combine, key_of, literal, postorder

_READERS_SHOWN = 3
_STEPS = 4  # A tensor with this many readers is taken to be the weight of an unrolled loop.
_TREES = {"+": "add", "*": "mul", "//": "floordiv", "%": "floormod"}


def describe(thing: Any) -> str:
    if isinstance(thing, te.Tensor):
        return f"{thing.name!r} {thing.dtype.dtype}[{', '.join(map(str, thing.shape))}]"
    return f"the variable {thing.name!r} ({thing.ty.dtype})"


def variables_in(exprs: Sequence[Any]) -> list[Any]:
    return [x for x in postorder(exprs, children) if isinstance(x, tirx.Var)]


def _reads(op: Any) -> list[Any]:
    """The tensors and the free variables that an operation reads."""
    exprs, own = [n for k in range(op.num_outputs) for n in op.output(k).shape], []
    if isinstance(op, te.ComputeOp):
        own = [loop.var for loop in (*op.axis, *op.reduce_axis)]
        exprs += [x for loop in op.reduce_axis for x in (loop.dom.min, loop.dom.extent)]
        for body in op.body:
            if isinstance(body, tirx.Reduce):
                reducer = body.combiner
                exprs += [*body.source, *body.init, body.condition, *reducer.result]
                exprs += reducer.identity_element
                own += [*reducer.lhs, *reducer.rhs]
            else:
                exprs.append(body)
    found, bound = postorder(exprs, children), set(map(key_of, own))
    # `input_tensors` leaves out what only the extent of a reduction reads.
    loaded = [x for e in found for x in getattr(e, "args", ()) if isinstance(x, te.Tensor)]
    free = [x for x in found if isinstance(x, tirx.Var) and key_of(x) not in bound]
    return list({key_of(x): x for x in (*op.input_tensors, *loaded, *free)}.values())


class Expressions:
    """Some tensors, and all that they are computed from."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        self.outputs, self.reads = outputs, dict[Any, list[Any]]()
        self.operations = postorder([x.op for x in outputs], self._below)
        scans = (op for op in self.operations if isinstance(op, te.ScanOp))
        states = {key_of(x.op): x for op in scans for x in op.state_placeholder}
        self.open: dict[Any, dict[Any, Any]] = {}  # The states that only a scan's body can see.
        for op in self.operations:
            own = {key_of(op): states[key_of(op)]} if key_of(op) in states else {}
            for x in self._below(op):
                own |= self.open[key_of(x)]
            for x in op.state_placeholder if isinstance(op, te.ScanOp) else ():
                own.pop(key_of(x.op), None)
            self.open[key_of(op)] = own
        self.states = states

    def _below(self, op: Any) -> list[Any]:
        if key_of(op) not in self.reads:
            self.reads[key_of(op)] = _reads(op)
        return [x.op for x in self.reads[key_of(op)] if isinstance(x, te.Tensor)]

    def extents(self) -> list[Any]:
        """The variables in the shapes of what is computed."""
        computed = (op for op in self.operations if not isinstance(op, te.PlaceholderOp))
        return variables_in([n for op in computed for n in op.output(0).shape])

    def check(self, given: set[Any], advice: str) -> None:
        """Names all at once the placeholders and variables whose keys are not `given`."""
        things, readers = dict[Any, Any](), dict[Any, list[str]]()
        needs = [(op, x) for op in self.operations for x in self.reads[key_of(op)]]
        for op, x in [*needs, *((None, x) for x in self.outputs)]:
            if isinstance(x, te.Tensor):
                if not isinstance(x.op, te.PlaceholderOp) or key_of(x.op) in self.states:
                    continue
            elif isinstance(op, te.PlaceholderOp):
                continue
            if key_of(x) not in given:
                things[key_of(x)] = x
                reader = "the outputs" if op is None else self._reader(op)
                readers.setdefault(key_of(x), []).append(reader)
        # Listing a placeholder gives the variables in its shape too.
        shapes = [n for x in things.values() if isinstance(x, te.Tensor) for n in x.shape]
        settled = set(map(key_of, variables_in(shapes)))
        lines = []
        for key, x in things.items():
            shown, more = readers[key][:_READERS_SHOWN], len(readers[key]) - _READERS_SHOWN
            if key not in settled:
                tail = f" and {more} more" * (more > 0)
                lines.append(f"\n  {describe(x)}, read by {'; '.join(shown)}{tail}")
        if lines:
            raise ModelError(f"{advice}:{''.join(lines)}")
        for x in self.outputs:
            for state in self.open[key_of(x.op)].values():
                raise ModelError(
                    f"{describe(x)} reads the state {describe(state)} outside its scan"
                )

    def _reader(self, op: Any) -> str:
        """Names are often all alike, so this tells what else it reads."""
        names = (x.name or "a variable" for x in self.reads[key_of(op)])
        return f"{op.name!r} of ({', '.join(names)})"

    def emit(self, values: dict[Any, Value], sizes: dict[Any, Size], named: bool) -> list[Value]:
        """`values` and `sizes` are by key. With `named`, TE's names are the nodes' origins."""
        emitter = _Emitter(self, values, sizes, named)
        unknown = [op for op in self.operations if isinstance(op, te.ExternOp)]
        if unknown:
            names = ", ".join(dict.fromkeys(repr(op.name) for op in unknown))
            raise UnsupportedError(f"te.extern is not supported, and is used by {names}")
        for op in self.operations:
            if not isinstance(op, te.PlaceholderOp) and not self.open[key_of(op)]:
                emitter.emit(op)
        return [values[key_of(x)] for x in self.outputs]


class _Emitter:
    def __init__(
        self, graph: Expressions, values: dict[Any, Value], sizes: dict[Any, Size], named: bool
    ) -> None:
        self.graph, self.values, self.sizes, self.named = graph, values, sizes, named
        self.readers = Counter(key_of(x) for reads in graph.reads.values() for x in reads)

    @contextmanager
    def blaming(self, op: Any) -> Iterator[None]:
        try:
            with within(repr(op.name)), originating(op.name) if self.named else nullcontext():
                yield
        except RecursionError:
            raise UnsupportedError(f"{op.name!r}: its expression nests too deep") from None

    def shape(self, x: Any) -> Shape:
        shape = tuple(map(Parser(self.sizes).size, x.shape))
        for extent in shape:
            ops.require(0, extent, f"the extent {extent} of {x.name!r} cannot be negative")
        return shape

    def emit(self, op: Any) -> None:
        results = [op.output(k) for k in range(op.num_outputs)]
        with self.blaming(op):
            found = _Scan(self, op).results() if isinstance(op, te.ScanOp) else None
            for k, x in enumerate(found or map(self._compute, results)):
                self.values[key_of(results[k])] = x

    def _compute(self, x: Any) -> Value:
        parser = Parser(self.sizes)
        tree = parser.body(x.op, int(x.value_index))
        operands = [self.values[key_of(operand)] for operand in parser.operands]
        names = [repr(y.name) for y in parser.operands]
        repeated = any(self.readers[key_of(y)] >= _STEPS for y in parser.operands)
        return compute(self.shape(x), tree, operands, names, repeated)


class _Scan:
    """In the body, each tensor is its row for one time, with a first axis of extent 1."""

    def __init__(self, outer: _Emitter, op: Any) -> None:
        self.outer, self.op = outer, op
        self.firsts = [outer.values.get(key_of(x)) for x in op.init]
        if any(x is None for x in self.firsts):
            raise ModelError("its first values read its state")
        self.begin, self.shapes = outer.shape(op.init[0])[0], [outer.shape(x) for x in op.update]
        self.trips = self.shapes[0][0] - self.begin
        ops.require(0, self.trips, f"{op.name!r} has more first values than steps")
        self.states = {key_of(x): k for k, x in enumerate(op.state_placeholder)}
        self.scan_inputs: dict[Any, Value] = {}  # By the key that the body finds a slice under.
        self.lags = dict.fromkeys(self.states, 1)  # How far back each state is read.

    def results(self) -> list[Value]:
        firsts = [x for x in self.firsts if x is not None]
        if self.trips == 0:
            return firsts
        steps = [self._prepare(x) for x in postorder(self.op.update, self._inside)]
        rows = [(key, lag) for key in self.states for lag in range(1, self.lags[key] + 1)]
        ops.require(1, self.begin, "it has no first value")
        carried = [
            ops.narrow(firsts[self.states[key]], 0, self.begin - lag, 1) for key, lag in rows
        ]

        def step(before: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            values: dict[Any, Value] = dict(zip(rows, before, strict=True))
            values.update(zip(self.scan_inputs, slices, strict=True))
            for x, shape, tree, keys, names in steps:
                operands = [values[k] if k in values else self.outer.values[k] for k in keys]
                with self.outer.blaming(x.op):
                    values[key_of(x), 0] = compute(shape, tree, operands, names, repeated=True)
            new = [values[key_of(x), 0] for x in self.op.update]
            after = [new[self.states[k]] if lag == 1 else values[k, lag - 1] for k, lag in rows]
            return after, [ops.select(x, 0, 0) for x in new]

        _, scan_outputs = ops.scan(step, carried, list(self.scan_inputs.values()), self.trips)
        return [ops.concat(pair, 0) for pair in zip(firsts, scan_outputs, strict=True)]

    def _is_inside(self, x: Any) -> bool:
        return isinstance(x, te.Tensor) and bool(self.outer.graph.open[key_of(x.op)])

    def _inside(self, x: Any) -> list[Any]:
        reads = self.outer.graph.reads[key_of(x.op)]
        return [y for y in reads if self._is_inside(y) and key_of(y) not in self.states]

    def _prepare(self, x: Any) -> tuple[Any, Shape, Expression, list[Any], list[str]]:
        """A tensor of the body, with a tree that reads rows, and their keys and names."""
        if not isinstance(x.op, te.ComputeOp) or not x.shape:
            raise UnsupportedError(f"{describe(x)} in its body is no te.compute over the steps")
        parser, shape, time = Parser(self.outer.sizes), self.outer.shape(x), axis(0)
        tree = parser.body(x.op, int(x.value_index))
        loops = tree.extents if isinstance(tree, Reduction) else ()
        whole = (
            self.trips,
            *shape[1:],
            *(n.size if isinstance(n, Integer) else None for n in loops),
        )
        places: dict[Any, tuple[int, str]] = {}

        def load(key: Any, name: str, dtype: str, *index: Expression) -> Expression:
            return Load(dtype, places.setdefault(key, (len(places), repr(name)))[0], index)

        def leaf(part: int | sz.Symbol) -> Expression:
            if part != time:
                return Integer("int64", part if isinstance(part, int) else part.size)
            if "time" not in self.scan_inputs:
                self.scan_inputs["time"] = ops.arange(self.trips, self.begin)
            return load("time", "time", "int64")

        def visit(tree: Expression) -> Expression:
            dtype = tree.dtype
            if isinstance(tree, Sized) and time in sz.symbols(tree.size):
                names = _TREES | {"min": "minimum", "max": "maximum"}
                algebra = {sign: partial(combine, name, "int64") for sign, name in names.items()}
                number = sz.fold(tree.size, leaf, algebra)
                if isinstance(tree, Integer):
                    return combine("cast", dtype, number)
                return Apply(dtype, "less_equal", (literal(0, "int64"), number))
            if not isinstance(tree, Load):
                return tree.map(visit)
            source, index = parser.operands[tree.place], tree.index
            if self._is_inside(source):
                key = key_of(source), self._lag(x, source, index[0])
                return load(key, source.name, dtype, literal(0, "int64"), *map(visit, index[1:]))
            if row := self._slice(self.outer.values[key_of(source)], index, whole):
                return load(row[0], source.name, dtype, *row[1])
            return load(key_of(source), source.name, dtype, *map(visit, index))

        tree = visit(tree)
        return x, (1, *shape[1:]), tree, list(places), [name for _, name in places.values()]

    def _lag(self, reader: Any, source: Any, entry: Expression) -> int:
        lag = axis(0).size - entry.size if isinstance(entry, Integer) else None
        if key_of(source) not in self.states:
            if lag != 0:
                raise UnsupportedError(f"{reader.name!r} reads {source.name!r} at another step")
            return 0
        if not isinstance(lag, int):
            raise UnsupportedError(f"{reader.name!r} reads the state at no fixed distance back")
        if lag < 1 or not sz.at_most(lag, self.begin):
            raise ModelError(
                f"{reader.name!r} reads the state {lag} steps back, "
                f"but it has {self.begin} first values"
            )
        self.lags[key_of(source)] = max(self.lags[key_of(source)], lag)
        return lag

    def _slice(
        self, x: Value, index: tuple[Expression, ...], whole: Any
    ) -> tuple[Any, list[Expression]] | None:
        """What a step reads of an outer tensor as a slice of a view: its key, and the index."""
        sizes = [entry.size for entry in index if isinstance(entry, Integer)]
        if len(sizes) < len(index):
            return None
        used = sz.symbols(*sizes)
        axes = [k for k in range(1, len(whole)) if axis(k) in used]
        extents = [whole[k] for k in axes]
        if axis(0) not in used or None in extents or any(map(is_axis, sz.symbols(*extents))):
            return None
        shape = tuple(n if k == 0 or k in axes else 1 for k, n in enumerate(whole))
        box = Box([x], [""], (self.begin, *(0,) * (len(shape) - 1)), shape, guarded=True)
        with suppress(Irregular):
            view = ops.reshape(box.load(Load(x.dtype, 0, index)), (self.trips, *extents))
            key = "slice", len(self.scan_inputs)
            self.scan_inputs[key] = view
            return key, [Integer("int64", axis(k).size) for k in axes]
        return None
