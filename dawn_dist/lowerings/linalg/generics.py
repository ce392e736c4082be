"""Emits `linalg.generic` from a function for one element."""

from collections.abc import Callable, Iterable, Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value, create


def is_dynamic(kind: ir.Type) -> bool:
    return isinstance(kind, ir.ShapedType) and not kind.has_static_shape


def sizes_of(tensor: ir.Value) -> list[Operand]:
    kind = tensor.type
    return [builder.extent(tensor, a) if kind.is_dynamic_dim(a) else size for a, size in enumerate(kind.shape)]


def marked(sizes: Sequence[Operand]) -> list[int]:
    """For a type or an attribute, with MLIR's mark in place of each value."""
    return [ir.ShapedType.get_dynamic_size() if isinstance(size, Value) else int(size) for size in sizes]


def unmarked(sizes: Sequence[Operand]) -> list[ir.Value]:
    """The operands that go with `marked`."""
    return [size.raw for size in sizes if isinstance(size, Value)]


def type_of(sizes: Sequence[Operand], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(marked(sizes), element)


def empty(kind: ir.Type, sizes: Sequence[Operand] = ()) -> ir.Value:
    """A static type needs no `sizes`."""
    dynamic = [builder.index(sizes[axis]).raw for axis in range(kind.rank) if kind.is_dynamic_dim(axis)]
    return create("tensor.empty", dynamic, [kind]).result


def element(tensor: ir.Value, index: Sequence[Operand] = ()) -> Value:
    positions = [builder.index(position).raw for position in index]
    return Value.of(create("tensor.extract", [tensor, *positions], [tensor.type.element_type]).result)


def boxed(scalar: ir.Value) -> ir.Value:
    """As a tensor of rank 0."""
    return create("tensor.from_elements", [scalar], [ir.RankedTensorType.get([], scalar.type)]).result


def position(loop: int) -> Value:
    return Value.of(create("linalg.index", [], [ir.IndexType.get()], dim=builder.integer_attribute(loop)).result)


def loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineDimExpr.get(loop) for loop in range(count)]


def maps_over(count: int, *indices: Iterable[ir.AffineExpr]) -> list[ir.AffineMap]:
    """From so many loops to each of the indices."""
    return [ir.AffineMap.get(count, 0, list(index)) for index in indices]


def generic(
    inputs: Sequence[ir.Value], output: ir.Value, maps: Sequence[ir.AffineMap], body: Callable[..., Value]
) -> ir.Value:
    """`body` gets an element of each input and of the output. The loops that the output lacks are reductions."""
    kept = {str(result) for result in maps[-1].results}
    op = builder.generic([*inputs, output], maps, [loop for loop in range(maps[-1].n_dims) if f"d{loop}" in kept])
    block = op.regions[0].blocks.append(*(operand.type.element_type for operand in op.operands))
    with ir.InsertionPoint(block):
        create("linalg.yield", [body(*map(Value.of, block.arguments)).raw])
    return op.result


def mapped(kind: ir.Type, inputs: Sequence[ir.Value], function: Callable[..., Value]) -> ir.Value:
    maps = [ir.AffineMap.get_identity(kind.rank)] * (len(inputs) + 1)
    output = empty(kind, sizes_of(inputs[0]) if is_dynamic(kind) else ())
    return generic(inputs, output, maps, lambda *given: function(*given[:-1]))


def tabulated(kind: ir.Type, function: Callable[[list[Value]], Value], sizes: Sequence[Operand] = ()) -> ir.Value:
    """`function` gets each element's index. A static type needs no `sizes`."""
    maps = [ir.AffineMap.get_identity(kind.rank)]
    return generic([], empty(kind, sizes), maps, lambda _: function([position(loop) for loop in range(kind.rank)]))


def scalarise(module: ir.Module) -> None:
    """Arithmetic on tensors of rank 0 becomes arithmetic on scalars, which folds, and which a Linalg body can hold."""
    for op in modules.find(module, "linalg.generic".__eq__):
        if len(op.attributes["iterator_types"]) or len(op.results) != 1:
            continue
        block = op.regions[0].blocks[0]
        *body, end = block.operations
        with ir.InsertionPoint(op), op.location:
            for argument, operand in zip(block.arguments, op.operands, strict=True):
                is_tensor = isinstance(operand.type, ir.ShapedType)
                argument.replace_all_uses_with(element(operand).raw if is_tensor else operand)
            for inner in body:
                inner.move_before(op)
            modules.replace(op, boxed(end.operands[0]))
