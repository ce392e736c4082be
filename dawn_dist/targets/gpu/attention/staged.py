"""Attention for any type, vendor and depth, with the scores and the weights staged in shared memory.

A few threads take each row there, and keep its highest score and the sum of its weights.
"""

import math
from collections.abc import Sequence

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value, select
from dawn_dist.ir.mlir.calls import Block
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.common.online_softmax import KEY, QUERY, VALUE
from dawn_dist.targets.gpu.attention.block import AttentionBlock
from dawn_dist.targets.gpu.block_matmul import Accumulator, BlockMatmul
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.staging import SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Tile

WARPS = 4
SIDE = 32
"""Keys at a time, and the least of every other size: two fragments each way, for four warps."""


class StagedAttention(AttentionBlock):
    def __init__(self, kernel: GpuKernelBuilder, nest: AttentionNest, tile: Tile) -> None:
        super().__init__(kernel, nest, tile, WARPS)
        atom = self.atom
        self.scoring = BlockMatmul(kernel, atom, self.height, SIDE)
        self.weighing = BlockMatmul(kernel, atom, self.height, self.part)
        self.group = kernel.threads // self.height
        self.row, self.member = kernel.thread // self.group, kernel.thread % self.group

        self.query = self.stager(QUERY, ROW, COLUMN, self._tile(self.height, self.depth))
        self.key = self.stager(KEY, ROW, COLUMN, self._tile(SIDE, self.depth))
        self.value = self.stager(VALUE, COLUMN, ROW, self._tile(self.part, SIDE))
        self.weights = self._tile(self.height, SIDE)
        self.stride = SIDE + self.group
        self.scores = self._shared(atom.accumulator, self.height * self.stride)
        self.factors = self._shared(atom.accumulator, self.height)

    def emit(self) -> None:
        attention, barrier = self.attention, self.kernel.vendor.barrier
        keys = self.keys_seen(self.top + (self.height - 1))
        fits = indexing.at_most(1, attention.depth, {}) and indexing.at_most(attention.depth, self.depth, {})
        if fits:
            self._fetch([(self.query, self.top, 0)])

        def step(first: Value, carried: list[Value]) -> list[Value]:
            if attention.blocks is None:
                return add(first, carried)
            return builder.choose(self.is_visible(first), lambda: add(first, carried), carried)

        def add(first: Value, carried: list[Value]) -> list[Value]:
            highest, total, *acc = carried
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
            highest, total = self._online_softmax(first, highest, total)
            barrier()
            acc = self.weighing.map(acc, lambda each: each.value * self._factor(each))
            return [highest, total, *self.weighing.accumulate(acc, self.weights, self.value.like)]

        start = [builder.constant(number, self.element) for number in (-math.inf, 0.0)]
        _, total, *acc = builder.fold(0, keys, SIDE, start + self.weighing.zeros(), step)
        barrier()
        self._publish(self.share(self.kernel.combine("arith.addf", total, self.group)))
        barrier()
        self.write_all(self.weighing.each(acc), self._factor, None)
        self.kernel.describe(
            f"online softmax of {self.height} queries over {SIDE} keys at a time, with {self.atom.name}"
        )

    def _score_in_steps(self, first: Value) -> list[Value]:
        def step(k: Value, scores: list[Value]) -> list[Value]:
            self._fetch([(self.query, self.top, k), (self.key, first, k)])
            scores = self.scoring.accumulate(scores, self.query.like, self.key.like)
            self.kernel.vendor.barrier()
            return scores

        return builder.fold(0, self.kernel.size(self.attention.depth), self.depth, self.scoring.zeros(), step)

    def _fetch(self, wanted: Sequence[tuple[Stager, Value, Operand]]) -> None:
        self.copy(wanted)
        self.wait_for_copies()
        self.kernel.vendor.barrier()

    def _online_softmax(self, first: Value, before: Value, total: Value) -> tuple[Value, Value]:
        """Turns this thread's part of a row into weights. `total` is that part's share of the row's sum."""
        query, highest = self.query_at(self.row), before
        columns = [self.member + offset for offset in range(0, SIDE, self.group)]
        dots = [(self.scores + self.row * self.stride + column).load() for column in columns]
        state = self.mask_state(query, first)
        scores = self.adjusted(dots, [(query, first + column) for column in columns], state)
        visible = select(state.equals(Block.HIDDEN), 0, self.keys_seen(query))
        for number, column in enumerate(columns):
            scores[number] = select(first + column < visible, scores[number], -math.inf)
            highest = online_softmax.higher(highest, scores[number])
        highest = self.kernel.combine("arith.maxnumf", highest, self.group)
        decay = self.applied(online_softmax.weight(before, highest))
        self._publish(decay)
        total = total * decay
        for column, score in zip(columns, scores, strict=True):
            weight = online_softmax.weight(score, highest)
            self.weights.at(self.row, column).store(self.applied(weight).to_float(self.atom.operand))
            total += weight
        return highest, total

    def _publish(self, factor: Value) -> None:
        """For the threads that hold this row's accumulators."""
        with builder.when(self.member.equals(0)):
            (self.factors + self.row).store(factor)

    def _factor(self, each: Accumulator) -> Value:
        return (self.factors + self.weighing.row(each)).load()

    def _tile(self, rows: int, depth: int) -> SharedTile:
        return SharedTile(self._shared(self.atom.operand, rows * depth), rows, depth)

    def _shared(self, element: str, count: int) -> Pointer:
        return self.kernel.share(count * elements.itemsize(element)).view(element)
