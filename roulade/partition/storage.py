"""Says how the large weights of a partitioned graph are stored, for the report."""

from collections.abc import Iterable, Iterator

from roulade_runtime.report import WeightReport

from ..ir import Graph, Node, Value
from ..ir.sizes import product
from ..ops.bits import FromBfloat16
from ..ops.contraction import Contract
from ..ops.primitive import static
from ..ops.quantized import BlockMatmul
from ..simplify.weights import LARGE
from .kernels import Kernel


def stored_weights(graphs: Iterable[Graph]) -> list[WeightReport]:
    found = {x: report for graph in graphs for node in graph.walk() for x, report in _read_by(node)}
    large = [report for report in found.values() if product(report.shape) >= LARGE]  # type: ignore[operator]
    # A table that is tied to a weight in blocks is only that weight's bytes.
    in_blocks = {(x.name, x.nbytes) for x in large if "blocks" in x.storage}
    return [x for x in large if x.storage != "uint8" or (x.name, x.nbytes) not in in_blocks]


def _read_by(node: Node) -> Iterator[tuple[Value, WeightReport]]:
    if not isinstance(node.op, Kernel):
        return
    graph = node.op.task.graph
    matmuls = {n.inputs[1]: n for n in graph.walk() if isinstance(n.op, Contract)}
    widens = any(isinstance(n.op, FromBfloat16) for n in graph.walk())
    for x, own in zip(node.inputs, graph.inputs, strict=True):
        if x.data is None:
            continue
        shape, storage = x.shape, x.dtype
        if (matmul := matmuls.get(own)) and isinstance(matmul.op, BlockMatmul):
            shape, storage = (*matmul.op.extents(matmul)[2], x.shape[-1]), str(matmul.op.blocks)
        elif x.dtype == "uint16" and (matmul.output.dtype == "float32" if matmul else widens):
            storage = "bfloat16"
        yield x, WeightReport(", ".join(sorted(x.names)), static(shape), storage, x.data.nbytes)
