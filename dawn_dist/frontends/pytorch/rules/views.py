"""Ops that only move elements, or make a tensor from nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.shared import along, axes_of, check_sizes
from dawn_dist.frontends.pytorch.rules.table import aten, borrow, checks, rule


@rule(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Upstream's promotes unsigned bytes as signed, and takes no empty tensor."""
    kind = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    full = [tensor for tensor in tensors if not statically_known_true(tensor.numel() == 0)] or tensors
    if len(full) == len(tensors) and all(tensor.dtype == kind for tensor in tensors):
        return NotImplemented
    return torch.cat([tensor.to(kind) for tensor in full], dim)


@rule(aten.view.default)
def _view(x: Tensor, shape: Sequence[int]) -> Any:
    """A rule may lay its result out otherwise than its op does, so that what was a view is none."""
    try:
        with disable_proxy_modes_tracing():
            x.view(shape)
    except (RuntimeError, ValueError):
        return x.clone(memory_format=torch.contiguous_format).view(shape)
    return NotImplemented


def _affine(x: Tensor, shape: Sequence[int], steps: Sequence[dict[int, int]]) -> Tensor:
    """`steps` say, for each axis of `x`, how far a step along an axis of the result moves on it."""
    matrix = [int(row.get(axis, 0)) for row in steps for axis in range(len(shape))]
    result: Tensor = primitives.affine(x, shape, matrix)
    return result


@rule(aten.unfold.default)
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.expand(size)
    axis = dimension % x.ndim
    check_sizes(size <= x.shape[axis])
    shape = [*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size]
    return _affine(x, shape, [{a: step, x.ndim: 1} if a == axis else {a: 1} for a in range(x.ndim)])


@rule(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x, starts = x.movedim((dim1, dim2), (-2, -1)), [max(-offset, 0), max(offset, 0)]
    length = max(min(x.shape[-2] - starts[0], x.shape[-1] - starts[1]), 0)
    if not length:
        return x.new_zeros(*x.shape[:-2], 0)
    square = x.narrow(-2, starts[0], length).narrow(-1, starts[1], length)
    return _affine(square, square.shape[:-1], [{min(axis, x.ndim - 2): 1} for axis in range(x.ndim)])


@rule(aten.diagonal_scatter.default)
def _with_diagonal(x: Tensor, diagonal: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if diagonal.shape != (shape := _diagonal(x, offset, dim1, dim2).shape):
        raise StageError(f"a diagonal of the shape {list(shape)} cannot be replaced by {list(diagonal.shape)}")
    rows, columns = (along(torch.arange(x.shape[axis]), axis, x.ndim) for axis in (dim1, dim2))
    if not diagonal.numel():
        return x.clone()
    places = (rows if offset >= 0 else columns).clamp(max=diagonal.shape[-1] - 1).flatten()
    spread = diagonal.index_select(-1, places).unsqueeze(-1 if offset >= 0 else -2).movedim((-2, -1), (dim1, dim2))
    return torch.where(columns - rows == offset, spread.to(x.dtype), x).contiguous()


@rule(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not x.ndim or statically_known_true(x.numel() == 0):
        return x.clone()
    if not dims:
        return x.flatten().roll(shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        length = x.shape[axis]
        if isinstance(length, int) and isinstance(shift, int):
            cut = -shift % length
            x = torch.cat([x.narrow(axis, cut, length - cut), x.narrow(axis, 0, cut)], axis)
        else:
            x = x.index_select(axis, (torch.arange(length) - shift) % length)
    return x


@rule(aten.constant_pad_nd.default)
def _pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    """A negative amount is a slice. Upstream's takes the value for a signed one, and a float for no integer."""
    if x.dtype in (torch.uint8, torch.bool):
        wide: Tensor = aten.constant_pad_nd(x.to(torch.int16), pad, bool(value) if x.dtype is torch.bool else value)
        return wide.to(x.dtype)
    if not x.is_floating_point() and isinstance(value, float):
        return aten.constant_pad_nd(x, pad, int(value))
    if not any(statically_known_true(amount < 0) for amount in pad):
        return NotImplemented if pad else x.clone()
    x = aten.constant_pad_nd(x, [max(amount, 0) for amount in pad], value)
    for axis, (low, high) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        x = x.narrow(-axis, max(-low, 0), x.shape[-axis] + min(low, 0) + min(high, 0))
    return x.contiguous()


def _pad_from_within(reflects: bool, x: Tensor, pad: Sequence[int]) -> Tensor:
    """With no comparison of sizes, which would be a guard. A reflection that is too wide is an index out of range."""
    for axis, (low, high) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        last = x.shape[-axis] - 1
        at = torch.arange(last + 1 + low + high) - low
        mirrored = torch.where(at < 0, -at, torch.where(at > last, 2 * last - at, at))
        x = x.index_select(x.ndim - axis, mirrored if reflects else at.clamp(0, last))
    return x


for _rank in (1, 2, 3):
    rule(getattr(aten, f"reflection_pad{_rank}d").default)(functools.partial(_pad_from_within, True))
    rule(getattr(aten, f"replication_pad{_rank}d").default)(functools.partial(_pad_from_within, False))


@rule(aten.arange.start_step)
def _arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Upstream's is left only to count from 0. It computes in the result's type, and cannot size a countdown."""
    with disable_proxy_modes_tracing():
        like = torch.arange(start, end, step, dtype=dtype)
    is_whole = all(isinstance(each, int | torch.SymInt) for each in (start, end, step))
    if (
        is_whole
        and like.dtype is torch.int64
        and statically_known_true(start == 0)
        and statically_known_true(step == 1)
    ):
        return NotImplemented
    counts = torch.arange(like.shape[0])
    if not like.is_floating_point():
        return (counts * torch.sym_int(step) + torch.sym_int(start)).to(like.dtype)  # type: ignore[no-untyped-call]
    return ((counts if is_whole else counts.double()) * step + start).to(like.dtype)


@rule(aten.linspace.default, aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """The ends are converted first, and each half counts from its own end."""
    kind = dtype or torch.get_default_dtype()
    start, end = (
        (x.to(kind) if isinstance(x, Tensor) else torch.full((), x, dtype=kind)).double() for x in (start, end)
    )
    places, step = torch.arange(steps), (end - start) / torch.sym_max(steps - 1, 1)  # type: ignore[no-untyped-call]
    is_early = (places < steps // 2) | (places == 0)
    return torch.where(is_early, start + step * places, end - step * (steps - 1 - places)).to(kind)


@rule(aten.flip.default, aten.permute.default)
def _along_axes(x: Tensor, dims: Sequence[int]) -> Any:
    return NotImplemented if x.ndim and dims else x.clone()


@rule(aten.resize.default)
def _resize(x: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    if math.prod(size) > x.numel() or not x.is_contiguous():
        raise StageError("resize_() leaves elements that have no value; pad the tensor instead")
    return x.flatten()[: math.prod(size)].reshape(size)


def _unset(size: Sequence[int], *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    return torch.empty(size, dtype=dtype)


rule(aten.empty_strided.default, aten.empty_permuted.default)(_unset)
rule(aten.empty_like.default)(lambda x, dtype=None, **_: _unset(x.shape, dtype=dtype or x.dtype))
rule(aten.new_empty_strided.default)(lambda x, size, _, dtype=None, **__: _unset(size, dtype=dtype or x.dtype))
rule(aten.full_like.default)(lambda x, value, dtype=None, **_: torch.full(x.shape, value, dtype=dtype or x.dtype))
rule(aten.copy.default)(lambda x, y, *_: NotImplemented if x.dtype == y.dtype else aten.copy(x, y.to(x.dtype)))
rule(aten.narrow_copy.default)(lambda x, *where: x.narrow(*where).contiguous())
rule(aten._conj.default, aten._conj_physical.default)(lambda x: NotImplemented if x.is_complex() else x.clone())
rule(aten.eye.default)(lambda n, **options: torch.eye(n, n, **options))


@rule(aten.full.default)
def _full(_shape: Sequence[int], value: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if isinstance(value, torch.SymInt) and dtype in (torch.int8, torch.int16, torch.uint8):
        check_sizes(value <= torch.iinfo(dtype).max)
        # PyTorch lets a negative number wrap around in an unsigned type.
        check_sizes(value >= (torch.iinfo(dtype).min or -torch.iinfo(dtype).max))
    return NotImplemented


@checks(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _check_squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> None:
    """A size that depends on data is kept, and so must not be 1."""
    for axis in axes_of(x, dim) if dim != [] else ():
        if has_free_unbacked_symbols(x.shape[axis]):
            check_sizes(x.shape[axis] != 1)


@checks(aten.select_scatter.default)
def _check_index(x: Tensor, _source: Tensor, dim: int, index: int) -> None:
    check_sizes(-x.shape[dim] <= index)
    check_sizes(index < x.shape[dim])


@rule(aten.eye.m)
def _identity(rows: int, columns: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return (torch.arange(rows).unsqueeze(1) == torch.arange(columns)).to(dtype or torch.get_default_dtype())


rule(aten.as_strided_copy.default)(lambda x, *where: x.as_strided(*where).contiguous())
rule(aten.permute_copy.default)(lambda x, dims: x.permute(dims).contiguous())
rule(aten.view_copy.default)(lambda x, shape: x.reshape(shape).contiguous())
rule(aten.unbind_copy.int)(lambda x, dim=0: [part.contiguous() for part in x.unbind(dim)])
borrow(aten.fft_fftshift.default, aten.fft_ifftshift.default, aten.tril_indices.default, aten.triu_indices.default)
