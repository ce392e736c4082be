"""Resampling, as gathers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_bicubic2d_default, upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.rules.shared import along, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule


def _ratio(top: int, bottom: int, kind: torch.dtype) -> Tensor:
    """As a tensor, so that a dynamic size gives no guard."""
    return torch.full((), top, dtype=kind) / bottom


def _nearest(offset: float, x: Tensor, size: Sequence[int], *scales: float | None) -> Tensor:
    """PyTorch finds each place in float32, so this rounds as it does."""
    places = []
    for axis, (count, scale) in enumerate(zip(size, (*scales, None, None, None), strict=False)):
        length = x.shape[2 + axis]
        step = 1 / scale if scale else _ratio(length, count, torch.float32)
        at = ((torch.arange(count).float() + offset) * step).long().clamp(max=length - 1)
        places.append(along(at, axis, len(size)))
    result: Tensor = aten.index(x, [None, None, *places])
    return result.contiguous()


def _refuse_integers(x: Tensor) -> None:
    """PyTorch interpolates bytes in fixed point, with roundings of its own."""
    if not x.is_floating_point():
        raise StageError(f"a tensor of {x.dtype} can be resized only by nearest neighbours; convert it to a float type")


def _linear(x: Tensor, size: Sequence[int], corners: bool, *scales: float | None) -> Any:
    """A weighted sum. PyTorch's decomposition subtracts neighbours, which makes NaN of an infinity."""
    _refuse_integers(x)
    wide, neighbours = widened(x), []
    for axis, (count, scale) in enumerate(zip(size, (*scales, None, None, None), strict=False)):
        length, at = x.shape[2 + axis], along(torch.arange(count), axis, len(size)).to(wide.dtype)
        if corners:
            at = at * _ratio(length - 1, torch.sym_max(count - 1, 1), wide.dtype)  # type: ignore[no-untyped-call]
        elif not statically_known_true(count == length):
            at = ((at + 0.5) * (1 / scale if scale else _ratio(length, count, wide.dtype)) - 0.5).clamp(min=0)
        low = at.long().clamp(max=length - 1)
        high = torch.where(torch.full((), count) == length, low, low + 1).clamp(max=length - 1)
        neighbours.append((low, high, (at - low).clamp(0, 1)))

    def blended(*places: Tensor) -> Any:
        if len(places) == len(size):
            return aten.index(wide, [None, None, *places])
        low, high, share = neighbours[len(places)]
        return blended(*places, low) * (1 - share) + blended(*places, high) * share

    return blended().to(x.dtype).contiguous()


def _by_factors(resize: Callable[..., Any], x: Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
    *options, factors = rest
    return resize(x, upsample_compute_output_size(x.shape, size, factors), *options, *factors or ())  # type: ignore[no-untyped-call]


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name, _resize in (
        ("upsample_nearest", functools.partial(_nearest, 0.0)),
        ("_upsample_nearest_exact", functools.partial(_nearest, 0.5)),
        (f"upsample_{_linear_name}", _linear),
    ):
        rule(getattr(aten, f"{_name}{_rank}d").default)(_resize)
        rule(getattr(aten, f"{_name}{_rank}d").vec)(functools.partial(_by_factors, _resize))


@rule(aten.upsample_bicubic2d.default)
def _bicubic(x: Tensor, *arguments: Any) -> Any:
    _refuse_integers(x)
    return upsample_bicubic2d_default(x, *arguments)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(d: Tensor) -> Tensor:
    """Keys's, with a = -1/2."""
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, torch.where(d < 2, ((2.5 - d / 2) * d - 4) * d + 2, 0))


def _antialiased(
    weigh: Callable[[Tensor], Tensor], radius: int, x: Tensor, size: Sequence[int], corners: bool, *scales: float | None
) -> Any:
    """On each axis, a weighted sum over the window that PyTorch reads, so that a NaN spreads no further."""
    _refuse_integers(x)
    result = widened(x)
    for axis, count, scale in reversed(list(zip((2, 3), size, (*scales, None, None), strict=False))):
        length, kind = x.shape[axis], result.dtype
        if statically_known_true(count == length):
            continue
        if corners:
            gaps = torch.sym_max(count - 1, 1)  # type: ignore[no-untyped-call]
            step = torch.where(torch.full((), count) > 1, _ratio(length - 1, gaps, kind), 0)
            widest = (length + gaps - 1) // gaps
        elif scale:
            step, widest = torch.full((), 1 / scale, dtype=kind), math.ceil(1 / scale)
        else:
            step, widest = _ratio(length, count, kind), (length + count - 1) // count
        centres, stretch = (torch.arange(count).to(kind).unsqueeze(1) + 0.5) * step, step.clamp(min=1)
        at = (centres - stretch * radius + 0.5).long().clamp(min=0) + torch.arange(2 * radius * widest + 1)
        inside = at < (centres + stretch * radius + 0.5).long().clamp(max=length)
        weights = torch.where(inside, weigh((at - centres + 0.5).abs() / stretch), 0)
        window = aten.index(result.movedim(axis, -1), [None, None, None, at.clamp(max=length - 1)])
        terms = torch.where(inside, window * (weights / weights.sum(1, keepdim=True)), 0)
        result = terms.sum(-1).movedim(-1, axis)
    return result.to(x.dtype).contiguous()


rule(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, _triangle, 1))
rule(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, _cubic, 2))

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


@rule(aten.grid_sampler_3d.default)
def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """The neighbours of a point along each axis get an axis of their own, and the three are summed."""
    places, weight, is_read = [], torch.ones((), dtype=grid.dtype), torch.ones((), dtype=torch.bool)
    for axis, length in enumerate(x.shape[2:]):
        at = _source(widened(grid[..., 2 - axis, None, None, None]), length, padding, corners)
        near = at.round() if mode == _NEAREST else at.floor() + along(torch.arange(2), axis, 3)
        inside = (near >= 0) & (near < length)
        weight, is_read = weight * (1 if mode == _NEAREST else 1 - (at - near).abs()), is_read & inside
        places.append(torch.where(inside, near, 0).long())
    values = aten.index(x.movedim(1, 0), [None, along(torch.arange(x.shape[0]), 0, 7), *places])
    return torch.where(is_read, widened(values) * weight, 0).sum((-3, -2, -1)).movedim(0, 1).to(x.dtype).contiguous()


def _source(point: Tensor, length: int, padding: int, corners: bool) -> Tensor:
    span, start = (length - 1, 0) if corners else (length, -0.5)
    at = (point + 1) / 2 * span
    if padding == _REFLECTION and span:
        at = span - (at - (at / (2 * span)).floor() * (2 * span) - span).abs()
    return (at + start).clamp(0, length - 1) if padding in (_BORDER, _REFLECTION) else at + start
