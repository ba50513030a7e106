"""Other people's loops, unchanged: one library each, at lengths that tracing never saw."""

import importlib.util
from pathlib import Path

import pytest
import snntorch
import torch
import transformers
from ncps.torch import CfC
from ncps.wirings import AutoNCP
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map
from torchcrf import CRF
from torchdiffeq import odeint
from tqdm import tqdm

import roulade

LENGTHS = 1, 2, 3, 7, 64, 65, 300


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def at_any_length(model, arguments, axis=1, example=24, shortest=1, longest=None):
    """`arguments` makes them for a length, which is that of an axis of the first."""
    first = arguments(example)
    shapes = {axis: Dim("T", min=shortest, max=longest)}, *[None] * (len(first) - 1)
    compiled = roulade.compile(model, first, dynamic_shapes=shapes)
    assert not compiled.report.notes
    for call in map(arguments, LENGTHS):
        want = tree_map(lambda x: x if x is None else torch.as_tensor(x), model(*call))
        torch.testing.assert_close(compiled(*call), want, rtol=1e-3, atol=1e-3)
    return compiled.report


class Logits(nn.Module):
    def __init__(self, kind, options):
        super().__init__()
        config = getattr(transformers, f"{kind}Config")(vocab_size=50, hidden_size=32, **options)
        self.model = getattr(transformers, f"{kind}ForCausalLM")(config)

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


# A Mamba layer, attention, and experts. The weights are large enough for each to show.
HYBRID = {"num_hidden_layers": 2, "intermediate_size": 24, "initializer_range": 0.2}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID |= {"mamba_d_state": 8, "num_experts_per_tok": 2}
LANGUAGE_MODELS = {
    "Mamba": {"num_hidden_layers": 2},
    "Mamba2": {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "n_groups": 1}
    | {"state_size": 8, "chunk_size": 16},
    "Rwkv": {"num_hidden_layers": 2, "rescale_every": 1},
    "RecurrentGemma": {"num_hidden_layers": 3, "intermediate_size": 64, "lru_width": 32}
    | {"num_attention_heads": 2, "attention_window_size": 16},
    "xLSTM": {"num_hidden_layers": 1, "num_heads": 2, "chunk_size": 8, "qk_dim_factor": 1.0},
    "Qwen3Next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"intermediate_size": 32, "num_experts": 0, "mlp_only_layers": [0, 1]}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 8}
    | {"linear_num_value_heads": 2, "linear_value_head_dim": 8},
    "Jamba": HYBRID
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"expert_layer_period": 2, "expert_layer_offset": 0, "use_mamba_kernels": False},
    "GraniteMoeHybrid": HYBRID
    | {"num_local_experts": 4, "layer_types": ["mamba", "attention"]}
    | {"shared_intermediate_size": 16, "mamba_n_heads": 4, "mamba_chunk_size": 16},
}


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_a_language_model(kind):
    model = Logits(kind, LANGUAGE_MODELS[kind]).eval()
    longest = getattr(model.model.config, "max_inference_chunksize", None)  # Of xLSTM.
    at_any_length(model, lambda length: (torch.randint(3, 50, (1, length)),), longest=longest)


@pytest.mark.parametrize(
    "build",
    [lambda: CfC(4, 8), lambda: CfC(4, AutoNCP(10, 2), mixed_memory=True, return_sequences=False)],
)
def test_a_closed_form_continuous_time_network(build):
    report = at_any_length(build().eval(), lambda length: (torch.randn(2, length, 4),))
    assert [loop.trips for loop in report.loops] == ["T"]


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_the_best_paths_of_a_conditional_random_field():
    at_any_length(CRF(5, batch_first=True).decode, lambda length: (torch.randn(2, length, 5),))


def test_a_solver_with_fixed_steps():
    slope = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))

    def solve(times, first):
        return odeint(lambda t, y: slope(y), first, times, method="rk4")

    def arguments(length):  # Time runs backwards at odd lengths.
        return (torch.rand(length) + 0.1).cumsum(0) / 50 * (-1) ** length, torch.randn(2, 3)

    at_any_length(solve, arguments, axis=0)


def test_a_progress_bar():
    def model(x):
        h = x[0]
        for t, row in enumerate(tqdm(x, disable=True)):
            h = h / 2 + row * t
        return h

    at_any_length(model, lambda length: (torch.randn(length, 3),), axis=0)


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)
        self.leaky, self.synaptic = snntorch.Leaky(beta=0.9), snntorch.Synaptic(0.9, 0.8)

    def forward(self, x):
        hidden, (current, potential) = self.leaky.init_leaky(), self.synaptic.init_synaptic()
        spikes, potentials = [], []
        for t in range(x.size(0)):
            spike, hidden = self.leaky(self.first(x[t]), hidden)
            spike, current, potential = self.synaptic(self.second(spike), current, potential)
            spikes.append(spike)
            potentials.append(potential)
        return torch.stack(spikes), torch.stack(potentials)


def test_a_spiking_network():
    at_any_length(Spiking().eval(), lambda length: (torch.randn(length, 2, 4) * 2,), axis=0)


def from_torchaudio(name):
    """The package loads a library that needs CUDA, which its models do not use."""
    folder = Path(importlib.util.find_spec("torchaudio").origin).parent
    spec = importlib.util.spec_from_file_location(name, folder / f"models/{name.lower()}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, name)


def utterances(length, extra=0):
    return torch.randn(2, length + extra, 8), torch.tensor([length, max(length - 2, 1)])


def test_a_conformer():
    at_any_length(from_torchaudio("Conformer")(8, 2, 16, 1, 3).eval(), utterances)


def test_an_emformer():
    contexts = {"left_context_length": 2, "right_context_length": 1, "max_memory_size": 2}
    model = from_torchaudio("Emformer")(8, 2, 16, 1, 4, **contexts).eval()
    at_any_length(model, lambda length: utterances(length, extra=1), shortest=2)
