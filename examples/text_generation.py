"""A chat model's whole answer as one native call: the prompt, the steps and the sampling.

    python examples/text_generation.py "What is a roulade?" "And how is it served?"

`generate` is plain PyTorch around an unchanged model of `transformers`, which is downloaded.
Compiling takes a few minutes, so the library is kept, and later runs load it.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import roulade

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Generator(nn.Module):
    def __init__(self, model: nn.Module, end: int, top_k: int = 40) -> None:
        super().__init__()
        self.model, self.end, self.top_k = model, end, top_k

    def forward(self, ids: Tensor, most: Tensor, temperature: Tensor) -> Tensor:
        cache, answer = None, []
        while True:
            output = self.model(ids, cache=cache, use_cache=True)
            cache = output.cache
            logits, candidates = output.logits[:, -1].topk(self.top_k)
            choice = torch.multinomial((logits / temperature).softmax(-1), 1)
            ids = candidates.gather(-1, choice)
            answer.append(ids)
            if ids.item() == self.end or len(answer) >= most:
                break
        return torch.cat(answer, 1)


def compile_generator(model: nn.Module, end: int):
    """The example's prompt is of a usual length, since its kernels are chosen for that."""
    example = torch.zeros(1, 64, dtype=torch.int64), torch.tensor(4), torch.tensor(1.0)
    shapes = {"ids": {1: torch.export.Dim("prompt", min=1)}}
    return roulade.compile(Generator(model, end).eval(), example, dynamic_shapes=shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--library", type=Path, default=Path("smollm2.so"))
    parser.add_argument("--tokens", type=int, default=100, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if not options.library.exists():
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        compile_generator(model, tokenizer.eos_token_id).export(options.library)
    generate, chat = roulade.load(options.library), []
    generate.seed(options.seed)
    for question in options.questions:
        chat.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        limits = torch.tensor(options.tokens), torch.tensor(options.temperature)
        answer = tokenizer.decode(generate(ids["input_ids"], *limits)[0], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})
        print(f"> {question}\n{answer}\n")


if __name__ == "__main__":
    main()
