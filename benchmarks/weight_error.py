"""What smaller weights do to SmolLM2's perplexity and to Whisper's tokens. Nothing is timed.

The weights of the linear layers are rounded as `weights=` rounds them, and PyTorch runs the model.
So the rounding of a matmul's input, which adds far less, is left out.
"""

import copy
from difflib import SequenceMatcher
from pydoc_data.topics import topics

import results
import torch
import transcription
import transformers
from generation import SMOLLM2, smollm2

from roulade.simplify.weights import BLOCK, LARGE, by_column, in_blocks

CHOICES = {  # For the last layer, and for the others.
    "None": (None, None),
    "bfloat16": ("bfloat16", "bfloat16"),
    "int8": ("int8", "int8"),
    "int4": ("int4", "int4"),
    "int4, the last layer in int8": ("int8", "int4"),
}


def rounded(weight, storage):
    if storage in (None, "bfloat16"):
        return weight.bfloat16().float() if storage else weight
    codes, scales = (by_column if storage == "int8" else in_blocks)(weight.numpy().T)
    scales = scales if storage == "int8" else scales.repeat(BLOCK, 0)[: len(codes)]
    return torch.from_numpy((codes * scales).T.copy())


def with_weights(model, last, others):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight.numel() >= LARGE:
            storage = last if layer is model.get_output_embeddings() else others
            layer.weight.data = rounded(layer.weight.data, storage)  # And a table tied to it.
    return model


def main():
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    # Prose that every installation has: the reference manual's section on objects.
    text = " ".join(topics["objects"].split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    language, whisper, audio = smollm2(), transcription.Generate(), transcription.speech()
    ids, speech, want, rows = ids[:, :384], whisper.model, whisper(audio), []
    for name, storages in CHOICES.items():
        perplexity = with_weights(language, *storages)(ids, labels=ids).loss.exp()
        whisper.model = with_weights(speech, *storages)
        matches = SequenceMatcher(
            None, whisper(audio).tolist(), want.tolist()
        ).get_matching_blocks()
        same = sum(match.size for match in matches)
        row = {"Perplexity": f"{perplexity:.2f}", "Whisper's tokens": f"{same} of {len(want)}"}
        rows.append({"weights": name} | row)
    results.show("SmolLM2-135M's perplexity, and the tokens of Whisper-tiny that stay.", rows)


if __name__ == "__main__":
    main()
