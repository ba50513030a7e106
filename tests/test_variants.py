"""A model that is compiled at its calls is one model, with one state."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import roulade


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        return self.count.add_(1) + 0, x.sin()


SHORT, LONG = torch.ones(3), torch.ones(5000)


@pytest.fixture(scope="module")
def counting():
    compiled = roulade.compile(Counting())
    assert [compiled(x)[0] for x in (SHORT, LONG)] == [1, 2]
    return compiled


def test_threads_share_the_state_of_two_shapes(counting):
    compiled, interval = counting.clone(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            counts = list(pool.map(lambda x: int(compiled(x)[0]), [SHORT, LONG] * 500))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(counts) == list(range(3, 1003))


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(counting, copy_of):
    first = counting.clone()
    second = copy_of(first)
    assert [second(x)[0] for x in (SHORT, LONG, SHORT)] == [3, 4, 5]
    assert first(LONG)[0] == 3
    second.reset()
    assert (second(LONG)[0], first(SHORT)[0]) == (1, 4)


def test_a_pickle_can_compile_what_it_has_not_met():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]>'
        "g (float[6] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }"
    )
    compiled = pickle.loads(pickle.dumps(roulade.compile(model)))
    assert compiled(np.ones(6, "float32"), np.array([3, 2])).shape == (3, 2)
