"""Ops whose results have a size that depends on data. Each counts first, and takes the count as a number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.table import aten, rule

_MASKS = (torch.bool, torch.uint8)


def _as_size(count: Tensor) -> int:
    size: Any = count.item()
    torch._check(size >= 0)  # type: ignore[no-untyped-call]
    return size  # type: ignore[no-any-return]


def _places(mask: Tensor) -> Tensor:
    """The flat positions of the true elements, in row-major order."""
    flat = mask.flatten().bool()
    places: Tensor = primitives.true_places(flat, _as_size(flat.sum()))
    return places


def _digits(places: Tensor, shape: Sequence[int]) -> list[Tensor]:
    digits = []
    for size in reversed(shape[1:]):
        rest = places.div(places.new_full((), size), rounding_mode="trunc")
        digits.append(places - rest * size)
        places = rest
    return [places, *reversed(digits)]


@rule(aten.nonzero.default)
def _nonzero(x: Tensor) -> Tensor:
    places = _places(x)
    return torch.stack(_digits(places, x.shape), 1) if x.ndim else places.new_zeros(places.shape[0], 0)


@rule(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    return x.flatten().index_select(0, _places(mask))


def without_masks(indices: Sequence[Any]) -> list[Any]:
    """Each mask as an index for each of its axes."""
    expanded: list[Tensor | None] = []
    for index in indices:
        expanded += _digits(_places(index), index.shape) if is_mask(index) else [index]
    return expanded


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in _MASKS


@rule(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
        case [(axis, mask)]:
            return x.unsqueeze(axis).flatten(axis, axis + mask.ndim).index_select(axis, _places(mask))
    return aten.index(x, without_masks(indices))


@rule(aten.split_with_sizes.default)
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> Any:
    if not has_free_unbacked_symbols(lengths):
        return NotImplemented
    torch._check(sum(lengths) == x.shape[dim])  # type: ignore[no-untyped-call]
    return [x.narrow(dim, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


def _add_at(length: int, places: Tensor, values: Tensor) -> Tensor:
    totals: Tensor = primitives.scatter(values.new_zeros(length), values, [places], [0], "sum")
    return totals


def _runs(row: Tensor, with_counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Of equal neighbours: the value of each run, the run of each element, and the length of each run."""
    positions = torch.arange(row.shape[0])
    starts = (row != row.index_select(0, (positions - 1).clamp(min=0))) | (positions == 0)
    values, numbers = row.index_select(0, _places(starts)), starts.cumsum(0) - 1
    counts = _add_at(values.shape[0], numbers, torch.ones_like(numbers)) if with_counts else numbers.new_zeros(0)
    return values, numbers, counts


@rule(aten._unique2.default)
def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:  # noqa: A002
    row, order = x.flatten().sort()
    values, numbers, counts = _runs(row, return_counts)
    inverse = _add_at(x.numel(), order, numbers).reshape(x.shape) if return_inverse else numbers.new_zeros(0)
    return values, inverse, counts


@rule(aten.unique_consecutive.default)
def _unique_consecutive(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    if dim is not None and x.ndim != 1:
        return NotImplemented
    values, numbers, counts = _runs(x.flatten(), return_counts)
    return values, numbers.reshape(x.shape) if return_inverse else numbers.new_zeros(0), counts


@rule(aten.repeat_interleave.Tensor)
def _repeats(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """At each place, how many runs have ended. A negative repeat becomes an index that is out of range."""
    total = _as_size(repeats.sum()) if output_size is None else output_size
    ends = torch.where(repeats < 0, -1, repeats.cumsum(0))
    return _add_at(total + 1, ends, torch.ones_like(ends)).narrow(0, 0, total).cumsum(0).to(repeats.dtype)


@rule(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    length = _as_size((primitives.reduce(x.long(), [0], "amax") + 1).clamp(min=minlength))
    if weights is None:
        return _add_at(length, x.long(), torch.ones_like(x, dtype=torch.int64))
    return _add_at(length, x.long(), weights if weights.dtype is torch.float32 else weights.double())
