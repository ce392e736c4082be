"""Rules for matrix products and convolutions, each of which becomes one contraction."""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, create
from dawn_dist.ir.passes import retyping
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.stablehlo import movement
from dawn_dist.lowerings.stablehlo.sizes import Sizes, is_dynamic
from dawn_dist.lowerings.stablehlo.windows import Slide, listed, padding_of, pairs
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size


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
        listed(op, name, len(spatial)) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = pairs(sizes.listed(op.operands[2])) if len(op.operands) > 2 else padding_of(op, len(spatial))
    by_feature, by_batch = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    groups, given, taps = by_feature * by_batch, sizes.shape(image), sizes.shape(kernel)
    features, batch = numbers.output_feature_dimension, numbers.output_batch_dimension
    extents = {
        batch: given[numbers.input_batch_dimension] // by_batch,
        features: taps[numbers.kernel_output_feature_dimension],
    }
    for n, axis in enumerate(numbers.output_spatial_dimensions):
        slide = Slide(taps[numbers.kernel_spatial_dimensions[n]], strides[n], holes[n], dilations[n], *padding[n])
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
    for n, is_reversed in enumerate(listed(op, "window_reversal", len(spatial), default=0)):
        axis, tap = numbers.kernel_spatial_dimensions[n], _loop(len(split) + n)
        step = tap * -1 + (sizes.static(taps[axis]) - 1) if is_reversed else tap
        in_kernel[axis] = tap
        in_image[spatial[n]] = outer[numbers.output_spatial_dimensions[n]] * strides[n] + step * dilations[n]
    indices = [[places[axis] for axis in range(len(shape))] for places in (in_image, in_kernel)]
    grouped = _contract([image, kernel], indices, sizes.emit(split), len(split) + len(spatial) + 1)
    if is_dynamic(op):
        return [tensors.reshaped(grouped, sizes.emit(shape))]
    return [create("stablehlo.reshape", [grouped], [ir.RankedTensorType.get(shape, image.type.element_type)]).result]


def _is_plain(op: ir.Operation) -> bool:
    kinds = (signs.signless(value.type.element_type) for value in (*op.operands[:2], op.result))
    return all(elements.is_known(str(kind)) for kind in kinds)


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


def _loop(number: int) -> ir.AffineExpr:
    return ir.AffineDimExpr.get(number)
