"""Matrix products for `products.toml`, to time beside the vendor's library with the hardware check."""

import torch
from operators import draw, seed_weights
from torch import nn

Model = tuple[nn.Module, tuple[torch.Tensor]]


def product(rows: int, columns: int, depth: int) -> Model:
    """The right factor is a weight, as in a model, so a call does not have to pack it."""
    return seed_weights(nn.Linear(depth, columns, bias=False)), (draw("input", rows, depth),)


def square_4096() -> Model:
    return product(4096, 4096, 4096)


def square_1024() -> Model:
    """Too few large tiles to fill a chip."""
    return product(1024, 1024, 1024)


def feed_forward() -> Model:
    """The first half of BERT's feed-forward block, over 128 tokens."""
    return product(128, 3072, 768)


def ragged() -> Model:
    """No size is a multiple of a tile."""
    return product(1000, 1500, 700)
