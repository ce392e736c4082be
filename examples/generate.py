"""Generates text with a decoder of `transformers`. One program serves the prompt and every token after it.

python examples/generate.py "What is gravity?" [--model NAME] [--tokens N] [--store URL]
"""

import argparse
from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np
import torch
import transformers
from torch.export import Dim

import dawn_dist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """Takes the new tokens, and each layer's keys and values so far. Gives the next token's logits, and those again."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, cache: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        past = transformers.DynamicCache(zip(cache[::2], cache[1::2], strict=True), self.model.config)
        logits = self.model(input_ids, cache=past, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1], *(tensor for layer in past.layers for tensor in (layer.keys, layer.values))

    def example(self) -> tuple[tuple[object, ...], tuple[object, ...]]:
        """Example inputs, and their dynamic shapes."""
        ids, batch, past = torch.arange(8).reshape(2, 4), Dim("batch"), Dim("past")
        with torch.no_grad():
            layers = self.model(ids[:, :3], use_cache=True).cache.layers
        cache = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        return (ids, cache), ({0: batch, 1: Dim("new")}, [{0: batch, 2: past}] * len(cache))


def load_model(name: str = MODEL) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def build() -> tuple[Decoder, tuple[object, ...]]:
    """As a source in a zoo file."""
    decoder = Decoder(load_model())
    return decoder, decoder.example()[0]


def greedy(program, prompt: np.ndarray) -> Iterator[np.ndarray]:
    """The likeliest next token of each row of the prompt, without end."""
    shapes = (spec.shape for spec in program.signature.inputs[1:])
    ids, cache = prompt, [np.empty((len(prompt), heads, 0, depth), np.float32) for _, heads, _, depth in shapes]
    while True:
        logits, *cache = program(ids, *cache)
        ids = logits.argmax(-1, keepdims=True)
        yield ids[:, 0]


def encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: str) -> np.ndarray:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="np").input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="np")["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--store", help="keeps the kernels for the next time")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    decoder = Decoder(load_model(options.model))
    inputs, dynamic_shapes = decoder.example()
    program = dawn_dist.compile(decoder, inputs, store=options.store, dynamic_shapes=dynamic_shapes)
    tokens = (int(token) for (token,) in greedy(program, encode(tokenizer, options.prompt)))
    print(tokenizer.decode(list(takewhile(lambda t: t != tokenizer.eos_token_id, islice(tokens, options.tokens)))))


if __name__ == "__main__":
    main()
