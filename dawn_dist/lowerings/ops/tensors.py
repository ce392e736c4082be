"""Tensors, and the one way that rules make them: a function from an index to an element.

    generate(x.shape[::-1], x.dtype, lambda i: x[i[::-1]] * 2.0)

That is one `linalg.generic`. An index holds shape expressions over the loops, so a read with no data in its index
becomes an operand with an indexing map.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from torch_mlir import ir

from dawn_dist.ir.graph.tensors import axis_name, identity
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.ops import scalars, sizes
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

Index: TypeAlias = tuple[Size, ...]
Shape: TypeAlias = tuple[Size, ...]
Position: TypeAlias = Size | Value

_MOST_LISTED = 8
"""A constant of up to this many elements is a choice between them, which fuses into what reads it."""


class NotConstantError(Exception):
    """A rule needs the elements of a tensor that only a call would give."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor


@dataclass(frozen=True, eq=False)
class Tensor:
    """Either a value of the IR, or a constant whose elements are `known`. Those may be shape expressions."""

    shape: Shape
    dtype: DType
    made: ir.Value | None = None
    known: Array | None = None

    def __post_init__(self) -> None:
        if not all(sizes.insist("le", 0, size) for size in self.shape):
            raise ValueError(f"its result would have the shape {list(self.shape)}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return shapes.product(self.shape)

    @property
    def is_static(self) -> bool:
        return sizes.are_static(*self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether its elements are numbers, and so the same at every call."""
        return self.known is not None and self.known.dtype != object

    @property
    def type(self) -> ir.Type:
        return ir.RankedTensorType.get(builder.static_sizes(self.shape), builder.type_of(scalars.element(self.dtype)))

    @property
    def value(self) -> ir.Value:
        """A constant is written anew for each use, so it is in scope in any region."""
        if self.made is not None:
            return self.made
        if self.count == 0:
            return empty(self.shape, self.dtype).made
        if self._uniform is not None:
            return generate(self.shape, self.dtype, self.__getitem__).made
        elements = [scalar(number, self.dtype).raw for number in self.sizes()]
        if len(elements) <= _MOST_LISTED or not self.is_constant:
            return create("tensor.from_elements", elements, [self.type]).result
        dense = ir.DenseElementsAttr.get([each.owner.attributes["value"] for each in elements], self.type)
        for each in elements:
            each.owner.erase()
        return create("arith.constant", [], [self.type], value=dense).result

    @property
    def _uniform(self) -> Any:
        """The one value that all the elements of a constant have."""
        if self.known is None or not self.count:
            return None
        if not self.is_constant:
            return self.known.item(0) if len(set(self.sizes())) == 1 else None
        distinct = self.known[tuple(slice(None if step else 1) for step in self.known.strides)]
        return self.known.item(0) if len({each.tobytes() for each in np.ravel(distinct)}) == 1 else None

    def written(self) -> Tensor:
        """Emits a constant here and only once, for a rule that reads it many times or in a loop."""
        return Tensor(self.shape, self.dtype, self.value)

    def sizes(self) -> list[Any]:
        """Its elements, for a rule that takes shape expressions as well as numbers."""
        if self.known is None and self.count:
            raise NotConstantError(self)
        return [] if self.known is None else list(self.known.ravel().tolist())

    def size(self) -> Any:
        (only,) = self.sizes()
        return only

    def numbers(self) -> list[Any]:
        return list(map(sizes.fixed, self.sizes()))

    def number(self) -> Any:
        (only,) = self.numbers()
        return only

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def __getitem__(self, index: Sequence[Position]) -> Value:
        """A position that comes from data is checked when the kernel runs."""
        return self.read(index, is_in_range=False)

    def read(self, index: Sequence[Position], *, is_in_range: bool) -> Value:
        """A caller that knows the index to be in range saves the proof, which unknown sizes may not allow."""
        if len(index) != self.rank:
            raise ValueError(f"an operand has rank {self.rank}, and must have rank {len(index)}")
        plain = tuple(position for position in index if not isinstance(position, Value))
        if len(plain) == len(index):
            if (uniform := self._uniform) is not None:
                return scalar(uniform, self.dtype)
            if _nests and _nests[-1].can_map(self, plain, is_in_range):
                return _nests[-1].operand(self, plain)
        with _nests[-1].outside if _nests else ir.InsertionPoint.current:
            source = self.value
        return generics.element(source, list(map(at, index)))

    def broadcast_at(self, index: Index) -> Value:
        """Its element in a broadcast to the shape that `index` runs over."""
        own = index[len(index) - self.rank :]
        return self[[0 if sizes.are_equal(size, 1) else k for size, k in zip(self.shape, own, strict=True)]]

    def __add__(self, other: Tensor | float | Size) -> Tensor:
        return self._with(operator.add, other)

    def __sub__(self, other: Tensor | float | Size) -> Tensor:
        return self._with(operator.sub, other)

    def __mul__(self, other: Tensor | float | Size) -> Tensor:
        return self if other == 1 else self._with(operator.mul, other)

    def __truediv__(self, other: Tensor | float | Size) -> Tensor:
        return self._with(lambda left, right: scalars.divide(left, right, self.dtype), other)

    def _with(self, op: Callable[[Value, Value], Value], other: Tensor | float | Size) -> Tensor:
        other = other if isinstance(other, Tensor) else full((), self.dtype, other)
        if other.dtype is not self.dtype:
            raise ValueError(f"its operands have the types {self.dtype} and {other.dtype}")
        return elementwise(op, self, other)


def scalar(number: float | Position, dtype: DType) -> Value:
    if isinstance(number, shapes.Expr | Value):
        return scalars.convert(at(number).cast("index_cast", "i64"), DType.I64, dtype)
    return scalars.constant(number, dtype)


def full(shape: Sequence[Size], dtype: DType, number: float | Size) -> Tensor:
    if not sizes.are_static(*shape):
        return generate(shape, dtype, lambda _: scalar(number, dtype))
    return Tensor(tuple(shape), dtype, known=np.broadcast_to(np.array(number), list(map(sizes.fixed, shape))))


def table(numbers: Array, dtype: DType) -> Tensor:
    return Tensor(numbers.shape, dtype, known=numbers).written()


def empty(shape: Sequence[Size], dtype: DType) -> Tensor:
    return Tensor(tuple(shape), dtype, generics.empty(Tensor(tuple(shape), dtype).type, extents(shape)))


def at(position: Position) -> Value:
    """A position as an `index`."""
    if isinstance(position, Value):
        return position
    if isinstance(position, int):
        return builder.constant(position)
    return _nests[-1].evaluate(position) if _nests else builder.evaluate(position, sizes.values())


def extent(size: Size) -> int | Value:
    """A size, ready for arithmetic with an `index`."""
    return size if isinstance(size, int) else at(size)


def extents(listed: Sequence[Size]) -> list[int | Value]:
    return list(map(extent, listed))


def generate(shape: Sequence[Size], dtype: DType, element: Callable[[Index], Value]) -> Tensor:
    return fold(empty(shape, dtype), (), lambda i, _k, _so_far: element(i))


def fold(start: Tensor, over: Sequence[Size], step: Callable[[Index, Index, Value], Value]) -> Tensor:
    """`step` updates each element of `start` for each index within `over`. It gets both indices, and the element."""
    return start if 0 in (*start.shape, *over) else _Nest((*start.shape, *over)).build(start, step)


def combine(
    kind: str, shape: Sequence[Size], over: Sequence[Size], dtype: DType, term: Callable[[Index, Index], Value]
) -> Tensor:
    """Each element is the `add`, `mul`, `max` or `min` of its terms. `term` gets its index, and one within `over`."""
    op = scalars.combiner(kind, dtype)
    if shapes.product(over) == 1:
        return generate(shape, dtype, lambda i: term(i, (0,) * len(over)))
    start = full(shape, dtype, scalars.identity(kind, dtype))
    return fold(start, over, lambda i, k, so_far: builder.apply(op, term(i, k), so_far))


def elementwise(function: Callable[..., Value], *operands: Tensor, dtype: DType | None = None) -> Tensor:
    """With numpy's broadcasting. The result has the first operand's type unless one is given."""
    shape = sizes.broadcast(*(operand.shape for operand in operands))
    return generate(shape, dtype or operands[0].dtype, lambda i: function(*(x.broadcast_at(i) for x in operands)))


@contextmanager
def scratch() -> Iterator[ir.Block]:
    """What is built inside is thrown away, unless its block is moved."""
    holder = create("scf.execute_region", regions=1)
    try:
        with ir.InsertionPoint(block := holder.regions[0].blocks.append()):
            yield block
    finally:
        holder.erase()


class _Nest:
    """A `linalg.generic` in the making. Its body comes first, since that finds its operands."""

    block: ir.Block

    def __init__(self, extents: Sequence[Size]) -> None:
        self.extents = {axis_name(loop): extent for loop, extent in enumerate(extents)}
        self.outside = ir.InsertionPoint.current
        self.inputs: list[tuple[ir.Value, Index]] = []

    def build(self, start: Tensor, step: Callable[[Index, Index, Value], Value]) -> Tensor:
        loops, output = tuple(map(shapes.symbol, self.extents)), start.value
        extents = list(self.extents.values())
        with scratch() as self.block:
            index, so_far = identity(extents), self._argument(start)
            _nests.append(self)
            try:
                result = step(index[: start.rank], index[start.rank :], so_far)
            finally:
                _nests.pop()
            if result.element != scalars.element(start.dtype):
                raise ValueError(f"an operand has the type {result.element}, and must have {start.dtype}")
            # Linalg takes a loop's extent from an operand, which for a window of a pooling holds nothing else.
            mapped = {position for _, index in self.inputs for position in index}
            if bare := [loop for loop in range(start.rank, len(loops)) if loops[loop] not in mapped]:
                with self.outside:
                    window = empty([extents[loop] for loop in bare], start.dtype)
                self.operand(window, tuple(loops[loop] for loop in bare))
            create("linalg.yield", [result.raw])
            # The output's argument must come after those of the inputs.
            so_far.raw.replace_all_uses_with(self._argument(start).raw)
            self.block.erase_argument(0)
            indices = [*(index for _, index in self.inputs), loops[: start.rank]]
            maps = [builder.indexing_map(index, list(self.extents)) for index in indices]
            with self.outside:
                generic = builder.generic([*(value for value, _ in self.inputs), output], maps, range(start.rank))
            self.block.append_to(generic.regions[0])
        return Tensor(start.shape, start.dtype, generic.result)

    def can_map(self, tensor: Tensor, index: Index, is_in_range: bool) -> bool:
        """A map is affine, and a loop that is a whole position must run over the whole axis. Nothing checks a map
        when the kernel runs, and Linalg verifies only static ones, so any other must be proved to stay in range.
        """
        for position, size in zip(index, tensor.shape, strict=True):
            if not self._is_affine(position):
                return False
            if (loop := shapes.sole_atom(position)) in self.extents:
                if not sizes.are_equal(self.extents[loop], size):
                    return False
            elif not (is_in_range or self._stays_within(position, size)):
                return False
        return True

    def _stays_within(self, position: Size, size: Size) -> bool:
        if sizes.are_static(size, *(self.extents[loop] for loop in shapes.symbols(position))):
            return True
        return sizes.at_most(0, position, self.extents) and sizes.at_most(position + 1, size, self.extents)

    def _is_affine(self, size: Size) -> bool:
        plain = all(call.function == "//" and isinstance(call.right, int) for call in shapes.calls(size))
        return plain and shapes.symbols(size) <= self.extents.keys()

    def operand(self, tensor: Tensor, index: Index) -> Value:
        with self.outside:
            self.inputs.append((tensor.value, index))
        return self._argument(tensor)

    def _argument(self, tensor: Tensor) -> Value:
        return Value.of(self.block.add_argument(tensor.type.element_type, ir.Location.current))

    def evaluate(self, size: Size) -> Value:
        used = shapes.symbols(size)
        values = {name: generics.position(loop) for loop, name in enumerate(self.extents) if name in used}
        return builder.evaluate(size, {**sizes.values(), **values}, self.extents)


_nests: list[_Nest] = []
