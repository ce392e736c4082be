"""A block's matmul of two tiles in shared memory, accumulated in its threads' registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.targets.common.dots import Layout, MmaAtom, WarpgroupAtom
from dawn_dist.targets.gpu.chips import WIDEST
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.staging import SharedTile
from dawn_dist.targets.gpu.vendor import RegisterSoftmax


@dataclass(frozen=True)
class Accumulator:
    """One of a thread's accumulators, in the `band`th row of fragments of its warp."""

    value: Value
    band: int
    slot: int
    """Its number among the lane's accumulators of one fragment."""
    row: Value
    """Within the band."""
    column: Value
    """Within the block."""


class BlockMatmul:
    """The warps form a grid, and each takes a rectangle of fragments. Accumulators are listed band by band.

    With `slices`, there are so many such grids, and each sums its own part of a tile's depth (sliced-K).
    """

    alignment = WIDEST
    """The alignment in bytes that its tiles need in shared memory."""

    def __init__(self, kernel: GpuKernelBuilder, atom: MmaAtom, rows: int, columns: int, slices: int = 1) -> None:
        self.atom, self.fragment, self.slices, self._vendor = atom, atom.fragment, slices, kernel.vendor
        warp, warps = kernel.thread // kernel.chip.warp, kernel.threads // kernel.chip.warp // slices
        self.warps_down = self._warps_down(warps, rows, columns)
        across = warps // self.warps_down
        self.height, width = rows // self.warps_down, columns // across
        self.bands, self._strips = self.height // self.fragment.size, width // self.fragment.size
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
        """Between the last `accumulate` and any other use of the accumulators."""
        return list(acc)

    def zeros(self) -> list[Value]:
        zeros = [builder.constant(0, self.atom.accumulator, lanes) for lanes in self.fragment.vectors]
        return zeros * (self.bands * self._strips)

    def accumulate(self, acc: Sequence[Value], left: SharedTile, right: SharedTile) -> list[Value]:
        fragment, updated = self.fragment, list(acc)
        for first in range(0, left.depth // self.slices, fragment.depth):
            k = self.slice * (left.depth // self.slices) + first
            read_row = self._reader(left, self.top, fragment.left, k)
            read_column = self._reader(right, self._left, fragment.right, k)
            columns = [read_column(strip) for strip in range(self._strips)]
            before, updated = iter(updated), []
            for band in range(self.bands):
                (row,) = read_row(band)
                for column in columns:
                    updated += self._multiply(row, column, before)
        return updated

    def each(self, acc: Sequence[Value]) -> Iterator[Accumulator]:
        places, size = self.fragment.accumulators(self._lane), self.fragment.size
        values = (scalar for value in acc for scalar in builder.scalars_of(value))
        for band in range(self.bands):
            for strip in range(self._strips):
                for slot, (row, column) in enumerate(places):
                    yield Accumulator(next(values), band, slot, row, self._left + column + strip * size)

    def row(self, each: Accumulator) -> Value:
        """The accumulator's row within the block."""
        return self.top + each.row + each.band * self.fragment.size

    def map(self, acc: Sequence[Value], change: Callable[[Accumulator], Value]) -> list[Value]:
        return builder.regrouped(map(change, self.each(acc)), acc)

    def _reader(self, tile: SharedTile, first: Value, layout: Layout, k: Operand) -> Callable[[int], list[Value]]:
        """Fragments are a multiple of eight rows apart, so their addresses differ by constants."""
        starts = [tile.at(first + row, within + k) for row, within in layout(self._lane)]
        return lambda number: [self._read(start + number * self.fragment.size * tile.pitch) for start in starts]

    def _read(self, start: Pointer) -> Value:
        return start.load(self.fragment.depth) if self.atom.m == 1 else self._vendor.load_fragment(start)

    def _multiply(self, left: Value, right: Sequence[Value], before: Iterator[Value]) -> list[Value]:
        """Updates the next fragment's accumulators."""
        acc = list(islice(before, len(self.fragment.vectors)))
        if self.atom.m > 1:
            return self._vendor.mma(self.atom, left, right[0], acc)
        row = builder.scalars_of(left)
        for number, column in enumerate(right):
            for a, b in zip(row, builder.scalars_of(column), strict=True):
                acc[number] = builder.apply("math.fma", a, b, acc[number])
        return acc


class RowMatmul(BlockMatmul):
    """Each warp takes one band of fragments across the whole tile."""

    def _warps_down(self, warps: int, rows: int, columns: int) -> int:
        return warps

    def accumulate_from_registers(
        self, acc: Sequence[Value], left: Sequence[Value], right: SharedTile, registers: RegisterSoftmax
    ) -> list[Value]:
        """`left` is listed like the accumulators of another such matmul. K goes down the rows of `right`."""
        size, updated = self.fragment.size, list(acc)
        ((row, column),) = self.fragment.left(self._lane)
        for k, fragment in self._fragments(left):
            before, updated, operand = iter(updated), [], registers.as_left(fragment)
            for strip in range(self._strips):
                other = registers.read_transposed(right.at(row, column + strip * size) + k * right.pitch)
                updated += self._multiply(operand, [other], before)
        return updated

    def _fragments(self, scalars: Sequence[Value]) -> Iterator[tuple[int, Value]]:
        """Each one's first `k`, and its elements in the operands' type."""
        count = sum(lanes or 1 for lanes in self.fragment.vectors)
        for number in range(len(scalars) // count):
            fragment = builder.vector_of(scalars[number * count : (number + 1) * count])
            yield number * self.fragment.depth, fragment.to_float(self.atom.operand)


class WarpgroupMatmul(RowMatmul):
    """Its warps multiply in groups, and the tiles never pass through registers. `accumulate` only starts that."""

    def __init__(self, kernel: GpuKernelBuilder, atom: WarpgroupAtom, rows: int, columns: int) -> None:
        super().__init__(kernel, atom, rows, columns)
        assert kernel.vendor.warpgroup is not None
        self.mma, self.alignment = kernel.vendor.warpgroup, atom.alignment
        self._first_row = kernel.thread // (atom.m // self.fragment.size * kernel.chip.warp) * atom.m

    def accumulate(self, acc: Sequence[Value], left: SharedTile, right: SharedTile) -> list[Value]:
        steps = range(0, left.depth, self.atom.k)
        return self.mma.start(self.atom, acc, [(left.matrix(self._first_row, k), right.matrix(0, k)) for k in steps])

    def accumulate_from_registers(
        self, acc: Sequence[Value], left: Sequence[Value], right: SharedTile, registers: RegisterSoftmax
    ) -> list[Value]:
        operands = [(fragment, right.matrix(k, 0, transposed=True)) for k, fragment in self._fragments(left)]
        return self.mma.start(self.atom, acc, operands)

    def publish(self) -> None:
        self.mma.publish()

    def finish(self, acc: Sequence[Value]) -> list[Value]:
        return self.mma.finish(acc)
