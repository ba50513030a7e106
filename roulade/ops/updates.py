"""A write to a part of a tensor, which costs only that part if the old tensor is not needed."""

from dataclasses import dataclass

from ..ir import Index, Loop, Node, Shape, Size, Type, Value
from ..ir.control import Append
from .lookups import inside
from .primitive import Kind, Primitive
from .terms import Scope
from .views import base_of


@dataclass(frozen=True)
class Update(Primitive):
    """Its first operand, as a flat tensor, with blocks of its second written into it in order:

        for k, block in enumerate(blocks):
            for index, element in np.ndenumerate(block):
                flat[start + offsets[k] + np.dot(index, strides)] = element

    The int64 `offsets` are a third operand, or else 0. `combine` is as for `Scatter`. Two
    blocks are the same elements or have none in common. Only the blocks may be a view.

    The kernel does the writes alone. The host program sees to it that the result holds the first
    operand beforehand: by giving it the same memory if it can, and otherwise by a copy.
    """

    combine: str
    start: Size
    strides: Shape
    kind = Kind.OPAQUE

    def infer(self, node: Node) -> list[Type]:
        return [node.inputs[0].type]

    def flops(self, node: Node) -> Size:
        return node.inputs[1].count

    def distance(self, index: Index) -> Size:
        """From the first element of a block to this one."""
        return sum(i * stride for i, stride in zip(index, self.strides, strict=True))

    def corner(self, node: Node, block: Size, scope: Scope) -> Size:
        """Where the first element of a block goes."""
        x, blocks, *offsets = node.inputs
        if not offsets:
            return self.start
        last = self.start + self.distance(tuple(n - 1 for n in blocks.shape[1:]))
        return self.start + inside(scope.read(offsets[0], (block,)), x.count - last)


def overwritten(node: Node) -> list[Value]:
    """The tensors that a node writes into, if it can: it should be the last to read them."""
    if isinstance(node.op, Update | Append):
        return [base_of(node.inputs[0])]
    inner = [x for body in node.bodies for other in body.nodes for x in overwritten(other)]
    if isinstance(node.op, Loop):
        carried = zip(node.inputs[: node.op.carried], node.bodies[0].inputs, strict=False)
        return [base_of(first) for first, x in carried if x in inner]
    return list(dict.fromkeys(inner))
