"""Pooling in any number of dimensions: a view of the windows, and a reduction over each."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dawn_dist.frontends.pytorch.rules.reductions import reduce
from dawn_dist.frontends.pytorch.rules.shared import along, require, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule
from dawn_dist.frontends.pytorch.rules.views import affine

_Windows = Callable[[Tensor, float], Tensor]
"""From a tensor and what pads it to its windows, whose axes come last."""


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (rank // len(listed))


@dataclass(frozen=True)
class Sliding:
    size: int
    stride: int
    padding: int
    dilation: int = 1
    rounds_up: bool = False

    def count(self, length: int) -> int:
        room = length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        if not self.rounds_up:
            return room // self.stride + 1
        # A window must start before the padding at the end does.
        return min((room + self.stride - 1) // self.stride, (length + self.padding - 1) // self.stride) + 1


def slidings(
    rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False
) -> list[Sliding]:
    columns = (per_axis(each, rank) for each in (size, stride or size, padding, dilation))
    return [Sliding(*row, rounds_up=ceil_mode) for row in zip(*columns, strict=True)]  # type: ignore[misc]


def windows(axes: Sequence[Sliding], x: Tensor, fill: float) -> Tensor:
    first = x.ndim - len(axes)
    counts = [axis.count(length) for axis, length in zip(axes, x.shape[first:], strict=True)]
    pad = [end for axis in axes[::-1] for end in (axis.padding, axis.padding + axis.rounds_up * (axis.stride - 1))]
    steps = [{a: 1} for a in range(first)]
    steps += [{a: axis.stride, a + len(axes): axis.dilation} for a, axis in enumerate(axes, first)]
    shape = [*x.shape[:first], *counts, *(axis.size for axis in axes)]
    return affine(aten.constant_pad_nd(x, pad, fill) if any(pad) else x, shape, steps)


def _adaptive_windows(counts: Sequence[int], x: Tensor, fill: float) -> Tensor:
    lengths, rank = x.shape[-len(counts) :], len(counts)
    if all(length % count == 0 for length, count in zip(lengths, counts, strict=True)):
        sizes = [int(length // count) for length, count in zip(lengths, counts, strict=True)]
        return windows(slidings(rank, sizes, sizes, 0), x, fill)
    places, inside = [], torch.ones((), dtype=torch.bool)
    for axis, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        numbers = along(torch.arange(count), axis, 2 * rank)
        at = numbers * length // count + along(torch.arange((length - 1) // count + 2), rank + axis, 2 * rank)
        places.append(at.clamp(max=length - 1))
        inside = inside & (at * count < (numbers + 1) * length)
    return torch.where(inside, aten.index(x, [*[None] * (x.ndim - rank), *places]), fill)


def _largest(x: Tensor, rank: int, windows_of: _Windows) -> tuple[Tensor, Tensor]:
    """With the first place that has it, counted through the pooled axes."""
    own, lengths = list(range(-rank, 0)), x.shape[-rank:]
    seen = windows_of(x, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    largest, nowhere = reduce("amax", seen, own), torch.iinfo(torch.int32).max
    places = windows_of(torch.arange(math.prod(lengths)).reshape(lengths), nowhere)
    found = (seen == largest[(..., *[None] * rank)]) | (seen != seen)
    return largest, reduce("amin", torch.where(found, places, nowhere), own)


def _max_pool(
    rank: int, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    return _largest(x, rank, functools.partial(windows, slidings(rank, size, stride, padding, dilation, ceil_mode)))


def _average_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Tensor:
    axes = slidings(rank, size, stride, padding, 1, ceil_mode)
    for axis, length in zip(axes, x.shape[-rank:], strict=True):
        if rank == 3 and axis.size > 1 and not isinstance(length, int):
            # Export takes it for granted that a length is at least 2.
            require(torch.full((), length) >= axis.size)
    totals = windows(axes, widened(x), 0).sum(list(range(-rank, 0)))
    if divisor is None:
        divisor = math.prod(_covered(axes[a], x.shape[a], counts_padding, a, rank) for a in range(-rank, 0))
    return totals.div(divisor, rounding_mode=None if x.is_floating_point() else "trunc").to(x.dtype)


def _covered(axis: Sliding, length: int, counts_padding: bool, place: int, rank: int) -> Any:
    """How many elements each window has along one axis."""
    if not axis.rounds_up and (counts_padding or not axis.padding):
        return axis.size
    margin = axis.padding * counts_padding
    starts = along(torch.arange(axis.count(length)), place, rank) * axis.stride - axis.padding
    return (starts + axis.size).clamp(max=length + margin) - starts.clamp(min=-margin)


def _adaptive_max(rank: int, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _largest(x, rank, functools.partial(_adaptive_windows, per_axis(counts, rank)))


def _adaptive_average(rank: int, x: Tensor, counts: Sequence[int]) -> Tensor:
    own, counts = list(range(-rank, 0)), per_axis(counts, rank)
    if all(statically_known_true(count == 1) for count in counts):
        return x.mean(own, keepdim=True)
    if 0 in counts:
        return x.new_zeros(*x.shape[:-rank], *counts)
    sizes = []
    for axis, count in zip(own, counts, strict=True):
        numbers, length = along(torch.arange(count), axis, rank), x.shape[axis]
        sizes.append(((numbers + 1) * length + count - 1) // count - numbers * length // count)
    return (_adaptive_windows(counts, widened(x), 0).sum(own) / math.prod(sizes)).to(x.dtype)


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
