"""The register tile: a block of sums that stays in vector registers while products are added to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.cpu.chips import Chip

UNROLL = 4
"""Steps of the sum in each trip of the loop, which makes the loop's own instructions negligible."""
_MOST_ROWS = 8
"""Each row needs an address register, and x86 has 16."""
_MOST_VECTORS = 4
_WORTH_LOWERING = 0.01
"""The share of the work that a second height of tile must save, since it is as much code again."""
IN_FLIGHT = 8
"""Multiply-adds that keep a core busy: two units, four cycles each."""


@dataclass(frozen=True)
class RegisterTile:
    element: str
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def lowered(self, height: Size) -> int:
        """How many of the tiles that cover `height` rows are one row lower, so that none is computed twice."""
        if not isinstance(height, int):
            return 0
        excess = -height % self.rows
        return excess if height * _WORTH_LOWERING < excess < ceildiv(height, self.rows) else 0

    def zeros(self) -> list[Value]:
        return [builder.constant(0, self.element, self.lanes)] * (self.rows * self.vectors)

    def load(self, corner: Pointer, stride: Operand) -> list[Value]:
        return [place.load(self.lanes) for place in self._places(corner, stride)]

    def plus(self, acc: Sequence[Value], corner: Pointer, stride: Operand) -> list[Value]:
        """`sums`, each added to the one in memory."""
        return [saved + value for saved, value in zip(self.load(corner, stride), acc, strict=True)]

    def store(self, acc: Sequence[Value], corner: Pointer, stride: Operand) -> None:
        for place, value in zip(self._places(corner, stride), acc, strict=True):
            place.store(value)

    def accumulate(
        self,
        acc: Sequence[Value],
        left: Sequence[Pointer],
        right: Sequence[Pointer],
        strides: tuple[Operand, Operand],
        span: tuple[Operand, Operand],
        *,
        whole_trips: bool,
        each_trip: Callable[[Value], None] = lambda _: None,
    ) -> list[Value]:
        """For each k in `span`, adds `left[row][k]` times the vector `right[column][k]` to each sum.

        `strides` are how far the two sides move with k. `whole_trips` promises a multiple of `UNROLL` steps.
        """

        def step(k: Value, current: Sequence[Value]) -> list[Value]:
            columns = [(pointer + k * strides[1]).load(self.lanes).to_float(self.element) for pointer in right]
            updated: list[Value] = []
            for pointer in left:
                factor = (pointer + k * strides[0]).load().to_float(self.element).broadcast(self.lanes)
                for column in columns:
                    updated.append(builder.multiply_add(factor, column, current[len(updated)]))
            return updated

        def trip(k: Value, current: list[Value]) -> list[Value]:
            each_trip(k)
            for offset in range(UNROLL):
                current = step(k + offset, current)
            return current

        start, stop = map(builder.index, span)
        if whole_trips:
            return builder.fold(start, stop, UNROLL, acc, trip)
        middle = stop - (stop - start) % UNROLL
        return builder.fold(middle, stop, 1, builder.fold(start, middle, UNROLL, acc, trip), step)

    def _places(self, corner: Pointer, stride: Operand) -> list[Pointer]:
        return [corner + stride * row + self.lanes * n for row in range(self.rows) for n in range(self.vectors)]


def ranked(
    chip: Chip, element: str, rows: Size, columns: Size, *, unit: int, lowers: bool = True
) -> list[RegisterTile]:
    """The tiles that fit in the registers, the quickest over a matrix first. Their columns are a multiple of `unit`.

    `lowers` says whether the schedule makes some tiles one row lower.
    """
    lanes = chip.lanes(element)
    step = ceildiv(unit, lanes)

    def spare(height: int) -> int:
        return height if chip.multiplies_by_lane else 1 if chip.fused_multiply_add else 2

    def step_cycles(height: int, vectors: int) -> float:
        # A load shares the front end with the multiply-adds.
        return max(height * vectors, IN_FLIGHT) + (height + 2 * vectors) / 4

    def cycles(tile: RegisterTile) -> float:
        # Tiles at the edges do their whole work.
        lower = tile.lowered(rows) if lowers else 0
        counts = {tile.rows: ceildiv(estimate(rows), tile.rows) - lower, tile.rows - 1: lower}
        down = sum(count * step_cycles(height, tile.vectors) for height, count in counts.items())
        return down * ceildiv(estimate(columns), tile.columns)

    candidates = [
        RegisterTile(element, height, vectors, lanes)
        for vectors in range(step, max(step, _MOST_VECTORS) + 1, step)
        for height in range(1, _MOST_ROWS + 1)
        if (height + 1) * vectors + spare(height) <= chip.registers or (height, vectors) == (1, step)
    ]
    return sorted(candidates, key=cycles)
