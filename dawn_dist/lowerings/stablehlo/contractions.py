"""Rules for matmuls and convolutions, each of which becomes one contraction."""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.lowerings.linalg import tensors
from dawn_dist.lowerings.ops import arrays, sizes, windows
from dawn_dist.lowerings.ops.tensors import Index, Tensor, extents
from dawn_dist.lowerings.stablehlo import operands
from dawn_dist.plan.shapes import Size


def dot_general(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream widens unsigned factors as if they had a sign, and sums bools modulo 2."""
    if not operands.have_known_types(*op.operands, op.result):
        return None
    numbers = _stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    pair, batches = _factors(op, operands.LiftedOperands(op)), len(numbers.lhs_batching_dimensions)
    paired = (
        numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions,
        numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions,
    )
    message = "the paired axes of a matmul's operands must have equal sizes"
    shared = [_agreed(pair[0].shape[left], pair[1].shape[right], message) for left, right in zip(*paired, strict=True)]
    free = [size for x, axes in zip(pair, paired, strict=True) for a, size in enumerate(x.shape) if a not in axes]

    def factors(i: Index, k: Index) -> list[Value]:
        both, own = i[:batches] + k, iter(i[batches:])
        return [
            x[[both[axes.index(axis)] if axis in axes else next(own) for axis in range(x.rank)]]
            for x, axes in zip(pair, paired, strict=True)
        ]

    total = arrays.contract(shared[:batches] + free, shared[batches:], pair[0].dtype, factors)
    return [arrays.cast(total, pair[0].dtype).value]


def convolution(op: ir.Operation) -> Sequence[ir.Value] | None:
    """One contraction for every layout and kind of group, where upstream has a pattern for each of some."""
    if not operands.have_known_types(*op.operands[:2], op.result):
        return None
    numbers, given = _stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]), operands.LiftedOperands(op)
    (image, kernel), rank = _factors(op, given), len(numbers.input_spatial_dimensions)
    image_axes = [numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions]
    filters = [numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension]
    axes = [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions]
    image = arrays.transpose(image, image_axes)
    kernel = arrays.transpose(kernel, filters + numbers.kernel_spatial_dimensions)
    for axis, is_reversed in enumerate(operands.numbers(op, "window_reversal", rank, default=0), start=2):
        kernel = arrays.flip(kernel, axis) if is_reversed else kernel
    by_feature, by_batch = (op.attributes[f"{kind}_group_count"].value for kind in ("feature", "batch"))
    if (groups := by_feature * by_batch) > 1:
        given.sizes.static(kernel.shape[0] + (kernel.shape[1] if by_feature > 1 else image.shape[0]))
    _agreed(image.shape[1], kernel.shape[1] * by_feature, "an image must have as many features as its kernel takes")
    steps = [operands.numbers(op, name, rank) for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    ends = given.listed(op.operands[2]) if len(op.operands) > 2 else operands.padding(op, rank)
    slides = operands.slides(image.shape[2:], kernel.shape[2:], steps, ends)
    result = arrays.cast(windows.convolve(image, kernel, slides, groups, by_batch=by_batch > 1), image.dtype)
    return [arrays.transpose(result, [axes.index(axis) for axis in range(result.rank)]).value]


def _factors(op: ir.Operation, given: operands.LiftedOperands) -> list[Tensor]:
    """In the result's type, in which they are multiplied."""
    found = []
    for factor in op.operands[:2]:
        kind = ir.RankedTensorType.get(factor.type.shape, op.result.type.element_type)
        found.append(factor if factor.type == kind else create("stablehlo.convert", [factor], [kind]).result)
    return list(map(given.tensor, found))


def _agreed(left: Size, right: Size, message: str) -> Size:
    """The simpler of two sizes that a call must have equal."""
    if left != right:
        tensors.require(builder.compare("eq", *extents([left, right])), message)
    return left if (simpler := sizes.common(left, right)) is None else simpler
