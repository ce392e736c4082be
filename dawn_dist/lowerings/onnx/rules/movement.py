"""Ops that rearrange a tensor, or make one, by rules that do not depend on data."""

import itertools
import math
from functools import partial

import numpy as np

from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.onnx.nodes import Node, dtype_of, rule
from dawn_dist.lowerings.ops import arrays, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, full, generate, scalar
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size


@rule("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    def meant(axis: int, size: Size) -> Size:
        """A 0 stands for the size that the axis has."""
        is_literal = node.get("allowzero") or x.shape[axis : axis + 1] == (size,) or sizes.choose("ne", size, 0)
        if not is_literal and axis >= x.rank:
            raise ValueError(f"a tensor of rank {x.rank} has no axis {axis} to keep")
        return size if is_literal else x.shape[axis]

    return arrays.reshape(x, list(itertools.starmap(meant, enumerate(shape.sizes()))))


@rule("Flatten")
def _flatten(node: Node, x: Tensor) -> Tensor:
    return arrays.reshape(x, (shapes.product(x.shape[: node["axis"]]), shapes.product(x.shape[node["axis"] :])))


@rule("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dropped = [x.axis(axis) for axis in node.listed("axes", axes)]
    dropped = dropped or [axis for axis, size in enumerate(x.shape) if sizes.choose("eq", size, 1)]
    return arrays.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    kept, marks = iter(x.shape), np.expand_dims(np.empty([0] * x.rank), node.listed("axes", axes)).shape
    return arrays.reshape(x, [mark or next(kept) for mark in marks])


@rule("Transpose")
def _transpose(node: Node, x: Tensor) -> Tensor:
    return arrays.transpose(x, node.get("perm", range(x.rank)[::-1]))


@rule("Expand")
def _expand(_: Node, x: Tensor, shape: Tensor) -> Tensor:
    wanted = sizes.broadcast(x.shape, shape.sizes())
    return x if wanted == x.shape else generate(wanted, x.dtype, x.broadcast_at)


@rule("Tile")
def _tile(_: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.sizes()
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return arrays.view(x, shape, lambda i: [k if counts[a] == 1 else k % x.shape[a] for a, k in enumerate(i)])


@rule("Concat")
def _concat(node: Node, *pieces: Tensor) -> Tensor:
    return arrays.concatenate(pieces, node["axis"])


@rule("Split")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis = x.axis(node["axis"])
    size, even = x.shape[axis], shapes.ceildiv(x.shape[axis], node.outputs)
    lengths = node.sizes("split", split) or [_clamped(size - k * even, 0, even) for k in range(node.outputs)]
    if not (sizes.insist("eq", shapes.total(lengths), size) and all(sizes.insist("le", 0, n) for n in lengths)):
        raise ValueError(f"an axis of size {size} cannot be split into {lengths}")
    return [arrays.part(x, axis, end - n, n) for end, n in zip(itertools.accumulate(lengths), lengths, strict=True)]


def _clamped(size: Size, low: Size, high: Size) -> Size:
    return sizes.minimum(sizes.maximum(size, low), high)


@rule("Slice")
def _slice(node: Node, x: Tensor, *operands: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = itertools.starmap(node.sizes, itertools.zip_longest(names, operands))
    firsts, shape, strides = list[Size]([0] * x.rank), list(x.shape), [1] * x.rank
    for given, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        axis = x.axis(sizes.fixed(given))
        strides[axis] = sizes.fixed(step)
        firsts[axis], shape[axis] = _span(x.shape[axis], start, end, step)
    return arrays.sliced(x, firsts, shape, strides)


def _span(size: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """The first position and the count. Unlike in Python, a start before the first element is the first element,
    whichever way the slice goes.
    """
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    backwards = int(step < 0)

    def place(position: Size, lowest: int) -> Size:
        if sizes.choose("le", position, -1):
            return sizes.maximum(position, lowest - size) + size
        return sizes.minimum(position, size - backwards)

    first, last = sizes.minimum(place(start, 0), size - backwards), place(end, -backwards)
    return first, shapes.ceildiv(sizes.maximum(first - last if backwards else last - first, 0), abs(step))


@rule("Pad")
def _pad(
    node: Node, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts, low, high = node.sizes("pads", pads), list[Size]([0] * x.rank), list[Size]([0] * x.rank)
    chosen = range(x.rank) if axes is None else map(x.axis, axes.numbers())
    for axis, before, after in zip(chosen, amounts[: len(amounts) // 2], amounts[len(amounts) // 2 :], strict=True):
        if not sizes.insist("le", 0, before + x.shape[axis] + after):
            raise ValueError(f"it cuts more than the {x.shape[axis]} elements of axis {axis}")
        low[axis], high[axis] = before, after
    if node["mode"] != "constant":
        for axis in (axis for axis in range(x.rank) if low[axis] or high[axis]):
            x = _pad_from_within(node, x, axis, low[axis], high[axis])
        return x
    if fill is None or fill.count == 0:
        fill = full((), x.dtype, node.get("value", 0))
    return arrays.pad(x, low, high, fill[[0] * fill.rank])


def _pad_from_within(node: Node, x: Tensor, axis: int, low: Size, high: Size) -> Tensor:
    """What a negative amount cuts off is not repeated."""
    size, kept = low + x.shape[axis] + high, x.shape[axis] + sizes.minimum(low, 0) + sizes.minimum(high, 0)
    x = arrays.part(x, axis, sizes.maximum(-low, 0), sizes.maximum(kept, 0))
    if size == x.shape[axis]:
        return x
    if not sizes.insist("le", 1, x.shape[axis]):
        raise ValueError(f"axis {axis} has no elements to repeat")
    return arrays.along(x, axis, size, partial(_beyond_edge, node, x.shape[axis], _clamped(low, 0, size)))


def _beyond_edge(node: Node, size: Size, low: Size, position: Size) -> Size:
    period = node.pick("mode", {"edge": 1, "wrap": size, "reflect": sizes.maximum(2 * size - 2, 1)})
    if period == 1:
        return shapes.minimum(shapes.maximum(position - low, 0), size - 1)
    phase = (position + -low % period) % period
    return phase if node["mode"] == "wrap" else shapes.minimum(phase, period - phase)


@rule("DepthToSpace")
def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    (batch, depth, height, width), block = x.shape, node["blocksize"]
    channels = depth // block**2
    if node.get("mode") == "CRD":
        moved = arrays.transpose(arrays.reshape(x, (batch, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        moved = arrays.transpose(arrays.reshape(x, (batch, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    return arrays.reshape(moved, (batch, channels, height * block, width * block))


@rule("SpaceToDepth")
def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, node["blocksize"]
    blocks = arrays.reshape(x, (batch, channels, height // block, block, width // block, block))
    moved = arrays.transpose(blocks, (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4))
    return arrays.reshape(moved, (batch, channels * block**2, height // block, width // block))


@rule("Trilu")
def _triangle(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    def element(i: Index) -> Value:
        diagonal = at(i[-1] - i[-2]).cast("index_cast", "i64")
        first = 0 if k is None else k[[0] * k.rank]
        return select(diagonal >= first if node["upper"] else diagonal <= first, x[i], 0)

    return generate(x.shape, x.dtype, element)


@rule("EyeLike")
def _eye(node: Node, x: Tensor) -> Tensor:
    dtype = dtype_of(node["dtype"]) if "dtype" in node.attributes else x.dtype
    return generate(x.shape, dtype, lambda i: scalars.convert(at(i[1] - i[0]).equals(node["k"]), DType.BOOL, dtype))


@rule("ConstantOfShape")
def _filled(_: Node, shape: Tensor, value: Tensor | None = None) -> Tensor:
    """`import` makes the value an operand, as it does any attribute that is a tensor."""
    value = value or full((), DType.F32, 0)
    return full(shape.sizes(), value.dtype, value.number())


@rule("Range")
def _range(_: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step, wide = start.size(), limit.size(), delta.number(), scalars.widened(start.dtype)
    if step == 0:
        raise ValueError("its step cannot be zero")
    if sizes.are_static(first, last):
        count = math.ceil((last - first) / step) if wide.is_float else len(range(first, last, step))
    else:
        begin, end, stride = (each if not isinstance(each, float) else int(each) for each in (first, last, step))
        if (begin, end, stride) != (first, last, step):
            raise sizes.NotStaticError(shapes.symbols(begin) | shapes.symbols(end))
        count = shapes.ceildiv(end - begin if stride > 0 else begin - end, abs(stride))

    numbers = generate([sizes.maximum(count, 0)], wide, lambda i: scalar(i[0], wide) * step + scalar(first, wide))
    return arrays.cast(numbers, start.dtype)
