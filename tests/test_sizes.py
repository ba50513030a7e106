"""Whatever the algebra of sizes simplifies or proves must hold for plain integers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from roulade.ir import Symbol
from roulade.ir.indexing import any_index, flatten, unflatten
from roulade.ir.sizes import ALGEBRA, at_most, evaluate, recombine

n = Symbol("n")
i = Symbol("i", 0, n.size - 1)
j = Symbol("j", 0, 3)
POINTS = [{n: a, i: b, j: c} for a in (1, 2, 3, 7) for b in range(a) for c in range(4)]
PLAIN = ALGEBRA | {"min": min, "max": max}

divisors = st.sampled_from([1, 2, 3, 4, 6, n, ("*", n, 4), ("+", n, 1)])
trees = st.recursive(
    st.sampled_from([n, i, j]) | st.integers(-5, 8),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "*", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["//", "%"]), tree, divisors)
    ),
    max_leaves=7,
)


def compute(tree, values, operators):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(compute(side, values, operators) for side in tree[1:]))
    return values.get(tree, tree)


def symbolic(tree):
    return compute(tree, {symbol: symbol.size for symbol in (n, i, j)}, ALGEBRA)


@given(trees, trees)
@settings(max_examples=500, derandomize=True, deadline=None)
def test_simplifying_and_proving_are_sound(a, b):
    size, proven = recombine(symbolic(a)), at_most(symbolic(a), symbolic(b))
    for point in POINTS:
        assert evaluate(size, point) == compute(a, point, PLAIN)
        assert not proven or compute(a, point, PLAIN) <= compute(b, point, PLAIN)


def test_a_reshape_and_its_inverse_cancel():
    for shape in itertools.permutations((n.size, 4, n.size + 2)):
        index = any_index(shape)
        assert unflatten(flatten(index, shape), shape) == index
        (position,) = any_index((shape[0] * shape[1] * shape[2],))
        assert flatten(unflatten(position, shape), shape) == position
