"""Broadcasting along dynamic sizes, without the branches that upstream lowers it to."""

from torch_mlir import ir

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import Operand, Value, create
from dawn_dist.lowerings.linalg import tensors


def straighten(module: ir.Module) -> None:
    """Upstream copies an operand in a branch if its size is 1, and a branch would be a kernel of scalar loops."""
    for branch in modules.find(module, "scf.if".__eq__):
        if (copy := _stretching(branch)) is None:
            continue
        source, target = copy.operands
        places = copy.attributes["indexing_maps"][0].value.results
        axis = next(axis for axis, place in enumerate(places) if isinstance(place, ir.AffineConstantExpr))
        size: Operand = target.type.shape[axis]
        if target.type.is_dynamic_dim(axis):
            size = Value.of(target.owner.operands[sum(map(target.type.is_dynamic_dim, range(axis)))])
        with ir.InsertionPoint(branch), branch.location:
            modules.replace(branch, tensors.cast(tensors.stretched(source, {axis: size}), branch.result.type.shape))
    for op in modules.find(module, "arith.maxui".__eq__):
        if isinstance(op.result.type, ir.IndexType):
            with ir.InsertionPoint(op), op.location:
                modules.replace(op, create("arith.maxsi", list(op.operands), [op.result.type]).result)


def _stretching(branch: ir.Operation) -> ir.Operation | None:
    """The copy in `if size == 1 { copy } else { operand }`. TOSA's own branches test an element of a tensor."""
    test = branch.operands[0].owner
    if isinstance(test, ir.Block) or test.name != "arith.cmpi" or not isinstance(test.operands[0].type, ir.IndexType):
        return None
    copies = [op.operation for op in branch.regions[0].blocks[0] if op.operation.name == "linalg.generic"]
    kept = [op.operation for op in branch.regions[1].blocks[0]]
    is_it = len(copies) == len(kept) == 1 and list(kept[0].operands) == list(copies[0].operands)[:-1]
    return copies[0] if is_it else None
