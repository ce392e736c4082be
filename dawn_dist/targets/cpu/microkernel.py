"""The GEMM microkernel: a tile of accumulators that stays in vector registers while it goes along K."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.ir.mlir.evaluation import decode
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.common.dots import VectorDot
from dawn_dist.targets.cpu.chips import Chip

UNROLL = 4
"""Steps of K in each trip of the loop, which makes the loop's own instructions negligible."""
_MOST_ROWS = 8
"""Each row needs an address register, and x86 has 16."""
_MOST_VECTORS = 4
_WORTH_LOWERING = 0.01
"""The share of the work that a second height of tile must save, since it is as much code again."""
IN_FLIGHT = 8
"""Multiply-adds that keep a core busy: two units, four cycles each."""


@dataclass(frozen=True)
class Stream:
    """An operand of the microkernel: where each of its rows or vectors starts, and how far a step of K moves it."""

    starts: Sequence[Pointer]
    stride: Operand
    factor: Factor | None = None
    """If it is yet to be decoded."""

    def load(self, start: Pointer, k: Value, lanes: int | None = None) -> Value:
        stored = (start + k * self.stride).load(lanes)
        return decode(self.factor, stored) if self.factor else stored


@dataclass(frozen=True)
class RegisterTile:
    dot: VectorDot
    rows: int
    vectors: int

    @property
    def element(self) -> str:
        return self.dot.accumulator

    @property
    def lanes(self) -> int:
        return self.dot.n

    @property
    def panel(self) -> int:
        return self.dot.packing.panel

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
        """The accumulators, each added to the one in memory."""
        return [saved + value for saved, value in zip(self.load(corner, stride), acc, strict=True)]

    def store(self, acc: Sequence[Value], corner: Pointer, stride: Operand) -> None:
        for place, value in zip(self._places(corner, stride), acc, strict=True):
            place.store(value)

    def accumulate(
        self,
        acc: Sequence[Value],
        left: Stream,
        right: Stream,
        span: tuple[Operand, Operand],
        *,
        whole_trips: bool,
        each_trip: Callable[[Value], None] = lambda _: None,
    ) -> list[Value]:
        """Goes along a `span` of K. `whole_trips` promises a multiple of `UNROLL` steps."""

        def step(k: Value, current: Sequence[Value]) -> list[Value]:
            columns = [right.load(start, k, self.lanes) for start in right.starts]
            updated: list[Value] = []
            for start in left.starts:
                factor = left.load(start, k).broadcast(self.lanes)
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


def ranked(chip: Chip, dot: VectorDot, rows: Size, columns: Size, *, lowers: bool = True) -> list[RegisterTile]:
    """The tiles of whole panels that fit in the registers, the quickest over a matrix first.

    `lowers` says whether the schedule makes some tiles one row lower.
    """
    step = ceildiv(dot.packing.panel, dot.n)

    def spare(height: int) -> int:
        return height if dot.by_lane else 1 if dot.is_fused else 2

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
        RegisterTile(dot, height, vectors)
        for vectors in range(step, max(step, _MOST_VECTORS) + 1, step)
        for height in range(1, _MOST_ROWS + 1)
        if (height + 1) * vectors + spare(height) <= chip.registers or (height, vectors) == (1, step)
    ]
    return sorted(candidates, key=cycles)
