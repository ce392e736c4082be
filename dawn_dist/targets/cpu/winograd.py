"""The schedule of a 3x3 convolution with a stride of 1: Winograd's F(2x2, 3x3).

A Winograd tile of 2x2 outputs reads a patch of 4x4 inputs. With the patch and the weights each transformed into 16
points, it takes 16 multiplications for a pair of channels, and not 36. Over all channels and Winograd tiles, each point
is a matmul. The transforms only add, subtract and halve, so the sums are about as exact as direct ones.

A thread takes a block of Winograd tiles and a strip of columns. It transforms the weights itself, `kc` channels at a
time, so they take no more memory or bandwidth than in any other GEMM.

The transforms add an input in and subtract it out again, even where its weight is zero. That fails for an infinity, and
for a value far larger than its neighbours. So a Winograd tile whose outputs are far smaller than its points, or not
finite, is summed again, directly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from dawn_dist.ir.graph import elements
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope, decode
from dawn_dist.ir.passes import float32_maths
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.cpu.blocks import Blocking
from dawn_dist.targets.cpu.chips import CACHE_LINE
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder
from dawn_dist.targets.cpu.microkernel import UNROLL, Stream
from dawn_dist.targets.cpu.operands import Operands
from dawn_dist.targets.cpu.winograd_tiles import OUTPUTS, WINDOW, WinogradTiles

_PATCH = OUTPUTS + WINDOW - 1
_POINTS, _TAPS = _PATCH**2, WINDOW**2
_TOO_FEW_WINOGRAD_TILES = 3
"""A dynamic image may be so small that direct sums are quicker than transforming the weights."""
_LOST, _WORN = 2.0**-18, 2.0**-10
"""An output this small beside its points has lost most, or many, of its digits. Ordinary data has a worn output in
about one column of 60, and a lost one in one of 15,000."""
_MOST_WORN = 1 / 4
"""The share of a Winograd tile's columns."""


def emit(kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking, winograd: WinogradTiles) -> None:
    _Emitter(kernel, nest, blocking, winograd).emit()
    kernel.describe(f"Winograd's F(2x2, 3x3), in {winograd.tile} register tiles")


def _input_transform(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _filter_transform(g: Sequence[Value]) -> list[Value]:
    """The middle two are twice the algorithm's. The output transform halves their sums, which are far fewer."""
    ends = g[0] + g[2]
    return [g[0], ends + g[1], ends - g[1], g[2]]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    return [builder.multiply_add(m[1] + m[2], 0.5, m[0]), builder.multiply_add(m[1] - m[2], 0.5, -m[3])]


def _both_ways(transform: Callable[[Sequence[Value]], list[Value]], values: Sequence[Value], side: int) -> list[Value]:
    """Down the columns of a row-major square, and then along its rows."""
    columns = [transform(values[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


@dataclass(frozen=True)
class _Points:
    """A matrix for each point, in scratch memory."""

    start: Pointer
    stride: int

    @staticmethod
    def allocate(kernel: CpuKernelBuilder, element: str, count: int) -> "_Points":
        # A stride of a power of two would put all the points in one set of the cache.
        stride = count + CACHE_LINE // elements.itemsize(element)
        return _Points(kernel.allocate(element, _POINTS * stride), stride)

    def at(self, point: Operand, offset: Operand) -> Pointer:
        return self.start + point * self.stride + offset

    def store(self, offset: Operand, values: Sequence[Value]) -> None:
        for point, value in enumerate(values):
            self.at(point, offset).store(value)


class _Emitter:
    def __init__(self, kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking, winograd: WinogradTiles) -> None:
        self.kernel, self.nest, self.blocking, self.winograd = kernel, nest, blocking, winograd
        self.operands, self.tile = Operands(kernel, nest, blocking), winograd.tile
        self.count = shapes.product(winograd.grid.values())
        self.columns = winograd.abreast * self.tile.columns
        rows, element = winograd.block * self.tile.rows, self.tile.element
        self.patches = _Points.allocate(kernel, element, rows * winograd.kc)
        self.weights = _Points.allocate(kernel, element, winograd.kc * self.tile.columns)
        self.accumulators = _Points.allocate(kernel, element, rows * self.columns)
        self.outputs = kernel.allocate(element, OUTPUTS**2 * self.columns)

    def emit(self) -> None:
        winograd, tile, size = self.winograd, self.tile, self.kernel.size
        groups = ceildiv(self.operands.width, tile.columns)
        strips = ceildiv(groups, winograd.abreast)
        *batch, strip, block = self.kernel.split([*self.blocking.batch.values(), strips, winograd.blocks])
        scope, origins = self.operands.scope(batch), self.blocking.contraction.sum.origins
        row_tiles = size(ceildiv(self.count, tile.rows))
        top, bottom = (end * row_tiles // size(winograd.blocks) * tile.rows for end in (block, block + 1))
        first = strip * winograd.abreast
        across = builder.minimum(size(groups) - first, winograd.abreast)
        transforms = size(self.count) > _TOO_FEW_WINOGRAD_TILES
        depth = builder.select(transforms, winograd.channels, 0)

        with modules.location_of(origins), builder.loop(0, depth, winograd.kc) as channel:
            with builder.loop(top, bottom) as number:
                self._transform_patch(self._corner(scope, number), channel, number - top)
            with builder.loop(0, across) as group:
                self._transform_weights(scope, first + group, channel)
                upcoming = first + (group + 1) % across, channel + (group + 1) // across * winograd.kc
                self._multiply(scope, bottom - top, group, channel > 0, upcoming)
        with builder.loop(top, builder.minimum(bottom, size(self.count))) as number:
            corner = self._corner(scope, number)
            with modules.location_of(origins):
                (is_done,) = builder.choose(
                    transforms, lambda: [self._transform_outputs(number - top, across * tile.columns)], [transforms]
                )
                with builder.when(~is_done), builder.loop(0, across) as group:
                    self._sum_directly(corner, first, group)
            self._finish(corner, strip * self.columns)

    def _corner(self, scope: Scope, number: Value) -> Scope:
        """At a Winograd tile's first output. A register tile at the edge repeats the last of them."""
        place = scope.unravel(self.winograd.grid, builder.minimum(number, scope.size(self.count - 1)))
        return scope.bind(place | {loop: place[loop] * OUTPUTS for loop in self.winograd.slides})

    def _moved(self, corner: Scope, steps: Sequence[int]) -> Scope:
        """To another output of the Winograd tile, or as near to it as the image goes."""
        loops = [loop for loop, step in zip(self.winograd.slides, steps, strict=True) if step]
        last = {loop: corner.size(self.nest.loops[loop] - 1) for loop in loops}
        return corner.bind({loop: builder.minimum(corner.indices[loop] + 1, last[loop]) for loop in loops})

    def _at_term(self, scope: Scope, tap: Operand, channel: Operand) -> Scope:
        tap, in_a_run = builder.index(tap), _TAPS // WINDOW ** len(self.blocking.windows)
        position = tap % in_a_run * self.winograd.channels + channel
        return scope.bind(scope.unravel(self.blocking.windows, tap // in_a_run) | {self.blocking.run: position})

    def _transform_patch(self, corner: Scope, channel: Value, row: Value) -> None:
        """The patch's last row and column are those of the next output's window."""
        runs = []
        for place in product(range(_PATCH), repeat=2):
            down, along = (min(index, WINDOW - 1) for index in place)
            scope = self._moved(corner, [index // WINDOW for index in place])
            runs.append(self.operands.left(self._at_term(scope, down * WINDOW + along, channel)))
        with builder.loop(0, self.winograd.kc, self.tile.lanes) as k:
            patch = [decode(self.blocking.contraction.left, (run + k).load(self.tile.lanes)) for run in runs]
            self.patches.store(row * self.winograd.kc + k, _both_ways(_input_transform, patch, _PATCH))

    def _transform_weights(self, scope: Scope, group: Value, channel: Value) -> None:
        columns, width, lanes = self.tile.columns, self.tile.panel, self.tile.lanes
        with builder.loop(0, columns // width) as panel, builder.loop(0, self.winograd.kc) as k:
            number = builder.minimum(group * (columns // width) + panel, scope.size(self.operands.panel_count - 1))
            taps = [self._panels(scope, number, tap, channel + k, width)[0] for tap in range(_TAPS)]
            with builder.loop(0, width, lanes) as lane:
                window = [decode(self.blocking.contraction.right, (tap + lane).load(lanes)) for tap in taps]
                self.weights.store(k * columns + panel * width + lane, _both_ways(_filter_transform, window, WINDOW))

    def _multiply(self, scope: Scope, rows: Value, group: Value, adds: Value, upcoming: tuple[Value, Value]) -> None:
        """Each point's matmul. Meanwhile the `upcoming` group's and channels' weights are fetched, tap by tap."""
        tile, kc = self.tile, self.winograd.kc
        row_tiles = rows // tile.rows
        to_a_tap = row_tiles * _POINTS // _TAPS
        pace = builder.minimum((to_a_tap + (tile.panel - 1)) // to_a_tap, tile.panel // UNROLL)
        with builder.loop(0, _POINTS) as point, builder.loop(0, row_tiles) as row_tile:
            row, done = row_tile * tile.rows, point * row_tiles + row_tile
            tap = builder.minimum(done // to_a_tap, _TAPS - 1)
            ahead = self._panels(scope, upcoming[0], tap, upcoming[1], tile.columns)

            def fetch(k: Value) -> None:
                for panel in ahead:
                    (panel + (done % to_a_tap * kc + k) * pace).prefetch()

            left = Stream([self.patches.at(point, (row + offset) * kc) for offset in range(tile.rows)], 1)
            right = Stream([self.weights.at(point, lane) for lane in range(0, tile.columns, tile.lanes)], tile.columns)
            acc = tile.accumulate(tile.zeros(), left, right, (0, kc), whole_trips=True, each_trip=fetch)
            corner = self.accumulators.at(point, row * self.columns + group * tile.columns)
            tile.store(builder.choose(adds, lambda: tile.plus(acc, corner, self.columns), acc), corner, self.columns)

    def _transform_outputs(self, row: Value, columns: Value) -> Value:
        """Stores a Winograd tile's outputs, and says whether they can be trusted."""

        def vector(column: Value, current: list[Value]) -> list[Value]:
            points = [
                self.accumulators.at(n, row * self.columns + column).load(self.tile.lanes) for n in range(_POINTS)
            ]
            outputs = _both_ways(_output_transform, points, _PATCH)
            for number, output in enumerate(outputs):
                (self.outputs + number * self.columns + column).store(output)
            energy = reduce(lambda total, m: builder.multiply_add(m, m, total), points[1:], points[0] * points[0])
            least = reduce(float32_maths.at_most, (output * output for output in outputs))
            # Neither holds if a point is an infinity or a NaN.
            is_kept, is_fresh = (builder.multiply_add(energy, -(limit**2), least) >= 0.0 for limit in (_LOST, _WORN))
            worn = builder.select(is_fresh, current[0], current[0] + 1.0)
            return [builder.select(is_kept, worn, math.inf)]

        (worn,) = builder.fold(0, columns, self.tile.lanes, self.tile.zeros()[:1], vector)
        width = builder.minimum(columns, self.kernel.size(self.operands.width))
        return worn.reduce("add") < width.cast("index_cast", "i32").cast("sitofp", worn.element) * _MOST_WORN

    def _sum_directly(self, corner: Scope, first: Value, group: Value) -> None:
        tile = replace(self.tile, rows=OUTPUTS**2)
        places = [self._moved(corner, steps) for steps in product(range(OUTPUTS), repeat=2)]
        span = 0, self.winograd.channels

        def add_tap(tap: Value, current: list[Value]) -> list[Value]:
            left = [self.operands.left(self._at_term(place, tap, 0)) for place in places]
            right = self._panels(corner, first + group, tap, 0, tile.columns)
            return tile.accumulate(current, *self.operands.streams(left, right), span, whole_trips=True)

        tile.store(builder.fold(0, _TAPS, 1, tile.zeros(), add_tap), self.outputs + group * tile.columns, self.columns)

    def _finish(self, corner: Scope, first: Value) -> None:
        loops = self.winograd.slides
        down, along = (builder.minimum(corner.size(self.nest.loops[n]) - corner.indices[n], OUTPUTS) for n in loops)
        with builder.loop(0, down) as row, builder.loop(0, along) as column:
            place = {loop: corner.indices[loop] + step for loop, step in zip(loops, (row, column), strict=True)}
            acc = self.outputs + (row * OUTPUTS + column) * self.columns
            self.operands.finish(corner.bind(place), acc, first, self.columns)

    def _panels(self, scope: Scope, group: Value, tap: Operand, channel: Operand, columns: int) -> list[Pointer]:
        return self.operands.panels(self._at_term(scope, tap, channel), group, columns)
