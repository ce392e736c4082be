"""What multiplies: a warp takes a square fragment of a product, on a matrix unit or with plain multiply-adds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value

WIDEST = 16
"""Bytes that a thread loads or stores at once."""

Place: TypeAlias = tuple[Value, Operand]


class MmaAtom(Protocol):
    """Both operands lie in shared memory with a row for each of the result's rows or columns, and `k` along it."""

    @property
    def name(self) -> str: ...

    @property
    def operand(self) -> str: ...

    @property
    def accumulator(self) -> str: ...

    @property
    def size(self) -> int:
        """Rows and columns of a fragment."""

    @property
    def depth(self) -> int:
        """Steps of `k` in a fragment."""

    @property
    def vectors(self) -> Sequence[int | None]:
        """The lanes of each value in which a thread keeps its sums of one fragment."""

    @property
    def padding(self) -> int:
        """Elements after each row of sums in shared memory, with which a warp's stores meet in no bank."""

    def left(self, lane: Value) -> Sequence[Place]:
        """Each row and `k` of a fragment at which this lane reads 16 bytes."""

    def right(self, lane: Value) -> Sequence[Place]: ...

    def read(self, start: Pointer) -> Value: ...

    def multiply(self, left: Sequence[Value], right: Sequence[Value], acc: Sequence[Value]) -> list[Value]: ...

    def places(self, lane: Value) -> Sequence[Place]:
        """The row and column of each of this lane's sums."""


@dataclass(frozen=True)
class MultiplyAdds:
    """Exact in float32 and float64, which NVIDIA's matrix units are not. A lane has one or two sums of 8×8."""

    operand: str
    warp: int
    name: str = "multiply-adds"
    size: int = 8
    padding: int = 4

    @property
    def accumulator(self) -> str:
        return self.operand

    @property
    def depth(self) -> int:
        return WIDEST // elements.itemsize(self.operand)

    @property
    def vectors(self) -> Sequence[None]:
        return [None] * (self.size // self._across)

    @property
    def _across(self) -> int:
        return self.warp // self.size

    def left(self, lane: Value) -> Sequence[Place]:
        return [(lane // self._across, 0)]

    def right(self, lane: Value) -> Sequence[Place]:
        return [(lane % self._across + first, 0) for first in range(0, self.size, self._across)]

    def read(self, start: Pointer) -> Value:
        return start.load(self.depth)

    def multiply(self, left: Sequence[Value], right: Sequence[Value], acc: Sequence[Value]) -> list[Value]:
        row, updated = builder.scalars_of(left[0]), []
        for column, total in zip(right, acc, strict=True):
            for a, b in zip(row, builder.scalars_of(column), strict=True):
                total = builder.apply("math.fma", a, b, total)
            updated.append(total)
        return updated

    def places(self, lane: Value) -> Sequence[Place]:
        return [(lane // self._across, column) for column, _ in self.right(lane)]
