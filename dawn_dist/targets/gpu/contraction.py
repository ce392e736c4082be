"""The schedule of matrix products, and of convolutions as implicit ones.

A block goes through the sum one tile of each operand at a time. While it multiplies those, the next are on their way
to shared memory. At the end the sums pass through shared memory too, so that the epilogue's accesses coalesce.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce

from dawn_dist.ir.graph import elements
from dawn_dist.ir.linalg.nests import Contraction, Nest
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.ir.mlir.evaluation import Lanes, Scope
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import Fault
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.targets.gpu import tiles
from dawn_dist.targets.gpu.block_matmul import BlockMatmul, WarpgroupMatmul
from dawn_dist.targets.gpu.chips import Chip
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder, Region, atom_for, vector_width
from dawn_dist.targets.gpu.mma_atoms import WIDEST, MmaAtom
from dawn_dist.targets.gpu.staging import Matrix, SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Arrangement, Problem, Tile
from dawn_dist.targets.gpu.vendor import Vendor

_FEWEST = 8
"""With fewer rows or columns, a product is bound by memory, and a reduction reads that better."""
_IN_FLIGHT = 4
"""Vectors of the epilogue that a thread computes before it stores any, so that their loads overlap."""
_GROUP = 8
"""Blocks are numbered down this many rows of tiles at a time, so those that run together share their operands."""


@dataclass(frozen=True)
class Blocking:
    contraction: Contraction
    batch: dict[str, Size]
    left: Matrix
    right: Matrix
    atom: MmaAtom
    tile: Tile
    arrangement: Arrangement


def plan(nest: Nest, chip: Chip, vendor: Vendor, options: Mapping[str, str]) -> Blocking | None:
    """None if the kernel is no product, or too thin for tiles."""
    if (matmul := nest.contraction) is None:
        return None
    rows = {loop: extent for loop, extent in nest.loops.items() if loop not in matmul.right.symbols}
    columns = {loop: nest.loops[loop] for loop in matmul.columns}
    batch = {loop: extent for loop, extent in nest.loops.items() if loop not in rows | columns}
    problem = Problem.of(_count(rows), _count(columns), _count(matmul.sum.loops), _count(batch), chip)
    if min(problem.rows, problem.columns) < _FEWEST:
        return None
    atom = atom_for([matmul.left.element, matmul.right.element], chip, vendor)
    tile = tiles.parse(options["tile"], atom, chip) if "tile" in options else tiles.choose(problem, atom, chip)
    left, right = Matrix(matmul.left, rows, matmul.sum.loops), Matrix(matmul.right, columns, matmul.sum.loops)
    return Blocking(matmul, batch, left, right, atom, tile, tiles.arrange(tile, atom, chip, problem))


def emit(kernel: GpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
    tile, atom, arranged, mma = blocking.tile, blocking.atom, blocking.arrangement, kernel.vendor.warpgroup
    scope, top, left = _place(kernel, nest, blocking)
    matmul = (
        WarpgroupMatmul(kernel, atom, tile.rows, tile.columns, mma)
        if mma and arranged.by_warpgroups
        else BlockMatmul(kernel, atom, tile.rows, tile.columns, arranged.slices)
    )
    region = kernel.share(max(arranged.stages * tile.stage_bytes(atom), _band_bytes(matmul, tile)), matmul.alignment)
    with modules.location_of(blocking.contraction.sum.origins):
        acc = _multiply(kernel, scope, blocking, matmul, region, (top, left))
    _finish(kernel, scope, nest, blocking, matmul, region, acc, (top, left))
    sliced = f" and {arranged.slices} slices" * (arranged.slices > 1)
    kernel.describe(f"{tile} tiles in {arranged.stages} stages{sliced}, with {matmul.name}")
    kernel.state_tile(tile, tile.smaller())


def _place(kernel: GpuKernelBuilder, nest: Nest, blocking: Blocking) -> tuple[Scope, Value, Value]:
    """This block's batch, and its first row and column."""
    tile = blocking.tile
    down, across = ceildiv(_count(blocking.left.rows), tile.rows), ceildiv(_count(blocking.right.rows), tile.columns)
    group = _GROUP
    while down % group != 0:
        group //= 2
    grid = [*blocking.batch.values(), down // group, across, group]
    *batch, outer, column, inner = kernel.launch(blocking.arrangement.warps * kernel.chip.warp, grid)
    scope = kernel.scope(nest.extents).bind(dict(zip(blocking.batch, batch, strict=True)))
    return scope, (outer * group + inner) * tile.rows, column * tile.columns


def _multiply(
    kernel: GpuKernelBuilder,
    scope: Scope,
    blocking: Blocking,
    matmul: BlockMatmul,
    region: Region,
    corner: tuple[Value, Value],
) -> list[Value]:
    tile, copies, arranged = blocking.tile, kernel.vendor.copies, blocking.arrangement
    stages, ahead = arranged.stages, arranged.stages - 1 - arranged.lag
    left = SharedTile(region.view(blocking.atom.operand), tile.rows, tile.depth)
    right = SharedTile(left.start + tile.rows * tile.depth, tile.columns, tile.depth)
    # Asynchronous copies bypass the L1, so repeats of the last row would all queue at one place in the L2.
    stagers = [Stager(kernel, scope, *pair, bool(copies)) for pair in ((blocking.left, left), (blocking.right, right))]

    def stage(step: Operand) -> Value:
        return builder.index(step) % stages * ((tile.rows + tile.columns) * tile.depth)

    def fetch(step: Operand) -> Callable[[], None]:
        """Steps beyond the last read nothing."""
        first = builder.index(step) * tile.depth
        finishers = [
            stager.start(stager.like + stage(step), top, first, may_end=True)
            for stager, top in zip(stagers, corner, strict=True)
        ]
        if copies:
            copies.commit()

        def finish() -> None:
            for each in finishers:
                each()

        return finish

    def body(step: Value, acc: list[Value]) -> list[Value]:
        if copies:
            copies.wait(ahead - 1)
        matmul.publish()
        # This step's tiles have arrived, and no thread still reads those whose place is now refilled.
        kernel.vendor.barrier()
        if isinstance(matmul, WarpgroupMatmul):
            acc = matmul.accumulate(acc, left + stage(step), right + stage(step))
            fetch(step + ahead)()
            matmul.mma.wait(arranged.lag)
            return acc
        finish = fetch(step + ahead)
        kernel.vendor.keep_order()
        acc = matmul.accumulate(acc, left + stage(step), right + stage(step))
        kernel.vendor.keep_order()
        finish()
        return acc

    with builder.loop(0, ahead) as early:
        fetch(early)()
    acc = builder.fold(0, kernel.size(ceildiv(_count(blocking.left.depth), tile.depth)), 1, matmul.zeros(), body)
    if copies:
        copies.wait(0)
    return matmul.finish(acc)


def _finish(
    kernel: GpuKernelBuilder,
    scope: Scope,
    nest: Nest,
    blocking: Blocking,
    matmul: BlockMatmul,
    region: Region,
    acc: Sequence[Value],
    corner: tuple[Value, Value],
) -> None:
    """In each round, every warp hands over as many bands of its sums as shared memory holds."""
    tile, atom, total = blocking.tile, blocking.atom, blocking.contraction.sum
    bands = min(matmul.bands, 1 << (region.nbytes // _band_bytes(matmul, tile)).bit_length() - 1)
    height, stride, handed = bands * atom.size, tile.columns + atom.padding, region.view(atom.accumulator)
    inner, extent = list(blocking.right.rows.items())[-1]
    width = min(vector_width(extent, nest.value.element), 2 * WIDEST // elements.itemsize(atom.accumulator))
    slice_size = matmul.warps_down * height * stride
    listed = list(matmul.each(acc))

    def apply_epilogue(turn: Value, vector: Value) -> Callable[[], None]:
        """Gives what stores the result. Beyond the matrix it stays in bounds, and stores nothing."""
        line, rows, columns = vector // (tile.columns // width), blocking.left.rows, blocking.right.rows
        row = corner[0] + line // height * matmul.height + turn * height + line % height
        column = corner[1] + vector % (tile.columns // width) * width
        row, has_row = _clamped(kernel, row, _count(rows), tile.rows, 1)
        column, has_column = _clamped(kernel, column, _count(columns), tile.columns, width)
        indices = scope.unravel(rows, row) | scope.unravel(columns, column)
        exists = builder.every(has_row, has_column)
        inside = replace(scope, kernel=_Excused(kernel, ~exists) if exists else kernel)
        inside = inside.bind(indices, Lanes(inner, width) if width > 1 else None)
        parts = (handed + line * stride + (column - corner[1]) + n * slice_size for n in range(matmul.slices))
        summed = reduce(operator.add, (part.load(width if width > 1 else None) for part in parts))
        inside.known[total] = summed.to_float(total.element)
        value = inside.value(nest.value)

        def store() -> None:
            with builder.when(exists) if exists else nullcontext():
                inside.store(kernel.writes[0], nest.address, value)

        return store

    with builder.loop(0, matmul.bands // bands) as turn:
        kernel.vendor.barrier()
        for first in range(0, matmul.bands, bands):
            with builder.when(turn.equals(first // bands)), modules.location_of(total.origins):
                for each in (each for each in listed if first <= each.band < first + bands):
                    place = handed + matmul.slice * slice_size + (matmul.warp_row * height + each.row) * stride
                    (place + each.column + (each.band - first) * atom.size * stride).store(each.value)
        kernel.vendor.barrier()
        vectors = matmul.warps_down * height * tile.columns // width
        together = max(1, min(_IN_FLIGHT, vectors // kernel.threads))
        with builder.loop(kernel.thread, vectors, together * kernel.threads) as vector:
            for store in [apply_epilogue(turn, vector + number * kernel.threads) for number in range(together)]:
                store()


class _Excused:
    """The kernel builder, with no fault for what a thread computes beyond the matrix."""

    def __init__(self, kernel: GpuKernelBuilder, is_beyond: Value) -> None:
        self._kernel, self._is_beyond = kernel, is_beyond
        self.reads, self.shuffles_pairs = kernel.reads, kernel.shuffles_pairs

    def reduction_width(self, extent: Size) -> int | None:
        return self._kernel.reduction_width(extent)

    def check(self, holds: Value, fault: Fault) -> None:
        self._kernel.check(holds | self._is_beyond, fault)


def _clamped(kernel: GpuKernelBuilder, index: Value, count: Size, side: int, width: int) -> tuple[Value, Value | None]:
    """The nearest index that exists, and whether that is this one. None where tiles of `side` leave no edge."""
    if count % side == 0:
        return index, None
    return builder.minimum(index, kernel.size(count - width)), index.within(kernel.size(count))


def _band_bytes(matmul: BlockMatmul, tile: Tile) -> int:
    atom = matmul.atom
    return (
        matmul.slices
        * matmul.warps_down
        * atom.size
        * (tile.columns + atom.padding)
        * elements.itemsize(atom.accumulator)
    )


def _count(loops: indexing.Extents) -> Size:
    return shapes.product(loops.values())
