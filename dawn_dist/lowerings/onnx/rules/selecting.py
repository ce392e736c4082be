"""Ops that keep as many elements as their data says. `import` names the dimension that each one measures."""

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.onnx import dialect
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import arrays, data_dependent, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, extent, generate
from dawn_dist.plan.model import DType


def _true_places(node: Node, x: Tensor) -> Tensor:
    """The flat positions of the true elements, in row-major order."""
    mask = arrays.reshape(arrays.cast(x, DType.BOOL), [x.count])
    count = sizes.measure(
        node[dialect.MEASURES], arrays.reshape(arrays.reduce("add", arrays.cast(mask, DType.I64), [0]), ()).value
    )
    return Tensor((count,), DType.I64, data_dependent.true_places(mask.value, at(count)))


@rule("NonZero")
def _non_zero(node: Node, x: Tensor) -> Tensor:
    """A scalar counts as a vector, as in ONNX Runtime."""
    places, shape = _true_places(node, x), x.shape or (1,)

    def digit(i: Index) -> Value:
        divisors = [extent(sizes.maximum(size, 1)) for size in shape]
        *others, chosen = builder.unravel(places[i[1:]].cast("index_cast", "index"), divisors)
        for axis, other in enumerate(others):
            chosen = builder.select(at(i[0]).equals(axis), other, chosen)
        return chosen.cast("index_cast", "i64")

    return generate((len(shape), *places.shape), DType.I64, digit)


@rule("Compress")
def _compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    if condition.rank != 1:
        raise ValueError(f"its condition has rank {condition.rank}, and must be a vector")
    x, axis = (x, x.axis(node["axis"])) if "axis" in node.attributes else (arrays.reshape(x, [x.count]), 0)
    places = _true_places(node, arrays.part(condition, 0, 0, sizes.minimum(condition.count, x.shape[axis])))
    return arrays.along(x, axis, places.count, lambda k: places[k,].cast("index_cast", "index"))
