"""Reading, setting, cloning and seeding the state, from Python and from C."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from c_programs import SANITIZED, STRICT, build, needs, run
from torch import nn

import roulade


class Stream(nn.Module):
    """`last` has no value at first, and `seen` grows along its second axis."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))
        self.register_buffer("seen", torch.zeros(2, 0))
        self.last = None

    def forward(self, x):
        self.total += x
        self.seen = torch.cat([self.seen, x[:, None]], 1)
        before, self.last = self.last, x * 1
        return self.total + self.seen.sum(1) + (0 if before is None else before * 100)

    def noise(self):
        return torch.rand(2)


X = np.float32([1, 2])


@pytest.fixture(scope="module", params=["graph", "vm"])
def compiled(request):
    methods = {"noise": roulade.Method(())}
    return roulade.compile(Stream().eval(), (X,), methods=methods, executor=request.param)


@pytest.fixture
def model(compiled):
    return compiled.clone()


def test_state_is_read_and_set_by_name(model):
    assert "last" not in model.state and model.state["seen"].shape == (2, 0)
    model(X), model(X * 2)
    assert model.state["seen"].tolist() == [[1, 2], [2, 4]]
    model.reset()
    model.state["seen"] = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    model.state["last"] = X
    assert model(X).tolist() == [2 + 7 + 100, 3 + 17 + 200]


def test_a_wrong_value_changes_nothing(model):
    for name, value, message in [
        ("other", X, "no tensor 'other'"),
        ("seen", X, r"must have the shape \[2, \?\]"),
        ("last", X.astype("float64"), "float32"),
    ]:
        with pytest.raises(roulade.InputError, match=message):
            model.state = {"total": X, name: value}
    assert model.state["total"].tolist() == [1, 1]


def test_a_seed_restarts_the_numbers(model):
    model.seed(7)
    first, twin = model.noise(), model.clone()
    assert (twin.noise() == model.noise()).all() and (first != model.noise()).all()
    model.seed(7)
    assert (first == model.noise()).all()


def test_ten_thousand_clones_cost_only_their_state(model):
    def resident():
        return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    model(X)
    before, descriptors = resident(), len(list(Path("/proc/self/fd").iterdir()))
    clones = [model.clone() for _ in range(10_000)]
    assert {clone(X)[0] for clone in clones} == {105}
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
    assert resident() - before < 10_000 * 8192


def test_streams_run_on_threads_of_their_own(model):
    def stream(k):
        own = model.clone()
        return [own(X * k).tolist() for _ in range(200)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stream, range(8))) == list(map(stream, range(8)))


def test_arrays_that_cannot_go_straight_in_give_the_same(model):
    unaligned = np.frombuffer(bytearray(b"0" + X.tobytes()), "float32", offset=1)
    frozen = np.frombuffer(X.tobytes(), "float32")
    for x in X, unaligned, frozen, np.float32([1, 0, 2])[::2], torch.from_numpy(X):
        assert model.clone()(x).tolist() == [3, 5]
    for wrong in (X.astype("int32"),), (X[:1],), (X, X):
        with pytest.raises(roulade.InputError):
            model(*wrong)


@needs()
def test_c_has_the_same(model, tmp_path):
    model.export(tmp_path / "net.so")
    source = r"""#include "net.h"
    int main(void) {
      net_t *net = net_create();
      float x[] = {1, 2}, y[2], seen[] = {1, 2, 3, 4, 5, 6, 0, 0};
      int64_t shape[] = {2, 3};
      CHECK(net_get_state(net, "last", y, NULL) && strstr(net_error(net), "no value yet"));
      CHECK(net_get_state(net, "other", y, NULL) && net_set_state(net, "total", x, shape + 1));
      CHECK(!net_set_state(net, "seen", seen, shape) && !net_set_state(net, "last", x, NULL));
      char snapshot[1000];
      int64_t bytes = net_save(net, snapshot, sizeof snapshot);
      net_t *streams[] = {net, net_clone(net), net_create()};
      CHECK(net_restore(streams[2], snapshot, bytes - 1));
      CHECK(!net_restore(streams[2], snapshot, bytes));
      for (int k = 0; k < 3; k++) {
        CHECK(!net_run(streams[k], x, y) && y[0] == 109 && y[1] == 220);
        CHECK(!net_get_state(streams[k], "seen", seen, shape));
        CHECK(shape[1] == 4 && seen[3] == 1 && seen[4] == 4);
        net_seed(streams[k], 7);
        CHECK(!net_noise(streams[k], y));
        net_destroy(streams[k]);
      }
      printf("%.9g", y[1]);
    }"""
    build(tmp_path, source, "./net.so", *STRICT, *SANITIZED)
    model.seed(7)
    assert np.float32(run(tmp_path, "./main")) == model.noise()[1]
