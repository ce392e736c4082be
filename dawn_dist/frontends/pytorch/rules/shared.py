"""PyTorch's conventions for types and axes, which many rules follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as PROMOTION
from torch._prims_common import elementwise_dtypes
from torch.utils import _pytree as pytree

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.precision import HALVES


def promoted(*operands: Any, to_float: bool = False) -> list[Tensor]:
    """Tensors and numbers, as tensors of the type and shape of an elementwise result."""
    how = PROMOTION.INT_TO_FLOAT if to_float else PROMOTION.DEFAULT
    kind = elementwise_dtypes(*operands, type_promotion_kind=how)[1]
    tensors = [x.to(kind) if isinstance(x, Tensor) else torch.full((), x, dtype=kind) for x in operands]
    return list(torch.broadcast_tensors(*tensors))  # type: ignore[no-untyped-call]


def floating(least: torch.dtype) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """For a function of real numbers, which is computed in at least that precision."""

    def wrap(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapped(*operands: Any) -> Tensor:
            tensors = promoted(*operands, to_float=True)
            kind = tensors[0].dtype
            return function(*(x.to(torch.promote_types(kind, least)) for x in tensors)).to(kind)

        return wrapped

    return wrap


def widened(x: Tensor) -> Tensor:
    """Sums in half precision are kept in float32."""
    return x.float() if x.dtype in HALVES else x


def signed(x: Tensor) -> Tensor:
    """In a type whose signed order is that of `x`."""
    if x.dtype is torch.uint64:
        raise StageError("a uint64 tensor cannot be ordered or divided; convert it to int64")
    return x if x.dtype.is_signed else x.long()


def require(condition: Tensor) -> None:
    """Where PyTorch raises an error for some values, the call fails unless all of this is true."""
    torch.ops.aten._assert_async.msg(condition.all(), "")


def check_sizes(condition: Any) -> None:
    """Where PyTorch raises an error for some sizes, and its tracing does not, a call is refused unless this holds."""
    torch._check(condition)  # type: ignore[no-untyped-call]


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """Where no axis is given, all are meant."""
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted({axis % x.ndim for axis in given}) if x.ndim else []


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (rank // len(listed))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector laid along one axis, so that it broadcasts over the others."""
    return vector.reshape([vector.numel() if each == axis % rank else 1 for each in range(rank)])


def on_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of a tensor and an axis. The axis counts from 0, and a scalar is taken for a row of one."""

    @functools.wraps(function)
    def wrapped(x: Tensor, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, dim % x.ndim, *args, **kwargs)
        return pytree.tree_map(lambda result: result.reshape(()), function(x.reshape(1), 0, *args, **kwargs))

    return wrapped
