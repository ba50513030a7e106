"""Models of `transformers` that keep state or branch on sizes, unchanged, with random weights."""

import copy

import pytest
import torch
import transformers
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import roulade

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def assert_close(got, want):
    torch.testing.assert_close(tree_leaves(got), tree_leaves(want), rtol=1e-4, atol=1e-4)


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=48, num_attention_heads=4)
    return transformers.LlamaForCausalLM(config).eval()


def test_rwkv_rescales_its_weights_once():
    config = transformers.RwkvConfig(**SMALL | {"num_hidden_layers": 8})
    model = transformers.RwkvForCausalLM(config).eval()
    eager, compiled = copy.deepcopy(model), roulade.compile(model, (torch.randint(99, (1, 3)),))
    assert compiled.report.state == [] and not model.rwkv.layers_are_rescaled
    for ids in torch.randint(99, (20, 1, 3)):
        assert_close(compiled(ids), eager(ids))


def test_llama_with_a_static_cache():
    model = llama()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 32},
    )
    wrapped, eager = map(TorchExportableModuleWithStaticCache, (model, copy.deepcopy(model)))
    calls = [
        {"input_ids": torch.randint(99, (1, 1)), "cache_position": torch.tensor([k])}
        for k in range(20)
    ]
    compiled = roulade.compile(wrapped, (), calls[0])
    assert {x.shape for x in compiled.report.state} == {(1, 4, 32, 8)}
    for call in calls:
        assert_close(compiled(**call), eager(**call))
    assert not wrapped.key_cache_0.any()


def test_llama_with_its_own_cache_as_an_argument():
    model = llama()
    mine, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    compiled = roulade.compile(model, (torch.randint(99, (1, 3)),), {"past_key_values": mine})
    for length in 3, 1, 1:
        ids = torch.randint(99, (1, length))
        got, want = compiled(ids, past_key_values=mine), model(ids, past_key_values=theirs)
        assert got.past_key_values is mine
        assert_close((got.logits, mine.layers[1].keys), (want.logits, theirs.layers[1].keys))


def test_mamba2_serves_lengths_on_both_sides_of_its_chunk(tmp_path):
    sizes = {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 64}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**SMALL, **sizes)).eval()

    def logits(ids):
        return model(ids, use_cache=False).logits

    shapes = ({1: Dim("T")},)
    roulade.compile(logits, (torch.randint(99, (1, 64)),), dynamic_shapes=shapes).export(
        tmp_path / "mamba2.so"
    )
    loaded = roulade.load(tmp_path / "mamba2.so")
    assert loaded.report.conditions == []
    for length in 1, 2, 63, 64, 65, 128, 300:
        ids = torch.randint(99, (1, length))
        assert_close(loaded(ids), logits(ids))
