"""Rules for the ops whose positions come from data."""

from collections.abc import Sequence
from functools import partial

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, select
from dawn_dist.ir.passes import retyping
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.ops import algorithms
from dawn_dist.lowerings.stablehlo import regions
from dawn_dist.lowerings.stablehlo.movement import clamped, last_starts
from dawn_dist.lowerings.stablehlo.sizes import is_dynamic, position


def _starts(indices: Sequence[ir.Value], whole: Sequence[Operand], window: Sequence[Operand]) -> list[Value]:
    """A window that would leave the tensor is moved back into it."""
    return [
        builder.constant(0) if last == 0 else clamped(position(start), last)
        for start, last in zip(indices, last_starts(whole, window), strict=True)
    ]


def dynamic_slice(op: ir.Operation) -> Sequence[ir.Value]:
    """Upstream makes a slice whose offset is data, and in a plan the start of a view follows from shapes alone."""
    source, kind = signs.without_sign(op.operands[0]), retyping.changed(op.result.type, signs.signless)
    starts = _starts(op.operands[1:], generics.sizes_of(source), kind.shape)

    def read(index: list[Value]) -> Value:
        return generics.element(source, [start + offset for start, offset in zip(starts, index, strict=True)])

    return [generics.tabulated(kind, read)]


def dynamic_update_slice(op: ir.Operation) -> Sequence[ir.Value] | None:
    """In a loop it becomes a `tensor.insert_slice`, which writes in place. Upstream has that for static sizes."""
    is_in_loop = op.parent.operation.name != "func.func"
    if is_in_loop and not is_dynamic(op):
        return None
    target, update = map(signs.without_sign, op.operands[:2])
    if 0 in update.type.shape:
        return [target]
    whole, window = generics.sizes_of(target), generics.sizes_of(update)
    starts = _starts(op.operands[2:], whole, window)
    if is_in_loop:
        return [tensors.inserted(update, target, starts)]

    def read(index: list[Value]) -> Value:
        inner, inside = list(index), builder.constant(1, "i1")
        for axis, width in enumerate(window):
            if width != whole[axis]:
                inside &= (index[axis] - starts[axis]).within(width)
                inner[axis] = clamped(index[axis] - starts[axis], width - 1)
        return select(inside, generics.element(update, inner), generics.element(target, index))

    return [generics.tabulated(target.type, read, whole)]


def scatter(op: ir.Operation) -> Sequence[ir.Value] | None:
    """As in XLA, a window that lies partly outside is skipped whole. JAX's mode `drop` relies on that."""
    if len(op.results) != 1:
        return None
    target, indices, updates = op.operands
    if 0 in (*target.type.shape, *updates.type.shape):
        return [target]
    numbers = _stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    vector = numbers.index_vector_dim
    unwindowed = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    windowed = [axis for axis in range(target.type.rank) if axis not in unwindowed]
    windows = dict(zip(windowed, numbers.update_window_dims, strict=True))
    whole, given = (generics.sizes_of(signs.without_sign(tensor)) for tensor in (target, updates))

    def place(index: list[Value]) -> list[Value]:
        batch = [each for axis, each in enumerate(index) if axis not in numbers.update_window_dims]
        places = [index[windows[axis]] if axis in windows else builder.constant(0) for axis in range(target.type.rank)]
        for axis, own in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
            places[axis] = batch[own - (own > vector)]
        for part, axis in enumerate(numbers.scattered_dims_to_operand_dims):
            within: list[Operand] = [*batch[:vector], part, *batch[vector:]]
            start = position(indices, within[: indices.type.rank])
            width = given[windows[axis]] if axis in windows else 1
            places[axis] = select(start.within(whole[axis] - width + 1), start + places[axis], -1)
        return places

    combine = partial(regions.call, op.regions[0])
    return [
        algorithms.scatter(signs.without_sign(target), signs.without_sign(updates), place, combine, skip_outside=True)
    ]
