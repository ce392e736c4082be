"""Emits the tensor dialect's ops, for sizes that are numbers or values."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, create, segments
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.linalg.generics import marked, sizes_of, type_of, unmarked


def require(condition: Value, message: str) -> None:
    """Outside loops and branches, a condition on sizes is checked before a call starts."""
    create("cf.assert", [condition.raw], msg=ir.StringAttr.get(message))


def cast(tensor: ir.Value, shape: Sequence[int]) -> ir.Value:
    """To a type that states more of its sizes, or fewer."""
    return builder.tensor_cast(tensor, ir.RankedTensorType.get(shape, tensor.type.element_type))


def blank(sizes: Sequence[Operand], element: str) -> ir.Value:
    return generics.empty(type_of(sizes, builder.type_of(element)), sizes)


def with_element(tensor: ir.Value, index: Sequence[Operand], value: Value) -> ir.Value:
    positions = [builder.index(position).raw for position in index]
    return create("tensor.insert", [value.raw, tensor, *positions], [tensor.type]).result


def sliced(
    tensor: ir.Value, offsets: Sequence[Operand], sizes: Sequence[Operand], steps: Sequence[Operand] | None = None
) -> ir.Value:
    kind = type_of(sizes, tensor.type.element_type)
    return on_slice("tensor.extract_slice", [tensor], [kind], offsets, sizes, steps).result


def inserted(
    part: ir.Value, whole: ir.Value, offsets: Sequence[Operand], steps: Sequence[Operand] | None = None
) -> ir.Value:
    return on_slice("tensor.insert_slice", [part, whole], [whole.type], offsets, sizes_of(part), steps).result


def on_slice(
    name: str,
    tensors: Sequence[ir.Value],
    results: Sequence[ir.Type],
    offsets: Sequence[Operand],
    sizes: Sequence[Operand],
    steps: Sequence[Operand] | None = None,
) -> ir.Operation:
    parts = {"static_offsets": offsets, "static_sizes": sizes, "static_strides": steps or [1] * len(sizes)}
    given = [unmarked(part) for part in parts.values()]
    return create(
        name,
        [*tensors, *(value for part in given for value in part)],
        results,
        0,
        operandSegmentSizes=segments(*[1] * len(tensors), *map(len, given)),
        **{name: ir.DenseI64ArrayAttr.get(marked(part)) for name, part in parts.items()},
    )


def padded(tensor: ir.Value, low: Sequence[Operand], high: Sequence[Operand], fill: Value, kind: ir.Type) -> ir.Value:
    op = create(
        "tensor.pad",
        [tensor, *unmarked(low), *unmarked(high)],
        [kind],
        regions=1,
        static_low=ir.DenseI64ArrayAttr.get(marked(low)),
        static_high=ir.DenseI64ArrayAttr.get(marked(high)),
        operandSegmentSizes=segments(1, len(unmarked(low)), len(unmarked(high))),
    )
    with ir.InsertionPoint(op.regions[0].blocks.append(*[ir.IndexType.get()] * kind.rank)):
        create("tensor.yield", [fill.raw])
    return op.result


def joined(tensors: Sequence[ir.Value], axis: int, shape: Sequence[int]) -> ir.Value:
    kind = ir.RankedTensorType.get(shape, tensors[0].type.element_type)
    return create("tensor.concat", tensors, [kind], dim=builder.integer_attribute(axis)).result


def with_shape(tensor: ir.Value, sizes: Sequence[Operand], kind: ir.Type) -> ir.Value:
    listed = [builder.index(size).raw for size in sizes]
    shape = create("tensor.from_elements", listed, [type_of([len(sizes)], ir.IndexType.get())]).result
    return create("tensor.reshape", [tensor, shape], [kind]).result


def reshaped(tensor: ir.Value, sizes: Sequence[Operand]) -> ir.Value:
    kind = type_of(sizes, tensor.type.element_type)
    if sizes and ir.InsertionPoint.current.block.owner.operation.name == "func.func":
        return with_shape(tensor, sizes, kind)
    # The general path, which a loop takes, cannot follow the sizes of a `tensor.reshape`.
    old = sizes_of(tensor)
    before, after = (builder.index(reduce(operator.mul, each, 1)) for each in (old, sizes))
    require(before.equals(after), "a reshape must keep the number of elements")

    def read(index: list[Value]) -> Value:
        flat = reduce(lambda flat, axis: flat * sizes[axis] + index[axis], range(len(sizes)), builder.constant(0))
        return generics.element(tensor, builder.unravel(flat, old))

    return generics.tabulated(kind, read, sizes)


def stretched(tensor: ir.Value, wanted: Mapping[int, Operand]) -> ir.Value:
    """With these sizes along some axes, each of which has that size already or the size 1.

    Where the dimensions tell which, the reader makes a plain view of it.
    """
    own = sizes_of(tensor)
    sizes = [wanted.get(axis, size) for axis, size in enumerate(own)]
    last = {axis: builder.index(own[axis]) - 1 for axis in wanted}
    for axis in wanted:
        size = builder.index(own[axis])
        require(size.equals(sizes[axis]) | size.equals(1), "sizes that are broadcast together must be equal, or 1")

    def read(index: list[Value]) -> Value:
        return generics.element(tensor, [builder.minimum(i, last[a]) if a in last else i for a, i in enumerate(index)])

    return generics.tabulated(type_of(sizes, tensor.type.element_type), read, sizes)
