"""A weight that a model uses twice is stored once."""

import numpy as np
import pytest
import torch
from graphs import any_knobs, close, compiled, normal
from torch import nn

import roulade
from roulade import ops
from roulade.simplify.weights import BLOCK, by_column, in_blocks


def stored_bytes(model, folder):
    model.export(folder / "model.so")
    return (folder / "model.so").stat().st_size


@pytest.mark.parametrize("seed", range(6))
def test_a_lookup_reads_the_packed_weight_of_any_schedule(seed, tmp_path):
    table = normal(4096 + 7 * seed, 40)
    # An exporter may write the transpose out as a tensor of its own.
    weight = table.T.copy() if seed % 2 else table.T

    def function(tokens):
        rows = ops.take(ops.constant(table), tokens)
        return rows, ops.matmul(ops.slice_axis(ops.tanh(rows), 0, -3), ops.constant(weight))

    tokens = np.arange(len(table))
    model = compiled(function, tokens, knobs=any_knobs(np.random.default_rng(seed)))
    close(model(tokens), (table, np.tanh(table[-3:]) @ table.T))
    assert stored_bytes(model, tmp_path) < 1.5 * table.nbytes


@pytest.mark.parametrize(
    ("weights", "width", "size", "seed"),
    [("int8", 129, 1, 0), ("int8", 128, 1, 1), ("int4", 256, 1, 2), ("int4", 250, 1e-7, 3)],
)
def test_a_lookup_reads_a_smaller_weight(weights, width, size, seed, tmp_path):
    """Tiny elements need scales in float32."""
    table = normal(4096 + 7 * seed, width) * np.float32(size)
    codes, scales = (by_column if weights == "int8" else in_blocks)(table.T)
    rounded = (codes * (scales if weights == "int8" else scales.repeat(BLOCK, 0)[:width])).T

    def function(tokens, x):
        weight = ops.constant(table, names=["table"])
        return ops.take(weight, tokens), ops.matmul(x, ops.swap_axes(weight))

    tokens, x = np.arange(len(table)), normal(1, width)
    knobs = any_knobs(np.random.default_rng(seed)) if seed else None
    model = compiled(function, tokens, x, weights=weights, knobs=knobs)
    np.testing.assert_array_equal(model(tokens, x)[0], rounded)
    assert all(x.storage.startswith(weights) for x in model.report.weights)
    assert stored_bytes(model, tmp_path) < table.size * (1.3 if weights == "int8" else 0.9)


def test_weights_that_only_look_alike_are_both_kept():
    table, weight = normal(2000, 40), normal(2000, 40).T.copy()
    weight[3, 5] = 7

    def function(tokens):
        rows = ops.take(ops.constant(table), tokens)
        return rows, ops.matmul(rows, ops.constant(weight))

    tokens = np.array([5, 6])
    close(compiled(function, tokens)(tokens), (table[5:7], table[5:7] @ weight))


def test_a_language_models_embedding_is_stored_once(tmp_path):
    embedding, shared, head = nn.Embedding(5001, 64), nn.Linear(64, 64), nn.Linear(64, 5001)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, nn.LayerNorm(64), shared, nn.Tanh(), shared, head).eval()
    tokens = torch.tensor([[0, 17, 5000, 4993]])
    built = roulade.compile(model, (tokens,))
    close(built(tokens), model(tokens).detach().numpy())
    assert stored_bytes(built, tmp_path) < 1.2 * head.weight.nbytes
    assert {kernel.task for kernel in built.profile(tokens)} == {x.key for x in built.report.tasks}


@pytest.mark.parametrize("weights, share", [(None, 1), ("int8", 1 / 4)])
def test_a_prompt_and_its_steps_read_one_copy_of_each_weight(weights, share, tmp_path):
    gate, up, both, down = (nn.Linear(384, n, bias=False) for n in (384, 384, 768, 384))

    def model(prompt):
        h = both(gate(prompt).sigmoid() * up(prompt))
        h = down(h[:, 384:].cumsum(0) + h[:, :384]).mean(0)
        for _ in range(20):
            a, b = both(gate(h).sigmoid() * up(h)).chunk(2)
            h = down(a + b.tanh()) + h / 2
        return h

    shapes = ({0: torch.export.Dim("T", min=2)},)
    built = roulade.compile(model, (torch.randn(48, 384),), dynamic_shapes=shapes, weights=weights)
    for prompt in torch.randn(2, 384), torch.randn(61, 384):
        want = model(prompt).detach()
        assert (built(prompt) - want).norm() < (0.1 if weights else 1e-4) * want.norm()
    assert stored_bytes(built, tmp_path) < (5 * share + 0.2) * gate.weight.nbytes + 150_000
