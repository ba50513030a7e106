"""Writes a task as TVM's tensor expressions, as TVM's own importers would give it to the search.

Views are folded into their readers. A constant weight's layout is left to the search, and tanh and
sigmoid are TOPI's approximation, since the exact ones do not vectorise.
"""

import operator
from functools import cache

import tvm
from tvm import te, topi

from roulade.ir import sizes
from roulade.ir.indexing import axis_symbols
from roulade.ops.views import View

ALGEBRA = sizes.ALGEBRA | {"min": te.min, "max": te.max}
BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "maximum": te.max}
REDUCTIONS = {"max": te.max, "sum": te.sum}


def module_of(task):
    """Its function takes the task's inputs and then its outputs, and has its key as `task`."""
    graph = task.graph

    def read(x, index):
        if x.data is not None:
            return tvm.tirx.const(x.data.item(), x.dtype)
        index = [0 if extent == 1 else i for i, extent in zip(index, x.shape, strict=True)]
        if x.node is None or not isinstance(x.node.op, View) or x in graph.outputs:
            return tensor(x)(*index)
        return viewed(x.node, index)

    def viewed(node, index):
        axes = dict(zip(axis_symbols(node.output.shape), index, strict=True))
        source = [sizes.fold(i, lambda leaf: axes.get(leaf, leaf), ALGEBRA) for i in node.op.source]
        return read(node.inputs[0], source)

    def summed(node, index):
        (a, b), (batch, _, depth, _) = node.inputs, node.op.extents(node)
        terms = [te.reduce_axis((0, extent)) for extent in depth]
        left, right = [*index[:-1], *terms], [*index[: len(batch)], *terms, index[-1]]
        return te.sum(read(a, left) * read(b, right), terms)

    def reduced(node, index):
        (x,), depth = node.inputs, node.op.depth
        terms = [te.reduce_axis((0, extent)) for extent in x.shape[-depth:]]
        return REDUCTIONS[node.op.name](read(x, [*index[:-depth], *terms]), terms)

    def joined(node, index, first=0, start=0):
        x, axis = node.inputs[first], node.op.axis
        own = read(x, [*index[:axis], index[axis] - start, *index[axis + 1 :]])
        if first + 1 == len(node.inputs):
            return own
        end = start + x.shape[axis]
        return te.if_then_else(index[axis] < end, own, joined(node, index, first + 1, end))

    def mapped(node, index):
        return BINARY[node.op.name](*(read(x, index) for x in node.inputs))

    elements = {"view": viewed, "matmul": summed, "concat": joined}
    elements |= dict.fromkeys(REDUCTIONS, reduced) | dict.fromkeys(BINARY, mapped)

    @cache
    def tensor(x):
        if (node := x.node) is None:
            return te.placeholder(x.shape, x.dtype, f"input{graph.inputs.index(x)}")
        name = f"{node.op.name}{graph.nodes.index(node)}"
        if node.op.name in ("tanh", "sigmoid"):
            scale = 1.0 if node.op.name == "tanh" else 0.5
            y = topi.fast_tanh(te.compute(x.shape, lambda *i: read(*node.inputs, i) * scale, name))
            return y if scale == 1 else y * 0.5 + 0.5
        if node.op.name not in elements:
            raise NotImplementedError(f"{task.name}: no tensor expression for {node.op.name}")
        packed = node is task.anchor and task.packed is not None
        attrs = {"layout_free_placeholders": [tensor(node.inputs[1])]} if packed else None
        return te.compute(x.shape, lambda *i: elements[node.op.name](node, i), name, attrs=attrs)

    function = te.create_prim_func([tensor(x) for x in (*graph.inputs, *graph.outputs)])
    return tvm.IRModule({"main": function.with_attr("task", task.key)})
