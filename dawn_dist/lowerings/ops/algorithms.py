"""Sorts, scans and scatters, which no Linalg op describes, as loops on tensors at the current insertion point.

Tensors are builtin ones with signless elements, of any static or dynamic shape. An axis may count from the end.
"""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, create, fold, minimum, segments, select
from dawn_dist.lowerings.linalg import generics, tensors
from dawn_dist.lowerings.linalg.generics import marked, sizes_of, unmarked
from dawn_dist.lowerings.ops import scalars
from dawn_dist.plan.model import DType

Less = Callable[[list[Value], list[Value]], Value]
Combine = Callable[[Value, Value], Value]
Place = Callable[[list[Value]], Sequence[Value]]
_Reader = Callable[[ir.Value, Value], Value]
"""Gives a tensor's element at a position in the present row."""
_Writer = Callable[[Value, Value, Value], Value]
"""Gives a row with the element at a position replaced: `(row, position, element)`."""


def sort(operands: Sequence[ir.Value], axis: int, less: Less) -> list[ir.Value]:
    """Tensors of one shape, each row in the order of `less`, which gets an element of each. Equals keep their order."""
    positions = argsort(operands, axis, less)
    return [_take_along(tensor, positions, axis % positions.type.rank) for tensor in operands]


def argsort(operands: Sequence[ir.Value], axis: int, less: Less) -> ir.Value:
    """The position, as an `i64`, that each element of `sort` comes from. It is a merge sort."""
    axis %= operands[0].type.rank
    length = sizes_of(operands[0])[axis]
    rounds = _doublings(length)

    def sort_row(row: Value, read: _Reader, write: _Writer) -> Value:
        def precedes(left: Value, right: Value) -> Value:
            return less([read(tensor, left) for tensor in operands], [read(tensor, right) for tensor in operands])

        # Each round merges from one half of this into the other.
        buffers = Value.of(tensors.blank([2, length], "index"))
        (buffers,) = fold(0, length, 1, [buffers], lambda k, now: [_insert(now[0], [0, k], k)])
        (buffers,) = fold(0, rounds, 1, [buffers], lambda number, now: [_merge_runs(now[0], number, length, precedes)])

        def copy(k: Value, now: list[Value]) -> list[Value]:
            return [write(now[0], k, generics.element(buffers.raw, [rounds % 2, k]).cast("index_cast", "i64"))]

        return fold(0, length, 1, [row], copy)[0]

    return _by_rows(operands[0], axis, "i64", sort_row)


def order(tensor: ir.Value, axis: int, dtype: DType, *, descending: bool) -> ir.Value:
    """An `argsort` of numbers, with NaN as the largest."""

    def less(left: list[Value], right: list[Value]) -> Value:
        (low,), (high,) = (right, left) if descending else (left, right)
        return scalars.compared("lt", low, high, dtype) | (low.equals(low) & ~high.equals(high))

    return argsort([tensor], axis, less)


def scan(tensor: ir.Value, axis: int, combine: Combine, *, reverse: bool = False, total: str | None = None) -> ir.Value:
    """Each element combined with all that come before it in its row, in order, as `combine(so_far, element)`.

    `total` is a wider float type for what is carried along.
    """
    axis %= tensor.type.rank
    length, element = sizes_of(tensor)[axis], str(tensor.type.element_type)

    def scan_row(row: Value, read: _Reader, write: _Writer) -> Value:
        def step(k: Value, now: list[Value]) -> list[Value]:
            position = (length - 1) - k if reverse else k
            value = read(tensor, position).to_float(total or element)
            (so_far,) = builder.choose(k > 0, lambda: [combine(now[1], value)], [value])
            return [write(now[0], position, so_far.to_float(element)), so_far]

        return fold(0, length, 1, [row, builder.constant(0, total or element)], step)[0]

    return _by_rows(tensor, axis, element, scan_row)


def scatter(
    target: ir.Value, updates: ir.Value, place: Place, combine: Combine, *, skip_outside: bool = False
) -> ir.Value:
    """`target`, after each of `updates` in row-major order is put at `place(its index)` as `combine(old, new)`.

    A position is an `index`, or a signed integer. One outside the target is a fault, unless it is to be skipped.
    """
    extents, bounds = sizes_of(updates), sizes_of(target)

    def update(index: list[Value], current: Value) -> Value:
        if len(index) < len(extents):
            return fold(0, extents[len(index)], 1, [current], lambda k, now: [update([*index, k], now[0])])[0]
        position = [each if each.element == "index" else each.cast("index_cast", "index") for each in place(index)]

        def updated() -> list[Value]:
            old, new = generics.element(current.raw, position), generics.element(updates, index)
            return [_insert(current, position, combine(old, new))]

        inside = builder.every(*map(Value.within, position, bounds))
        if inside is None:
            return updated()[0]
        if not skip_outside:
            tensors.require(inside, "an index is out of range")
        return builder.choose(inside, updated, [current])[0]

    return update([], Value.of(target)).raw


def _merge_runs(buffers: Value, number: Value, length: Operand, precedes: Combine) -> Value:
    """One round, in which sorted runs of `2 ** number` positions become half as many."""
    width, source = builder.constant(1) << number, number % 2

    def merge_pair(start: Value, outer: list[Value]) -> list[Value]:
        middle, stop = minimum(start + width, length), minimum(start + width * 2, length)

        def take(k: Value, now: list[Value]) -> list[Value]:
            current, i, j = now
            left, right = (generics.element(current.raw, [source, minimum(head, stop - 1)]) for head in (i, j))
            (from_right,) = builder.choose((i < middle) & (j < stop), lambda: [precedes(right, left)], [j < stop])
            taken = _insert(current, [1 - source, k], select(from_right, right, left))
            return [taken, select(from_right, i, i + 1), select(from_right, j + 1, j)]

        return fold(start, stop, 1, [outer[0], start, middle], take)[:1]

    return fold(0, length, width * 2, [buffers], merge_pair)[0]


def _doublings(length: Operand) -> Operand:
    """How often 1 must be doubled to reach `length`."""
    if not isinstance(length, Value):
        return max(int(length) - 1, 0).bit_length()
    last = builder.apply("arith.maxsi", length - 1, 0).cast("index_cast", "i64")
    return (64 - builder.apply("math.ctlz", last)).cast("index_cast", "index")


def _by_rows(like: ir.Value, axis: int, element: str, fill: Callable[[Value, _Reader, _Writer], Value]) -> ir.Value:
    """A tensor of the shape of `like`, whose rows along `axis` are filled side by side."""
    sizes = sizes_of(like)
    result = tensors.blank(sizes, element)
    if 0 in like.type.shape:
        return result

    def at(others: Sequence[Operand], position: Operand) -> list[Operand]:
        return [*others[:axis], position, *others[axis:]]

    def filled(row: ir.Value, others: Sequence[Value]) -> ir.Value:
        def write(current: Value, position: Value, value: Value) -> Value:
            return _insert(current, at([0] * len(others), position), value)

        return fill(Value.of(row), lambda tensor, position: generics.element(tensor, at(others, position)), write).raw

    if not (counts := sizes[:axis] + sizes[axis + 1 :]):
        return filled(result, ())
    forall = create(
        "scf.forall",
        [*unmarked(counts), result],
        [result.type],
        regions=1,
        staticLowerBound=ir.DenseI64ArrayAttr.get([0] * len(counts)),
        staticUpperBound=ir.DenseI64ArrayAttr.get(marked(counts)),
        staticStep=ir.DenseI64ArrayAttr.get([1] * len(counts)),
        operandSegmentSizes=segments(0, len(unmarked(counts)), 0, 1),
    )
    block = forall.regions[0].blocks.append(*[ir.IndexType.get()] * len(counts), result.type)
    with ir.InsertionPoint(block):
        *others, shared = map(Value.of, block.arguments)
        offsets, shape = at(others, 0), at([1] * len(counts), sizes[axis])
        row = filled(tensors.sliced(shared.raw, offsets, shape), others)
        with ir.InsertionPoint(create("scf.forall.in_parallel", regions=1).regions[0].blocks.append()):
            tensors.on_slice("tensor.parallel_insert_slice", [row, shared.raw], [], offsets, shape)
    return forall.result


def _take_along(tensor: ir.Value, positions: ir.Value, axis: int) -> ir.Value:
    def read(position: Value) -> Value:
        index = [generics.position(loop) for loop in range(tensor.type.rank)]
        index[axis] = position.cast("index_cast", "index")
        return generics.element(tensor, index)

    return generics.mapped(generics.type_of(sizes_of(positions), tensor.type.element_type), [positions], read)


def _insert(tensor: Value, index: Sequence[Operand], value: Value) -> Value:
    return Value.of(tensors.with_element(tensor.raw, index, value))
