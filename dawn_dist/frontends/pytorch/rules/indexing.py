"""Reading and writing at places that come from data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.selecting import is_mask, without_masks
from dawn_dist.frontends.pytorch.rules.shared import along, on_axis, require, signed, widened
from dawn_dist.frontends.pytorch.rules.table import aten, rule


def _scattered(
    x: Tensor, axis: int, index: Tensor, updates: Tensor, kind: str = "replace", include_self: bool = True
) -> Tensor:
    """`index` has the rank of the others, and broadcasts to `updates`."""

    def scatter(target: Tensor, updates: Tensor, kind: str) -> Tensor:
        wide = [signed(each) if kind in ("amax", "amin") else each for each in (target, updates)]
        result: Tensor = primitives.scatter(*wide, [index.long()], [axis], kind).to(target.dtype)
        return result

    if statically_known_true(updates.numel() == 0):
        return x.clone()
    updates = updates.to(x.dtype)
    if not include_self:
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(kind)
        x = scatter(x, updates if neutral is None else torch.full_like(updates, neutral), "replace")
    if kind != "mean":
        return scatter(x, updates, kind)
    counts = scatter(torch.full_like(x, include_self), torch.ones_like(updates), "sum").clamp(min=1)
    return scatter(x, updates, "sum").div(counts, rounding_mode=None if x.is_floating_point() else "floor")


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
@on_axis
def _scatter(x: Tensor, axis: int, index: Tensor, source: Any, reduce: str = "replace", **options: bool) -> Tensor:
    if statically_known_true(index.numel() == 0):
        return x.clone()
    index = torch.atleast_1d(index)  # type: ignore[no-untyped-call]
    if isinstance(source, Tensor):
        source = source if source.ndim else source.reshape(1)
        for each, length in enumerate(index.shape):
            if isinstance(length, int) or statically_known_true(length == source.shape[each]):
                source = source.narrow(each, 0, length)
            else:
                source = source.index_select(each, torch.arange(length))
    else:
        source = x.new_full(index.shape, source)
    return _scattered(x, axis, index, source, {"add": "sum", "multiply": "prod"}.get(reduce, reduce), **options)


rule(aten.scatter_add.default)(lambda *arguments: _scatter(*arguments, "sum"))


@rule(aten.index_reduce.default, aten.index_copy.default)
@on_axis
def _by_slices(x: Tensor, axis: int, index: Tensor, source: Tensor, kind: str = "replace", **options: bool) -> Tensor:
    source = source if source.ndim else source.reshape([1] * x.ndim)
    return _scattered(x, axis, along(index, axis, x.ndim), source, kind, **options)


@rule(aten.index_add.default)
def _add_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    return _by_slices(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    if sum(index is not None for index in indices) > 1 or has_free_unbacked_symbols(values.shape):
        indices = without_masks(indices)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, values = list(given), values.to(x.dtype)
    if any(map(is_mask, indices)):
        return _masked_put(x, axes[0], given[axes[0]].bool(), values, accumulate)
    places = torch.broadcast_tensors(*given.values())  # type: ignore[no-untyped-call]
    # The axes of the indices stand where the indexed ones were if those are adjacent, and else come first.
    first, rank = axes[0] if axes[-1] - axes[0] < len(axes) else 0, places[0].ndim
    others = [size for axis, size in enumerate(x.shape) if axis not in given]
    shape = [*others[:first], *places[0].shape, *others[first:]]
    if statically_known_true(math.prod(shape) == 0):
        return x.clone()
    updates = _fitted(values, shape).unsqueeze(first).flatten(first, first + rank).movedim(first, axes[0])
    updates = functools.reduce(torch.unsqueeze, axes[1:], updates)
    wrapped = [torch.where(at < 0, at + x.shape[axis], at).long() for axis, at in zip(axes, places, strict=True)]
    lined = [along(at, axes[0], x.ndim) for at in wrapped]
    result: Tensor = primitives.scatter(x, updates, lined, axes, "sum" if accumulate else "replace")
    return result


def _fitted(values: Tensor, shape: Sequence[int]) -> Tensor:
    return values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)


def _masked_put(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """The elements that the mask selects are numbered, and never counted."""
    flat = x.unsqueeze(axis).flatten(axis, axis + mask.ndim)
    own = axis - flat.ndim
    if values.ndim >= -own and values.shape[own] != 1:
        if not values.shape[own]:
            return x.clone()
        values = values.index_select(own, torch.where(mask.flatten(), mask.flatten().cumsum(0) - 1, 0))
    values = _fitted(values, flat.shape)
    return torch.where(along(mask, axis, flat.ndim), flat + values if accumulate else values, flat).reshape(x.shape)


@rule(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    if has_free_unbacked_symbols(source.shape):
        (places,) = without_masks([mask.flatten()])
        return _put(x, places, source.flatten().index_select(0, torch.arange(places.shape[0])))
    return _masked_put(x, 0, mask, source.flatten(), False)


@rule(aten.one_hot.default)
def _one_hot(labels: Tensor, classes: int = -1) -> Any:
    if statically_known_true(classes == -1):
        raise StageError("one_hot() needs num_classes, or else the size of its result depends on data")
    require((labels >= 0) & (labels < classes))
    return (labels.unsqueeze(-1) == torch.arange(classes)).long()


rule(aten.take.default)(lambda x, index: x.flatten()[index.flatten()].reshape(index.shape))


@rule(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return _index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@rule(aten.as_strided_scatter.default)
def _strided_put(x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> Any:
    if not x.is_contiguous() or x.storage_offset():
        raise StageError("a write through as_strided() needs a contiguous tensor")
    steps = (along(torch.arange(size[axis]) * step, axis, len(size)) for axis, step in enumerate(stride))
    return _put(x, sum(steps, torch.full(size, offset or 0)), source)


@rule(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if x.ndim and index.ndim:
        return NotImplemented
    return x.flatten().gather(0, index.flatten()).reshape(index.shape)


@rule(aten.index_select.default)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    """Upstream's counts a negative index from the end."""
    return on_axis(primitives.take)(x, dim, index.flatten())


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
@on_axis
def _fill_slices(x: Tensor, axis: int, index: Tensor, value: Any) -> Tensor:
    places = torch.where(index < 0, index + x.shape[axis], index).flatten()
    is_filled = _scattered(torch.zeros(x.shape[axis], dtype=torch.bool), 0, places, torch.ones_like(places))
    fill = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(along(is_filled, axis, x.ndim), fill, x)


@rule(aten.nonzero_static.default)
def _nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not (x.ndim and x.numel()):
        return torch.full((size, x.ndim), fill_value)
    mask = x.flatten() != 0
    slots = torch.where(mask, mask.cumsum(0) - 1, size).clamp(max=size)
    places = _scattered(torch.full((size + 1,), -1), 0, slots, torch.arange(x.numel()))[:size]
    digits = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return torch.where(places.unsqueeze(1) < 0, fill_value, torch.stack(digits, 1))


@rule(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:  # noqa: A002
    x, low, high = x.flatten(), x.new_full((), min), x.new_full((), max)
    if min == max and x.numel():
        low, high = x.amin(), x.amax()
        require(low.isfinite() & high.isfinite())
    spread = (low == high).to(x.dtype)
    low, high = low - spread, high + spread
    inside = (x >= low) & (x <= high)
    slots = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return _scattered(x.new_zeros(bins), 0, slots, inside, "sum")


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Tensor | None = None,
    ends_with_total: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """The other results serve only the gradient."""
    count = offsets.shape[0] - ends_with_total
    require(torch.where(torch.arange(offsets.shape[0]) == 0, offsets == 0, offsets.roll(1) <= offsets))
    # Only PyTorch's plain sum drops what follows the last offset. Its other kernels disagree about those indices.
    if ends_with_total and (mode or padding >= 0 or table.dtype is torch.float64):
        require(offsets[-1] == indices.shape[0])
    starts = _scattered(
        torch.zeros(indices.shape[0] + 1, dtype=torch.int64), 0, offsets, torch.ones_like(offsets), "sum"
    )
    # Padding goes to a spare bag.
    bags = torch.where(indices == padding, count, starts[:-1].cumsum(0) - 1)
    rows = widened(torch.embedding(table, indices))
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    blank, kind = rows.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    if kind == "amax":
        # PyTorch passes over a NaN, unless it is the first of its bag.
        places = torch.arange(indices.shape[0])
        firsts = _scattered(places.new_full((count + 1,), indices.shape[0]), 0, bags, places, "amin")
        rows = torch.where((rows != rows) & (places != firsts[bags]).unsqueeze(1), -math.inf, rows)
    pooled = _scattered(blank, 0, bags.unsqueeze(1), rows, kind, include_self=kind == "sum")
    return pooled[:count].to(table.dtype), bags, offsets, offsets


@rule(aten.embedding_renorm.default)
def _renorm_rows(table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    return _index_put(table, [indices.flatten()], torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))
