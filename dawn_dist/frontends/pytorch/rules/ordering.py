"""Sorts, the ops that pick from a sorted row, and scans."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.reductions import accumulated
from dawn_dist.frontends.pytorch.rules.shared import along, on_axis, require, signed, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule


def _positions(x: Tensor, axis: int) -> Tensor:
    return along(torch.arange(x.shape[axis]), axis, x.ndim)


def _picked(x: Tensor, axis: int, places: Tensor, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    values = x.gather(axis, places)
    return (values, places.contiguous()) if keepdim else (values.squeeze(axis), places.squeeze(axis).contiguous())


def _order(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    order: Tensor = primitives.argsort(signed(x), axis, descending)
    return order


@rule(aten.sort.default, aten.sort.stable)
@on_axis
def _sort(x: Tensor, axis: int, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return _picked(x, axis, _order(x, axis, descending))


@rule(aten.topk.default)
def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    k = k if x.ndim else 1
    return on_axis(lambda x, axis: _picked(x, axis, _order(x, axis, largest).narrow(axis, 0, k)))(x, dim)


@rule(aten.kthvalue.default)
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return on_axis(lambda x, axis: _picked(x, axis, _order(x, axis).narrow(axis, k - 1, 1), keepdim))(x, dim)


@rule(aten.nanmedian.dim)
@on_axis
def _median_of_numbers(x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    middle = ((x == x).sum(axis, keepdim=True) - 1).clamp(min=0) // 2
    return _picked(x, axis, _order(x, axis).gather(axis, middle), keepdim)


@rule(aten.median.dim)
@on_axis
def _median(x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The first NaN, if there is one."""
    numbers = (x == x).sum(axis, keepdim=True)
    middle = torch.where(numbers < x.shape[axis], numbers, (numbers - 1) // 2)
    return _picked(x, axis, _order(x, axis).gather(axis, middle), keepdim)


for _whole, _of_rows in ((aten.median.default, _median), (aten.nanmedian.default, _median_of_numbers)):
    rule(_whole)(lambda x, of_rows=_of_rows: of_rows(x.flatten())[0] if x.numel() else x.new_full((), math.nan))


@rule(aten.mode.default)
@on_axis
def _mode(x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The last place of the smallest of the most common values."""
    (values, order), positions = _sort(x, axis), _positions(x, axis)
    starts = torch.where(values != values.roll(1, axis), positions, 0)
    end = (positions - primitives.scan(starts, axis, "amax")).argmax(axis, keepdim=True)
    return _picked(x, axis, order.gather(axis, end), keepdim)


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    bounds: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Counts the bounds below each value, so their order does not matter."""
    if sorter is not None:
        require((sorter >= 0) & (sorter < bounds.shape[-1]))
    x = x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.result_type(bounds, x))
    bounds = bounds.unsqueeze(-2) if bounds.ndim > 1 else bounds
    above = (torch.gt if right or side == "right" else torch.ge)(bounds, x.unsqueeze(-1))
    above = above | ((bounds != bounds) & (x == x).unsqueeze(-1))
    return torch.sum(~above, -1).to(torch.int32 if out_int32 else torch.int64)


rule(aten.bucketize.Tensor, aten.bucketize.Scalar)(lambda x, bounds, **options: _search(bounds, x, **options))


def _running(kind: str, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    x = accumulated(x, dtype)
    return on_axis(primitives.scan)(widened(x), dim, kind).to(x.dtype)


rule(aten.cumsum.default)(functools.partial(_running, "sum"))
rule(aten.cumprod.default)(functools.partial(_running, "prod"))
rule(aten.logcumsumexp.default)(functools.partial(_running, "logaddexp"))


@on_axis
def _running_extreme(x: Tensor, axis: int, *, kind: str) -> tuple[Tensor, Tensor]:
    values = primitives.scan(widened(signed(x)), axis, kind).to(x.dtype)
    return values, primitives.scan(torch.where((x == values) | (x != x), _positions(x, axis), 0), axis, "amax")


rule(aten.cummax.default)(functools.partial(_running_extreme, kind="amax"))
rule(aten.cummin.default)(functools.partial(_running_extreme, kind="amin"))
