"""The schedule of matrix products and convolutions whose right operand is packed in panels.

A tile is a block of rows and a strip of columns, one or a few register tiles wide. It goes through the sum in chunks
whose part of the panels stays in the second-level cache, while the next chunk is fetched. After the last chunk comes
the epilogue.

Nothing is masked before the epilogue: a register tile at an edge repeats the last row, or the last panel. Where the
rows are dynamic, each call cuts them into blocks as a static kernel would, and the last few get a lower register tile.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from dawn_dist.errors import StageError
from dawn_dist.ir import builder, elements, indexing, modules, tensors
from dawn_dist.ir.builder import Operand, Pointer, Value
from dawn_dist.ir.evaluation import Scope, emit_number
from dawn_dist.ir.indexing import estimate
from dawn_dist.ir.nests import Contraction, Nest
from dawn_dist.ir.tensors import Padded
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv, symbol
from dawn_dist.targets.cpu import registers
from dawn_dist.targets.cpu.chips import CACHE_LINE, Chip
from dawn_dist.targets.cpu.frame import CpuFrame
from dawn_dist.targets.cpu.registers import UNROLL, RegisterTile

PANEL = 16
"""Columns in a panel: a cache line of floats, and a whole number of vectors on every chip."""

_PANEL_LOOP = "%panel"
_MOST_BLOCK_ROWS = 256
_FEWEST_BLOCK_TILES = 4
"""With fewer register tiles to a block, fetching a chunk takes longer than using it."""
_ENOUGH_TILES = 24
"""So that threads finish close together."""
_MOST_STRIP_COLUMNS = 64
"""A narrow register tile alone would read the left operand faster than the outer caches give it."""
_SHARED_CACHE_BYTES = 4 << 20
"""What a product can count on in the last-level cache."""
_MOST_SUMS = 2048
"""In a tile that the user chose: four times what any chip's registers hold."""


@dataclass(frozen=True)
class Blocking:
    """The role of each loop, and the size of each block."""

    product: Contraction
    batch: dict[str, Size]
    rows: dict[str, Size]
    """Stepped as one loop, so a register tile may span the end of an image's line."""
    column: str
    windows: dict[str, Size]
    """The outer loops of the sum, stepped as one. Padding is checked once for each."""
    run: str
    """The innermost loop of the sum."""
    tile: RegisterTile
    abreast: int
    """Register tiles side by side in a strip. All but the first find the left operand in the first-level cache."""
    blocks: Size
    """The rows' register tiles are dealt evenly to so many."""
    block: int
    """The most register tiles in a block."""
    chunk: int
    """Windows in a chunk, or steps of the run if the sum has no other loop."""


def plan(nest: Nest, chip: Chip, chosen: str | None = None) -> Blocking | None:
    """None if the kernel has another form than this schedule needs. `chosen` is the user's ROWSxCOLUMNSxDEPTH."""
    product = nest.contraction
    if product is None or product.sum.element not in ("f32", "f64") or isinstance(product.right.tensor, Padded):
        return None
    left, right = product.left, product.right
    column = next((loop for loop in product.columns if _is_packed(product, loop, nest.extents)), None)
    *outer, run = product.sum.loops
    steps = [indexing.strides(tensors.address(side), [run], nest.extents) for side in (left, right)]
    if column is None or None in steps:
        return None
    if isinstance(left.tensor, Padded) and (steps[0] != (1,) or run in tensors.padded_loops(left)):
        return None

    rows = {loop: extent for loop, extent in nest.loops.items() if loop not in right.symbols}
    batch = {loop: extent for loop, extent in nest.loops.items() if loop not in rows and loop != column}
    windows = {loop: product.sum.loops[loop] for loop in outer}
    height, width = shapes.product(rows.values()), nest.loops[column]
    tile, depth = registers.ranked(chip, product.sum.element, height, width, unit=PANEL)[0], None
    if chosen:
        tile, depth = _parse(chosen, tile)

    row_tiles = ceildiv(height, tile.rows)
    groups = ceildiv(width, tile.columns)
    fewest = estimate(shapes.product(batch.values()) * groups * ceildiv(height, _MOST_BLOCK_ROWS))
    abreast = max(1, min(_MOST_STRIP_COLUMNS // tile.columns, fewest // _ENOUGH_TILES, estimate(groups)))
    other_tiles = estimate(shapes.product(batch.values()) * ceildiv(groups, abreast))
    blocks = shapes.minimum(ceildiv(_ENOUGH_TILES, other_tiles), row_tiles // _FEWEST_BLOCK_TILES)
    blocks = shapes.maximum(blocks, ceildiv(height, _MOST_BLOCK_ROWS))
    block = estimate(ceildiv(row_tiles, blocks)) if isinstance(height, int) else ceildiv(_MOST_BLOCK_ROWS, tile.rows)

    # Beside the chunk, the cache holds the next one and the block's rows of the left operand.
    most = depth or chip.l2_bytes // 8 // (tile.columns * elements.itemsize(right.element))
    if windows:
        chunk = _even_part(shapes.product(windows.values()), max(1, most // max(1, estimate(nest.extents[run]))))
    else:
        chunk = _even_part(ceildiv(nest.extents[run], UNROLL), most // UNROLL) * UNROLL
    return Blocking(product, batch, rows, column, windows, run, tile, abreast, blocks, block, chunk)


def _parse(text: str, like: RegisterTile) -> tuple[RegisterTile, int]:
    rows, columns, depth = map(int, text.split("x"))
    if columns % PANEL or depth % UNROLL or rows * columns > _MOST_SUMS:
        raise StageError(
            f"the tile {text} does not fit a CPU: its columns are a multiple of {PANEL}, its depth is one of {UNROLL}, "
            f"and its rows times its columns are at most {_MOST_SUMS}"
        )
    return replace(like, rows=rows, vectors=columns // like.lanes), depth


def _is_packed(product: Contraction, column: str, extents: indexing.Extents) -> bool:
    lane = "%lane"
    split = shapes.substitute(tensors.address(product.right), {column: symbol(_PANEL_LOOP) * PANEL + symbol(lane)})
    within = {**extents, lane: PANEL, _PANEL_LOOP: ceildiv(extents[column], PANEL)}
    # A full last panel is what lets a vector be read without a mask.
    is_whole = product.right.tensor.shape[-1:] == (PANEL,) and product.right.sizes[-1] in (
        symbol(column) % PANEL,
        symbol(column),
    )
    return is_whole and indexing.stride(indexing.simplify(split, within), lane) == 1


def _even_part(count: Size, most: int) -> int:
    """The size of equal parts of at most about `most`."""
    if not isinstance(count, int):
        return most
    return max(1, ceildiv(count, max(1, round(count / most))))


def emit(frame: CpuFrame, nest: Nest, blocking: Blocking) -> None:
    _Emitter(frame, nest, blocking).emit()
    about = "" if isinstance(blocking.blocks, int) else "up to "
    abreast = f", {blocking.abreast} abreast" if blocking.abreast > 1 else ""
    frame.describe(f"{blocking.tile} register tiles, {about}{blocking.block} to a block{abreast}")


@dataclass(frozen=True)
class _Ahead:
    """The next chunk's panels, as the block's `number`th register tile sees them."""

    panels: Sequence[Pointer]
    pace: Value | None
    number: Value

    def fetch(self, steps_done: Value) -> None:
        if self.pace is not None:
            for panel in self.panels:
                (panel + steps_done * self.pace).prefetch()


class _Emitter:
    def __init__(self, frame: CpuFrame, nest: Nest, blocking: Blocking) -> None:
        self.frame, self.nest, self.blocking = frame, nest, blocking
        self.tile, self.product = blocking.tile, blocking.product
        self.height = shapes.product(blocking.rows.values())
        self.width = nest.loops[blocking.column]
        self.length = shapes.product(blocking.windows.values()) if blocking.windows else nest.extents[blocking.run]
        self.is_chunked = not indexing.at_most(self.length, blocking.chunk, {})
        self.panel_address = shapes.substitute(
            tensors.address(self.product.right), {blocking.column: symbol(_PANEL_LOOP) * PANEL}
        )
        self.columns = blocking.abreast * self.tile.columns
        self.sums = frame.allocate(
            self.tile.element, (blocking.block if self.is_chunked else 1) * self.tile.rows * self.columns
        )
        self.padding = self._padding()

    def emit(self) -> None:
        blocking, tile, size = self.blocking, self.tile, self.frame.size
        strips = ceildiv(self.width, self.columns)
        *batch, number = self.frame.split([*blocking.batch.values(), blocking.blocks * strips])
        blocks = size(blocking.blocks)
        block, strip, next_strip = self._place(number, blocks, size(strips))
        extents = {**self.nest.extents, _PANEL_LOOP: ceildiv(self.width, PANEL)}
        scope = self.frame.scope(extents).bind(dict(zip(blocking.batch, batch, strict=True)))
        row_tiles = size(ceildiv(self.height, tile.rows))
        top, bottom = (end * row_tiles // blocks * tile.rows for end in (block, block + 1))
        pace = self._pace((bottom - top) // tile.rows)

        with builder.loop(0, size(self.length), blocking.chunk) as start:
            stop = builder.minimum(start + blocking.chunk, size(self.length))
            is_last = stop.equals(size(self.length))
            # A thread takes adjacent tiles, so after the last chunk comes the first of the next tile.
            upcoming, position = builder.select(is_last, next_strip, strip), builder.select(is_last, 0, stop)
            with builder.loop(top, bottom, tile.rows) as row:
                saved = self.sums + ((row - top) * self.columns if self.is_chunked else 0)
                with modules.location_of(self.product.sum.origins), self._across(strip) as offset:
                    panels = self._panels(scope, upcoming * blocking.abreast + offset, position)
                    ahead = _Ahead(panels, pace, (row - top) // tile.rows)
                    group, corner = strip * blocking.abreast + offset, saved + offset * tile.columns
                    for fitting in self._tiles_for(size(self.height) - row):
                        sums = builder.choose(start > 0, partial(fitting.load, corner, self.columns), fitting.zeros())
                        sums = self._multiply(scope, fitting, sums, row, group, (start, stop), ahead)
                        fitting.store(sums, corner, self.columns)
                with builder.when(is_last):
                    self._epilogue(scope, saved, row, strip * self.columns)

    def _place(self, number: Value, blocks: Value, strips: Value) -> list[Value]:
        """A tile's block, its strip of columns, and the next tile's strip. The longer side is outermost, so that
        threads share the smaller operand. So are rows that no cache could keep from one strip to the next.
        """
        by_rows = number // strips, number % strips, (number + 1) % strips
        by_columns = number % blocks, number // blocks, (number + 1) // blocks
        size, depth = self.frame.size, shapes.product(self.product.sum.loops.values())
        left_bytes = self.height * depth * elements.itemsize(self.product.left.element)
        rows_first = (size(self.height) > size(self.width)) | (size(left_bytes) > _SHARED_CACHE_BYTES)
        return [builder.select(rows_first, *pair) for pair in zip(by_rows, by_columns, strict=True)]

    def _across(self, strip: Value) -> AbstractContextManager[Value]:
        """Steps through the register tiles that are side by side in a strip. The last strip may have fewer."""
        abreast = self.blocking.abreast
        if abreast == 1:
            return nullcontext(builder.constant(0))
        groups = self.frame.size(ceildiv(self.width, self.tile.columns))
        return builder.loop(0, builder.minimum(groups - strip * abreast, abreast))

    def _tiles_for(self, rows_left: Value) -> Iterator[RegisterTile]:
        """Each is given in the branch where it is the lowest that covers the rows. A decoder's step has one row."""
        if isinstance(self.height, int):
            yield self.tile
            return
        heights = sorted({1, ceildiv(self.tile.rows, 2), self.tile.rows})
        rows = builder.minimum(rows_left, self.tile.rows)
        for lower, height in pairwise([0, *heights]):
            with builder.when((rows > lower) & (rows <= height)):
                yield replace(self.tile, rows=height)

    def _pace(self, tiles: Value) -> Value | None:
        """Elements of the next chunk's panels to fetch for each step, which spreads them over a block of `tiles`."""
        most = CACHE_LINE // elements.itemsize(self.product.right.element) // UNROLL
        if ceildiv(PANEL, self.blocking.block) > most:
            return None
        return builder.minimum((tiles + (PANEL - 1)) // tiles, most)

    def _multiply(
        self,
        scope: Scope,
        tile: RegisterTile,
        sums: Sequence[Value],
        row: Value,
        group: Value,
        span: tuple[Value, Value],
        ahead: _Ahead,
    ) -> list[Value]:
        """Adds one chunk to the register tile that starts at `row`."""
        blocking, size, number = self.blocking, self.frame.size, ahead.number
        run = self.nest.extents[blocking.run]
        steps = [
            indexing.stride(tensors.address(side), blocking.run) or 0
            for side in (self.product.left, self.product.right)
        ]
        rows = [row + offset for offset in range(tile.rows)]
        if self.height % tile.rows != 0:
            rows = [builder.minimum(each, size(self.height - 1)) for each in rows]
        places = [scope.unravel(blocking.rows, each) for each in rows]

        def add_run(
            window: Operand, current: Sequence[Value], part: tuple[Operand, Operand], done: Value
        ) -> list[Value]:
            inside = scope.bind({**scope.unravel(blocking.windows, window), blocking.run: builder.constant(0)})
            left = [self._row(inside.bind(place)) for place in places]
            panels = self._panels(scope, group, window)
            right = [panel + lane for panel in panels for lane in range(0, PANEL, tile.lanes)]
            return tile.accumulate(
                current,
                left,
                right,
                (size(steps[0]), size(steps[1])),
                part,
                whole_trips=run % UNROLL == 0,
                each_trip=lambda k: ahead.fetch(done + k),
            )

        start, stop = span
        if not blocking.windows:
            return add_run(0, sums, span, number * blocking.chunk - start)
        return builder.fold(
            start,
            stop,
            1,
            sums,
            lambda window, current: add_run(
                window, current, (0, size(run)), (number * blocking.chunk + window - start) * size(run)
            ),
        )

    def _panels(self, scope: Scope, group: Value, position: Operand) -> list[Pointer]:
        """Where a group's panels are at a position in the sum: a window, or if there is none a step of the run."""
        blocking, count = self.blocking, self.tile.columns // PANEL
        first = {blocking.run: builder.constant(0) if blocking.windows else builder.index(position)}
        scope = scope.bind({**scope.unravel(blocking.windows, position), **first})
        numbers = [group * count + offset for offset in range(count)]
        if (panels := ceildiv(self.width, PANEL)) % count != 0:
            numbers = [builder.minimum(number, scope.size(panels - 1)) for number in numbers]
        pointer = self.frame.reads[tensors.memory_of(self.product.right.tensor).buffer]
        return [pointer + scope.bind({_PANEL_LOOP: number}).size(self.panel_address) for number in numbers]

    def _row(self, scope: Scope) -> Pointer:
        """The start of a run of the left operand."""
        left = self.product.left
        pointer = self.frame.reads[tensors.memory_of(left.tensor).buffer] + scope.size(tensors.address(left))
        inside = builder.every(*scope.inside(left))
        return pointer if inside is None or self.padding is None else pointer.unless(~inside, self.padding)

    def _padding(self) -> Pointer | None:
        """One run of the padding's value, which stands in for every run that falls outside the tensor."""
        if not isinstance(padded := self.product.left.tensor, Padded):
            return None
        count = ceildiv(self.nest.extents[self.blocking.run], self.tile.lanes) * self.tile.lanes
        run = self.frame.allocate(padded.element, count)
        with builder.loop(0, self.frame.size(count), self.tile.lanes) as position:
            (run + position).store(emit_number(padded.fill, {}, {}).broadcast(self.tile.lanes))
        return run

    def _epilogue(self, scope: Scope, sums: Pointer, top: Value, first: Value) -> None:
        nest, tile, column = self.nest, self.tile, self.blocking.column
        span = first, builder.minimum(first + self.columns, scope.size(self.width))
        with builder.loop(top, builder.minimum(top + tile.rows, scope.size(self.height))) as row:

            def finish(inside: Scope, _: object) -> None:
                place = sums + (row - top) * self.columns + (inside.indices[column] - first)
                inside.known[self.product.sum] = place.load(tile.lanes)
                inside.store(self.frame.writes[0], nest.address, inside.value(nest.value))

            in_row = scope.bind(scope.unravel(self.blocking.rows, row))
            in_row.hoist(nest.value)
            in_row.sweep(column, tile.lanes, finish, span=span)
