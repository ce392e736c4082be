"""The values that programs are called on, in place of their example's."""

import math

import torch
from torch import Tensor

_FLOATS = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.1,
    0.5,
    -2.5,
    3.0,
    7.0,
    -20.0,
    300.0,
    1e-4,
    2.0**24 + 1,
    math.inf,
    -math.inf,
    math.nan,
)
_INTEGERS = (0, 1, -1, 2, 3, -7, 8, 100, 200, 2**24 + 1, -(2**24) - 1, 2**53 + 1)
SCALARS = (0.1, -3, 2**24 + 1, 100_000.5, True, -math.inf)


def extremes(dtype: torch.dtype) -> Tensor:
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        floats = torch.finfo(dtype)
        return torch.tensor([*_FLOATS, floats.max, floats.min, floats.tiny], dtype=torch.float64).to(dtype)
    limits = torch.iinfo(dtype)
    # The lowest integer over -1 ends eager PyTorch's process.
    lowest = limits.min + (dtype.is_signed and dtype.itemsize >= 4)
    return torch.tensor([*(n for n in _INTEGERS if limits.min <= n <= limits.max), lowest, limits.max], dtype=dtype)


def shuffled(tensor: Tensor) -> Tensor:
    return drawn(tensor, tensor.shape)


def drawn(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Of its own elements, so an index stays an index."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    elements = tensor.flatten().tolist()
    picks = torch.randint(len(elements), (math.prod(shape),)).tolist()
    return torch.tensor([elements[pick] for pick in picks], dtype=tensor.dtype).reshape(shape)


def planted(tensor: Tensor, value: float) -> Tensor:
    """With one element replaced."""
    copy = tensor.clone()
    if copy.numel():
        copy.view(-1)[int(torch.randint(copy.numel(), ()))] = value
    return copy
