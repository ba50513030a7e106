"""A sample of ONNX's node tests. `node_suite.py` runs them all."""

import random

import node_suite
import onnx

from roulade.frontend.onnx import supported_operators

SAMPLE = 40


def test_a_seeded_sample_of_the_node_tests():
    tests = node_suite.node_tests()
    names = random.Random(0).sample(sorted(tests), SAMPLE)
    outcomes = {name: node_suite.outcome(tests[name]) for name in names}
    assert {name: o for name, o in outcomes.items() if o[0] in ("wrong", "error")} == {}
    assert sum(kind == "passed" for kind, _ in outcomes.values()) >= 0.9 * SAMPLE


def test_supported_operators_are_converters_and_function_bodies():
    names = supported_operators()
    assert names == sorted(set(names))
    assert {"LSTM", "Loop", "Conv", "Attention", "HardSwish"} <= set(names)
    assert not {"SequenceMap", "StringConcat"} & set(names)
    assert all(map(onnx.defs.has, names))
