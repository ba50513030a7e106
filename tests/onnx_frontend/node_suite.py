"""Runs ONNX's node tests through `roulade.compile(model).run(feeds)`.

    python tests/onnx_frontend/node_suite.py [PATTERN] [--executor vm] [--verbose]

The tests are those of the default domain whose inputs and outputs are plain tensors of a supported
dtype. The exit code is 1 if any gives a wrong result, or an error other than UnsupportedError.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx

import roulade
from roulade.frontend.onnx.tensors import CODES

# Where the true result is 0, these expect the 2e-7 that NumPy's float32 transform leaves.
ABSOLUTE_TOLERANCES = {"test_dft_inverse": 1e-6, "test_dft_inverse_opset19": 1e-6}

# These expect NumPy's own random numbers, so only their shapes and types count.
RANDOM = re.compile("test_(bernoulli|training_dropout(?!_zero_ratio))")


@cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return {test.name: test for test in collect_testcases(None) if _is_plain(test.model.graph)}


def _is_plain(graph):
    types = {entry.type.tensor_type.elem_type for entry in (*graph.input, *graph.output)}
    return types <= set(CODES.values()) and all(node.domain == "" for node in graph.node)


def check(test, executor="auto"):
    """Raises AssertionError if a result is wrong."""
    compiled = roulade.compile(test.model, executor=executor, check=False)
    for inputs, outputs in test.data_sets:
        names = (entry.name for entry in test.model.graph.input)
        results = compiled.run(dict(zip(names, map(_array, inputs), strict=False)))
        for result, expected in zip(results.values(), map(_array, outputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if RANDOM.match(test.name):
                continue
            if expected.dtype.kind == "f":
                atol = ABSOLUTE_TOLERANCES.get(test.name, test.atol)
                np.testing.assert_allclose(result, expected, test.rtol, atol)
            else:
                np.testing.assert_array_equal(result, expected)


def _array(data):
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.array(data)
    )


def outcome(test, executor="auto"):
    try:
        check(test, executor)
    except roulade.UnsupportedError as error:
        return "unsupported", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "error", repr(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--executor", default="auto", choices=("auto", "graph", "vm"))
    parser.add_argument("--verbose", action="store_true", help="list the tests that pass too")
    options = parser.parse_args()
    counts = Counter(dict.fromkeys(("passed", "unsupported", "wrong", "error"), 0))
    for name, test in node_tests().items():
        if re.search(options.pattern, name):
            kind, reason = outcome(test, options.executor)
            counts[kind] += 1
            if kind != "passed" or options.verbose:
                print(f"{kind:12} {name}  {' '.join(reason.split())[:300]}", flush=True)
    print(f"{counts.total()} tests:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return int(counts["wrong"] + counts["error"] > 0)


if __name__ == "__main__":
    sys.exit(main())
