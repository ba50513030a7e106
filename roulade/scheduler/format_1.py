"""Finds the tasks that records of format 1 belong to.

Such a record has only a hash of its kernel's graph, as the debug printer of that time showed it.
So this is that printer, with the names of that time. It must never change.
"""

import hashlib

from ..codegen import GENERATOR
from ..ir import Node, Value
from ..partition import Task
from ..partition.forms import TAGS, attributes_of

# By an operator's tag: its class, and its fields.
_NAMES = {
    "argsort": "ArgSort descending",
    "bitcast": "BitCast dtype",
    "bounded": "Bounded extent wrap",
    "cast": "Cast dtype",
    "concat": "Concat axis",
    "copy": "Copy",
    "elementwise": "Elementwise function",
    "formula": "Formula shape tree",
    "gather": "Gather axis",
    "iota": "Iota count start",
    "matmul": "Contract batch",
    "reduce": "Reduce function depth",
    "scatter": "Scatter combine",
    "scheduled": "Scheduled operator digest shapes dtypes arguments work is_regular",
    "view": "View shape source",
}


def keys_in_format_1(task: Task) -> list[str]:
    """Of one specialization: none if it had no key, or if its code is no longer the same.

    An input's size that may now be 0 was at least 1 then, which gives a second.
    """
    operators = [_operator(node) for node in task.graph.nodes]
    if GENERATOR != 1 or None in operators:
        return []
    graph, names = task.graph, dict[Value, str]()

    def kind(x: Value) -> str:
        return f"{x.dtype}[{', '.join(map(str, x.shape))}]"

    def name(x: Value) -> str:
        if x.data is not None:
            return f"{kind(x)}({x.data.item()!r})"
        return names.setdefault(x, f"%{len(names)}")

    lines = [f"graph({', '.join(f'{name(x)}: {kind(x)}' for x in graph.inputs)}):"]
    for node, operator in zip(graph.nodes, operators, strict=True):
        call = f"{operator}({', '.join(map(name, node.inputs))})"
        lines.append(f"  {name(node.output)}: {kind(node.output)} = {call}")
    pattern = task.pattern and "Pattern(digest={!r}, density={!r})".format(*task.pattern)
    lines.append(f"  return {', '.join(map(name, graph.outputs))}")
    rest = f"{task.parts} {task.packed} {pattern}" + "".join(f" {x!r}" for x in task.operators)
    lows = [symbol.low for symbol in task.symbols], [1] * len(task.symbols)
    texts = ("\n".join([*lines, f"{low} {rest}"]) for low in lows)
    return [hashlib.sha256(text.encode()).hexdigest()[:20] for text in texts]


def _operator(node: Node) -> str | None:
    words, values = _NAMES.get(TAGS[type(node.op)], "").split(), attributes_of(node.op)
    if len(words) != 1 + len(values):
        return None
    return f"{words[0]}({', '.join(map('{}={!r}'.format, words[1:], values))})"
