"""A plugin's MLIR for a custom op. It travels as an attribute of the op, and takes its place once all is Linalg."""

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import calls, modules, user_ir
from dawn_dist.ir.mlir.builder import tensor_cast

KIND, TEXT = "handwritten", "dawn.kernel"


def keep(module: ir.Module) -> None:
    declarations = calls.Declarations(module)
    for op in modules.find(module, lambda name: name.startswith("torch.")):
        if TEXT in op.attributes:
            tensors = [operand for operand in op.operands if str(operand.type).startswith("!torch.vtensor")]
            with ir.InsertionPoint(op), op.location:
                call = declarations.call(KIND, tensors, list(op.results.types), {TEXT: op.attributes[TEXT]})
            modules.replace(op, *call.results)


def inline(module: ir.Module) -> None:
    for call in calls.find(module, KIND):
        try:
            with ir.InsertionPoint(call), call.location:
                results = _inlined(calls.declaration(call, module).attributes[TEXT].value, call)
        except StageError as error:
            raise StageError(f"its hand-written kernel is not valid: {error}", op=modules.line(call.location)) from None
        modules.replace(call, *results)


def _inlined(text: str, call: ir.Operation) -> list[ir.Value]:
    try:
        kernel = user_ir.parse(text)
    except ir.MLIRError as error:
        raise StageError(modules.in_text(error)) from None
    function = modules.main_function(kernel)
    own = function.attributes["function_type"].value
    wanted = [[value.type for value in side] for side in (call.operands, call.results)]
    if len(function.regions[0].blocks) != 1 or not all(map(_are_alike, (own.inputs, own.results), wanted)):
        raise StageError(f"it must be one block of type {ir.FunctionType.get(*wanted)}, and its type is {own}")
    modules.relocate(function, call.location)
    block = function.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(tensor_cast(operand, argument.type))
    *body, end = (op.operation for op in block.operations)
    modules.move_here(body)
    return [tensor_cast(value, result.type) for value, result in zip(end.operands, call.results, strict=True)]


def _are_alike(kinds: list[ir.Type], others: list[ir.Type]) -> bool:
    def is_alike(kind: ir.Type, other: ir.Type) -> bool:
        return (
            isinstance(kind, ir.RankedTensorType)
            and (kind.rank, kind.element_type) == (other.rank, other.element_type)
            and all(a == b or ir.ShapedType.is_dynamic_size(a) for a, b in zip(kind.shape, other.shape, strict=True))
        )

    return len(kinds) == len(others) and all(map(is_alike, kinds, others))
