"""Guesses which outputs are meant to feed which inputs, for `inspect` to suggest."""

import re

from onnx import GraphProto, ValueInfoProto

from .inputs import declared_inputs

# Words by which exporters tell a state's two ends apart.
_ENDS = {"in", "input", "inputs", "out", "output", "outputs", "new", "next", "prev", "previous"}
_ENDS |= {"old", "past", "present", "updated", "initial", "final"}


def likely_pairs(graph: GraphProto) -> dict[str, str]:
    """By their names, or else by their order and types. The first input is the signal."""
    names = [name for name, x in declared_inputs(graph).items() if not x.has_default]
    inputs = [x for x in graph.input if x.name in names[1:]]
    outputs, pairs = list(graph.output), dict[str, str]()

    def pair(x: ValueInfoProto, candidates: list[ValueInfoProto]) -> None:
        if candidates and x.name not in pairs:
            pairs[x.name] = candidates[0].name
            outputs.remove(candidates[0])

    for x in inputs:
        alike = [y for y in outputs if _may_feed(y, x) and _stem(y.name) == _stem(x.name) != ""]
        pair(x, alike)
    for x in inputs:
        later = (y for y in outputs if y.name != graph.output[0].name)
        pair(x, [y for y in later if _may_feed(y, x) and _is_memory(x)])
    return {name: pairs[name] for name in names if name in pairs}


def _stem(name: str) -> str:
    """`h0` and `hn`, `state` and `stateN`, `past_key_values.0.key` and `present.0.key` agree."""
    name = re.sub(r"(?<=^[hc])[0n]$|(?<=[a-z])N$", "", name).replace("key_values", "")
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    kept = [word for word in words if word not in _ENDS]
    is_numbered = all(map(str.isdigit, kept)) and not {"past", "present"} & set(words)
    return "" if is_numbered else " ".join(kept)  # `input_3` says nothing of `output_3`.


def _may_feed(output: ValueInfoProto, x: ValueInfoProto) -> bool:
    a, b = output.type.tensor_type, x.type.tensor_type
    if a.elem_type != b.elem_type:
        return False
    if not a.HasField("shape") or not b.HasField("shape"):
        return True
    extents = ((m.dim_value, n.dim_value) for m, n in zip(a.shape.dim, b.shape.dim, strict=False))
    return len(a.shape.dim) == len(b.shape.dim) and all(
        m == n or min(m, n) <= 0 for m, n in extents
    )


def _is_memory(x: ValueInfoProto) -> bool:
    """Lengths and rates have the types of others too, so a type counts only from rank 2."""
    return len(x.type.tensor_type.shape.dim) >= 2
