"""Which nodes may run where the model would not have run them, or before its checks."""

from ..ir import Node
from ..ir.ranges import is_within
from ..ir.sizes import at_most
from .concatenation import Concat
from .contraction import Contract
from .elementwise import Iota, Pointwise
from .reductions import Reduce
from .views import Copy, View, source_of


def is_speculable(node: Node) -> bool:
    """Whether a node cannot fail, and stays inside its operands whatever `Require` came first."""
    op = node.op
    if not isinstance(op, View | Iota | Pointwise | Copy | Concat | Contract | Reduce):
        return False
    reads = isinstance(op, View) and 0 not in op.shape
    if reads and not all(map(is_within, source_of(node.output), node.inputs[0].shape)):
        return False
    return all(at_most(0, extent) for extent in node.output.shape) and not op.may_fail(node)
