"""Attention for queries side by side in vectors.

With a query in each lane, both matmuls take single elements of keys and values, from wherever those lie, and the
softmax never combines lanes. Only the queries and the results are transposed, once for each tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import Load
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Memory
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.ir.mlir.calls import BLOCK
from dawn_dist.ir.mlir.evaluation import Lanes, Scope
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.common.online_softmax import KEY, QUERY, VALUE
from dawn_dist.targets.cpu.attention.head import CpuHead, Keys, rounded_up
from dawn_dist.targets.cpu.chips import CACHE_LINE
from dawn_dist.targets.cpu.microkernel import UNROLL, RegisterTile, Stream

_ROWS = 6
"""Of a register tile. Its accumulators then take three quarters of the registers."""


def strip_width(head: CpuHead) -> int:
    """As many queries as the registers take, or the power of two that covers them all."""
    most = head.lanes * (head.kernel.chip.registers // (_ROWS + 2))
    return max(head.lanes, min(most, 1 << (indexing.estimate(head.queries) - 1).bit_length()))


@dataclass(frozen=True)
class _Matrix:
    corner: Pointer
    down: Operand
    across: Operand


class Strips:
    """In scratch memory a strip is the innermost axis, and each strip has an area of its own."""

    def __init__(self, head: CpuHead, top: Value, bottom: Value) -> None:
        self.head, self.attention, self.top, self.bottom = head, head.attention, top, bottom
        self.width = width = strip_width(head)
        self.tile = RegisterTile(head.kernel.chip.dot(head.element), _ROWS, width // head.lanes)
        self.is_ragged = head.queries % width != 0
        self.depth = rounded_up(self.attention.depth, head.lanes)
        self.columns = rounded_up(head.width + _ROWS, head.lanes)
        self.queries, self.accumulators = head.allocate(BLOCK * self.depth), head.allocate(BLOCK * self.columns)
        self.highest, self.totals = head.allocate(BLOCK), head.allocate(BLOCK)
        self.scores = head.allocate((BLOCK + _ROWS) * width)
        loads = (load for root in self.attention.adjustments for load in expressions.loads(root))
        self.turned = {
            load: head.kernel.allocate(_held_as(load), BLOCK * width) for load in filter(_runs_across, loads)
        }
        """Masks that lie in memory query by query, and the room for a block of each, transposed."""

    def __str__(self) -> str:
        return f"{self.tile} register tiles"

    def start(self) -> None:
        head, size = self.head, self.head.kernel.size
        with self._each() as strip:
            packed, scale = self._area(self.queries, strip, self.depth), head.scale()
            self._transpose(head.matrix(QUERY), strip, packed, lambda scope, row: head.read(QUERY, scope, row) * scale)
            head.fill(self._area(self.accumulators, strip, self.columns), size(self.columns * self.width), 0.0)
            head.fill(self._area(self.totals, strip), self.width, 0.0)
            head.fill(self._area(self.highest, strip), self.width, -math.inf)

    def add(self, keys: Keys) -> None:
        with builder.when(self.top < self.bottom):
            key, value = (self._block(operand, keys) for operand in (KEY, VALUE))
            with self._each() as strip:
                self._score(strip, keys, key, value)
                self._weigh(strip, keys, key, value, self._online_softmax(strip, keys))

    def finish(self) -> None:
        head, lanes = self.head, self.head.lanes
        with self._each() as strip, builder.loop(0, builder.minimum(self.bottom - strip, self.width), lanes) as lane:
            share = self.head.share((self._area(self.totals, strip) + lane).load(lanes))
            acc = self._area(self.accumulators, strip, self.columns) + lane

            def square(scope: Scope, _: object) -> None:
                places = (acc + (scope.indices[COLUMN] + column) * self.width for column in range(lanes))
                rows = builder.transpose([place.load(lanes) * share for place in places])
                # Lanes past the last query go to its place, before it does.
                for number in reversed(range(lanes)):
                    head.write(scope, self._query(strip + lane + number), rows[number])

            head.scope(head.queries, head.width).sweep(COLUMN, lanes, square)

    def _score(self, strip: Value, keys: Keys, key: _Matrix, value: _Matrix) -> None:
        tile, depth, size = self.tile, self.attention.depth, self.head.kernel.size
        right = self._vectors(self._area(self.queries, strip, self.depth))
        with builder.loop(0, keys.count, tile.rows) as first:
            rows = [builder.minimum(first + row, keys.count - 1) for row in range(tile.rows)]
            self._prefetch(value, rows, self.head.width)
            left, span = Stream([key.corner + row * key.down for row in rows], key.across), (0, size(depth))
            scores = tile.accumulate(tile.zeros(), left, right, span, whole_trips=depth % UNROLL == 0)
            tile.store(scores, self.scores + first * self.width, self.width)

    def _online_softmax(self, strip: Value, keys: Keys) -> Value:
        """Turns the scores into weights. Gives the factor for what each query has gathered before."""
        attention, width = self.attention, self.width
        place = self._area(self.highest, strip)
        before = place.load(width)
        if attention.masks or attention.causal:
            with builder.when(keys.is_masked):
                place.store(self._adjust(strip, keys, before, is_masked=True))
            with builder.when(~keys.is_masked):
                place.store(self._adjust(strip, keys, before, is_masked=False))
        else:
            place.store(self._adjust(strip, keys, before, is_masked=False))
        highest = place.load(width)
        decay = self.head.applied(online_softmax.weight(before, highest))

        def weigh(key: Value, current: list[Value]) -> list[Value]:
            weight = online_softmax.weight((self.scores + key * width).load(width), highest)
            (self.scores + key * width).store(self.head.applied(weight))
            return [current[0] + weight]

        total = self._area(self.totals, strip)
        total.store(
            builder.multiply_add(total.load(width), decay, builder.fold(0, keys.count, 1, [decay.filled(0)], weigh)[0])
        )
        return decay

    def _adjust(self, strip: Value, keys: Keys, before: Value, *, is_masked: bool) -> Value:
        """Applies the modifier and the masks, and gives each query's highest score."""
        head, attention, width = self.head, self.attention, self.width
        roots = attention.adjustments[: None if is_masked else attention.modifier is not None]
        turned = {load: self.turned[load] for root in roots for load in expressions.loads(root) if load in self.turned}
        for load, room in turned.items():
            self._turn(load, room, strip, keys)
        present = builder.first_lanes(self.bottom - strip, width) if self.is_ragged else None

        def adjust(key: Value, current: list[Value]) -> list[Value]:
            scope = head.scope(*attention.scores).bind(
                {ROW: strip, COLUMN: keys.first + key}, Lanes(ROW, width, present)
            )
            for load, room in turned.items():
                held = (room + key * width).load(width)
                scope.known[load] = ~held.equals(0) if load.element == "i1" else held.to_float(load.element)
            score = self.head.modified(scope, (self.scores + key * width).load(width))
            score = head.masked(scope, score) if is_masked else score
            if roots or is_masked:
                (self.scores + key * width).store(score)
            return [online_softmax.higher(current[0], score)]

        return builder.fold(0, keys.count, 1, [before], adjust)[0]

    def _turn(self, load: Load, room: Pointer, strip: Value, keys: Keys) -> None:
        def read(scope: Scope, row: Value) -> Value:
            value = scope.bind({ROW: row}).value(load)
            return value.cast("extui", room.element) if load.element == "i1" else value.to_float(room.element)

        # Under the causal flag a block may end early, and a sweep may not.
        span = keys.first, builder.minimum(keys.first + BLOCK, self.head.kernel.size(self.attention.keys))
        self._transpose(self.head.scope(*self.attention.scores), strip, room + -keys.first * self.width, read, span)

    def _weigh(self, strip: Value, keys: Keys, key: _Matrix, value: _Matrix, decay: Value) -> None:
        tile, lanes, columns = self.tile, self.head.lanes, self.head.kernel.size(self.head.width)
        factors = [builder.shuffle(decay, decay, [*range(n, n + lanes)]) for n in range(0, self.width, lanes)]
        with builder.loop(0, columns, tile.rows) as first:
            self._prefetch(key, [first + row + BLOCK for row in range(tile.rows)], self.attention.depth)
            corner = self._area(self.accumulators, strip, self.columns) + first * self.width
            left = [value.corner + builder.minimum(first + n, columns - 1) * value.across for n in range(tile.rows)]
            streams = Stream(left, value.down), self._vectors(self.scores)
            is_whole = self.attention.keys % UNROLL == 0 and not self.attention.causal
            added = tile.accumulate(tile.zeros(), *streams, (0, keys.count), whole_trips=is_whole)
            terms = zip(tile.load(corner, self.width), factors * tile.rows, added, strict=True)
            tile.store([builder.multiply_add(*each) for each in terms], corner, self.width)

    def _block(self, operand: int, keys: Keys) -> _Matrix:
        """Of keys or values. Halves are converted in vectors beforehand, and the others are read where they are."""
        head, load = self.head, self.attention.operands[operand]
        scope, address = head.matrix(operand), tensors.address(load)
        if load.element == head.element:
            start = scope.bind({ROW: keys.first, COLUMN: builder.constant(0)}).size(address)
            down, across = (scope.size(indexing.stride(address, loop) or 0) for loop in (ROW, COLUMN))
            return _Matrix(head.kernel.reads[tensors.memory_of(load.tensor).buffer] + start, down, across)
        stride = rounded_up(scope.extents[COLUMN], head.lanes)
        copy = _Matrix(head.allocate(BLOCK * stride), scope.size(stride), 1)
        with builder.loop(0, keys.count) as row:

            def convert(inside: Scope, _: object) -> None:
                place = copy.corner + row * copy.down + inside.indices[COLUMN]
                place.store(head.read(operand, inside, keys.first + row))

            scope.sweep(COLUMN, head.lanes, convert)
        return copy

    def _prefetch(self, matrix: _Matrix, rows: Sequence[Value], length: Size) -> None:
        """Each matmul prefetches what the other reads next."""
        line = CACHE_LINE // elements.itemsize(self.head.element)
        with builder.loop(0, self.head.kernel.size(length), line) as column:
            for row in rows:
                (matrix.corner + row * matrix.down + column * matrix.across).prefetch()

    def _transpose(
        self,
        scope: Scope,
        strip: Value,
        target: Pointer,
        read: Callable[[Scope, Value], Value],
        span: tuple[Value, Value] | None = None,
    ) -> None:
        """Stores the strip's rows of a matrix column by column."""
        lanes = self.head.lanes
        with builder.loop(0, self.width, lanes) as lane:

            def square(inside: Scope, _: object) -> None:
                rows = [read(inside, self._query(strip + lane + number)) for number in range(lanes)]
                for number, column in enumerate(builder.transpose(rows)):
                    (target + (inside.indices[COLUMN] + number) * self.width + lane).store(column)

            scope.sweep(COLUMN, lanes, square, span=span)

    @contextmanager
    def _each(self) -> Iterator[Value]:
        """The first query of each strip."""
        with builder.loop(self.top, self.bottom, self.width) as strip:
            yield strip

    def _area(self, start: Pointer, strip: Value, each: Size = 1) -> Pointer:
        return start + (strip - self.top) * self.head.kernel.size(each)

    def _vectors(self, start: Pointer) -> Stream:
        return Stream([start + lane for lane in range(0, self.width, self.head.lanes)], self.width)

    def _query(self, row: Value) -> Value:
        """A strip at the edge repeats the last query."""
        return builder.minimum(row, self.bottom - 1) if self.is_ragged else row


def _runs_across(load: Load) -> bool:
    """Whether a vector of queries would have to gather it, and one of keys would not."""
    if load.operands or not isinstance(load.tensor, Memory):
        return False
    address = tensors.address(load)
    return indexing.stride(address, COLUMN) == 1 and indexing.stride(address, ROW) not in (0, 1)


def _held_as(load: Load) -> str:
    return "i8" if load.element == "i1" else "f32" if load.element in elements.HALVES else load.element
