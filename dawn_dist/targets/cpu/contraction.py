"""The GEMM schedule, for matmuls and convolutions whose right operand is packed in panels.

A tile is a block of rows and a strip of columns, one or a few register tiles wide. It goes through K in slices of `kc`,
whose share of the panels stays in the second-level cache while the next is prefetched. A slice is summed in short
parts, which keeps rounding errors small. After the last slice comes the epilogue.

Nothing is masked before the epilogue. Register tiles of two heights cover the rows exactly, or else the one at the edge
repeats the last row, as it does the last panel. Where the rows are dynamic, each call cuts them into blocks as a static
kernel would, and the last few get a lower register tile.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from dawn_dist.ir.graph import elements
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.targets.cpu.blocks import Blocking
from dawn_dist.targets.cpu.chips import CACHE_LINE
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder
from dawn_dist.targets.cpu.microkernel import UNROLL, RegisterTile
from dawn_dist.targets.cpu.operands import Operands

_SHARED_CACHE_BYTES = 4 << 20
"""What a matmul can count on in the last-level cache."""


def emit(kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
    _Emitter(kernel, nest, blocking).emit()
    tile = blocking.tile
    lower = f" and {replace(tile, rows=tile.rows - 1)}" if blocking.lower else ""
    about = "" if isinstance(blocking.blocks, int) else "up to "
    abreast = f", {blocking.abreast} abreast" if blocking.abreast > 1 else ""
    kernel.describe(f"{tile}{lower} register tiles, {about}{blocking.block} to a block{abreast}")


@dataclass(frozen=True)
class _Ahead:
    """The next slice's panels, as the block's `number`th register tile sees them."""

    panels: Sequence[Pointer]
    pace: Value | None
    number: Value

    def fetch(self, steps_done: Value) -> None:
        if self.pace is not None:
            for panel in self.panels:
                (panel + steps_done * self.pace).prefetch()


class _Emitter:
    def __init__(self, kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
        self.kernel, self.nest, self.blocking = kernel, nest, blocking
        self.tile, self.matmul = blocking.tile, blocking.contraction
        self.height, self.width = self.matmul.rows, nest.loops[blocking.column]
        self.length = shapes.product(blocking.windows.values()) if blocking.windows else nest.extents[blocking.run]
        self.splits_k = not indexing.at_most(self.length, blocking.kc, {})
        self.columns = blocking.abreast * self.tile.columns
        self.area = self.tile.rows * self.columns
        waiting = blocking.block if self.splits_k else 1
        self.accumulators = kernel.allocate(self.tile.element, (1 + waiting) * self.area)
        """One row of register tiles that is ready for the epilogue, and after it those that wait for the next slice."""
        self.operands = Operands(kernel, nest, blocking)

    def emit(self) -> None:
        blocking, tile, size = self.blocking, self.tile, self.kernel.size
        strips = ceildiv(self.width, self.columns)
        *batch, number = self.kernel.split([*blocking.batch.values(), blocking.blocks * strips])
        blocks = size(blocking.blocks)
        block, strip, next_strip = self._place(number, blocks, size(strips))
        scope = self.operands.scope(batch)
        row_tiles = size(ceildiv(self.height, tile.rows))
        top, bottom = (end * row_tiles // blocks for end in (block, block + 1))
        pace = self._pace(bottom - top)

        with builder.loop(0, size(self.length), blocking.kc) as start:
            stop = builder.minimum(start + blocking.kc, size(self.length))
            is_last = stop.equals(size(self.length))
            # A thread takes adjacent tiles, so after the last slice comes the first of the next tile.
            upcoming, position = builder.select(is_last, next_strip, strip), builder.select(is_last, 0, stop)
            with builder.loop(top, bottom) as row_tile:
                row, end = self._first_row(row_tile), builder.minimum(self._first_row(row_tile + 1), size(self.height))
                saved = (row_tile - top + 1) * self.area if self.splits_k else builder.constant(self.area)
                with modules.location_of(self.matmul.sum.origins), self._across(strip) as offset:
                    panels = self._panels(scope, upcoming * blocking.abreast + offset, position)
                    ahead = _Ahead(panels, pace, row_tile - top)
                    group, corner = strip * blocking.abreast + offset, self.accumulators + offset * tile.columns
                    for fitting in self._tiles_for(end - row):
                        self._multiply(scope, fitting, corner, saved, row, group, (start, stop), ahead)
                with builder.when(is_last):
                    self._epilogue(scope, row, end, strip * self.columns)

    def _place(self, number: Value, blocks: Value, strips: Value) -> list[Value]:
        """A tile's block, its strip of columns, and the next tile's strip. The longer side is outermost, so that
        threads share the smaller operand. So are rows that no cache could keep from one strip to the next.
        """
        by_rows = number // strips, number % strips, (number + 1) % strips
        by_columns = number % blocks, number // blocks, (number + 1) // blocks
        size = self.kernel.size
        left_bytes = self.height * self.matmul.depth * elements.itemsize(self.matmul.left.element)
        rows_first = (size(self.height) > size(self.width)) | (size(left_bytes) > _SHARED_CACHE_BYTES)
        return [builder.select(rows_first, *pair) for pair in zip(by_rows, by_columns, strict=True)]

    def _across(self, strip: Value) -> AbstractContextManager[Value]:
        """Steps through the register tiles that are side by side in a strip. The last strip may have fewer."""
        abreast = self.blocking.abreast
        if abreast == 1:
            return nullcontext(builder.constant(0))
        groups = self.kernel.size(ceildiv(self.width, self.tile.columns))
        return builder.loop(0, builder.minimum(groups - strip * abreast, abreast))

    def _first_row(self, row_tile: Value) -> Value:
        """The lower register tiles come first."""
        return row_tile * self.tile.rows - builder.minimum(row_tile, self.blocking.lower)

    def _tiles_for(self, rows: Value) -> Iterator[RegisterTile]:
        """Each is given in the branch where it is the lowest that covers the rows. A decoder's step has one row."""
        if not isinstance(self.height, int):
            heights = sorted({1, ceildiv(self.tile.rows, 2), self.tile.rows})
        elif self.blocking.lower:
            heights = [self.tile.rows - 1, self.tile.rows]
        else:
            yield self.tile
            return
        for lower, height in pairwise([0, *heights]):
            with builder.when((rows > lower) & (rows <= height)):
                yield replace(self.tile, rows=height)

    def _pace(self, tiles: Value) -> Value | None:
        """Elements of the next slice's panels to fetch for each step, which spreads them over a block of `tiles`."""
        most = CACHE_LINE // elements.itemsize(self.matmul.right.element) // UNROLL
        if ceildiv(self.tile.panel, self.blocking.block) > most:
            return None
        return builder.minimum((tiles + (self.tile.panel - 1)) // tiles, most)

    def _multiply(
        self,
        scope: Scope,
        tile: RegisterTile,
        corner: Pointer,
        saved: Value,
        row: Value,
        group: Value,
        span: tuple[Value, Value],
        ahead: _Ahead,
    ) -> None:
        """Adds one slice of K to the register tile that starts at `row`. Its total waits at `saved` past `corner`,
        and is left at `corner` when it is complete.
        """
        blocking, size, number = self.blocking, self.kernel.size, ahead.number
        run = self.nest.extents[blocking.run]
        rows = [row + offset for offset in range(tile.rows)]
        if self.height % tile.rows != 0 and not self.blocking.lower:
            rows = [builder.minimum(each, size(self.height - 1)) for each in rows]
        places = [scope.unravel(self.matmul.m, each) for each in rows]

        def add_run(
            window: Operand, current: Sequence[Value], part: tuple[Operand, Operand], done: Value
        ) -> list[Value]:
            inside = scope.bind({**scope.unravel(blocking.windows, window), blocking.run: builder.constant(0)})
            left = [self.operands.left(inside.bind(place)) for place in places]
            streams = self.operands.streams(left, self._panels(scope, group, window))
            return tile.accumulate(
                current, *streams, part, whole_trips=run % UNROLL == 0, each_trip=lambda k: ahead.fetch(done + k)
            )

        start, stop = span

        def add_window(window: Value, current: list[Value]) -> list[Value]:
            return add_run(window, current, (0, size(run)), (number * blocking.kc + window - start) * size(run))

        with builder.loop(start, stop, blocking.part) as first:
            last = builder.minimum(first + blocking.part, stop)
            if blocking.windows:
                acc = builder.fold(first, last, 1, tile.zeros(), add_window)
            else:
                acc = add_run(0, tile.zeros(), (first, last), number * blocking.kc - start)
            acc = builder.choose(first > 0, partial(tile.plus, acc, corner + saved, self.columns), acc)
            # Given one address for every part, LLVM would carry the total through the loop, and spill it.
            tile.store(acc, corner + builder.select(last.equals(size(self.length)), 0, saved), self.columns)

    def _panels(self, scope: Scope, group: Value, position: Operand) -> list[Pointer]:
        """Where a group's panels are at a position in K: a window, or if there is none a step of the run."""
        blocking = self.blocking
        first = {blocking.run: builder.constant(0) if blocking.windows else builder.index(position)}
        scope = scope.bind({**scope.unravel(blocking.windows, position), **first})
        return self.operands.panels(scope, group, self.tile.columns)

    def _epilogue(self, scope: Scope, top: Value, bottom: Value, first: Value) -> None:
        with builder.loop(top, bottom) as row:
            in_row = scope.bind(scope.unravel(self.matmul.m, row))
            self.operands.finish(in_row, self.accumulators + (row - top) * self.columns, first, self.columns)
