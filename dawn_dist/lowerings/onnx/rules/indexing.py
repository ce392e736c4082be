"""Ops whose positions come from data. One that is out of range is a fault when the program runs."""

from collections.abc import Callable, Sequence
from functools import partial

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import algorithms, arrays, scalars, sizes
from dawn_dist.lowerings.ops.arrays import replaced
from dawn_dist.lowerings.ops.tensors import Index, Position, Tensor, at, elementwise, extent, full, generate
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size


@rule("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = x.axis(node["axis"])
    size, end = x.shape[axis], axis + indices.rank
    only = _within(indices.size(), size) if indices.known is not None and indices.count == 1 else None

    def position(i: Index) -> Position:
        return scalars.as_index(indices[i], extent(size)) if only is None else only

    shape = replaced(x.shape, axis, *indices.shape)
    return arrays.view(x, shape, lambda i: (*i[:axis], position(i[axis:end]), *i[end:]))


def _within(position: Size, size: Size) -> Size | None:
    """None if it is out of range at every size."""
    position = position + size if sizes.choose("le", position, -1) else position
    return position if sizes.insist("le", 0, position) and sizes.insist("le", position + 1, size) else None


def _along(x: Tensor, indices: Tensor, axis: int, i: Sequence[Position]) -> Sequence[Position]:
    return replaced(i, axis, scalars.as_index(indices[i], extent(x.shape[axis])))


@rule("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return arrays.view(x, indices.shape, partial(_along, x, indices, x.axis(node["axis"])))


def _listed(x: Tensor, indices: Tensor, shared: int, i: Sequence[Position]) -> Sequence[Position]:
    """The last axis of `indices` lists the positions that follow the `shared` ones."""
    outer, inner = i[: indices.rank - 1], i[indices.rank - 1 :]
    listed = range(sizes.fixed(indices.shape[-1]))
    positions = [scalars.as_index(indices[*outer, k], extent(x.shape[shared + k])) for k in listed]
    return *(0 if size == 1 else k for size, k in zip(x.shape, outer[:shared], strict=False)), *positions, *inner


@rule("GatherND")
def _gather_slices(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    shared = node.get("batch_dims", 0)
    shape = (*indices.shape[:-1], *x.shape[shared + sizes.fixed(indices.shape[-1]) :])
    return arrays.view(x, shape, partial(_listed, x, indices, shared))


def scatter(
    x: Tensor, updates: Tensor, place: Callable[[Sequence[Position]], Sequence[Position]], reduction: str = "none"
) -> Tensor:
    def combine(old: Value, new: Value) -> Value:
        return new if reduction == "none" else apply(scalars.combiner(reduction, x.dtype), old, new)

    if updates.count == 0:
        return x
    if reduction == "mean":
        wide = DType.F64 if x.dtype.is_float else DType.I64
        totals = scatter(arrays.cast(x, wide), arrays.cast(updates, wide), place, "add")
        counts = scatter(full(x.shape, wide, 1), full(updates.shape, wide, 1), place, "add")
        divide = partial(apply, "arith.divf" if wide.is_float else "arith.floordivsi")
        return arrays.cast(elementwise(divide, totals, counts), x.dtype)
    return Tensor(x.shape, x.dtype, algorithms.scatter(x.value, updates.value, lambda i: [*map(at, place(i))], combine))


def _require_shape(updates: Tensor, shape: Sequence[Size]) -> None:
    if sizes.common_shape(updates.shape, shape) is None:
        raise ValueError(f"its updates have the shape {list(updates.shape)}, and its indices call for {list(shape)}")


@rule("ScatterElements", "Scatter")
def _scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    _require_shape(updates, indices.shape)
    place = partial(_along, x, indices.written(), x.axis(node["axis"]))
    return scatter(x, updates, place, node.get("reduction", "none"))


@rule("ScatterND")
def _scatter_slices(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    _require_shape(updates, (*indices.shape[:-1], *x.shape[sizes.fixed(indices.shape[-1]) :]))
    return scatter(x, updates, partial(_listed, x, indices.written(), 0), node.get("reduction", "none"))


@rule("TensorScatter")
def _update_cache(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis, starts = cache.axis(node["axis"]), starts and starts.written()

    def place(i: Sequence[Position]) -> Sequence[Position]:
        position = at(i[axis]) + (starts[i[:1]].cast("index_cast", "index") if starts else 0)
        return replaced(i, axis, position % extent(cache.shape[axis]) if node["mode"] == "circular" else position)

    return scatter(cache, update, place)


@rule("OneHot")
def _one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    size = int(depth.number()) if depth.is_constant else depth.size()
    axis, indices = node["axis"] % (indices.rank + 1), arrays.cast(indices, DType.I64)

    def element(i: Index) -> Value:
        position = scalars.as_index(indices[replaced(i, axis)], extent(size))
        return select(position.equals(at(i[axis])), values[1,], values[0,])

    return generate((*indices.shape[:axis], size, *indices.shape[axis:]), values.dtype, element)


@rule("ReverseSequence")
def _reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    time = node["time_axis"]
    arrays.require_lengths(lengths, x.shape[time])

    def place(i: Index) -> Sequence[Position]:
        mirrored = lengths[i[node["batch_axis"]],].cast("index_cast", "index") - at(i[time] + 1)
        return replaced(i, time, select(mirrored < 0, at(i[time]), mirrored))

    return arrays.view(x, x.shape, place)


@rule("TopK")
def _top(node: Node, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis, count = x.axis(node["axis"]), node["k"] if k is None else k.size()
    if not (sizes.insist("le", 0, count) and sizes.insist("le", count, x.shape[axis])):
        raise ValueError(f"an axis of size {x.shape[axis]} does not have {count} elements")
    whole = Tensor(x.shape, DType.I64, algorithms.order(x.value, axis, x.dtype, descending=node.get("largest", 1)))
    order = arrays.part(whole, axis, 0, count)
    return [arrays.view(x, order.shape, partial(_along, x, order, axis)), order]
