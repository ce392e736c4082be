"""Ops that read between the elements of a tensor, at coordinates that come from data."""

import math
from functools import partial, reduce

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.onnx.rules import windows
from dawn_dist.lowerings.ops import arrays, resizing, scalars, sizes, tensors
from dawn_dist.lowerings.ops.resizing import Tap, taps, whole
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, generate, scalar
from dawn_dist.plan.model import DType


@rule("GridSample")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    wide, aligned = DType.F64 if x.dtype is DType.F64 else DType.F32, node["align_corners"]
    source, grid, mode = arrays.cast(x, wide), arrays.cast(grid, wide), node["mode"].removeprefix("bi")

    def place(i: Index, axis: int) -> Value:
        twice, size = grid[i[0], *i[2:], x.rank - 3 - axis] + 1.0, sizes.fixed(x.shape[2 + axis])
        return (twice * float(size - 1) if aligned else twice * float(size) - 1.0) * 0.5

    return arrays.cast(resizing.sample(source, grid.shape[1:-1], place, mode, node["padding_mode"], aligned), x.dtype)


@rule("DeformConv")
def _deformed(
    node: Node, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Samples what each tap of each window sees, and then multiplies that by the weight."""
    batch, (channels, *space) = x.shape[0], map(sizes.fixed, x.shape[1:])
    filters, depth, *kernel = map(sizes.fixed, weight.shape)
    slides, source, counts = windows.slides_of(node, space, kernel), arrays.widen(x), offsets.shape[2:]
    share = channels // node["offset_group"]
    moved = arrays.reshape(arrays.widen(offsets), (batch, node["offset_group"], *kernel, len(space), *counts))
    scales = mask and arrays.reshape(arrays.widen(mask), (batch, node["offset_group"], *kernel, *counts))

    def place(i: Index, axis: int) -> Value:
        tap, window = i[2 : x.rank], i[x.rank :]
        start = scalar(slides[axis].place(window[axis], tap[axis]), source.dtype)
        return start + moved[i[0], i[1] // share, *tap, axis, *window]

    samples, wide = resizing.sample(source, (*kernel, *counts), place), arrays.widen(weight)
    seen = samples * arrays.along(scales, 1, channels, lambda c: c // share) if scales else samples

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
    real = partial(scalar, dtype=source.dtype)

    def element(i: Index) -> Value:
        plane, grids = (images[i[:1]].cast("index_cast", "index"), at(i[1])), []
        for axis, count in enumerate(bins):
            start, end = (regions[i[0], k - axis] * node["spatial_scale"] - 0.5 * is_centred for k in (1, 3))
            width = (end - start if is_centred else scalars.clamp(end - start, 1.0, math.inf)) / float(count)
            samples = at(node["sampling_ratio"]) if node["sampling_ratio"] else whole(apply("math.ceil", width))
            grids.append((start + real(i[2 + axis]) * width, width / real(samples), samples))

        def visit(axes: list[list[Tap]], total: Value) -> Value:
            if len(axes) == len(grids):
                return reduce(merge, resizing.terms(source, plane, axes), total)
            (start, step, samples), size = grids[len(axes)], sizes.fixed(x.shape[2 + len(axes)])

            def along(k: Value, now: list[Value]) -> list[Value]:
                place = start + (real(k) + 0.5) * step
                near, read = (place >= -1.0) & (place <= float(size)), taps(scalars.clamp(place, 0.0, size - 1), size)
                return [visit([*axes, [tap._replace(counts=near) for tap in read]], now[0])]

            return builder.fold(0, samples, 1, [total], along)[0]

        total = visit([], scalars.constant(0 if is_mean else -math.inf, source.dtype))
        (*_, rows), (*_, columns) = grids
        return select((rows > 0) & (columns > 0), total / real(rows * columns) if is_mean else total, 0.0)

    return arrays.cast(generate((regions.shape[0], x.shape[1], *bins), source.dtype, element), x.dtype)


@rule("MaxRoiPool")
def _pool_regions(node: Node, x: Tensor, regions: Tensor) -> Tensor:
    regions = arrays.widen(regions)

    def term(i: Index, k: Index) -> Value:
        value = x[whole(regions[i[0], 0]), i[1], *k]
        for axis, count in enumerate(node["pooled_shape"]):
            start, end = (apply("math.round", regions[i[0], c - axis] * node["spatial_scale"]) for c in (2, 4))
            width = scalars.clamp(end - start + 1.0, 1.0, math.inf) / float(count)
            place, number = scalar(k[axis], regions.dtype) - start, scalar(i[2 + axis], regions.dtype)
            is_in = (place >= apply("math.floor", number * width)) & (
                place < apply("math.ceil", (number + 1.0) * width)
            )
            value = select(is_in, value, -math.inf)
        return value

    highest = tensors.combine("max", (regions.shape[0], x.shape[1], *node["pooled_shape"]), x.shape[2:], x.dtype, term)
    return tensors.elementwise(lambda value: select(value.equals(-math.inf), 0.0, value), highest)
