"""A pass written in Python, and the same as a rewrite pattern."""

from torch_mlir import ir
from torch_mlir.dialects import arith
from torch_mlir.rewrite import PatternRewriter

from dawn_dist import plugins


@plugins.mlir_pass("divide-by-multiplying")
def divide_by_multiplying(module: ir.Module) -> None:
    """Quicker than a division by a constant, and one rounding less exact, which is why Dawn does not do it unasked."""

    def rewrite(op: ir.Operation) -> ir.WalkResult:
        if op.name == "arith.divf" and isinstance(divisor := op.operands[1].owner, arith.ConstantOp):
            # New ops take the old one's location, which keeps them in its trace.
            with ir.InsertionPoint(op), op.location:
                reciprocal = arith.constant(op.result.type, 1 / divisor.literal_value)
                op.result.replace_all_uses_with(arith.mulf(op.operands[0], reciprocal))
            op.erase()
        return ir.WalkResult.ADVANCE

    module.operation.walk(rewrite)


@plugins.pattern("reciprocals", "arith.divf")
def multiply_by_reciprocal(op: arith.DivFOp, rewriter: PatternRewriter) -> bool:
    if not isinstance(divisor := op.rhs.owner, arith.ConstantOp):
        return False
    reciprocal = arith.constant(op.result.type, 1 / divisor.literal_value)
    rewriter.replace_op(op, [arith.mulf(op.lhs, reciprocal)])
    return True
