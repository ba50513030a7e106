"""Captures Python's own `for`, `while`, `if`, `break`, `continue`, `return`, `assert` and `raise`.

sources, liveness, expressions, rewriting    Each function that the model calls is rewritten,
functions, hooks, calls, library             and then asks us wherever it needs a value.
replacements, iteration, numeric, stacking   What stands in for `range`, `int` or `torch.stack`.
frames, loops, branches, regions             Bodies are probed, and recorded between `markers`,
snapshots, forms, values, sharing, memory    with all that they change turned into tensors.
scope, bindings, marks                       What is older than a body, and what is bound after it.
runs, columns, sequences, indexing, results  Lists may have any length.
symbols, constants, subscripts               What is known about numbers and tensors.
following                                    The way in, and the fallbacks.
"""
