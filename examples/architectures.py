"""The architectures of `zoo.toml` with seeded weights, for `architectures.toml`. Nothing is downloaded."""

import torch
import transformers as hf
from operators import draw, seed_weights
from torch import nn

Model = tuple[nn.Module, dict[str, torch.Tensor]]


def _text(model: nn.Module) -> Model:
    """128 tokens, of which the last 16 are padding."""
    ids = torch.randint(1000, 30000, (1, 128), generator=torch.Generator().manual_seed(0))
    return seed_weights(model), {"input_ids": ids, "attention_mask": (torch.arange(128) < 112).long()[None]}


def _image(model: nn.Module) -> Model:
    return seed_weights(model), {"pixel_values": draw("pixel_values", 1, 3, 224, 224)}


def minilm() -> Model:
    return _text(hf.BertModel(hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)))


def bert() -> Model:
    return _text(hf.BertModel(hf.BertConfig()))


def distilgpt2() -> Model:
    return _text(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False)))


def smollm2() -> Model:
    config = hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return _text(hf.LlamaForCausalLM(config))


def resnet50() -> Model:
    return _image(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)))


def vit() -> Model:
    return _image(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)))
