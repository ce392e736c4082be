"""Pooling in any number of dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.shared import along, per_axis, require, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule


def window_count(length: int, size: int, stride: int, dilation: int, padding: int, rounds_up: bool = False) -> int:
    room = length + 2 * padding - dilation * (size - 1) - 1
    if not rounds_up:
        return room // stride + 1
    # A window must start before the padding at the end does.
    return min((room + stride - 1) // stride, (length + padding - 1) // stride) + 1


def _slides(rank: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Any]:
    """The last arguments of a pooling primitive."""
    columns = [per_axis(each, rank) for each in (size, stride or size, dilation, padding)]
    return [list(map(window_count, x.shape[-rank:], *columns, [ceil_mode] * rank)), *columns, ceil_mode]


def _max_pool(
    rank: int, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    ordered = x.short() if x.dtype is torch.uint8 else x
    largest, places = primitives.max_pool(ordered, *_slides(rank, x, size, stride, padding, dilation, ceil_mode))
    return largest.to(x.dtype), places


def _average_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Any:
    for width, length in zip(per_axis(size, rank), x.shape[-rank:], strict=True):
        if rank == 3 and width > 1 and not isinstance(length, int):
            # Export takes it for granted that a length is at least 2.
            require(torch.full((), length) >= width)
    kind = "sum" if divisor else "padded mean" if counts_padding else "mean"
    pooled = primitives.sum_pool(widened(x), *_slides(rank, x, size, stride, padding, 1, ceil_mode), kind)
    if divisor:
        pooled = pooled.div(divisor, rounding_mode=None if x.is_floating_point() else "trunc")
    return pooled.to(x.dtype)


def _even_sizes(x: Tensor, counts: Sequence[int]) -> list[int] | None:
    """The windows' sizes, if an adaptive pooling is a plain one."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    is_even = all(length % count == 0 for length, count in pairs)
    return [int(length // count) for length, count in pairs] if is_even else None


def _uneven_windows(x: Tensor, counts: Sequence[int], fill: float) -> Tensor:
    """The windows' own axes come last."""
    lengths, rank = x.shape[-len(counts) :], len(counts)
    places, inside = [], torch.ones((), dtype=torch.bool)
    for axis, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        numbers = along(torch.arange(count), axis, 2 * rank)
        at = numbers * length // count + along(torch.arange((length - 1) // count + 2), rank + axis, 2 * rank)
        places.append(at.clamp(max=length - 1))
        inside = inside & (at * count < (numbers + 1) * length)
    return torch.where(inside, aten.index(x, [*[None] * (x.ndim - rank), *places]), fill)


def _adaptive_max(rank: int, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    own, lengths, counts = list(range(-rank, 0)), x.shape[-rank:], per_axis(counts, rank)
    if sizes := _even_sizes(x, counts):
        return _max_pool(rank, x, sizes)
    seen = _uneven_windows(x, counts, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    largest, nowhere = seen.amax(own), torch.iinfo(torch.int32).max
    places = _uneven_windows(torch.arange(math.prod(lengths)).reshape(lengths), counts, nowhere)
    found = (seen == largest[(..., *[None] * rank)]) | (seen != seen)
    return largest, torch.where(found, places, nowhere).amin(own)


def _adaptive_average(rank: int, x: Tensor, counts: Sequence[int]) -> Any:
    own, counts = list(range(-rank, 0)), per_axis(counts, rank)
    if all(statically_known_true(count == 1) for count in counts):
        return x.mean(own, keepdim=True)
    if 0 in counts:
        return x.new_zeros(*x.shape[:-rank], *counts)
    if even := _even_sizes(x, counts):
        return _average_pool(rank, x, even)
    sizes = []
    for axis, count in zip(own, counts, strict=True):
        numbers, length = along(torch.arange(count), axis, rank), x.shape[axis]
        sizes.append(((numbers + 1) * length + count - 1) // count - numbers * length // count)
    return (_uneven_windows(widened(x), counts, 0).sum(own) / math.prod(sizes)).to(x.dtype)


for _rank in (1, 2, 3):
    rule(getattr(aten, f"adaptive_avg_pool{_rank}d").default)(functools.partial(_adaptive_average, _rank))
for _rank in (2, 3):
    rule(getattr(aten, f"_adaptive_avg_pool{_rank}d").default)(functools.partial(_adaptive_average, _rank))
    rule(getattr(aten, f"adaptive_max_pool{_rank}d").default)(functools.partial(_adaptive_max, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d").default)(functools.partial(_average_pool, _rank))
    rule(getattr(aten, f"max_pool{_rank}d_with_indices").default)(functools.partial(_max_pool, _rank))


@rule(aten.max_pool2d_with_indices_backward.default)
def _unpool_sums(values: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    places = arguments[-1].flatten(-2)
    return torch.zeros_like(x).flatten(-2).scatter_add(-1, places, values.flatten(-2)).reshape(x.shape)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Tensor, places: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    """PyTorch's decomposition lets a place run into another channel."""
    first = x.ndim - len(size)
    blank = x.new_zeros(*x.shape[:first], math.prod(size))
    return blank.scatter(first, places.flatten(first), x.flatten(first)).reshape(*x.shape[:first], *size)
