"""Writing small models as text, and comparing them with ONNX Runtime."""

import os

import numpy as np
import onnx

import roulade
from roulade.frontend.onnx import OnnxSource

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.set_default_logger_severity(4)

EXECUTORS = ("graph", "vm")


def parse(text, opset=18, domains="", **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*numbers, dtype="int64"):
    return np.array(numbers, dtype)


def program_of(model, example=None, sizes=None, shapes=None, constants=None):
    return OnnxSource(model, example, sizes or {}, shapes, constants).convert(None)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


def check(model, *calls, **options):
    """Compiles once, and compares every call with ONNX Runtime."""
    compiled = roulade.compile(model, **options)
    for feeds in calls:
        assert_same(compiled.run(feeds).values(), reference(model, feeds))
    return compiled
