"""Reductions, and the norms and distances that are made of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.precision import HALVES
from dawn_dist.frontends.pytorch.rules.shared import axes_of, signed, widened
from dawn_dist.frontends.pytorch.rules.table import aten, borrow, rule


def _reduce(kind: str, x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    result: Tensor = primitives.reduce(x if x.dtype is torch.bool else widened(signed(x)), axes, kind).to(x.dtype)
    return functools.reduce(torch.unsqueeze, axes, result) if keepdim else result


def _extreme(kind: str, x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """PyTorch refuses the extreme of nothing, but export does not note that of a size that depends on data."""
    for axis in axes_of(x, dim):
        if has_free_unbacked_symbols(x.shape[axis]):
            torch._check(x.shape[axis] > 0)  # type: ignore[no-untyped-call]
    return _reduce(kind, x, dim, keepdim)


rule(aten.amax.default, aten.max.default)(functools.partial(_extreme, "amax"))
rule(aten.amin.default, aten.min.default)(functools.partial(_extreme, "amin"))


def _truth(kind: str, x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    found = x.bool() if isinstance(dim, Sequence) and not dim else _reduce(kind, x.bool(), dim, keepdim)
    return found.to(torch.uint8) if x.dtype is torch.uint8 else found


rule(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "amax"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "amin"))


def accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Converted to the type that PyTorch sums it in."""
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@rule(aten.prod.default, aten.prod.dim_int)
def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce("prod", accumulated(x, dtype), dim, keepdim)


@rule(aten.sum.dim_IntList)
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce("sum", accumulated(x, dtype), dim, keepdim)


@rule(aten.mean.dim)
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    kind, count = dtype or x.dtype, math.prod(x.shape[axis] for axis in axes_of(x, dim))
    return (_reduce("sum", x.to(torch.promote_types(kind, torch.float32)), dim, keepdim) / count).to(kind)


@rule(aten._softmax.default)
def _softmax(x: Tensor, dim: int, _to_float: bool) -> Any:
    if x.dtype in HALVES:
        return x.float().softmax(dim).to(x.dtype)
    return NotImplemented if x.ndim else x - x + 1


@rule(aten.rms_norm.default)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    wide = widened(x)
    squares = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    result = wide * (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(x.dtype)


borrow(aten.linalg_vector_norm.default, aten.linalg_norm.default, aten.linalg_norm.ord_str, aten.dist.default)
borrow(aten._batch_norm_with_update_functional.default, aten._batch_norm_no_update.default)


@rule(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@rule(aten._cdist_forward.default)
def _distances(x: Tensor, y: Tensor, p: float, _mode: int | None = None) -> Any:
    if 0 in (*x.shape, *y.shape):
        return x.sum(-1, keepdim=True) + y.sum(-1).unsqueeze(-2)
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(gaps, p, -1) if p else gaps.abs().ceil().clamp(max=1).sum(-1)


@rule(aten._pdist_forward.default)
def _distances_among(x: Tensor, p: float = 2) -> Any:
    count = int(x.shape[0])
    rows, columns = torch.triu_indices(count, count, 1)
    return _distances(x, x, p)[rows, columns]


@rule(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Two passes in the tensor's own precision. Upstream goes through float64, at half the speed."""
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.sum(axes, keepdim=True) / count
    deviation = wide - mean
    freedom = (torch.full((), count, dtype=wide.dtype) - (1 if correction is None else correction)).clamp(min=0)
    variance = (deviation * deviation).sum(axes, keepdim=keepdim) / freedom
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(axes)).to(x.dtype)


@rule(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Tensor:
    return _var_mean(*args, **kwargs)[0]


@rule(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Upstream's goes through `as_strided`, which becomes a gather by tables of indices."""
    grouped = x.reshape(batch, groups, channels // groups, pixels).to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = _var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = (variance + epsilon).rsqrt()
    result = (grouped - mean) * scale
    if weight is not None:
        result = result * weight.reshape(groups, channels // groups, 1)
    if bias is not None:
        result = result + bias.reshape(groups, channels // groups, 1)
    kind = next(each.dtype for each in (weight, bias, x) if each is not None)
    mean, scale = (each.reshape(batch, groups).to(kind) for each in (mean, scale))
    return result.reshape(x.shape).to(x.dtype), mean, scale


@rule(aten.argmax.default)
def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(torch.amax, x, dim, keepdim)


@rule(aten.argmin.default)
def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(torch.amin, x, dim, keepdim)


rule(aten.max.dim)(lambda x, dim, keepdim=False: (x.amax(dim, keepdim), _argmax(x, dim, keepdim)))
rule(aten.min.dim)(lambda x, dim, keepdim=False: (x.amin(dim, keepdim), _argmin(x, dim, keepdim)))


def _first(extreme: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """The place of the first NaN, or else of the first extreme. Upstream's passes NaN by, in scalar loops."""
    if dim is None or x.ndim == 0:
        return _first(extreme, x.reshape(-1), 0, False).reshape([1] * x.ndim if keepdim else [])
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    found = (x == extreme(x, dim, True)) | (x != x)
    return torch.where(found, places, torch.iinfo(torch.int64).max).amin(dim, keepdim)
