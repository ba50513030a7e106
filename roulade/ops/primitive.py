"""What every operator that computes elements has in common, and constants."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import numpy as np

from ..errors import UnsupportedError
from ..ir import DTYPES, Index, Node, Op, Shape, Size, Value
from ..ir.control import size_symbols
from ..ir.graph import OPERATORS
from .terms import Scope, Term

# A constant result may be this large even if its operands are smaller.
FOLD_LIMIT = 1 << 16


class Kind(Enum):
    """How a primitive fuses."""

    FREE = "costs nothing, so every kernel that reads it gets a copy"
    ELEMENTWISE = "each element comes from a few elements of the operands"
    REDUCE = "each element comes from a row"
    MATMUL = "a matmul"
    OPAQUE = "has a kernel to itself"
    ATTENTION = "of a task only: a matmul, a softmax of its rows, and a matmul over those"
    SCAN = "of a task only: a loop whose channels do not mix, with primitives for its body"
    LOOPS = "of a task only: loops that call kernels, and the kernels between them"


@dataclass(frozen=True)
class Primitive(Op):
    kind: ClassVar[Kind] = Kind.ELEMENTWISE

    def element(self, node: Node, index: Index, scope: Scope) -> Term:
        """One element of the result. Only FREE and ELEMENTWISE primitives have it."""
        raise NotImplementedError

    def fold(self, node: Node, *arrays: np.ndarray) -> np.ndarray | None:
        """The result for constant operands, or None to leave it to run time."""
        return None

    def lift(self, operands: list[Value]) -> Value | None:
        """The results for many trips of a loop at once, or None if there is no such form.

        Each operand has a new first axis: the trips, or 1 if it is the same for all of them.
        """
        return None

    def flops(self, node: Node) -> Size:
        return 0

    def may_fail(self, node: Node) -> bool:
        """Whether some values of the operands end the call with an error."""
        return False

    def simplify(self, node: Node) -> Sequence[Value] | None:
        if 0 in node.output.shape and self.kind is not Kind.FREE:
            return [OPERATORS["full"](node.output.shape, 0, node.output.dtype)]
        arrays = [value.data for value in node.inputs if value.data is not None]
        if len(arrays) < len(node.inputs) or size_symbols(node):
            return None
        count = node.output.count
        assert isinstance(count, int)
        if count > max(FOLD_LIMIT, sum(array.size for array in arrays)):
            return None
        if _is_quantized(arrays) and np.dtype(node.output.dtype).itemsize > 1:
            return None
        with np.errstate(all="ignore"):
            result = self.fold(node, *arrays)
            if result is None:
                return None
            result = np.asarray(result).astype(node.output.dtype, copy=False)
        assert result.shape == node.output.shape, f"{self} folds to the wrong shape"
        # The node's own result becomes the constant, so that it can still be seen how it was made.
        node.output.node, node.output.data, node.output.recipe = None, result, node
        node.output.names = frozenset().union(*(x.names for x in node.inputs))
        return [node.output]


def _is_quantized(arrays: list[np.ndarray]) -> bool:
    """Large 8-bit integers would take more bytes once widened, so their readers do that."""
    return any(x.dtype in ("int8", "uint8") and x.size > FOLD_LIMIT for x in arrays)


def constant(data: Any, dtype: str | None = None, names: Iterable[str] = ()) -> Value:
    """A constant. It shares the array's memory, which must not change until the build ends."""
    with np.errstate(over="ignore"):
        array = np.asarray(data, dtype)
    if array.dtype.name not in DTYPES:
        raise UnsupportedError(f"tensors of {array.dtype.name} are not supported")
    return Value(array.shape, array.dtype.name, data=array, names=frozenset(names))


def identity_of(data: np.ndarray) -> Hashable:
    """Equal only for equal arrays. Large ones are compared by where they lie, not by content."""
    content = data.tobytes() if data.nbytes <= FOLD_LIMIT else (data.ctypes.data, data.strides)
    return data.dtype, data.shape, content


def static(shape: Shape) -> tuple[int, ...]:
    """A shape that the caller knows to have no symbols."""
    extents = tuple(extent for extent in shape if isinstance(extent, int))
    assert len(extents) == len(shape)
    return extents
