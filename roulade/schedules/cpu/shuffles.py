"""Moves elements between the lanes of vectors."""

from collections.abc import Sequence

from tvm import tirx

from ...codegen import Target
from ...ops.terms import Term

# By lanes of float32, and by how many vectors they choose among.
_PICKS = {
    (8, 1): "x86.avx2.permps",
    (16, 1): "x86.avx512.permvar.sf.512",
    (16, 2): "x86.avx512.vpermi2var.ps.512",
}


def shuffled(terms: Sequence[Term], lanes: Sequence[int]) -> Term:
    """These lanes of the terms, laid end to end."""
    first = terms[0]
    if len(terms) == first.lanes == 1:
        return first
    expr = tirx.Shuffle([term.expr for term in terms], list(lanes))
    return first.scope.keep(Term(first.scope, expr, first.dtype, len(lanes), nodes=2))


def transposed(vectors: list[Term], rows: int, lanes: int) -> list[Term]:
    """A matrix of so many rows, laid out in vectors, transposed. All counts are powers of two.

    Interleaving the two halves rotates the bits of each element's position by one.
    """
    half = len(vectors) // 2
    vectors = [widened(vector, lanes) for vector in vectors]
    zipped = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
    for _ in range(rows.bit_length() - 1 if half else 0):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffled(pair, zipped[k : k + lanes]) for pair in pairs for k in (0, lanes)]
    return vectors


def widened(term: Term, lanes: int) -> Term:
    """A term that is the same in all lanes, as a real vector."""
    return Term(term.scope, term.spread(lanes), term.dtype, lanes, term.nodes)


def pick_widths(target: Target, dtype: str) -> list[int]:
    """Among how many vectors `picked` can choose, in one instruction."""
    lanes = target.lanes(dtype) if dtype == "float32" and "avx2" in target.features else 0
    return [count for own, count in _PICKS if own == lanes]


def picked(vectors: Sequence[Term], lanes: Term) -> Term:
    """`shuffled`, by a vector of int32 that is known only at run time."""
    first, *others = vectors
    return first.intrinsic(_PICKS[first.lanes, len(vectors)], lanes, *others)
