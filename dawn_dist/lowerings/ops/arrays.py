"""Operations on whole tensors, much as numpy has them, from which rules are put together."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from dawn_dist.ir.graph.tensors import axes as loops_of
from dawn_dist.ir.linalg import views
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.linalg import tensors as tensor_ops
from dawn_dist.lowerings.ops import scalars, sizes, tensors
from dawn_dist.lowerings.ops.tensors import (
    Index,
    Position,
    Shape,
    Tensor,
    combine,
    elementwise,
    extents,
    full,
    generate,
)
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size

T = TypeVar("T")


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def view(x: Tensor, shape: Sequence[Size], place: Callable[[Index], Sequence[Position]]) -> Tensor:
    """Each element is the one at `place(its index)` in `x`."""
    return generate(shape, x.dtype, lambda i: x[place(i)])


def along(x: Tensor, axis: int, size: Size, place: Callable[..., Position]) -> Tensor:
    """A view that changes one axis."""
    return view(x, replaced(x.shape, axis, size), lambda i: replaced(i, axis, place(i[axis])))


def sliced(x: Tensor, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]) -> Tensor:
    """The caller sees to it that the slice is within `x`."""
    if sizes.are_static(*x.shape, *starts, *shape) or 0 in shape:
        return view(x, shape, lambda i: [start + step * k for start, step, k in zip(starts, steps, i, strict=True)])
    return Tensor(tuple(shape), x.dtype, tensor_ops.sliced(x.value, extents(starts), extents(shape), steps))


def part(x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    return sliced(
        x, replaced([0] * x.rank, axis, start), replaced(x.shape, axis, size), replaced([1] * x.rank, axis, step)
    )


def conformed(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The same tensor, with other expressions for its sizes."""
    return x if tuple(shape) == x.shape else sliced(x, [0] * x.rank, shape, [1] * x.rank)


def flip(x: Tensor, axis: int) -> Tensor:
    return part(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def take(x: Tensor, axis: int, position: Position) -> Tensor:
    """The slice at one position, without that axis."""
    return view(x, replaced(x.shape, axis), lambda i: (*i[:axis], position, *i[axis:]))


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """One size may be -1."""
    given = -shapes.product(shape)
    shape = tuple(x.count // given if size == -1 and sizes.insist("le", 1, given) else size for size in shape)
    if not (all(sizes.insist("le", 0, size) for size in shape) and sizes.insist("eq", shapes.product(shape), x.count)):
        raise ValueError(f"a tensor of shape {list(x.shape)} cannot take the shape {list(shape)}")
    if shape == x.shape:
        return x
    if x.known is not None and sizes.are_static(*shape):
        return Tensor(shape, x.dtype, known=x.known.reshape(list(map(sizes.fixed, shape))))
    if 0 in (*x.shape, *shape):
        return tensors.empty(shape, x.dtype)
    if shapes.product(shape) != x.count:
        return _with_shape(conformed(_with_shape(x, (x.count,)), [shapes.product(shape)]), shape)
    # An indexing map can say it unless it multiplies or divides by a dynamic size.
    index = views.reshaped(x.shape, shape)
    if all(shapes.symbols(position) <= loops_of(shape).keys() for position in index):
        return generate(shape, x.dtype, lambda _: x.read(index, is_in_range=True))
    return _with_shape(x, shape)


def _with_shape(x: Tensor, shape: Shape) -> Tensor:
    return Tensor(shape, x.dtype, tensor_ops.with_shape(x.value, extents(shape), Tensor(shape, x.dtype).type))


def on_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector or a scalar, ready to be broadcast along one axis of a tensor."""
    return reshape(x, (-1, *[1] * (rank - 1 - axis % rank))) if x.count != 1 else reshape(x, ())


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    return view(x, [x.shape[axis] for axis in order], lambda i: [i[order.index(axis)] for axis in range(x.rank)])


def move_axis(x: Tensor, old: int, new: int) -> Tensor:
    order = list(replaced(range(x.rank), x.axis(old)))
    order.insert(x.axis(new), x.axis(old))
    return x if order == sorted(order) else transpose(x, order)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else elementwise(lambda v: scalars.convert(v, x.dtype, dtype), x, dtype=dtype)


def widen(x: Tensor) -> Tensor:
    return cast(x, scalars.widened(x.dtype))


def function(name: str, x: Tensor) -> Tensor:
    """Applies the math dialect's function of that name to each element."""
    return elementwise(partial(builder.apply, f"math.{name}"), x)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    first = pieces[0]
    pieces = [piece for piece in pieces if piece.count] or pieces
    axis = pieces[0].axis(axis)
    ranks_and_types = {(piece.rank, piece.dtype) for piece in pieces}
    others = sizes.common_shape(*(replaced(piece.shape, axis, 1) for piece in pieces))
    if others is None or len(ranks_and_types) > 1:
        raise ValueError(f"tensors of the shapes {[list(piece.shape) for piece in pieces]} cannot be joined")
    result = Tensor(replaced(others, axis, shapes.total(piece.shape[axis] for piece in pieces)), first.dtype)
    if len(pieces) == 1 or result.count == 0:
        return pieces[0] if result.count else full(result.shape, result.dtype, 0)
    values = [conformed(piece, replaced(others, axis, piece.shape[axis])).value for piece in pieces]
    return Tensor(result.shape, result.dtype, tensor_ops.joined(values, axis, result.type.shape))


def stack(pieces: Iterable[Tensor], axis: int = 0) -> Tensor:
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


def pad(x: Tensor, low: Sequence[Size], high: Sequence[Size], fill: Value, steps: Sequence[Size] = ()) -> Tensor:
    """A negative amount cuts elements off. With `steps`, the elements are spread so far apart."""
    spans = tuple(map(spread_size, x.shape, steps)) or x.shape
    shape = tuple(map(shapes.total, zip(low, spans, high, strict=True)))
    if x.count == 0:
        return generate(shape, x.dtype, lambda _: fill)
    before, after = ([sizes.maximum(amount, 0) for amount in side] for side in (low, high))
    grown = Tensor(tuple(map(shapes.total, zip(before, spans, after, strict=True))), x.dtype)
    if spans != x.shape:
        filled = generate(grown.shape, x.dtype, lambda _: fill).value
        x = replace(grown, made=tensor_ops.inserted(x.value, filled, extents(before), extents(steps)))
    elif grown.shape != x.shape:
        x = replace(grown, made=tensor_ops.padded(x.value, extents(before), extents(after), fill, grown.type))
    starts = [added - amount for added, amount in zip(before, low, strict=True)]
    return x if shape == x.shape else sliced(x, starts, shape, [1] * x.rank)


def spread_size(size: Size, step: Size) -> Size:
    return size if step == 1 else sizes.maximum((size - 1) * step + 1, 0)


def reduce(kind: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The `add`, `mul`, `max` or `min` along some axes, which stay with size 1."""
    chosen = sorted({x.axis(axis) for axis in axes})

    def term(i: Index, inner: Index) -> Value:
        return x[[inner[chosen.index(axis)] if axis in chosen else i[axis] for axis in range(x.rank)]]

    shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    return combine(kind, shape, [x.shape[axis] for axis in chosen], x.dtype, term)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not x.dtype.is_float and x.dtype.itemsize < DType.I64.itemsize:
        return cast(mean(cast(x, DType.I64), axes), x.dtype)
    return reduce("add", x, axes) / shapes.product(x.shape[axis] for axis in {x.axis(axis) for axis in axes})


def require(x: Tensor, holds: Callable[[Value], Value], message: str) -> None:
    """A call fails unless this is true of each element."""
    everywhere = reduce("min", elementwise(holds, x, dtype=DType.BOOL), range(x.rank))
    tensor_ops.require(everywhere[[0] * everywhere.rank], message)


def require_lengths(lengths: Tensor, most: Size) -> None:
    def fits(length: Value) -> Value:
        return length.cast("index_cast", "index").within(tensors.extent(most + 1))

    require(lengths, fits, "a sequence's length is out of range")


def contract(
    shape: Sequence[Size], over: Sequence[Size], dtype: DType, factors: Callable[[Index, Index], Sequence[Value]]
) -> Tensor:
    """A sum of products of elements of `dtype`. For half precision, the result is float32."""
    wide = scalars.widened(dtype)
    # A matmul kernel needs at least one term. A plan has a launch for none only where a size depends on data.
    for size in over:
        if not measured.among(size):
            sizes.insist("le", 1, size)

    def term(i: Index, inner: Index) -> Value:
        first, *others = (scalars.convert(factor, dtype, wide) for factor in factors(i, inner))
        return math.prod(others, start=first)

    return combine("add", shape, over, wide, term)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As numpy's, and in the type that `contract` gives."""
    if not (a.rank and b.rank) or (depth := sizes.common(a.shape[-1], b.shape[-min(b.rank, 2)])) is None:
        raise ValueError(f"tensors of the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    batch = sizes.broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        outer, row, column = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(batch) + len(rows) :]
        return a.broadcast_at((*outer, *row, *k)), b.broadcast_at((*outer, *k, *column))

    return contract((*batch, *rows, *columns), [depth], a.dtype, factors)
