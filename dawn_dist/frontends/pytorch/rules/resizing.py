"""Where PyTorch's resizing and sampling read. The op library interpolates."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_bicubic2d_default, upsample_compute_output_size
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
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
    """PyTorch's decomposition subtracts neighbours, which makes NaN of an infinity."""
    _refuse_integers(x)
    wide, places = widened(x), []
    for axis, (count, scale) in enumerate(zip(size, (*scales, None, None, None), strict=False)):
        length, at = x.shape[2 + axis], torch.arange(count).to(wide.dtype)
        if corners:
            at = at * _ratio(length - 1, torch.sym_max(count - 1, 1), wide.dtype)  # type: ignore[no-untyped-call]
        elif not statically_known_true(count == length):
            at = (at + 0.5) * (1 / scale if scale else _ratio(length, count, wide.dtype)) - 0.5
        places.append(at)
    return primitives.resize_linear(wide, places).to(x.dtype)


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


def _antialiased(radius: int, x: Tensor, size: Sequence[int], corners: bool, *scales: float | None) -> Any:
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
        places, width = (torch.arange(count).to(kind) + 0.5) * step - 0.5, 2 * radius * widest + 1
        result = primitives.resize_filtered(result, axis, places, width, step.clamp(min=1), radius == 2)
    return result.to(x.dtype).contiguous()


rule(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, 1))
rule(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, 2))

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


@rule(aten.grid_sampler_3d.default)
def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    places = [_source(widened(grid[..., 2 - axis]), x.shape[2 + axis], padding, corners) for axis in range(3)]
    return primitives.sample(widened(x), places, "nearest" if mode == _NEAREST else "linear").to(x.dtype)


def _source(point: Tensor, length: int, padding: int, corners: bool) -> Tensor:
    span, start = (length - 1, 0) if corners else (length, -0.5)
    at = (point + 1) / 2 * span
    if padding == _REFLECTION and span:
        at = span - (at - (at / (2 * span)).floor() * (2 * span) - span).abs()
    return (at + start).clamp(0, length - 1) if padding in (_BORDER, _REFLECTION) else at + start
