"""A program for each class of GPU kernel, and a small model, for `operators.toml`.

Large tensors come from seeds, so `make gpu-kit` can leave them out of its files.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from dawn_dist.runtime.check import seeded

Model = tuple[nn.Module, tuple[torch.Tensor, ...]]


def draw(name: str, *shape: int) -> torch.Tensor:
    """`name` is that of the parameter of `forward` that takes it."""
    return torch.from_numpy(seeded.operand(name, shape))


@torch.no_grad()
def seed_weights(module: nn.Module) -> nn.Module:
    """Biases and scales are moved off their usual 0 and 1, which would hide a wrong index.

    A tied weight is drawn last under its last name, which is the one that export gives it.
    """
    for name, weight in module.named_parameters(remove_duplicate=False):
        if weight.ndim > 1:
            weight.copy_(torch.from_numpy(seeded.weight(name, tuple(weight.shape))))
        else:
            weight += draw(name, *weight.shape) / 10
    return module.eval()


class Unary(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Attention(nn.Module):
    def __init__(self, *, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)


def _attention(*shape: int, causal: bool) -> Model:
    return Attention(causal=causal), tuple(draw(name, *shape) for name in ("query", "key", "value"))


def attention_64() -> Model:
    return _attention(2, 16, 2048, 64, causal=False)


def causal_attention_128() -> Model:
    return _attention(2, 16, 2048, 128, causal=True)


def convolution() -> Model:
    return seed_weights(nn.Conv2d(128, 128, 3, padding=1)), (draw("input", 32, 128, 28, 28),)


def depthwise() -> Model:
    return seed_weights(nn.Conv2d(96, 96, 7, padding=3, groups=96)), (draw("input", 8, 96, 56, 56),)


def layer_norm() -> Model:
    return seed_weights(nn.LayerNorm(1024)), (draw("input", 16384, 1024),)


def softmax() -> Model:
    return Unary(lambda x: x.softmax(-1)), (draw("x", 4096, 4096),)


def gelu() -> Model:
    return Unary(functional.gelu), (draw("x", 4096, 4096),)


def sort_and_scan() -> Model:
    return Unary(lambda x: x.sort(-1).values.cumsum(-1)), (draw("x", 512, 100),)


def encoder() -> Model:
    """Two transformer layers over token ids."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)
    layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return seed_weights(nn.Sequential(nn.Embedding(1000, 256), layers)), (torch.randint(1000, (2, 77)),)
