"""Rules for products, and for the ops that slide a window over a tensor."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist.ir import builder, elements, modules, retyping
from dawn_dist.ir.attributes import REDUCER
from dawn_dist.ir.builder import Operand, Value, create, select
from dawn_dist.lowerings import algorithms
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.linalg.missing import static_only
from dawn_dist.lowerings.stablehlo import movement, regions
from dawn_dist.lowerings.stablehlo.sizes import Sizes, is_dynamic
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size

_NEUTRAL = {"add": 0.0, "multiply": 1.0}
_IDEMPOTENT = ("maximum", "minimum", "and", "or")


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one axis."""

    width: Size = 1
    stride: int = 1
    spacing: int = 1
    """Between the tensor's elements."""
    dilation: int = 1
    """Between the window's."""
    low: Size = 0
    high: Size = 0

    def count(self, size: Size) -> Size:
        """The places that it takes along an axis of this size."""
        if self == _Slide():
            return size
        room = self.low + movement.spread_size(size, self.spacing) + self.high - (self.width - 1) * self.dilation
        return shapes.maximum(shapes.upright(shapes.ceildiv(room, self.stride)), 0)


def dot_general(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream widens unsigned factors as if they had a sign, and sums bools modulo 2."""
    if not _is_plain(op):
        return None
    numbers = _stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batches = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    rank = op.result.type.rank
    free, indices = iter(range(len(batches[0]), rank)), []
    for operand, batch, inner in zip(op.operands, batches, summed, strict=True):
        loops = {axis: loop for loop, axis in enumerate(batch)} | {axis: rank + n for n, axis in enumerate(inner)}
        indices.append([_loop(loops[axis] if axis in loops else next(free)) for axis in range(operand.type.rank)])
    factors = [_as_result(operand, op) for operand in op.operands]
    extents = {
        loop.position: size
        for factor, index in zip(factors, indices, strict=True)
        for loop, size in zip(index, generics.sizes_of(factor), strict=True)
    }
    return [_contract(factors, indices, [extents[loop] for loop in range(rank)], rank + len(summed[0]))]


def convolution(op: ir.Operation) -> Sequence[ir.Value] | None:
    """One contraction for every layout and kind of group, where upstream has a pattern for each of some."""
    if not _is_plain(op):
        return None
    numbers = _stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    image, kernel = (_as_result(operand, op) for operand in op.operands[:2])
    sizes, spatial = Sizes(op), numbers.input_spatial_dimensions
    strides, holes, dilations = (
        _listed(op, name, len(spatial)) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = _pairs(sizes.listed(op.operands[2])) if len(op.operands) > 2 else _padding(op, len(spatial))
    by_feature, by_batch = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    groups, given, taps = by_feature * by_batch, sizes.shape(image), sizes.shape(kernel)
    features, batch = numbers.output_feature_dimension, numbers.output_batch_dimension
    extents = {
        batch: given[numbers.input_batch_dimension] // by_batch,
        features: taps[numbers.kernel_output_feature_dimension],
    }
    for n, axis in enumerate(numbers.output_spatial_dimensions):
        slide = _Slide(taps[numbers.kernel_spatial_dimensions[n]], strides[n], holes[n], dilations[n], *padding[n])
        extents[axis] = slide.count(given[spatial[n]])
    shape = sizes.result([extents[axis] for axis in range(len(extents))])
    if 0 in (*shape, *taps):
        return [_zeros(sizes.emit(shape), image.type.element_type)]
    image = _padded(image, dict(zip(spatial, zip(padding, holes, strict=True), strict=True)), sizes)

    # The loops are the result's axes with the features split by group, then the window's axes and the input features.
    split = [*shape[:features], groups, shape[features] // groups, *shape[features + 1 :]]
    group, member, channel = _loop(features), _loop(features + 1), _loop(len(split) + len(spatial))
    outer = [_loop(axis + (axis > features)) for axis in range(len(shape))]
    depth = taps[numbers.kernel_input_feature_dimension]
    if is_dynamic(op) and (channels := given[numbers.input_feature_dimension]) != depth * by_feature:
        fits = builder.compare("eq", *sizes.emit([channels, depth * by_feature]))
        tensors.require(fits, "an image must have as many features as its kernel takes")
    in_image = {
        numbers.input_batch_dimension: outer[batch] + group * (sizes.static(shape[batch]) if by_batch > 1 else 0),
        numbers.input_feature_dimension: channel + group * (sizes.static(depth) if by_feature > 1 else 0),
    }
    in_kernel = {
        numbers.kernel_output_feature_dimension: member
        + group * (sizes.static(split[features + 1]) if groups > 1 else 0),
        numbers.kernel_input_feature_dimension: channel,
    }
    for n, is_reversed in enumerate(_listed(op, "window_reversal", len(spatial), default=0)):
        axis, tap = numbers.kernel_spatial_dimensions[n], _loop(len(split) + n)
        step = tap * -1 + (sizes.static(taps[axis]) - 1) if is_reversed else tap
        in_kernel[axis] = tap
        in_image[spatial[n]] = outer[numbers.output_spatial_dimensions[n]] * strides[n] + step * dilations[n]
    indices = [[places[axis] for axis in range(len(shape))] for places in (in_image, in_kernel)]
    grouped = _contract([image, kernel], indices, sizes.emit(split), len(split) + len(spatial) + 1)
    if is_dynamic(op):
        return [tensors.reshaped(grouped, sizes.emit(shape))]
    return [create("stablehlo.reshape", [grouped], [ir.RankedTensorType.get(shape, image.type.element_type)]).result]


def reduce_window(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream pads with the initial value, and XLA takes that value once. They agree only where it is neutral."""
    if len(op.results) != 1 or 0 in op.operands[0].type.shape:
        return None
    sizes, region = Sizes(op), op.regions[0]
    slides = _slides(op, sizes)
    if slides and (scanned := _cumulative(op, region, slides, sizes)):
        return scanned
    return None if not slides or _pads_neutrally(op, region) else _around_padding(op, region, slides, sizes)


def sized_window(op: ir.Operation) -> Sequence[ir.Value]:
    """A `reduce_window` over dynamic sizes, or JAX's custom call for one whose window is dynamic too."""
    if len(op.results) != 1:
        raise static_only(op)
    holder = op if len(op.regions) else ir.Operation.parse(op.attributes[REDUCER].value)
    if holder is not op:
        modules.relocate(holder, op.location)
    sizes, region = Sizes(op), holder.regions[0]
    slides = _slides(op, sizes)
    rule = _over_padding if _pads_neutrally(op, region) else _around_padding
    return _cumulative(op, region, slides, sizes) or rule(op, region, slides, sizes)


def _slides(op: ir.Operation, sizes: Sizes) -> list[_Slide]:
    if len(op.regions):
        rank, names = op.operands[0].type.rank, ("window_dimensions", "window_strides", "base_dilations")
        lists: list[list[Size]] = [[*_listed(op, name, rank)] for name in (*names, "window_dilations")]
        padding = _padding(op, rank)
    else:
        *lists, ends = map(sizes.listed, op.operands[2:])
        padding = _pairs(ends)
    return [
        _Slide(width, sizes.static(stride), sizes.static(spacing), sizes.static(dilation), *ends)
        for width, stride, spacing, dilation, ends in zip(*lists, padding, strict=True)
    ]


def _pads_neutrally(op: ir.Operation, region: ir.Region) -> bool:
    name = regions.combiner(region)
    return name in _IDEMPOTENT or (name in _NEUTRAL and regions.filling(op.operands[1]) == _NEUTRAL[name])


def _counts(op: ir.Operation, slides: Sequence[_Slide], sizes: Sizes) -> list[Operand]:
    return sizes.emit(sizes.result(list(map(_Slide.count, slides, sizes.shape(op.operands[0])))))


def _cumulative(
    op: ir.Operation, region: ir.Region, slides: Sequence[_Slide], sizes: Sizes
) -> Sequence[ir.Value] | None:
    """JAX writes `cumsum` and its kin as a window as long as the axis, which would take quadratic time."""
    moving = [axis for axis, slide in enumerate(slides) if slide != _Slide()]
    if len(moving) != 1:
        return None
    (axis,) = moving
    width, length = slides[axis].width, sizes.shape(op.operands[0])[axis]
    if slides[axis] not in (_Slide(width, low=width - 1), _Slide(width, high=width - 1)):
        return None
    if not isinstance(width, int):
        spans = builder.compare("sge", *sizes.emit([width, length]))
        tensors.require(spans, "a running window of a dynamic length must span its axis")
    elif width != length:
        return None
    source, start = map(signs.without_sign, op.operands[:2])
    kind, element = source.type, str(source.type.element_type)
    combine: algorithms.Combine = partial(regions.call, region)
    wide = element
    if element in elements.HALVES and (name := regions.combiner(region)) in _NEUTRAL:
        # A running total in half precision soon stops growing.
        combine, wide = operator.add if name == "add" else operator.mul, "f32"
        source = generics.mapped(
            retyping.changed(kind, lambda _: ir.F32Type.get()), [source], lambda x: x.to_float(wide)
        )
    scanned = algorithms.scan(source, axis, combine, reverse=slides[axis].low == 0)
    first = generics.element(start).to_float(wide)
    return [generics.mapped(kind, [scanned], lambda total: combine(first, total).to_float(element))]


def _over_padding(op: ir.Operation, region: ir.Region, slides: Sequence[_Slide], sizes: Sizes) -> Sequence[ir.Value]:
    """A reduction over a padded tensor. A tensor that is never read gives the window's loops their extents."""
    source, start = map(signs.without_sign, op.operands[:2])
    first, rank = generics.element(start), len(slides)
    low, high, spacings = zip(*((slide.low, slide.high, slide.spacing) for slide in slides), strict=True)
    taps = {axis: _loop(rank + n) for n, axis in enumerate(a for a, slide in enumerate(slides) if slide.width != 1)}
    widths = sizes.emit(slides[axis].width for axis in taps)
    window = generics.empty(generics.type_of(widths, first.raw.type), widths)
    index = [_loop(a) * s.stride + (taps[a] * s.dilation if a in taps else 0) for a, s in enumerate(slides)]
    maps = generics.maps_over(rank + len(taps), index, taps.values(), generics.loops(rank))
    inputs = [movement.spread(sizes, source, low, high, spacings, first), window]
    output = tensors.filled(_counts(op, slides, sizes), first)
    return [generics.generic(inputs, output, maps, lambda element, _, so_far: regions.call(region, so_far, element))]


def _around_padding(op: ir.Operation, region: ir.Region, slides: Sequence[_Slide], sizes: Sizes) -> Sequence[ir.Value]:
    source, start = map(signs.without_sign, op.operands[:2])
    window, lows = sizes.emit(slide.width for slide in slides), sizes.emit(slide.low for slide in slides)
    spans = sizes.emit(map(movement.spread_size, sizes.shape(source), (slide.spacing for slide in slides)))
    (taps,), counts = sizes.emit([shapes.product(slide.width for slide in slides)]), _counts(op, slides, sizes)

    def total(index: list[Value]) -> Value:
        def take(tap: Value, so_far: list[Value]) -> list[Value]:
            here, inside = [], builder.constant(1, "i1")
            axes = zip(index, builder.unravel(tap, window), slides, lows, spans, strict=True)
            for position, offset, slide, low, span in axes:
                spread = position * slide.stride + offset * slide.dilation - low
                inside &= spread.within(span) & (spread % slide.spacing).equals(0)
                here.append(spread // slide.spacing)
            return builder.choose(
                inside, lambda: [regions.call(region, so_far[0], generics.element(source, here))], so_far
            )

        return builder.fold(0, taps, 1, [generics.element(start)], take)[0]

    return [generics.tabulated(generics.type_of(counts, source.type.element_type), total, counts)]


def select_and_scatter(op: ir.Operation) -> Sequence[ir.Value] | None:
    """The gradient of a pooling. Upstream's takes only windows that do not overlap."""
    operand, source, start = map(signs.without_sign, op.operands)
    shape = operand.type.shape
    window, strides = (_listed(op, name, len(shape)) for name in ("window_dimensions", "window_strides"))
    lows = Sizes(op).emit(low for low, _ in _padding(op, len(shape)))
    filled = generics.tabulated(operand.type, lambda _: generics.element(start))
    if not math.prod(shape) * math.prod(source.type.shape):
        return [filled]

    def place(index: list[Value]) -> list[Value]:
        def consider(tap: Value, best: list[Value]) -> list[Value]:
            found, value, *_ = best
            steps = zip(index, strides, builder.unravel(tap, window), lows, strict=True)
            here = [position * stride + offset - low for position, stride, offset, low in steps]

            def compared() -> list[Value]:
                candidate = generics.element(operand, here)
                stays = found & regions.call(op.regions[0], value, candidate)
                new = [found.filled(1), candidate, *here]
                return [select(stays, old, other) for old, other in zip(best, new, strict=True)]

            inside = builder.every(*(position.within(size) for position, size in zip(here, shape, strict=True)))
            return builder.choose(inside, compared, best) if inside else compared()

        nothing = [builder.constant(0, "i1"), generics.element(start), *(builder.constant(-1) for _ in shape)]
        return builder.fold(0, math.prod(window), 1, nothing, consider)[2:]

    return [algorithms.scatter(filled, source, place, partial(regions.call, op.regions[1]), skip_outside=True)]


def _is_plain(op: ir.Operation) -> bool:
    kinds = (signs.signless(value.type.element_type) for value in (*op.operands[:2], op.result))
    return all(elements.is_known(str(kind)) for kind in kinds)


def _loop(number: int) -> ir.AffineExpr:
    return ir.AffineDimExpr.get(number)


def _listed(op: ir.Operation, name: str, count: int, default: int = 1) -> list[int]:
    return list(op.attributes[name]) if name in op.attributes else [default] * count


def _padding(op: ir.Operation, count: int) -> list[tuple[Size, Size]]:
    if "padding" not in op.attributes or not count:
        return [(0, 0)] * count
    return _pairs(np.array(op.attributes["padding"]).reshape(-1).tolist())


def _pairs(ends: Sequence[Size]) -> list[tuple[Size, Size]]:
    return list(zip(ends[::2], ends[1::2], strict=True))


def _as_result(factor: ir.Value, op: ir.Operation) -> ir.Value:
    """In the result's type, in which the products are taken."""
    kind = ir.RankedTensorType.get(factor.type.shape, op.result.type.element_type)
    return signs.without_sign(factor if factor.type == kind else create("stablehlo.convert", [factor], [kind]).result)


def _zeros(shape: Sequence[Operand], element: ir.Type) -> ir.Value:
    return generics.tabulated(generics.type_of(shape, element), lambda _: builder.constant(0, str(element)), shape)


def _padded(image: ir.Value, axes: dict[int, tuple[tuple[Size, Size], int]], sizes: Sizes) -> ir.Value:
    """`axes` has the padding at both ends of an axis, and the distance between its elements."""
    amounts = [axes.get(axis, ((0, 0), 1)) for axis in range(image.type.rank)]
    low, high, interior = zip(*((*ends, distance - 1) for ends, distance in amounts), strict=True)
    if not any(low + high + interior):
        return image
    element = image.type.element_type
    zero = builder.constant(0, str(element))
    if generics.is_dynamic(image.type) or any(map(shapes.symbols, low + high)):
        return movement.spread(sizes, image, low, high, [between + 1 for between in interior], zero)
    each = zip(image.type.shape, low, high, interior, strict=True)
    shape = [before + size + max(size - 1, 0) * between + after for size, before, after, between in each]
    given = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    attributes = {name: ir.DenseI64ArrayAttr.get(list(numbers)) for name, numbers in given.items()}
    kind = ir.RankedTensorType.get(shape, element)
    return create("stablehlo.pad", [image, generics.boxed(zero.raw)], [kind], **attributes).result


def _contract(
    factors: Sequence[ir.Value], indices: Sequence[Sequence[ir.AffineExpr]], shape: Sequence[Operand], loops: int
) -> ir.Value:
    """The first loops run over the result. Halves are summed in float32."""
    element = str(factors[0].type.element_type)
    wide = "f32" if element in elements.HALVES else element

    def add(left: Value, right: Value, total: Value) -> Value:
        return total | (left & right) if element == "i1" else total + left.to_float(wide) * right.to_float(wide)

    maps = generics.maps_over(loops, *indices, generics.loops(len(shape)))
    sums = generics.generic(factors, _zeros(shape, builder.type_of(wide)), maps, add)
    if wide == element:
        return sums
    kind = retyping.changed(sums.type, lambda _: builder.type_of(element))
    return generics.mapped(kind, [sums], lambda total: total.to_float(element))
