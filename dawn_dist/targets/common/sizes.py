"""The shape expression that an `index` in a scheduled kernel stands for."""

from collections.abc import Callable

from torch_mlir import ir

from dawn_dist.ir.graph.expressions import Number
from dawn_dist.ir.graph.folding import ConstantFolder
from dawn_dist.ir.linalg.bodies import BodyScope, IndescribableError
from dawn_dist.ir.mlir import modules
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.targets.common.kernel_builder import KernelBuilder

_FIRST_SIZE = {"memref.alloc": 0, "memref.reinterpret_cast": 1, "memref.expand_shape": 1, "memref.view": 2}
"""The operand at which each of these ops starts to list its result's dynamic sizes."""


def of(kernel: KernelBuilder, value: ir.Value) -> Size:
    """Raises `IndescribableError` unless it follows from the kernel's dimensions."""
    known = {dimension.raw: Number("index", symbol(name)) for name, dimension in kernel.dimensions.items()}
    scope = BodyScope(dict(known), {}, lambda tensor: tensor, ConstantFolder({}, {}))
    return _size(value, scope)


def _read(value: ir.Value, scope: BodyScope) -> None:
    if value in scope.values:
        return
    if isinstance(value.owner, ir.Block):
        raise IndescribableError
    op = value.owner.operation
    if op.name == "memref.dim":
        _read(op.operands[1], scope)
        axis = scope.folder.size(scope.values[op.operands[1]])
        assert isinstance(axis, int)
        scope.values[value] = Number("index", _extent(op.operands[0], axis, scope))
        return
    if op.name == "scf.if":
        # MLIR folds the size of a tensor that a branch makes into a result of the branch.
        scope.values[value] = Number("index", _in_both(value, lambda yielded: _size(yielded, scope)))
        return
    for operand in op.operands:
        _read(operand, scope)
    scope.values[value] = scope.read(op, ())


def _size(value: ir.Value, scope: BodyScope) -> Size:
    _read(value, scope)
    return scope.folder.size(scope.values[value])


def _extent(memory: ir.Value, axis: int, scope: BodyScope) -> Size:
    shape = memory.type.shape
    if not ir.ShapedType.is_dynamic_size(shape[axis]):
        return int(shape[axis])
    is_argument = isinstance(memory.owner, ir.Block)
    op = (memory.owner.owner if is_argument else memory.owner).operation
    if op.name == "scf.while" and not (is_argument and memory.owner == op.regions[0].blocks[0]):
        condition = modules.terminator(op.regions[0].blocks[0])
        number = memory.arg_number if is_argument else memory.result_number
        return _extent(condition.operands[1 + number], axis, scope)
    if is_argument:
        raise IndescribableError
    if op.name == "scf.if":
        return _in_both(memory, lambda yielded: _extent(yielded, axis, scope))
    if op.name == "memref.cast":
        return _extent(op.operands[0], axis, scope)
    if op.name == "memref.collapse_shape":
        return shapes.product(_extent(op.operands[0], a.value, scope) for a in op.attributes["reassociation"][axis])
    if op.name == "memref.subview":
        _, offsets, _, _ = op.attributes["operandSegmentSizes"]
        return _size(op.operands[1 + offsets + sum(map(ir.ShapedType.is_dynamic_size, shape[:axis]))], scope)
    if op.name not in _FIRST_SIZE:
        raise IndescribableError
    return _size(op.operands[_FIRST_SIZE[op.name] + sum(map(ir.ShapedType.is_dynamic_size, shape[:axis]))], scope)


def _in_both(result: ir.OpResult, measure: Callable[[ir.Value], Size]) -> Size:
    ends = (modules.terminator(region.blocks[0]) for region in result.owner.regions)
    then, otherwise = (measure(end.operands[result.result_number]) for end in ends)
    if then != otherwise:
        raise IndescribableError
    return then
