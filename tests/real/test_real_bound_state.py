"""Published ONNX models whose state stays in the library. Needs pip and a network."""

import numpy as np
import onnx
import pytest
from test_real_onnx import assert_streams_alike, silero  # noqa: F401

import roulade
from roulade.frontend.onnx.pairing import likely_pairs


@pytest.mark.parametrize("constants", [{"sr": np.array(16000)}, None])
def test_silero_vad_with_the_suggested_pairs(silero, constants):  # noqa: F811
    pairs = likely_pairs(onnx.load(silero).graph)
    assert pairs == {"state": "stateN"}
    compiled = roulade.compile(silero, state=pairs, constants=constants)
    rate = () if constants else (np.array(16000),)

    def run(feeds):
        return compiled(feeds["input"], *rate), compiled.state["state"]

    assert_streams_alike(silero, run, 16000)
