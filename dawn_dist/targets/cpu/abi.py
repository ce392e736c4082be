"""Gives a kernel the calling convention of `plan/binaries.py`."""

from torch_mlir import ir

from dawn_dist.ir.mlir.builder import create
from dawn_dist.targets.common.lowering import EntryFunction


def bind_arguments(module: ir.Module) -> None:
    entry = EntryFunction.of(module)
    with ir.InsertionPoint.at_block_begin(entry.block), entry.function.location:
        buffers, dims, tile = map(entry.add, ("!llvm.ptr", "!llvm.ptr", "i64"))
        pointers = [_element(buffers, number, buffers.type) for number in range(entry.buffers)]
        entry.bind(pointers, [_element(dims, number, tile.type) for number in range(entry.dimensions)], tile, "i32")
    entry.pass_on({})


def _element(array: ir.Value, position: int, kind: ir.Type) -> ir.Value:
    indices, element = ir.DenseI32ArrayAttr.get([position]), ir.TypeAttr.get(kind)
    place = create("llvm.getelementptr", [array], [array.type], rawConstantIndices=indices, elem_type=element)
    return create("llvm.load", [place.result], [kind]).result
