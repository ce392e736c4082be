"""Matmuls."""

import string

from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import arrays, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size


@rule("MatMul")
def _matmul(_: Node, a: Tensor, b: Tensor) -> Tensor:
    return arrays.cast(arrays.matmul(a, b), a.dtype)


@rule("Gemm")
def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = (arrays.move_axis(x, -1, -2) if node[flag] else x for x, flag in ((a, "transA"), (b, "transB")))
    total = arrays.matmul(a, b)
    if not (a.dtype.is_float or node["alpha"] == node["beta"] == 1):
        total = arrays.cast(total, DType.F64)
    result = total * node["alpha"]
    return arrays.cast(result + arrays.cast(c, result.dtype) * node["beta"] if c and node["beta"] else result, a.dtype)


@rule("Einsum")
def _einsum(node: Node, *operands: Tensor) -> Tensor:
    given, arrow, wanted = node["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    unnamed = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    # Each axis of an ellipsis gets a digit for a name, counting from the last.
    terms = [term.replace("...", string.digits[:count][::-1]) for term, count in zip(terms, unnamed, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(name for name in given if name.isalpha() and given.count(name) == 1))
    wanted = wanted.replace("...", string.digits[: max(unnamed)][::-1])
    extents: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        for name, size in zip(term, x.shape, strict=True):
            (extents[name],) = sizes.broadcast([extents.get(name, 1)], [size])
    summed = [name for name in extents if name not in wanted]

    def factors(i: Index, inner: Index) -> list[Value]:
        place = dict(zip((*wanted, *summed), i + inner, strict=True))
        return [x.broadcast_at(tuple(place[name] for name in term)) for term, x in zip(terms, operands, strict=True)]

    dtype, (shape, over) = operands[0].dtype, ([extents[name] for name in names] for names in (wanted, summed))
    return arrays.cast(arrays.contract(shape, over, dtype, factors), dtype)
