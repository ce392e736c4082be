"""StableHLO's regions, as functions of scalars and as ops to copy."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.linalg import generics, signs

_VIEWS = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.convert")


def inline(region: ir.Region, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Copies a region's ops to the insertion point, and gives what it returns."""
    block = region.blocks[0]
    values = dict(zip(block.arguments, arguments, strict=True))
    *body, end = block.operations
    for op in body:
        copy = op.operation.clone()
        for inner in modules.find(copy, bool):
            for number, operand in enumerate(inner.operands):
                inner.operands[number] = values.get(operand, operand)
        values.update(zip(op.results, copy.results, strict=True))
    return [values.get(operand, operand) for operand in end.operands]


def call(region: ir.Region, *scalars: Value) -> Value:
    """The copy is still StableHLO, on tensors of rank 0. Upstream lowers it, and `generics.scalarise` unwraps it."""
    pairs = zip(scalars, region.blocks[0].arguments, strict=True)
    (result,) = inline(region, [signs.cast(generics.boxed(scalar.raw), argument.type) for scalar, argument in pairs])
    return generics.element(signs.without_sign(result))


def combiner(region: ir.Region) -> str | None:
    """The name of the one op that the region applies to its two arguments, if that is all it does."""
    block = region.blocks[0]
    first, *rest = (op.operation for op in block.operations)
    is_plain = (
        len(rest) == 1 and set(first.operands) == set(block.arguments) and [*rest[0].operands] == [*first.results]
    )
    return first.name.removeprefix("stablehlo.") if is_plain else None


def filling(tensor: ir.Value) -> float | None:
    """The one number that a constant is filled with, however it was broadcast or reshaped since."""
    if isinstance(made := tensor.owner, ir.Block):
        return None
    if made.name in _VIEWS and made.operands[0].type.element_type == tensor.type.element_type:
        return filling(made.operands[0])
    if made.name != "stablehlo.constant" or not elements.is_known(str(signs.signless(tensor.type.element_type))):
        return None
    value = made.attributes["value"]
    return float(value.get_splat_value().value) if value.is_splat else None


def constant(tensor: ir.Value) -> int | None:
    """The value of a constant integer of rank 0."""
    if isinstance(tensor.owner, ir.Block) or tensor.owner.name != "stablehlo.constant":
        return None
    value = tensor.owner.attributes["value"]
    return int(value[0]) if isinstance(value, ir.DenseIntElementsAttr) and tensor.type.rank == 0 else None
