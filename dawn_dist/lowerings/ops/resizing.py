"""Reads between a tensor's elements: resizing, whose places follow from shapes, and sampling, whose places are data.

A place is a float, with the source's elements at the whole numbers. Each framework has its own formulas for them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.ops import arrays, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Index, Position, Tensor, combine, elementwise, extent, generate, scalar
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size

_FARTHEST = 2.0**30
"""Places that come from data are clamped to this, so that they fit an integer."""


def clamped(position: Value, size: Size) -> Value:
    """A whole float as the nearest `i64` that is in range."""
    return builder.minimum(apply("arith.maxsi", position.cast("fptosi", "i64"), 0), scalar(size - 1, DType.I64))


def linear(x: Tensor, places: Mapping[int, Tensor], *, keeps_equal_axes: bool = False) -> Tensor:
    """Along each of those axes. A weighted sum, since a difference of neighbours makes NaN of an infinity.

    With `keeps_equal_axes`, an axis whose size stays reads no neighbours.
    """
    if len(places) > 1 and all(sizes.at_most(x.shape[axis], each.count) for axis, each in places.items()):
        # Only the last axis needs vector gathers, so it goes first and alone, while the tensor is small.
        for axis in sorted(places, reverse=True):
            x = linear(x, {axis: places[axis]}, keeps_equal_axes=keeps_equal_axes)
        return x
    neighbours = {axis: _neighbours(each, x.shape[axis], x.dtype, keeps_equal_axes) for axis, each in places.items()}

    def blended(i: Sequence[Position], axes: Sequence[int]) -> Value:
        if not axes:
            return x[i]
        *ends, share = (table[i[axes[0]],] for table in neighbours[axes[0]])
        low, high = (blended(arrays.replaced(i, axes[0], end.cast("index_cast", "index")), axes[1:]) for end in ends)
        return low * (1.0 - share) + high * share

    shape = [places[axis].count if axis in places else size for axis, size in enumerate(x.shape)]
    return generate(shape, x.dtype, lambda i: blended(i, sorted(places)))


def _neighbours(places: Tensor, size: Size, dtype: DType, keeps_equal_axes: bool) -> list[Tensor]:
    """For each place the positions on both sides, and the share of the second."""

    def following(position: Value) -> Value:
        step = sizes.truth("ne", places.count, size) if keeps_equal_axes else 1
        return builder.minimum(position + scalar(step, DType.I64), scalar(size - 1, DType.I64))

    def share(place: Value, position: Value) -> Value:
        return scalars.clamp(place - scalars.convert(position, DType.I64, places.dtype), 0.0, 1.0)

    low = elementwise(lambda place: clamped(place, size), places, dtype=DType.I64)
    return [low, elementwise(following, low), arrays.cast(elementwise(share, places, low), dtype)]


def filtered(
    x: Tensor, axis: int, places: Tensor, width: Size, stretch: Tensor, cubic: float | None, *, is_strict: bool
) -> Tensor:
    """By a triangle, or by Keys's `cubic` with that coefficient, `stretch` times as wide and of at most `width` taps.

    A tap outside the axis reads the nearest element. If `is_strict` it counts for nothing, and nor does a tap outside
    the filter, so that a NaN spreads no further.
    """
    size = x.shape[axis]

    def edge(i: Index, side: float) -> Value:
        """The first position within the filter, or the first beyond it."""
        radius = stretch[()] * (side if cubic is None else 2 * side)
        return apply("math.floor", places[i[:1]] + 0.5 + radius + 0.5)

    wanted = generate((places.count, width), places.dtype, lambda i: edge(i, -1.0) + scalar(i[1], places.dtype))
    positions = elementwise(lambda position: clamped(position, size), wanted, dtype=DType.I64)

    def is_counted(i: Index) -> Value:
        return (wanted[i] >= 0.0) & (wanted[i] < scalar(size, places.dtype)) & (wanted[i] < edge(i, 1.0))

    def weight(i: Index) -> Value:
        # A second reader makes `partition` store `positions`, which keeps the clamping out of the sum's loop.
        position = scalars.convert(positions[i], DType.I64, places.dtype) if is_strict else wanted[i]
        value = _filter(apply("math.absf", position - places[i[:1]]) / stretch[()], cubic)
        return select(counts[i], value, 0.0) if is_strict else value

    counts = generate(wanted.shape, DType.BOOL, is_counted)
    weights = generate(wanted.shape, places.dtype, weight)
    totals = elementwise(lambda total: select(total.equals(0.0), 1.0, total), arrays.reduce("add", weights, [1]))
    shares = arrays.cast(weights / totals, x.dtype)

    def term(i: Index, k: Index) -> Value:
        row = i[axis], *k
        value = x[arrays.replaced(i, axis, positions[row].cast("index_cast", "index"))] * shares[row]
        return select(counts[row], value, 0.0) if is_strict else value

    return combine("add", arrays.replaced(x.shape, axis, places.count), [width], x.dtype, term)


def _filter(distance: Value, cubic: float | None) -> Value:
    if cubic is None:
        return select(distance < 1.0, 1.0 - distance, 0.0)
    return select(distance <= 1.0, _near(distance, cubic), select(distance < 2.0, _far(distance, cubic), 0.0))


def _near(distance: Value, a: float) -> Value:
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1.0


def _far(distance: Value, a: float) -> Value:
    return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a


class Tap(NamedTuple):
    position: Value
    weight: Any
    counts: Value | None


def whole(place: Value) -> Value:
    """As an `index`, which for NaN is far out of range."""
    held = select(scalars.is_nan(place), -_FARTHEST, scalars.clamp(place, -_FARTHEST, _FARTHEST))
    return held.cast("fptosi", "i64").cast("index_cast", "index")


def taps(place: Value, size: Size, mode: str = "linear", padding: str = "zeros", aligned: int = 0) -> list[Tap]:
    """What a sample reads along one axis."""
    rounded = apply("math.roundeven" if mode == "nearest" else "math.floor", place)
    past = select(apply("math.absf", place) < _FARTHEST, place - rounded, 0.0)
    weights: dict[int, Any] = {0: 1.0} if mode == "nearest" else {0: 1.0 - past, 1: past}
    if mode == "cubic":
        weights = {k: _near(1.0 - weight, -0.75) for k, weight in weights.items()}
        weights |= {-1: _far(past + 1.0, -0.75), 2: _far(2.0 - past, -0.75)}
    found, first, length = [], whole(rounded), extent(size)
    for offset, weight in weights.items():
        tap = first + offset
        if padding == "reflection":
            period = extent(sizes.maximum(2 * (size - aligned), 1))
            phase = select(tap < 0, aligned - 1 - tap, tap) % period
            tap = select(phase < length, phase, period + aligned - 1 - phase)
        found.append(Tap(scalars.clamp(tap, 0, length - 1), weight, tap.within(length) if padding == "zeros" else None))
    return found


def terms(x: Tensor, plane: Sequence[Position], axes: Sequence[Sequence[Tap]]) -> list[Value]:
    """The weighted element at each corner of the taps. A sample is their sum."""
    found = []
    for corner in itertools.product(*axes):
        term = math.prod((tap.weight for tap in corner), start=x[*plane, *(tap.position for tap in corner)])
        counts = builder.every(*(tap.counts for tap in corner))
        found.append(term if counts is None else select(counts, term, 0.0))
    return found


def sample(x: Tensor, shape: Sequence[Size], place: Callable[[Index, int], Value], *options: Any) -> Tensor:
    """`[batch, channels, *shape]`. `place` gets such an index and an axis of space. `options` are for `taps`."""

    def element(i: Index) -> Value:
        axes = [taps(place(i, axis), size, *options) for axis, size in enumerate(x.shape[2:])]
        return reduce(Value.__add__, terms(x, i[:2], axes))

    return generate((*x.shape[:2], *shape), x.dtype, element)
