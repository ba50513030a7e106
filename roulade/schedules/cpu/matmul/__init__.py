"""The templates for matmuls on CPUs. A form has its knobs in one file, its loops in another."""

from ....codegen import Target
from ....ops.quantized import BlockMatmul, IntegerMatmul
from ....partition import Task
from .dense import Matmul
from .integers import Integers
from .quantized import Bytes, InBlocks
from .sparse import Sparse
from .winograd import Winograd

_WINOGRAD_FROM = 0.2  # The density above which it saves a convolution more than skipping zeros.


def matmul_template(task: Task, target: Target) -> Matmul:
    if isinstance(task.anchor.op, IntegerMatmul):
        return Bytes(task, target)
    if isinstance(task.anchor.op, BlockMatmul):
        return InBlocks(task, target)
    forms: list[Sparse | Winograd | Integers] = [Sparse(task, target), Winograd(task, target)]
    if task.pattern and task.pattern.density > _WINOGRAD_FROM:
        forms.reverse()
    forms.append(Integers(task, target))
    return next((form for form in forms if form.applies), Matmul(task, target))
