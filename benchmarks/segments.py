"""Compares a model that rounds its activations with ONNX Runtime, between the roundings.

End to end, two correct engines drift apart. A last bit tips a rounding, the step that this adds
tips many more in the next layer, and after a few layers the two share none of their rounding
errors. So the library also gives each tensor that is about to be rounded, and ONNX Runtime goes on
from those in place of its own. Every operator is then compared on equal inputs, as closely as
floats allow.
"""

import numpy as np
import onnx
import onnxruntime

import roulade

TOLERANCE = 2e-4  # Of the norm.
ROUNDING = "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round"
# Two more that make much of a last bit: the sine of thousands of turns, and an empty bin's phase.
KOKORO = tuple(
    f"/decoder/decoder/generator/{name}_output_0"
    for name in ("m_source/l_sin_gen/Transpose_3", "STFT")
)


def errors(path, feeds, also=()):
    """For each output, each tensor that is rounded, and `also` these: its error over its norm.

    The library's first output comes with them.
    """
    model = onnx.load(path)
    graph = model.graph
    rounded = (node.input[0] for node in graph.node if node.op_type in ROUNDING)
    cuts = {name: f"{name}/given" for name in (*rounded, *also) if name not in feeds}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in cuts)
    got = roulade.compile(model, kwargs=feeds, check=False).run(feeds)
    for node in graph.node:
        node.input[:] = [cuts.get(name, name) for name in node.input]
    for name in cuts.values():
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # Each thread would quantise its own rows of an LSTM's state.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    wanted = session.run(list(got), feeds | {given: got[name] for name, given in cuts.items()})
    found = {name: _error(got[name], want) for name, want in zip(got, wanted, strict=True)}
    return found, got[graph.output[0].name]


def _error(got, want):
    if got.shape != want.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))
