"""States a task's stages as a TensorIR function, for MetaSchedule to analyse and to schedule.

Extents are the stated ones. TVM decides where and in what order each element is computed, and never
how: its passes would fold `x * 0` and lose a NaN. So a function that TIR has no node for is a call.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import tvm
from tvm import te, tirx

from ...codegen.statements import stored_as
from ...ir import Index, Size, Symbol, Value
from ...ir import sizes as sz
from ...ir.indexing import broadcast_index, flatten, unflatten
from ...ops.elementwise import Elementwise
from ...ops.primitive import Primitive
from ...ops.reductions import identity
from ...ops.terms import Term, literal
from .stages import Axis, Declined, Element, Output, Reduction, Stage, Stages

_NODE_LIMIT = 2000  # Of one block's expression, with what it shares written out.
_NODES = {
    **dict.fromkeys(("add", "sum"), tirx.Add),
    **dict.fromkeys(("mul", "prod"), tirx.Mul),
    **dict.fromkeys(("maximum", "max"), tirx.Max),
    **dict.fromkeys(("minimum", "min"), tirx.Min),
    "sub": tirx.Sub,
    "div": tirx.Div,
}
_INDICES = sz.ALGEBRA | {"min": tirx.min, "max": tirx.max}


def module_of(stages: Stages) -> Any:
    task = stages.task
    tensors: dict[Value | Stage, Any] = {
        x: te.placeholder(_extents(map(task.typical, x.shape)), stored_as(x.dtype), f"input{k}")
        for k, x in enumerate(task.graph.inputs)
    }
    if weight := stages.weight:
        x = weight.element.value
        shape = _extents(axis.stated for axis in weight.axes)
        tensors[x] = tensors[weight] = te.placeholder(shape, x.dtype, "weight")
    needs = {}
    for stage in stages.all:
        block = _Block(stages, stage, tensors)
        tensors[stage] = block.tensor(stages.name(stage))
        needs[stages.name(stage)] = block.needs
    outputs = [tensors[stage] for stage in stages.all if isinstance(stage, Output)]
    function = te.create_prim_func([tensors[x] for x in task.graph.inputs] + outputs)
    schedule = tvm.s_tir.Schedule(function.with_attr("task", task.key))
    for name in reversed(needs):
        reads = {read.source.name for read in schedule.get(schedule.get_sblock(name)).reads}
        if not needs[name] <= reads:
            raise Declined("TVM has simplified a read away")
    return schedule.mod


class _Block:
    """The `Scope` in which a stage's element is one expression."""

    is_device = False
    has_float16 = True

    def __init__(self, stages: Stages, stage: Stage, tensors: dict[Value | Stage, Any]) -> None:
        self.stages, self.stage, self.tensors = stages, stage, tensors
        self.needs: set[str] = set()  # The stages that it reads.
        self._window = stage.window if isinstance(stage, Reduction) else ()
        self._at = {axis.symbol: axis.symbol.size for axis in (*stage.axes, *self._window)}
        self._symbols: dict[Symbol, Any] = {s: _integer(n) for s, n in stages.task.sizes.items()}
        self._elements: dict[Element, Term] = {}
        self._numbers = count()

    def tensor(self, name: str) -> Any:
        shape = _extents(axis.stated for axis in self.stage.axes)
        return te.compute(shape, lambda *index: self._body(index), name)

    def _body(self, index: Sequence[Any]) -> Any:
        stage, dtype = self.stage, stored_as(self.stage.element.value.dtype)
        window = [te.reduce_axis((_integer(0), _integer(x.stated)), "k") for x in self._window]
        variables = (*index, *(k.var for k in window))
        self._symbols.update(zip(self._at, variables, strict=True))
        if not isinstance(stage, Reduction):
            return self._read(stage.element).to(dtype).expr
        term, *others = (self._read(factor).to(dtype) for factor in stage.factors)
        term = term.apply(tirx.Mul, *others) if others else term
        first = literal(self, identity(stage.function, stage.element.value.dtype), dtype).expr
        node = _NODES[stage.function]
        return te.comm_reducer(lambda a, b: node(a, b), lambda _: first)(term.expr, window)

    def read(self, value: Value, index: Index) -> Term:
        element = Element(value, flatten(index, value.shape))
        if element not in self._elements:
            self._elements[element] = self.keep(self._computed(element, index))
        return self._elements[element]

    def _read(self, element: Element) -> Term:
        return self.read(element.value, unflatten(element.position, element.value.shape))

    def _computed(self, element: Element, index: Index) -> Term:
        x = element.value
        if x.data is not None:  # A zero would take its factor's reads with it.
            return literal(self, x.data.item(), x.dtype) if x.data else self.call("zero", x.dtype)
        if found := self.stages.find(element, self.stage, self._at):
            return self._staged(*found)
        if x.node is None:
            return self._load(x, index, x.dtype)
        assert isinstance(x.op, Primitive)
        if not isinstance(x.op, Elementwise):
            return x.op.element(x.node, index, self)
        terms = [self.read(y, broadcast_index(index, y.shape)) for y in x.node.inputs]
        if x.op.function in _NODES and x.dtype != "bool":
            return terms[0].apply(_NODES[x.op.function], terms[1])
        return self.call(x.op.function, x.dtype, *terms)

    def _staged(self, stage: Stage, column: Size) -> Term:
        def entry(axis: Axis) -> Size:
            is_column = isinstance(stage, Reduction) and axis not in self.stages.rows
            return column if is_column else axis.symbol.size

        columns = [axis.extent for axis in stage.axes if axis not in self.stages.rows]
        if not (sz.at_most(0, column) and sz.at_most(column + 1, sz.product(columns))):
            raise Declined("a stage reads another row than its own")
        self.needs.add(self.tensors[stage].name)
        return self._load(stage, tuple(map(entry, stage.axes)), stage.element.value.dtype)

    def _load(self, source: Value | Stage, index: Index, dtype: str) -> Term:
        entries = [self.integer(i) for i in index]
        expr = self.tensors[source](*(entry.expr for entry in entries))
        nodes = 1 + sum(entry.nodes for entry in entries)
        return Term(self, tvm.runtime.convert(expr), stored_as(dtype), 1, nodes).to(dtype)

    def keep(self, term: Term) -> Term:
        if term.nodes > _NODE_LIMIT:
            raise Declined("its expression is too large")
        return term

    def integer(self, size: Size) -> Term:
        def leaf(x: int | Symbol) -> Any:
            return _integer(x) if isinstance(x, int) else self._symbols[x]

        return Term(self, sz.fold(size, leaf, _INDICES), "int64")

    def as_index(self, term: Term, extent: Size) -> Size:
        symbol = Symbol(f"d{next(self._numbers)}", 0, extent - 1)
        self._symbols[symbol] = self.keep(term).expr
        return symbol.size

    def choose(self, condition: Term, yes: Callable[[], Term], no: Callable[[], Term]) -> Term:
        first, second = yes(), no()
        return condition.apply(tirx.if_then_else, first, second, dtype=first.dtype)

    def split(self, i: Size, at: Size, low: Callable[[], Term], high: Callable[[], Term]) -> Term:
        if sz.at_most(i + 1, at) or sz.at_most(at, i):
            return high() if sz.at_most(at, i) else low()
        return self.choose(self.integer(i) < self.integer(at), low, high)

    def repeat(
        self, count: Size, first: Sequence[Term], step: Callable[..., Sequence[Term]]
    ) -> list[Term]:
        """A loop within an element is no loop of the block. It is stated by one of its trips."""
        trips = self.integer(count)
        i = self.as_index(self.call("trip", "int64", trips), count)
        return [self.call("repeat", x.dtype, trips, x) for x in step(i, first, lambda: None)]

    def call(self, function: str, dtype: str, *arguments: Term) -> Term:
        expr = tirx.call_pure_extern(dtype, function, *(term.expr for term in arguments))
        return self.keep(Term(self, expr, dtype, nodes=1 + sum(x.nodes for x in arguments)))


def _integer(number: int) -> Any:
    return tirx.IntImm("int64", number)


def _extents(extents: Any) -> list[Any]:
    return [_integer(n) for n in extents]
