"""A rough count of a nest's cycles. It keeps hopeless schedules from costing a trial."""

from math import prod

from ...codegen import Target
from ...ir import sizes as sz
from .nests import Loop, Merge, Reset, Step
from .stages import Operand, Reduction, Stages
from .writing import has_squares, lanes_of, register_tile

_LATENCY = 4  # Cycles, from one addition into a total to the next.
_TILE_CYCLES = 2  # For each vector, to add its total into memory.
_GATHER_CYCLES, _SQUARE_CYCLES = 1.5, 0.4  # For each element that is read across its rows.


def cycles(root: Loop, stages: Stages, target: Target) -> float:
    copied = [step.stage for _, step in root.steps() if isinstance(step.stage, Operand)]
    laid_out = {stage.element for stage in (*copied, stages.weight) if stage}
    total = 0.0
    for loops, step in root.steps():
        shared = next((loop.extent for loop in loops if loop.parallel), 1)
        trips = prod(loop.extent for loop in loops) / shared * -(-shared // target.threads)
        reads = {} if isinstance(step, Reset | Merge) else step.stage.reads
        indices = {axis.symbol: i for axis, i in step.indices.items()}
        gathers = sum(
            sz.stride(sz.recombine(sz.substitute(position, indices)), loops[-1].symbol)
            not in (0, 1)
            for element, position in reads.items()
            if element not in laid_out or step.stage is not stages.main
        )
        each = _SQUARE_CYCLES if has_squares(loops, step, target) else _GATHER_CYCLES
        total += trips * (_each(loops, step, target) + each * gathers)
    return total


def _each(loops: tuple[Loop, ...], step: Step, target: Target) -> float:
    """For one element, if a cycle starts an operation on one vector and loads another."""
    last, lanes = loops[-1], lanes_of(step, target)
    along = [x for x in step.target.at[-1:] if sz.stride(x, last.symbol) not in (0, None)]
    vectors = -(-last.extent // lanes) if along and not last.parallel else last.extent
    summed, tile = register_tile(loops, step, target)
    if not summed:
        return vectors / last.extent * (1 + _TILE_CYCLES * isinstance(step.stage, Reduction))
    steps = prod(loop.extent for loop in summed)
    rows, elements = prod(x.extent for x in tile[:-1]), prod(x.extent for x in tile)
    vectors = vectors if tile else 1
    busy = max(rows * vectors + (rows + vectors) / 4, _LATENCY)
    spilled = max(0, rows * vectors + vectors + 2 - target.registers)
    return (busy + 2 * spilled + _TILE_CYCLES * rows * vectors / steps) / elements
