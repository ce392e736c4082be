"""Sizes that depend on data, for every front end. These build ops on builtin tensors at the current insertion point.

A `dimension` is a `plan.measured.name`, each used once in a model. The signature's outputs may mention it.
"""

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, calls
from dawn_dist.ir.mlir.builder import Value, fold
from dawn_dist.lowerings.linalg import generics, tensors


def measure(declarations: calls.Declarations, count: ir.Value, dimension: str, equals: str | None = None) -> Value:
    """The element of a `tensor<i64>`, as an `index` that sizes may be computed from. It may have to equal a size."""
    named = {calls.DIMENSION: ir.StringAttr.get(dimension)}
    named |= {calls.EQUALS: ir.StringAttr.get(equals)} if equals not in (None, dimension) else {}
    return Value.of(declarations.call(calls.MEASURE, [count], [ir.IndexType.get()], named).result)


def true_places(mask: ir.Value, count: Value) -> ir.Value:
    """The positions of the `count` true elements of a vector of `i1`, in order, as a `tensor<?xi64>`."""

    # Each position is written, and stays only if its element is true. A branch would often be mispredicted.
    def step(position: Value, now: list[Value]) -> list[Value]:
        places, found = now
        written = tensors.with_element(places.raw, [found], position.cast("index_cast", "i64"))
        return [Value.of(written), found + generics.element(mask, [position]).cast("index_castui", "index")]

    start = [Value.of(tensors.blank([count + 1], "i64")), builder.constant(0)]
    places = fold(0, generics.sizes_of(mask)[0], 1, start, step)[0].raw
    return tensors.sliced(places, [0], [count])
