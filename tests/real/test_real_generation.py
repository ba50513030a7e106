"""The loops that people write around the models of `transformers`, which are unchanged."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.export import Dim

import roulade

ROOT = Path(__file__).parents[2]
WORDS, END = 97, 2
LENGTHS = 1, 2, 3, 8, 9, 33, 45
SMALL = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": ATTENTION,
    "qwen2": ATTENTION,
    "qwen3": ATTENTION | {"head_dim": 8},
    "gpt2": {"num_attention_heads": 4, "bos_token_id": END, "eos_token_id": END},
    "mamba": {"state_size": 8},
    "mamba2": {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "rwkv": {},
}


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.syspath_prepend(ROOT / "examples")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def small(kind):
    """The model, and its name for its cache."""
    config = transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, "state" if kind == "rwkv" else "cache"


def prompt(length, batch=1):
    return torch.randint(WORDS, (batch, length))


def greedy(model, key, ids):
    cache, tokens = None, []
    for _ in range(12):
        output = model(ids, use_cache=True, **{key: cache})
        cache, ids = output[key], output.logits[:, -1].argmax(-1, keepdim=True)
        tokens.append(ids)
        if ids.item() == END:
            break
    return torch.cat(tokens, 1)


def prompt_first(model, key, ids):
    """It samples, but among one token."""
    output = model(ids, use_cache=True)
    for _ in range(20):
        logits = output.logits[:, -1, :] / 0.7
        logits[logits < logits.topk(1).values[:, [-1]]] = -float("inf")
        token = torch.multinomial(torch.softmax(logits, -1), 1)
        ids = torch.cat([ids, token], dim=-1)
        if token.item() == END:
            break
        output = model(token, use_cache=True, **{key: output[key]})
    return ids


def python_numbers(model, key, ids):
    cache, tokens = None, []
    while len(tokens) < 20:
        output = model(ids, use_cache=True, **{key: cache})
        cache, token = output[key], int(output.logits[0, -1].argmax())
        if token == END:
            break
        tokens.append(token)
        ids = torch.tensor([[token]])
    return tokens


def padded_batch(model, key, ids):
    cache, new = transformers.DynamicCache(config=model.config), ids
    mask, done = (ids.cumsum(1) > 40).long(), torch.zeros(ids.shape[0], dtype=torch.bool)
    mask[:, -1] = 1
    while ids.shape[1] < 40 and not done.all():
        new = model(new, attention_mask=mask, **{key: cache}).logits[:, -1:].argmax(-1)
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)
        done |= new[:, 0] == END
    return ids


def static_cache(model, key, ids):
    cache, new = transformers.StaticCache(config=model.config, max_cache_len=128), ids
    for _ in range(20):
        new = model(new, **{key: cache}).logits[:, -1:].argmax(-1)
        ids = torch.cat([ids, new], 1)
        if new == END:
            break
    return ids


@pytest.mark.parametrize(
    ("kind", "loop"),
    [(kind, greedy) for kind in CONFIGS]
    + [("llama", loop) for loop in (prompt_first, python_numbers, padded_batch, static_cache)],
)
def test_one_library_serves_every_prompt(kind, loop):
    (model, key), batch = small(kind), 2 if loop is padded_batch else 1
    shapes = ({1: Dim("T", min=1, max=100)},)
    compiled = roulade.compile(
        lambda ids: loop(model, key, ids), (prompt(5, batch),), dynamic_shapes=shapes
    )
    assert not compiled.report.notes
    for ids in (prompt(length, batch) for length in LENGTHS):
        assert torch.equal(torch.as_tensor(compiled(ids)), torch.as_tensor(loop(model, key, ids)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba", "rwkv"])
def test_the_loop_stays_in_python(kind):
    model, key = small(kind)
    compiled, reports = roulade.compile(model), {}
    for _ in range(2):
        ids = prompt(5)
        assert torch.equal(greedy(compiled, key, ids), greedy(model, key, ids))
        reports[id(compiled.report)] = compiled.report
    cache = model(prompt(40), use_cache=True)[key]
    compiled(prompt(1), use_cache=True, **{key: cache})
    assert list(reports) == [id(compiled.report)]


def test_the_example_samples_as_its_model_says():
    example, (model, _) = importlib.import_module("text_generation"), small("llama")
    compiled, ids = example.compile_generator(model, END), prompt(7)

    def answer(most, temperature):
        return compiled(ids, torch.tensor(most), torch.tensor(temperature))

    assert torch.equal(answer(12, 1e-4), greedy(model, "cache", ids))
    compiled.seed(5)
    first, second = answer(30, 2.0), answer(30, 2.0)
    compiled.seed(5)
    assert torch.equal(answer(30, 2.0), first) and not torch.equal(first, second)
    logits, candidates = model(ids).logits[0, -1].topk(40)
    counts = torch.cat([answer(1, 1.0)[0] for _ in range(4000)]).bincount(minlength=WORDS)
    torch.testing.assert_close(counts[candidates] / 4000, logits.softmax(0), atol=0.03, rtol=0)


def test_smollm2_answers(tmp_path):
    example = importlib.import_module("text_generation")
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    example.compile_generator(model, tokenizer.eos_token_id).export(path := tmp_path / "chat.so")
    assert path.stat().st_size < 1.05 * 4 * model.num_parameters()  # Each weight is there once.
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    got = roulade.load(path)(ids["input_ids"], torch.tensor(30), torch.tensor(1e-4))[0]
    want = model.generate(**ids, max_new_tokens=30, do_sample=False)[0, ids["input_ids"].shape[1] :]
    assert torch.equal(got, want) and "Paris" in tokenizer.decode(got)


def test_whisper_from_audio_to_tokens():
    transcription = importlib.import_module("transcription")
    theirs, audio = transcription.Generate(), transcription.speech()
    compiled = transcription.compiled(audio)
    assert "fresh bread" in theirs.processor.decode(compiled(audio))
    for clip in audio, audio[:21001]:
        assert torch.equal(compiled(clip), theirs(clip))


def test_the_code_in_the_manual_runs():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/generation.md").read_text(), re.DOTALL
    )
    exec(source := "\n".join(blocks), names := {})
    assert source and 1 <= names["tokens"].shape[1] <= 50
