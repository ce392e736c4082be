"""Linalg's integers have no sign: each op says how it reads them, as the signature does for inputs and outputs."""

from torch_mlir import ir

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import create
from dawn_dist.ir.passes import retyping

_CAST = "builtin.unrealized_conversion_cast"


def signless(element: ir.Type) -> ir.Type:
    return ir.IntegerType.get_signless(element.width) if isinstance(element, ir.IntegerType) else element


def is_unsigned(tensor: ir.Value) -> bool:
    element = tensor.type.element_type
    return isinstance(element, ir.IntegerType) and (element.is_unsigned or element.width == 1)


def cast(tensor: ir.Value, kind: ir.Type) -> ir.Value:
    """To a type that differs at most in its sign. `drop` removes the op again."""
    return tensor if tensor.type == kind else create(_CAST, [tensor], [kind]).result


def without_sign(tensor: ir.Value) -> ir.Value:
    return cast(tensor, retyping.changed(tensor.type, signless))


def drop(module: ir.Module) -> None:
    retyping.retype(module, signless)
    for op in modules.find(module, _CAST.__eq__):
        if [operand.type for operand in op.operands] == [result.type for result in op.results]:
            modules.replace(op, *op.operands)
