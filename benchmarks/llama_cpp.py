"""llama.cpp on models in the shapes of `transformers`' Llama and Mamba, with random weights.

Needs the `gguf` package, and `llama-bench` on PATH.
"""

import json
import subprocess

import gguf
import numpy as np

TYPES = {None: "F32", "float16": "F16", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def llama(c):
    """The settings, and the shapes of one layer's tensors."""
    width, inner, shared = c.hidden_size, c.intermediate_size, c.num_key_value_heads * c.head_dim
    settings = {
        "feed_forward_length": inner,
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "rope.dimension_count": c.head_dim,
    }
    return settings, {
        "attn_q.weight": (width, width),
        "attn_k.weight": (shared, width),
        "attn_v.weight": (shared, width),
        "attn_output.weight": (width, width),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }


def mamba(c):
    width, inner, rank = c.hidden_size, c.intermediate_size, c.time_step_rank
    settings = {
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "ssm.conv_kernel": c.conv_kernel,
        "ssm.inner_size": inner,
        "ssm.state_size": c.state_size,
        "ssm.time_step_rank": rank,
    }
    return settings, {
        "ssm_in.weight": (2 * inner, width),
        "ssm_conv1d.weight": (inner, c.conv_kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * c.state_size, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, c.state_size),
        "ssm_d": (inner,),
        "ssm_out.weight": (width, inner),
    }


def write_model(path, config, weights):
    """Every matrix whose rows are whole blocks gets the type, the tied embedding too."""
    kind, width, random = config.model_type, config.hidden_size, np.random.default_rng(0)
    settings, layer = {"llama": llama, "mamba": mamba}[kind](config)
    settings |= {"vocab_size": config.vocab_size, "context_length": 8192}
    settings |= {"embedding_length": width, "block_count": config.num_hidden_layers}
    shapes = {"token_embd.weight": (config.vocab_size, width), "output_norm.weight": (width,)}
    for k in range(config.num_hidden_layers):
        shapes |= {f"blk.{k}.{n}": x for n, x in ({"attn_norm.weight": (width,)} | layer).items()}

    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), kind)
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-5)
    for name, value in settings.items():
        writer.add_uint32(f"{kind}.{name}", value)
    for name, shape in shapes.items():
        mean = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0
        x = mean + random.standard_normal(shape, np.float32) / 50
        is_matrix = x.ndim == 2 and name.endswith("weight") and shape[1] % 32 == 0
        stored = gguf.GGMLQuantizationType[TYPES[weights if is_matrix else None]]
        writer.add_tensor(name, gguf.quantize(x, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def seconds(path, threads, prompt=0, steps=0, depth=0):
    """For a prompt, or for steps that follow `depth` tokens. It warms up first."""
    options = {"-m": path, "-t": threads, "-p": prompt, "-n": steps, "-d": depth, "-r": 1}
    command = ["llama-bench", "-o", "json", *(str(x) for pair in options.items() for x in pair)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama-bench failed:\n{done.stderr[-1000:]}")
    (found,) = json.loads(done.stdout)
    return found["avg_ns"] / 1e9
