"""A graph as text, with values numbered in order of appearance."""

from collections.abc import Iterator, Sequence

from .graph import Graph, Value


def show(graph: Graph) -> str:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        if value.data is not None and value.count == 1:
            return f"{value.type}({value.data.item()!r})"
        text = names.setdefault(value, f"%{len(names)}")
        return text if value.data is None else f"{text}: const {value.type}"

    def declare(values: Sequence[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}graph({declare(graph.inputs)}):"
        for node in graph.nodes:
            call = f"{node.op}({', '.join(map(name, node.inputs))})"
            yield f"{indent}  {declare(node.outputs) or '_'} = {call}"
            for body in node.bodies:
                yield from lines(body, indent + "    ")
        yield f"{indent}  return {', '.join(map(name, graph.outputs))}"

    return "\n".join(lines(graph, ""))
