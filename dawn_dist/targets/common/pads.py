"""A dynamic amount of padding may be negative, which cuts elements off. Upstream's bufferization cannot do that."""

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value, create, segments


def crop_first(module: ir.Module) -> None:
    """Makes each such pad one of a slice, by amounts that are not negative."""
    for op in modules.find(module, "tensor.pad".__eq__):
        if len(op.operands) > 1:
            with ir.InsertionPoint(op), op.location:
                _crop(op)


def _crop(op: ir.Operation) -> None:
    source, places, dynamic = op.operands[0], iter(range(1, len(op.operands))), ir.ShapedType.get_dynamic_size()
    cuts: list[Operand] = []
    for amount in (*op.attributes["static_low"], *op.attributes["static_high"]):
        if amount == dynamic:
            given = Value.of(op.operands[place := next(places)])
            kept = _at_least_zero(given)
            op.operands[place] = kept.raw
        cuts.append(kept - given if amount == dynamic else 0)
    rank = source.type.rank
    starts = [builder.index(cut) for cut in cuts[:rank]]
    sizes = []
    for axis, (start, cut) in enumerate(zip(starts, cuts[rank:], strict=True)):
        sizes.append(_at_least_zero(builder.extent(source, axis) - start - cut))
    marks = ir.DenseI64ArrayAttr.get([dynamic] * rank)
    op.operands[0] = create(
        "tensor.extract_slice",
        [source, *(each.raw for each in (*starts, *sizes))],
        [ir.RankedTensorType.get([dynamic] * rank, source.type.element_type)],
        operandSegmentSizes=segments(1, rank, rank, 0),
        static_offsets=marks,
        static_sizes=marks,
        static_strides=ir.DenseI64ArrayAttr.get([1] * rank),
    ).result


def _at_least_zero(size: Value) -> Value:
    return builder.apply("arith.maxsi", size, 0)
