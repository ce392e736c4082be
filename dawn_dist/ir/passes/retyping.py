"""Changes an element type throughout a module."""

from collections.abc import Callable

from torch_mlir import ir

from dawn_dist.ir.mlir import modules

Change = Callable[[ir.Type], ir.Type]


def changed(kind: ir.Type, change: Change) -> ir.Type:
    if isinstance(kind, ir.RankedTensorType):
        return ir.RankedTensorType.get(kind.shape, change(kind.element_type))
    return change(kind)


def retype(module: ir.Module, change: Change) -> None:
    """Of values and functions. The attributes of constants are left to the caller."""
    for op in modules.find(module, bool):
        for value in (*op.results, *modules.block_arguments(op)):
            value.set_type(changed(value.type, change))
        if op.name == "func.func":
            signature = op.attributes["function_type"].value
            sides = ([changed(kind, change) for kind in side] for side in (signature.inputs, signature.results))
            op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))


def restate(function: ir.OpView) -> None:
    """Makes a function's type that of its arguments and of what it returns."""
    block = function.regions[0].blocks[0]
    sides = ([value.type for value in side] for side in (block.arguments, modules.terminator(block).operands))
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))
