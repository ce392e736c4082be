"""Every convolution becomes a plain one that upstream lowers, or a sum over windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dawn_dist.frontends.pytorch.rules.pooling import per_axis, slidings, windows
from dawn_dist.frontends.pytorch.rules.shared import along, check_sizes, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule


@rule(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Any:
    rank, given = weight.ndim - 2, (stride, padding, dilation, extra)
    stride, padding, dilation, extra = (per_axis(each, rank) for each in given)
    if transposed:
        x = _spread(x, weight.shape[2:], stride, padding, dilation, extra)
        weight = (
            torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
        )
        return aten.convolution(x, weight, bias, [1] * rank, [0] * rank, dilation, False, [0] * rank, groups)
    if x.is_floating_point() and (groups == 1 or rank < 3):
        if all(len(each) == rank for each in given):
            return NotImplemented
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, extra, groups)
    seen = windows(slidings(rank, weight.shape[2:], stride, padding, dilation), widened(x), 0)
    filters = widened(weight).reshape(groups, -1, weight.shape[1], *[1] * rank, *weight.shape[2:])
    totals = (torch.unflatten(seen, 1, (groups, 1, -1)) * filters).sum([3, *range(-rank, 0)]).flatten(1, 2)
    return (totals if bias is None else totals + along(bias, 1, totals.ndim)).to(x.dtype)


def _spread(x: Tensor, *columns: Sequence[int]) -> Tensor:
    """The input of the plain convolution that equals a transposed one: zeros between its elements, and around them."""
    pad: list[int] = []
    for axis, (size, stride, padding, dilation, extra) in enumerate(zip(*columns, strict=True), 2):
        if stride > 1:
            is_first = along(torch.arange(stride) == 0, axis + 1, x.ndim + 1)
            x = torch.where(is_first, x.unsqueeze(axis + 1), 0).flatten(axis, axis + 1)
        reach = dilation * (size - 1) - padding
        check_sizes(x.shape[axis] - (stride - 1) + reach - padding + extra > 0)
        pad[:0] = reach, reach + extra - (stride - 1)
    padded: Tensor = aten.constant_pad_nd(x, pad)
    return padded
