"""Upstream lowers the plain convolutions of floats, and the op library all others."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.pooling import window_count
from dawn_dist.frontends.pytorch.rules.shared import along, check_sizes, per_axis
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
    if x.is_floating_point() and not transposed and (groups == 1 or rank < 3):
        if all(len(each) == rank for each in given):
            return NotImplemented
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, extra, groups)
    axes = (x.shape[2:], weight.shape[2:], stride, dilation, padding)
    counts = list(map(_transposed_length, *axes, extra) if transposed else map(window_count, *axes))
    filters = weight.shape[1] * groups if transposed else weight.shape[0]
    totals = primitives.convolve(x, [filters, *counts], weight, stride, dilation, padding, groups, transposed)
    return (totals if bias is None else totals + along(bias, 1, totals.ndim)).to(x.dtype)


def _transposed_length(length: int, size: int, stride: int, dilation: int, padding: int, extra: int) -> int:
    result = (length - 1) * stride + dilation * (size - 1) + 1 - 2 * padding + extra
    check_sizes(result > 0)
    return result
