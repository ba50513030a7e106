"""Arguments that a call makes longer, as a language model does the cache that it is given.

Such an argument comes back at another length each time. Its axes become symbolic, so that one
library serves all those calls.
"""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ....errors import InputError, RouladeError, RouladeWarning
from ....ir import Program, Size
from ..dimensions import Dimension, Dimensions, default_name, sizes_of
from ..exporting.tracing import process_wide
from ..nesting import Arguments
from .program import Machine


@dataclass(frozen=True)
class Growth:
    """Calls of this `key`, once these axes are symbolic, go to the library of `variant`."""

    dimensions: Dimensions
    key: Hashable
    variant: Hashable

    def fits(self, arguments: Arguments) -> bool:
        try:
            sizes_of(self.dimensions, arguments.names, [x.shape for x in arguments.tensors])
        except (InputError, IndexError):
            return False
        return True


def grown_axes(machine: Machine, program: Program, arguments: Arguments) -> Dimensions:
    """The fixed axes that the program extends. Those that grow alike share a size."""
    found: Dimensions = {}
    alike = dict[tuple[int, Size], Dimension]()
    for result, place in machine.traces[0].replaced.items():
        old, new = program.graph.inputs[place], program.graph.outputs[result]
        if (old.dtype, old.rank) != (new.dtype, new.rank) or 0 in old.shape:
            continue
        for axis, (n, m) in enumerate(zip(old.shape, new.shape, strict=True)):
            if isinstance(n, int) and n != m and not (isinstance(m, int) and m < n):
                own = Dimension(default_name(arguments.names[place], axis))
                found[place, axis] = alike.setdefault((n, m), own)
    return found


def for_any_length(
    trace: Callable[[], tuple[Machine, Program]], grown: Dimensions
) -> Program | None:
    """None unless the trace serves every length: the others can then still be compiled for."""
    try:
        with process_wide, warnings.catch_warnings():
            warnings.simplefilter("error", RouladeWarning)
            machine, program = trace()
    except (RouladeError, RouladeWarning):
        return None
    names = {dim.name for dim in grown.values()}
    is_bounded = any(size.high is not None for size in program.sizes if size.name in names)
    return None if is_bounded or len(machine.forms) > 1 else program
