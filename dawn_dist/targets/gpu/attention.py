"""The schedule of attention: two block products with an online softmax between them, and no stored scores.

A block takes some of one head's queries, and goes through the keys. The scores and the weights pass through shared
memory, where a few threads take each row. Those threads keep its highest score and the sum of its weights.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial, reduce

from dawn_dist.errors import StageError
from dawn_dist.ir import builder, elements, indexing, softmax, tensors
from dawn_dist.ir.builder import Operand, Pointer, Value, select
from dawn_dist.ir.calls import BLOCK, Block
from dawn_dist.ir.evaluation import Scope
from dawn_dist.ir.nests import AttentionNest
from dawn_dist.ir.tensors import COLUMN, ROW, Attention
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.targets.gpu import tiles
from dawn_dist.targets.gpu.frame import GpuFrame, unit_for
from dawn_dist.targets.gpu.products import BlockProduct, Sum
from dawn_dist.targets.gpu.staging import Matrix, SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Tile

_WARPS = 4
_SIDE = 32
"""Keys at a time, and the least of every other size: two fragments each way, for four warps."""
_ROW_BYTES = 256
"""At most, of a query's or a value's part in shared memory. Longer ones take several steps, or several blocks."""


def emit(frame: GpuFrame, nest: AttentionNest, options: Mapping[str, str]) -> None:
    """A tile is a block's queries, its columns of the values, and the depth of one step of the scores."""
    tile = tiles.read(options["tile"]) if "tile" in options else _choose(nest.attention)
    if min(astuple(tile)) < _SIDE or tile.rows > _WARPS * frame.chip.warp:
        raise StageError(f"attention cannot have the tile {tile}: no size is below {_SIDE}, and a row needs a thread")
    emitter = _Emitter(frame, nest, tile)
    emitter.emit()
    frame.state_tile(tile, tile.smaller())
    frame.describe(f"online softmax of {emitter.height} queries over {_SIDE} keys at a time, with {emitter.unit.name}")


class _Emitter:
    def __init__(self, frame: GpuFrame, nest: AttentionNest, tile: Tile) -> None:
        self.frame, self.nest, self.attention = frame, nest, nest.attention
        attention = nest.attention
        self.unit = unit = unit_for([attention.operands[0].element], frame.chip, frame.vendor)
        *_, self.queries, self.width = attention.shape
        self.height, self.part, self.depth = tile.rows, tile.columns, tile.depth

        batch = tensors.axes(attention.shape[:-2])
        grid = [*batch.values(), ceildiv(self.queries, self.height), ceildiv(self.width, self.part)]
        *indices, down, across = frame.launch(_WARPS * frame.chip.warp, grid)
        self.batch = dict(zip(batch, indices, strict=True))
        self.top, self.left = down * self.height, across * self.part
        self.scoring = BlockProduct(frame, unit, self.height, _SIDE)
        self.weighing = BlockProduct(frame, unit, self.height, self.part)
        self.group = frame.threads // self.height
        self.row, self.member = frame.thread // self.group, frame.thread % self.group

        self.query = self._stager(0, ROW, COLUMN, self.height, self.depth)
        self.key = self._stager(1, ROW, COLUMN, _SIDE, self.depth)
        self.value = self._stager(2, COLUMN, ROW, self.part, _SIDE)
        self.weights = SharedTile(self._shared(unit.operand, self.height * _SIDE), self.height, _SIDE)
        self.stride = _SIDE + self.group
        self.scores = self._shared(unit.sum, self.height * self.stride)
        self.factors = self._shared(unit.sum, self.height)

    def emit(self) -> None:
        attention, size, barrier = self.attention, self.frame.size, self.frame.vendor.barrier
        keys = (
            builder.minimum(self.top + self.height, size(attention.keys)) if attention.causal else size(attention.keys)
        )
        fits = indexing.at_most(1, attention.depth, {}) and indexing.at_most(attention.depth, self.depth, {})
        if fits:
            self._fetch([(self.query, self.top, 0)])

        def step(first: Value, carried: list[Value]) -> list[Value]:
            if attention.blocks is None:
                return add(first, carried)
            # The same for all of a block's threads, so all of them reach the barriers or none does.
            rows = (builder.minimum(self.top + row, size(self.queries - 1)) for row in range(0, self.height, BLOCK))
            state = reduce(operator.or_, (self._block(row, first) for row in rows))
            return builder.choose(~state.equals(Block.HIDDEN), lambda: add(first, carried), carried)

        def add(first: Value, carried: list[Value]) -> list[Value]:
            highest, total, *sums = carried
            barrier()
            if fits:
                self._fetch([(self.key, first, 0), (self.value, self.left, first)])
                scores = self.scoring.accumulate(self.scoring.zeros(), self.query.like, self.key.like)
            else:
                self._fetch([(self.value, self.left, first)])
                scores = self._score_in_steps(first)
            for each in self.scoring.each(scores):
                (self.scores + self.scoring.row(each) * self.stride + each.column).store(each.value)
            barrier()
            highest, total = self._soften(first, highest, total)
            barrier()
            sums = self.weighing.accumulate(self.weighing.map(sums, self._scaled), self.weights, self.value.like)
            return [highest, total, *sums]

        start = [builder.constant(number, self.unit.sum) for number in (-math.inf, 0.0)]
        _, total, *sums = builder.fold(0, keys, _SIDE, start + self.weighing.zeros(), step)
        barrier()
        self._publish(softmax.share(attention, self.frame.combine("arith.addf", total, self.group)))
        barrier()
        self._write(sums)

    def _score_in_steps(self, first: Value) -> list[Value]:
        def step(k: Value, scores: list[Value]) -> list[Value]:
            self._fetch([(self.query, self.top, k), (self.key, first, k)])
            scores = self.scoring.accumulate(scores, self.query.like, self.key.like)
            self.frame.vendor.barrier()
            return scores

        return builder.fold(0, self.frame.size(self.attention.depth), self.depth, self.scoring.zeros(), step)

    def _fetch(self, wanted: Sequence[tuple[Stager, Value, Operand]]) -> None:
        finishers = []
        for stager, top, first in wanted:
            (depth,) = stager.matrix.depth.values()
            finishers.append(
                stager.start(stager.like, top, builder.index(first), may_end=depth % stager.like.depth != 0)
            )
        for finish in finishers:
            finish()
        if copies := self.frame.vendor.copies:
            copies.commit()
            copies.wait(0)
        self.frame.vendor.barrier()

    def _soften(self, first: Value, before: Value, total: Value) -> tuple[Value, Value]:
        """Turns this thread's part of a row into weights. `total` is that part's share of the row's sum."""
        attention, size = self.attention, self.frame.size
        query = builder.minimum(self.top + self.row, size(self.queries - 1))
        visible = builder.minimum(size(attention.keys), query + 1) if attention.causal else size(attention.keys)
        columns = [self.member + offset for offset in range(0, _SIDE, self.group)]
        scale, scores, highest = softmax.scale(attention, size(attention.depth), self.unit.sum), [], before
        places = [{ROW: query, COLUMN: builder.minimum(first + each, size(attention.keys - 1))} for each in columns]
        scopes, state = [self._scope(*attention.scores).bind(place) for place in places], self._block(query, first)
        for column, scope in zip(columns, scopes, strict=True):
            score = (self.scores + self.row * self.stride + column).load() * scale
            scores.append(softmax.modified(attention, scope, score))
        scores = builder.choose(
            state.equals(Block.MIXED), lambda: [*map(partial(softmax.masked, attention), scopes, scores)], scores
        )
        visible = select(state.equals(Block.HIDDEN), 0, visible)
        for number, column in enumerate(columns):
            scores[number] = select(first + column < visible, scores[number], -math.inf)
            highest = softmax.higher(highest, scores[number])
        highest = self.frame.combine("arith.maxnumf", highest, self.group)
        decay = softmax.applied(attention, softmax.weight(before, highest))
        self._publish(decay)
        total = total * decay
        for column, score in zip(columns, scores, strict=True):
            weight = softmax.weight(score, highest)
            self.weights.at(self.row, column).store(softmax.applied(attention, weight).to_float(self.unit.operand))
            total += weight
        return highest, total

    def _block(self, query: Value, key: Value) -> Value:
        return softmax.block(self.attention, self._scope(*self.attention.grid), query, key)

    def _publish(self, factor: Value) -> None:
        """For the threads that hold this row's sums."""
        with builder.when(self.member.equals(0)):
            (self.factors + self.row).store(factor)

    def _scaled(self, each: Sum) -> Value:
        return each.value * (self.factors + self.weighing.row(each)).load()

    def _write(self, sums: Sequence[Value]) -> None:
        scope, size = self._scope(self.queries, self.width), self.frame.size
        for each in self.weighing.each(sums):
            row, column = self.top + self.weighing.row(each), self.left + each.column
            with builder.when(row.within(size(self.queries)) & column.within(size(self.width))):
                value = self._scaled(each).to_float(self.attention.element)
                scope.bind({ROW: row, COLUMN: column}).store(self.frame.writes[0], self.nest.address, value)

    def _stager(self, operand: int, across: str, along: str, rows: int, depth: int) -> Stager:
        scope = self._scope(*self.attention.matrices[operand])
        matrix = Matrix(
            self.attention.operands[operand], {across: scope.extents[across]}, {along: scope.extents[along]}
        )
        return Stager(self.frame, scope, matrix, SharedTile(self._shared(self.unit.operand, rows * depth), rows, depth))

    def _shared(self, element: str, count: int) -> Pointer:
        return self.frame.share(count * elements.itemsize(element)).view(element)

    def _scope(self, rows: Size, columns: Size) -> Scope:
        return self.frame.scope(self.attention.extents(rows, columns)).bind(self.batch)


def _choose(attention: Attention) -> Tile:
    *_, queries, width = attention.shape
    itemsize = elements.itemsize(attention.operands[0].element)
    columns, depth = _ROW_BYTES // itemsize, _ROW_BYTES // max(itemsize, 4)
    return Tile(
        _fitted(queries, 64 if itemsize == 2 else _SIDE), _fitted(width, columns), _fitted(attention.depth, depth)
    )


def _fitted(extent: Size, most: int) -> int:
    """The power of two that covers it, within limits."""
    return max(_SIDE, min(most, 1 << (indexing.estimate(extent) - 1).bit_length()))
