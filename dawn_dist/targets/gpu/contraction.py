"""The schedule of matmuls, and of convolutions as implicit GEMMs.

A block goes through K one tile of each operand at a time. While it multiplies those, the next are on their way to
shared memory. At the end the accumulators pass through shared memory too, so that the epilogue's accesses coalesce.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.ir.mlir.evaluation import Lanes
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.targets.common.dots import MmaAtom
from dawn_dist.targets.gpu import tiles
from dawn_dist.targets.gpu.block_matmul import BlockMatmul, WarpgroupMatmul
from dawn_dist.targets.gpu.chips import WIDEST, Chip
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder, vector_width
from dawn_dist.targets.gpu.staging import Matrix, SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Arrangement, ProblemSize, Tile

_FEWEST = 8
"""With fewer rows or columns, a matmul is bound by memory, and a reduction reads that better."""
_IN_FLIGHT = 4
"""Vectors of the epilogue that a thread computes before it stores any, so that their loads overlap."""
_GROUP = 8
"""Blocks are numbered down this many rows of tiles at a time, so those that run together share their operands."""


@dataclass(frozen=True)
class Blocking:
    contraction: Contraction
    atom: MmaAtom
    tile: Tile
    arrangement: Arrangement


def plan(nest: Nest, chip: Chip, options: Mapping[str, str]) -> Blocking | None:
    """None if the kernel is no contraction, or too thin for tiles."""
    if (contraction := nest.contraction) is None:
        return None
    problem, atom = ProblemSize.of(contraction, chip), chip.atom(*contraction.elements)
    if min(problem.rows, problem.columns) < _FEWEST:
        return None
    tile = tiles.parse(options["tile"], atom, chip) if "tile" in options else tiles.choose(problem, atom, chip)
    return Blocking(contraction, atom, tile, tiles.arrange(tile, atom, chip, problem))


def emit(kernel: GpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
    tile, arranged, block = blocking.tile, blocking.arrangement, _Block(kernel, nest, blocking)
    with modules.location_of(blocking.contraction.sum.origins):
        acc = block.multiply()
    block.finish(acc)
    sliced = f" and {arranged.slices} slices" * (arranged.slices > 1)
    kernel.describe(f"{tile} tiles in {arranged.stages} stages{sliced}, with {block.matmul.atom.name}")
    kernel.state_tile(tile, tile.smaller())


class _Block:
    def __init__(self, kernel: GpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
        contraction, atom, tile, arranged = blocking.contraction, blocking.atom, blocking.tile, blocking.arrangement
        self.kernel, self.nest, self.contraction, self.tile, self.arranged = kernel, nest, contraction, tile, arranged
        down, across = ceildiv(contraction.rows, tile.rows), ceildiv(contraction.columns, tile.columns)
        group = _GROUP
        while down % group != 0:
            group //= 2
        grid = [*contraction.batch.values(), down // group, across, group]
        *batch, outer, column, inner = kernel.launch(arranged.warps * kernel.chip.warp, grid)
        self.scope = kernel.scope(nest.extents).bind(dict(zip(contraction.batch, batch, strict=True)))
        self.top, self.left = (outer * group + inner) * tile.rows, column * tile.columns
        self.matmul = matmul = (
            WarpgroupMatmul(kernel, arranged.warpgroup, tile.rows, tile.columns)
            if arranged.warpgroup
            else BlockMatmul(kernel, atom, tile.rows, tile.columns, arranged.slices)
        )
        self.stride = tile.columns + atom.fragment.padding
        row_bytes = self.stride * elements.itemsize(atom.accumulator)
        self.band_bytes = matmul.slices * matmul.warps_down * atom.fragment.size * row_bytes
        """Of one band of every warp's accumulators."""
        self.region = kernel.share(max(arranged.stages * tile.stage_bytes(atom), self.band_bytes), matmul.alignment)

    def multiply(self) -> list[Value]:
        kernel, contraction, matmul, tile = self.kernel, self.contraction, self.matmul, self.tile
        copies, stages, lag = kernel.vendor.copies, self.arranged.stages, self.arranged.lag
        ahead = stages - 1 - lag
        left = SharedTile(self.region.view(matmul.atom.operand), tile.rows, tile.depth)
        right = SharedTile(left.start + tile.rows * tile.depth, tile.columns, tile.depth)
        # Asynchronous copies bypass the L1, so repeats of the last row would all queue at one place in the L2.
        stagers = [
            Stager(kernel, self.scope, Matrix(factor, loops, contraction.k), like, zeros_below=bool(copies))
            for factor, loops, like in (
                (contraction.left, contraction.m, left),
                (contraction.right, contraction.n, right),
            )
        ]

        def stage(step: Operand) -> Value:
            return builder.index(step) % stages * ((tile.rows + tile.columns) * tile.depth)

        def fetch(step: Operand) -> Callable[[], None]:
            """Steps beyond the last read nothing."""
            first = builder.index(step) * tile.depth
            finishers = [
                stager.start(stager.like + stage(step), top, first, may_end=True)
                for stager, top in zip(stagers, (self.top, self.left), strict=True)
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
                matmul.mma.wait(lag)
                return acc
            finish = fetch(step + ahead)
            kernel.vendor.keep_order()
            acc = matmul.accumulate(acc, left + stage(step), right + stage(step))
            kernel.vendor.keep_order()
            finish()
            return acc

        with builder.loop(0, ahead) as early:
            fetch(early)()
        acc = builder.fold(0, kernel.size(ceildiv(contraction.depth, tile.depth)), 1, matmul.zeros(), body)
        if copies:
            copies.wait(0)
        return matmul.finish(acc)

    def finish(self, acc: Sequence[Value]) -> None:
        """In each round, every warp hands over as many bands of its accumulators as shared memory holds."""
        kernel, nest, contraction, matmul, tile = self.kernel, self.nest, self.contraction, self.matmul, self.tile
        size, stride, total = matmul.fragment.size, self.stride, contraction.sum
        bands = min(matmul.bands, 1 << (self.region.nbytes // self.band_bytes).bit_length() - 1)
        height, handed = bands * size, self.region.view(matmul.atom.accumulator)
        inner, extent = list(contraction.n.items())[-1]
        width = min(vector_width(extent, nest.value.element), 2 * WIDEST // elements.itemsize(handed.element))
        slice_size = matmul.warps_down * height * stride
        listed = list(matmul.each(acc))

        def apply_epilogue(turn: Value, vector: Value) -> Callable[[], None]:
            """Gives what stores the result. Beyond the matrix it stays in bounds, and stores nothing."""
            line = vector // (tile.columns // width)
            row = self.top + line // height * matmul.height + turn * height + line % height
            column = self.left + vector % (tile.columns // width) * width
            row, has_row = self._clamped(row, contraction.rows, tile.rows, 1)
            column, has_column = self._clamped(column, contraction.columns, tile.columns, width)
            indices = self.scope.unravel(contraction.m, row) | self.scope.unravel(contraction.n, column)
            exists = builder.every(has_row, has_column)
            inside = replace(self.scope, is_discarded=exists and ~exists).bind(indices, Lanes.of(inner, width))
            parts = (handed + line * stride + (column - self.left) + n * slice_size for n in range(matmul.slices))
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
                        (place + each.column + (each.band - first) * size * stride).store(each.value)
            kernel.vendor.barrier()
            vectors = matmul.warps_down * height * tile.columns // width
            together = max(1, min(_IN_FLIGHT, vectors // kernel.threads))
            with builder.loop(kernel.thread, vectors, together * kernel.threads) as vector:
                for store in [apply_epilogue(turn, vector + number * kernel.threads) for number in range(together)]:
                    store()

    def _clamped(self, index: Value, count: Size, side: int, width: int) -> tuple[Value, Value | None]:
        """The nearest index that exists, and whether that is this one. None where tiles of `side` leave no edge."""
        if count % side == 0:
            return index, None
        return builder.minimum(index, self.kernel.size(count - width)), index.within(self.kernel.size(count))
