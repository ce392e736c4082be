"""StableHLO's factorisations and triangular systems, and the LAPACK calls that JAX writes."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.ops import factorisations


def cholesky(op: ir.Operation) -> Sequence[ir.Value] | None:
    is_lower = "lower" in op.attributes and op.attributes["lower"].value
    return [factorisations.cholesky(op.operands[0], upper=not is_lower)] if _is_real(op) else None


def triangular_solve(op: ir.Operation) -> Sequence[ir.Value] | None:
    left, lower, unit = (op.attributes[name].value for name in ("left_side", "lower", "unit_diagonal"))
    transposed = "NO_TRANSPOSE" not in str(op.attributes["transpose_a"])
    flags = {"left": left, "lower": lower, "unit": unit, "transposed": transposed}
    return [factorisations.solve_triangular(*op.operands, **flags)] if _is_real(op) else None


def potrf(op: ir.Operation) -> Sequence[ir.Value]:
    factor = factorisations.cholesky(op.operands[0], upper=_option(op, "uplo") != "L")
    last = factor.type.shape[-1] - 1

    def failed(batch: list[Value]) -> Value:
        corner = generics.element(factor, [*batch, last, last]) if last >= 0 else builder.constant(1.0, "f32")
        return (~(corner > 0.0)).cast("extui", "i32")

    return [factor, generics.tabulated(op.results[1].type, failed)]


def trsm(op: ir.Operation) -> Sequence[ir.Value] | None:
    side, uplo, diagonal, transpose = (_option(op, name) for name in ("side", "uplo", "diag", "trans_x"))
    flags = {"left": side == "L", "lower": uplo == "L", "unit": diagonal == "U", "transposed": transpose != "N"}
    return [factorisations.solve_triangular(*op.operands, **flags)] if len(op.operands) == 2 else None


def getrf(op: ir.Operation) -> Sequence[ir.Value]:
    """With partial pivoting. The second result has the row, counted from 1, that each step swapped its own with."""
    packed, pivots = factorisations.lu(op.operands[0])

    def from_one(index: list[Value]) -> Value:
        return generics.element(pivots, [*index[:-1], 0, index[-1]]).cast("trunci", "i32") + 1

    status = generics.mapped(op.results[2].type, [], lambda: builder.constant(0, "i32"))
    return [packed, generics.tabulated(op.results[1].type, from_one), status]


def _option(op: ir.Operation, name: str) -> str:
    config = op.attributes.get("mhlo.backend_config") or op.attributes["backend_config"]
    return chr(config[name].value)


def _is_real(op: ir.Operation) -> bool:
    return str(op.result.type.element_type) in ("f32", "f64")
