"""A block's product of two tiles in shared memory, summed in its threads' registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.mma_atoms import WIDEST, MmaAtom, Place
from dawn_dist.targets.gpu.staging import SharedTile
from dawn_dist.targets.gpu.vendor import RegisterSoftmax, WarpgroupMma


@dataclass(frozen=True)
class Accumulator:
    """One of a thread's sums, in the `band`th row of fragments of its warp."""

    value: Value
    band: int
    slot: int
    """Among the unit's `places`."""
    row: Value
    """Within the band."""
    column: Value
    """Within the block."""


class BlockMatmul:
    """The warps form a grid, and each takes a rectangle of fragments. Sums are listed band by band.

    With `slices`, there are so many such grids, and each sums its own part of a tile's depth (sliced-K).
    """

    alignment = WIDEST
    """Of its tiles."""

    def __init__(self, kernel: GpuKernelBuilder, atom: MmaAtom, rows: int, columns: int, slices: int = 1) -> None:
        self.atom, self.name, self.slices = atom, atom.name, slices
        warp, warps = kernel.thread // kernel.chip.warp, kernel.threads // kernel.chip.warp // slices
        self.warps_down = self._warps_down(warps, rows, columns)
        across = warps // self.warps_down
        self.height, width = rows // self.warps_down, columns // across
        self.bands, self._strips = self.height // atom.size, width // atom.size
        self._lane = kernel.lane
        self.slice: Operand = 0
        if slices > 1:
            self.slice, warp = warp // warps, warp % warps
        self.warp_row = warp // across
        self.top, self._left = self.warp_row * self.height, warp % across * width

    def _warps_down(self, warps: int, rows: int, columns: int) -> int:
        """The squarer a warp's rectangle, the fewer reads each multiplication needs."""
        down, across = 1, 1
        while down * across < warps:
            if rows // down > columns // across:
                down *= 2
            else:
                across *= 2
        return down

    def publish(self) -> None:
        """Between a thread's writes to the tiles and the barrier that follows them."""

    def finish(self, acc: Sequence[Value]) -> list[Value]:
        """Between the last `accumulate` and any other use of the sums."""
        return list(acc)

    def zeros(self) -> list[Value]:
        return [builder.constant(0, self.atom.accumulator, lanes) for lanes in self.atom.vectors] * (
            self.bands * self._strips
        )

    def accumulate(self, acc: Sequence[Value], left: SharedTile, right: SharedTile) -> list[Value]:
        atom, updated = self.atom, list(acc)
        for first in range(0, left.depth // self.slices, atom.depth):
            k = self.slice * (left.depth // self.slices) + first
            read_row = self._reader(left, self.top, atom.left(self._lane), k)
            read_column = self._reader(right, self._left, atom.right(self._lane), k)
            columns = [read_column(strip) for strip in range(self._strips)]
            before, updated = iter(updated), []
            for band in range(self.bands):
                row = read_row(band)
                for column in columns:
                    updated += atom.multiply(row, column, list(islice(before, len(atom.vectors))))
        return updated

    def each(self, acc: Sequence[Value]) -> Iterator[Accumulator]:
        places = self.atom.places(self._lane)
        values = (scalar for value in acc for scalar in builder.scalars_of(value))
        for band in range(self.bands):
            for strip in range(self._strips):
                for slot, (row, column) in enumerate(places):
                    yield Accumulator(next(values), band, slot, row, self._left + column + strip * self.atom.size)

    def row(self, each: Accumulator) -> Value:
        """Within the block."""
        return self.top + each.row + each.band * self.atom.size

    def map(self, acc: Sequence[Value], change: Callable[[Accumulator], Value]) -> list[Value]:
        return builder.regrouped(map(change, self.each(acc)), acc)

    def _reader(
        self, tile: SharedTile, first: Value, places: Sequence[Place], k: Operand
    ) -> Callable[[int], list[Value]]:
        """Fragments are a multiple of eight rows apart, so their addresses differ by constants."""
        starts = [tile.at(first + row, within + k) for row, within in places]
        return lambda number: [self.atom.read(start + number * self.atom.size * tile.pitch) for start in starts]


class RowMatmul(BlockMatmul):
    """Each warp takes one band of fragments across the whole tile."""

    def _warps_down(self, warps: int, rows: int, columns: int) -> int:
        return warps

    def accumulate_from_registers(
        self, acc: Sequence[Value], left: Sequence[Value], right: SharedTile, registers: RegisterSoftmax
    ) -> list[Value]:
        """`left` is listed like the sums of another such product. The terms of `right` go down its rows."""
        atom, updated = self.atom, list(acc)
        ((row, column),) = atom.left(self._lane)
        for k, fragment in self._fragments(left):
            before, updated, operand = iter(updated), [], registers.as_left(fragment)
            for strip in range(self._strips):
                other = registers.read_transposed(right.at(row, column + strip * atom.size) + k * right.pitch)
                updated += atom.multiply([operand], [other], list(islice(before, len(atom.vectors))))
        return updated

    def _fragments(self, scalars: Sequence[Value]) -> Iterator[tuple[int, Value]]:
        """Each one's first `k`, and its elements in the operands' type."""
        count = sum(lanes or 1 for lanes in self.atom.vectors)
        for number in range(len(scalars) // count):
            fragment = builder.vector_of(scalars[number * count : (number + 1) * count])
            yield number * self.atom.depth, fragment.to_float(self.atom.operand)


class WarpgroupMatmul(RowMatmul):
    """Its warps multiply in groups, and the tiles never pass through registers. `accumulate` only starts that."""

    def __init__(self, kernel: GpuKernelBuilder, atom: MmaAtom, rows: int, columns: int, mma: WarpgroupMma) -> None:
        super().__init__(kernel, atom, rows, columns)
        self.mma, self.name, self.alignment = mma, mma.name, mma.alignment
        self._first_row = kernel.thread // (mma.warps * kernel.chip.warp) * mma.rows

    def accumulate(self, acc: Sequence[Value], left: SharedTile, right: SharedTile) -> list[Value]:
        steps = range(0, left.depth, self.mma.depth)
        return self.mma.start(acc, [(left.matrix(self._first_row, k), right.matrix(0, k)) for k in steps])

    def accumulate_from_registers(
        self, acc: Sequence[Value], left: Sequence[Value], right: SharedTile, registers: RegisterSoftmax
    ) -> list[Value]:
        operands = [(fragment, right.matrix(k, 0, transposed=True)) for k, fragment in self._fragments(left)]
        return self.mma.start(acc, operands)

    def publish(self) -> None:
        self.mma.publish()

    def finish(self, acc: Sequence[Value]) -> list[Value]:
        return self.mma.finish(acc)
