"""Ops that read between the elements of a tensor, at coordinates that come from data."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.onnx.rules import windows
from dawn_dist.lowerings.onnx.rules.resizing import cubic_far, cubic_near
from dawn_dist.lowerings.ops import arrays, scalars, sizes, tensors
from dawn_dist.lowerings.ops.tensors import Index, Position, Tensor, at, generate
from dawn_dist.plan.model import DType

_FARTHEST = 2.0**30
"""Coordinates are held to this, so that they fit an integer."""


class _Tap(NamedTuple):
    position: Value
    weight: Any
    counts: Value | None


def _whole(value: Value) -> Value:
    held = select(scalars.is_nan(value), -_FARTHEST, scalars.clamp(value, -_FARTHEST, _FARTHEST))
    return held.cast("fptosi", "i64").cast("index_cast", "index")


def _real(position: Position, like: Tensor) -> Value:
    return scalars.convert(at(position).cast("index_cast", "i64"), DType.I64, like.dtype)


def _taps(place: Value, size: int, mode: str = "linear", padding: str = "zeros", aligned: int = 0) -> list[_Tap]:
    """What is read along one axis."""
    whole = apply("math.roundeven" if mode == "nearest" else "math.floor", place)
    past = select(apply("math.absf", place) < _FARTHEST, place - whole, 0.0)
    weights: dict[int, Any] = {0: 1.0} if mode == "nearest" else {0: 1.0 - past, 1: past}
    if mode == "cubic":
        weights = {k: cubic_near(1.0 - weight, -0.75) for k, weight in weights.items()}
        weights |= {-1: cubic_far(past + 1.0, -0.75), 2: cubic_far(2.0 - past, -0.75)}
    taps, first = [], _whole(whole)
    for offset, weight in weights.items():
        tap = first + offset
        if padding == "reflection":
            period = max(2 * (size - aligned), 1)
            phase = select(tap < 0, aligned - 1 - tap, tap) % period
            tap = select(phase < size, phase, period + aligned - 1 - phase)
        taps.append(_Tap(scalars.clamp(tap, 0, size - 1), weight, tap.within(size) if padding == "zeros" else None))
    return taps


def _terms(x: Tensor, plane: Sequence[Position], axes: Sequence[Sequence[_Tap]]) -> list[Value]:
    """Their sum is the sample."""
    terms = []
    for corner in itertools.product(*axes):
        term = math.prod((tap.weight for tap in corner), start=x[*plane, *(tap.position for tap in corner)])
        counts = builder.every(*(tap.counts for tap in corner))
        terms.append(term if counts is None else select(counts, term, 0.0))
    return terms


@rule("GridSample")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    wide, aligned = DType.F64 if x.dtype is DType.F64 else DType.F32, node["align_corners"]
    source, grid, mode = arrays.cast(x, wide), arrays.cast(grid, wide), node["mode"].removeprefix("bi")

    def element(i: Index) -> Value:
        axes = []
        for axis, size in enumerate(map(sizes.fixed, x.shape[2:])):
            twice = grid[i[0], *i[2:], x.rank - 3 - axis] + 1.0
            place = (twice * float(size - 1) if aligned else twice * float(size) - 1.0) * 0.5
            axes.append(_taps(place, size, mode, node["padding_mode"], aligned))
        return reduce(Value.__add__, _terms(source, i[:2], axes))

    return arrays.cast(generate((*x.shape[:2], *grid.shape[1:-1]), wide, element), x.dtype)


@rule("DeformConv")
def _deformed(
    node: Node, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Samples what each tap of each window sees, and then multiplies that by the weight."""
    batch, (channels, *space) = x.shape[0], map(sizes.fixed, x.shape[1:])
    filters, depth, *kernel = map(sizes.fixed, weight.shape)
    slides, source, counts = windows.slides_of(node, space, kernel), arrays.widen(x), offsets.shape[2:]
    moved = arrays.reshape(arrays.widen(offsets), (batch, node["offset_group"], *kernel, len(space), *counts))
    scales = mask and arrays.reshape(arrays.widen(mask), (batch, node["offset_group"], *kernel, *counts))

    def sample(i: Index) -> Value:
        group, taps, places = i[1] // (channels // node["offset_group"]), i[2 : x.rank], i[x.rank :]
        axes = [
            _taps(_real(s.place(places[a], taps[a]), source) + moved[i[0], group, *taps, a, *places], space[a])
            for a, s in enumerate(slides)
        ]
        value = reduce(Value.__add__, _terms(source, i[:2], axes))
        return value * scales[i[0], group, *i[2:]] if scales else value

    seen, wide = generate((batch, channels, *kernel, *counts), source.dtype, sample), arrays.widen(weight)

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        return seen[i[0], i[1] // (filters // node["group"]) * depth + k[0], *k[1:], *i[2:]], wide[i[1], *k]

    total = arrays.contract((batch, filters, *counts), weight.shape[1:], source.dtype, factors)
    return windows.biased(total, bias, x.dtype)


@rule("RoiAlign")
def _align_regions(node: Node, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    """The samples in a bin can be as many as its region is large, so they are loops, on the general path."""
    if sizes.common_shape(regions.shape[:1], images.shape) is None:
        raise ValueError("it needs the index of one image for each region")
    source, regions, bins = arrays.widen(x), arrays.widen(regions), (node["output_height"], node["output_width"])
    is_centred, is_mean = node.get("coordinate_transformation_mode") == "half_pixel", node["mode"] == "avg"
    merge = partial(apply, scalars.combiner("add" if is_mean else "max", source.dtype))

    def element(i: Index) -> Value:
        plane, grids = (images[i[:1]].cast("index_cast", "index"), at(i[1])), []
        for axis, count in enumerate(bins):
            start, end = (regions[i[0], k - axis] * node["spatial_scale"] - 0.5 * is_centred for k in (1, 3))
            width = (end - start if is_centred else scalars.clamp(end - start, 1.0, math.inf)) / float(count)
            samples = at(node["sampling_ratio"]) if node["sampling_ratio"] else _whole(apply("math.ceil", width))
            grids.append((start + _real(i[2 + axis], source) * width, width / _real(samples, source), samples))

        def visit(axes: list[list[_Tap]], total: Value) -> Value:
            if len(axes) == len(grids):
                return reduce(merge, _terms(source, plane, axes), total)
            (start, step, samples), size = grids[len(axes)], sizes.fixed(x.shape[2 + len(axes)])

            def along(k: Value, now: list[Value]) -> list[Value]:
                place = start + (_real(k, source) + 0.5) * step
                near, taps = (place >= -1.0) & (place <= float(size)), _taps(scalars.clamp(place, 0.0, size - 1), size)
                return [visit([*axes, [tap._replace(counts=near) for tap in taps]], now[0])]

            return builder.fold(0, samples, 1, [total], along)[0]

        total = visit([], scalars.constant(0 if is_mean else -math.inf, source.dtype))
        (*_, rows), (*_, columns) = grids
        return select((rows > 0) & (columns > 0), total / _real(rows * columns, source) if is_mean else total, 0.0)

    return arrays.cast(generate((regions.shape[0], x.shape[1], *bins), source.dtype, element), x.dtype)


@rule("MaxRoiPool")
def _pool_regions(node: Node, x: Tensor, regions: Tensor) -> Tensor:
    regions = arrays.widen(regions)

    def term(i: Index, k: Index) -> Value:
        value = x[_whole(regions[i[0], 0]), i[1], *k]
        for axis, count in enumerate(node["pooled_shape"]):
            start, end = (apply("math.round", regions[i[0], c - axis] * node["spatial_scale"]) for c in (2, 4))
            width = scalars.clamp(end - start + 1.0, 1.0, math.inf) / float(count)
            place, number = _real(k[axis], regions) - start, _real(i[2 + axis], regions)
            is_in = (place >= apply("math.floor", number * width)) & (
                place < apply("math.ceil", (number + 1.0) * width)
            )
            value = select(is_in, value, -math.inf)
        return value

    highest = tensors.combine("max", (regions.shape[0], x.shape[1], *node["pooled_shape"]), x.shape[2:], x.dtype, term)
    return tensors.elementwise(lambda value: select(value.equals(-math.inf), 0.0, value), highest)
