"""Small programs, one for each thing that a caller must handle."""

from dataclasses import replace

import numpy as np
from graphs import T, program_of

from roulade import ops
from roulade.ir import Symbol, Value

ANY = Symbol("N", 0).size  # A size that may be 0.


def positives():
    """(x [N]) -> the positive elements less 1, the sum, and the positive ones' places."""

    def function(x):
        places = ops.nonzero(x > 0)
        return ops.take(x, ops.select(places, 1, 0)) - 1, ops.sum_of(x, 0), places

    return program_of(function, (ANY,))


def put_rows():
    """(cache [4, 3], at [T], rows [T, 3]): `cache[at] = rows`, and gives `cache.sum(0)`."""

    def function(cache, at, rows):
        cache = ops.put(cache, [at], rows)
        return ops.sum_of(cache, 0), cache

    program = program_of(function, (4, 3), Value((T,), "int64"), (T, 3))
    return replace(program, written={1: 0}, signature=replace(program.signature, result=0))


def history():
    """(ids [T]) -> all the ids' squares so far, which it keeps as state. An id is below 10."""

    def function(ids, seen):
        seen = ops.concat([seen, ops.take(ops.constant(np.arange(10) ** 2), ids)], 0)
        return seen, seen

    program = program_of(function, Value((T,), "int64"), Value((Symbol("S", 0).size,), "int64"))
    return replace(
        program,
        input_names=["ids"],
        output_names=["squares"],
        signature=replace(program.signature, parameters={"ids": 0}, positional=["ids"], result=0),
        sizes={symbol: 20 for symbol in program.sizes if symbol.name == "T"},
        state=[np.zeros(0, "int64")],
    )
