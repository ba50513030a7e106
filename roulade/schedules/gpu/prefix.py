"""Running totals across the items of a work group."""

from ...codegen.grid import GridBuilder
from ...ir import Size
from ...ops.reductions import COMBINE, identity
from ...ops.terms import Term, literal
from .template import powers


def prefixes(
    code: GridBuilder, item: Size, items: int, own: Term, function: str
) -> tuple[Term, Term]:
    """The total of the items before this one, and that of all. Every item must come here.

    Hillis and Steele's method: each round adds the total that lies twice as far back. The first
    half of the memory holds what adds nothing, so no item needs a branch.
    """
    totals, place = code.shared(own.dtype, 2 * items), items + item
    code.store(totals, item, literal(code, identity(function, own.dtype), own.dtype))
    code.store(totals, place, own)
    for gap in powers(items // 2):
        code.barrier()
        pair = code.load(totals, place - gap), code.load(totals, place)
        total = code.keep(COMBINE[function](*pair))
        code.barrier()
        code.store(totals, place, total)
    code.barrier()
    before, whole = (code.keep(code.load(totals, at)) for at in (place - 1, 2 * items - 1))
    code.barrier()
    return before, whole
