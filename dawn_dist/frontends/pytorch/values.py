"""Values for inputs of which only the name, shape and type are known, and for known inputs at other sizes."""

from collections.abc import Sequence

import torch

from dawn_dist.frontends import examples, resizing
from dawn_dist.frontends.sources import Input


def generate(specs: Sequence[Input], module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Made-up inputs, whose indices fit the module's embedding tables."""
    config = getattr(module, "config", None)
    types, pad = getattr(config, "type_vocab_size", 2) or 1, getattr(config, "pad_token_id", None)

    def tensor(spec: Input) -> torch.Tensor:
        array = examples.generate(
            spec, _table_size(module), token_types=types, pad=pad if isinstance(pad, int) else None
        )
        return torch.from_numpy(array).to(getattr(torch, spec.dtype.long_name))

    return {spec.name: tensor(spec) for spec in specs}


def resize(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A tensor of `shape` with only values of `tensor`, so indices stay in range. A mask's padding stays last."""
    if tuple(shape) == tensor.shape:
        return tensor
    if not tensor.numel():
        return torch.from_numpy(resizing.made_up(shape, is_float=tensor.is_floating_point())).to(tensor.dtype)
    is_mask = bool(((tensor == 0) | (tensor == 1)).all())
    return tensor.reshape(-1)[torch.from_numpy(resizing.picks(tensor.shape, shape, is_mask=is_mask)).contiguous()]


def _table_size(module: torch.nn.Module) -> int:
    vocabulary = getattr(getattr(module, "config", None), "vocab_size", None)
    tables = [part.num_embeddings for part in module.modules() if isinstance(part, torch.nn.Embedding)]
    return vocabulary if isinstance(vocabulary, int) else min(tables, default=examples.SMALL_INDEX)
