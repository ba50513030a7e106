"""A write to an argument reaches the caller's own array or tensor."""

import numpy as np
import pytest
import torch
from graphs import built, normal
from programs import put_rows

import roulade

AT, ROWS = np.array([3, 1]), normal(2, 3)


@pytest.fixture(scope="module", params=["graph", "vm"])
def model(request):
    return built(put_rows(), request.param)


def odd_address():
    return np.frombuffer(bytearray(49), "float32", offset=1).reshape(4, 3)


CACHES = {
    "dense": lambda: np.zeros((4, 3), "f"),
    "transposed": lambda: np.zeros((3, 4), "f").T,
    "backwards": lambda: np.zeros((8, 3), "f")[::-2],
    "unaligned": odd_address,
    "big-endian": lambda: np.zeros((4, 3), ">f4"),
    "tensor": lambda: torch.zeros(4, 3),
    "strided tensor": lambda: torch.zeros(4, 2, 3)[:, 1],
    "parameter": lambda: torch.nn.Parameter(torch.zeros(3, 4).t()),
    "inference": torch.inference_mode()(lambda: torch.zeros(3, 4).t()),
    "negated view": lambda: torch.zeros(4, 3)._neg_view(),
}


@pytest.mark.parametrize("kind", CACHES)
def test_the_write_reaches_any_kind_of_tensor(model, kind):
    cache, expected = CACHES[kind](), np.zeros((4, 3), "f")
    for at in AT, AT - 1:
        expected[at] = ROWS
        total = model(cache, at, ROWS)
        assert cache.tolist() == expected.tolist()
        np.testing.assert_allclose(total.tolist(), expected.sum(0), atol=1e-6)
    with pytest.raises(roulade.InputError, match="index 4"):
        model(cache, np.array([0, 4]), ROWS * 2)
    assert cache.tolist() == expected.tolist()


def test_run_writes_too(model):
    cache = np.zeros((4, 3), "f")
    assert model.run({"x0": cache, "x1": AT, "x2": ROWS})["y1"] is cache
    np.testing.assert_array_equal(cache[AT], ROWS)


def test_autograd_notices_the_write(model):
    cache, weight = torch.ones(4, 3), torch.ones(4, 3, requires_grad=True)
    loss = (cache * weight).sum()
    model(cache, AT, ROWS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_arguments_may_interleave_but_not_overlap(model, convert):
    whole = convert(normal(4, 2, 3))
    model(whole[:, 0], AT, whole[:2, 1])
    assert whole[AT, 0].tolist() == whole[:2, 1].tolist()
    flat, before = whole.reshape(8, 3), whole.tolist()
    for cache, rows in (whole[:, 0], whole[2:, 0]), (flat[:4], flat[3:5]), (flat[1:5], flat[:2]):
        with pytest.raises(roulade.InputError, match="'x0', which overlaps input 'x2'"):
            model(cache, AT, rows)
    assert whole.tolist() == before


@pytest.mark.parametrize(
    ("cache", "cause"),
    [
        (np.frombuffer(bytes(48), "float32").reshape(4, 3), "read-only"),
        (torch.zeros(3).expand(4, 3), "its elements overlap"),
        (torch.zeros(6).unfold(0, 3, 1), "its elements overlap"),
    ],
)
def test_what_cannot_be_written_is_refused(model, cache, cause):
    with pytest.raises(roulade.InputError, match=f"writes to input 'x0', but.*{cause}"):
        model(cache, AT, ROWS)
