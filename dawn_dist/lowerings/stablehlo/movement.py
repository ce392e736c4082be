"""Rules for the ops that move elements, where a size is dynamic or comes in an operand."""

import re
from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.ops import arrays
from dawn_dist.lowerings.stablehlo.operands import LiftedOperands, have_known_types
from dawn_dist.lowerings.stablehlo.sizes import SizeReader, position
from dawn_dist.plan import shapes


def dimension_size(op: ir.Operation) -> Sequence[ir.Value]:
    size = generics.sizes_of(signs.without_sign(op.operands[0]))[op.attributes["dimension"].value]
    return [generics.boxed(builder.index(size).cast("index_cast", "i32").raw)]


def shape_assertion(op: ir.Operation) -> Sequence[ir.Value]:
    """JAX's message goes on to list every dimension, with places for values that the runtime gives in its own way."""
    message = op.attributes["error_message"].value.partition(" Using the following")[0]
    tensors.require(SizeReader(op).condition(op.operands[0]), re.sub(r"\{\d+\}", "...", message))
    return []


def _result_sizes(op: ir.Operation) -> list[Operand]:
    """The result's sizes, from its type if that is static, and else from the last operand."""
    if op.result.type.has_static_shape:
        return list(op.result.type.shape)
    sizes = SizeReader(op)
    return sizes.emit(sizes.result(sizes.numbers(op.operands[-1])))


def reshape(op: ir.Operation) -> Sequence[ir.Value]:
    return [tensors.reshaped(signs.without_sign(op.operands[0]), _result_sizes(op))]


def broadcast(op: ir.Operation) -> Sequence[ir.Value]:
    source, wanted = signs.without_sign(op.operands[0]), _result_sizes(op)
    axes = list(op.attributes["broadcast_dimensions"])
    kept = list(op.attributes.get("known_nonexpanding_dimensions") or ())
    if unknown := {own: wanted[a] for own, a in enumerate(axes) if source.type.is_dynamic_dim(own) and own not in kept}:
        source = tensors.stretched(source, unknown)
    index = [
        ir.AffineConstantExpr.get(0) if size == 1 else ir.AffineDimExpr.get(axis)
        for axis, size in zip(axes, source.type.shape, strict=True)
    ]
    maps = [ir.AffineMap.get(len(wanted), 0, index), ir.AffineMap.get_identity(len(wanted))]
    output = generics.empty(generics.type_of(wanted, source.type.element_type), wanted)
    return [generics.generic([source], output, maps, lambda element, _: element)]


def iota(op: ir.Operation) -> Sequence[ir.Value]:
    wanted, element = _result_sizes(op), signs.signless(op.result.type.element_type)

    def count(index: list[Value]) -> Value:
        number: Value = index[op.attributes["iota_dimension"].value]
        if isinstance(element, ir.IntegerType):
            return number.cast("index_cast", str(element))
        return number.cast("index_cast", "i64").cast("sitofp", str(element))

    return [generics.tabulated(generics.type_of(wanted, element), count, wanted)]


def slice_(op: ir.Operation) -> Sequence[ir.Value]:
    """Its start may depend on data, if its length does not."""
    sizes, names = SizeReader(op), ("start_indices", "limit_indices", "strides")
    starts, stops, steps = list(map(sizes.numbers, op.operands[1:])) or [list(op.attributes[name]) for name in names]
    shape = sizes.result([shapes.ceildiv(b - a, step) for a, b, step in zip(starts, stops, steps, strict=True)])
    return [tensors.sliced(signs.without_sign(op.operands[0]), *map(sizes.emit, (starts, shape, steps)))]


def concatenate(op: ir.Operation) -> Sequence[ir.Value]:
    parts = list(map(signs.without_sign, op.operands))
    return [tensors.joined(parts, op.attributes["dimension"].value, op.result.type.shape)]


def reverse(op: ir.Operation) -> Sequence[ir.Value]:
    source, axes = signs.without_sign(op.operands[0]), list(op.attributes["dimensions"])
    extents = generics.sizes_of(source)

    def read(index: list[Value]) -> Value:
        return generics.element(source, [(extents[a] - 1) - i if a in axes else i for a, i in enumerate(index)])

    return [generics.tabulated(source.type, read, extents)]


def pad(op: ir.Operation) -> Sequence[ir.Value] | None:
    if not have_known_types(op.result):
        return None
    given, fill = LiftedOperands(op), generics.element(signs.without_sign(op.operands[1]))
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    low, high, between = list(map(given.listed, op.operands[2:])) or [list(op.attributes[name]) for name in names]
    return [arrays.pad(given.tensor(op.operands[0]), low, high, fill, [gap + 1 for gap in between]).value]


def gather(op: ir.Operation) -> Sequence[ir.Value]:
    """A window that would leave the tensor is moved back into it."""
    sizes, source, indices = SizeReader(op), signs.without_sign(op.operands[0]), op.operands[1]
    numbers = _stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    window = sizes.listed(op.operands[2]) if len(op.operands) > 2 else list(op.attributes["slice_sizes"])
    vector, rank = numbers.index_vector_dim, op.result.type.rank
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    offsets = dict(zip((a for a in range(len(window)) if a not in dropped), numbers.offset_dims, strict=True))
    batch = [size for axis, size in enumerate(sizes.shape(indices)) if axis != vector]
    outer = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    extents = dict(zip(outer, batch, strict=True)) | {axis: window[own] for own, axis in offsets.items()}
    wanted = sizes.emit(sizes.result([extents[axis] for axis in range(rank)]))
    highest = last_starts(generics.sizes_of(source), sizes.emit(window))
    # JAX slices a dynamic axis with one window, whose start follows from the sizes. That can then be a view.
    listed = [] if batch else sizes.emit(sizes.numbers(indices))

    def read(index: list[Value]) -> Value:
        here: list[Operand] = [index[axis] for axis in outer]
        places: list[Operand] = [index[offsets[axis]] if axis in offsets else 0 for axis in range(len(window))]
        for axis, own in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
            places[axis] = here[own - (own > vector)]
        for part, axis in enumerate(numbers.start_index_map):
            within = [*here[:vector], part, *here[vector:]][: indices.type.rank]
            places[axis] += clamped(listed[part] if listed else position(indices, within), highest[axis])
        return generics.element(source, places)

    return [generics.tabulated(generics.type_of(wanted, source.type.element_type), read, wanted)]


def last_starts(whole: Sequence[Operand], window: Sequence[Operand]) -> list[Operand]:
    """The last position at which a window can start on each axis. A call fails if it does not fit."""
    starts = [size - width for size, width in zip(whole, window, strict=True)]
    for start in starts:
        if isinstance(start, Value):
            tensors.require(start >= 0, "a slice must be no longer than the axis that it lies along")
    return starts


def clamped(start: Operand, highest: Operand) -> Value:
    return builder.minimum(builder.apply("arith.maxsi", start, 0), highest)
