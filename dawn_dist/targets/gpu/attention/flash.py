"""FlashAttention-2: each warp owns whole rows, so scores, softmax and weights never leave its registers.

Keys and values are double-buffered, with one barrier a step. On Hopper both matmuls are `wgmma`.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Attention
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.ir.mlir.calls import BLOCK, Block
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.common.online_softmax import KEY, QUERY, VALUE
from dawn_dist.targets.gpu.attention.block import AttentionBlock
from dawn_dist.targets.gpu.block_matmul import Accumulator, RowMatmul, WarpgroupMatmul
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.staging import SharedTile
from dawn_dist.targets.gpu.tiles import Tile

_KEYS = BLOCK
"""At a time, so that a step is skipped or not as a whole."""

_MOST_COLUMNS = 256
"""Their accumulators take half of a thread's registers."""


def _shared_bytes(tile: Tile) -> int:
    return 2 * (tile.rows * tile.depth + 2 * _KEYS * (tile.depth + tile.columns))


class FlashAttention(AttentionBlock):
    weighing: RowMatmul

    @staticmethod
    def can_take(kernel: GpuKernelBuilder, attention: Attention, tile: Tile) -> bool:
        return (
            kernel.vendor.register_softmax is not None
            and attention.operands[0].element in elements.HALVES
            and indexing.at_most(1, attention.depth, {})
            and indexing.at_most(attention.depth, tile.depth, {})
            and tile.columns <= _MOST_COLUMNS
            and _shared_bytes(tile) <= kernel.chip.block_shared
        )

    def __init__(self, kernel: GpuKernelBuilder, nest: AttentionNest, tile: Tile) -> None:
        element = nest.attention.operands[0].element
        fragment, group = kernel.chip.atom(element).fragment, kernel.chip.warpgroup_atom(element)
        super().__init__(kernel, nest, tile, tile.rows // fragment.size)
        assert kernel.vendor.register_softmax is not None
        self.registers = kernel.vendor.register_softmax
        self.scoring, self.weighing = (
            WarpgroupMatmul(kernel, group, tile.rows, columns)
            if group and tile.rows >= group.m
            else RowMatmul(kernel, self.atom, tile.rows, columns)
            for columns in (_KEYS, tile.columns)
        )
        start = kernel.share(_shared_bytes(tile), self.scoring.alignment).view(self.atom.operand)
        self.query = self.stager(QUERY, ROW, COLUMN, SharedTile(start, tile.rows, tile.depth))
        start += tile.rows * tile.depth
        self.key = self.stager(KEY, ROW, COLUMN, SharedTile(start, _KEYS, tile.depth))
        start += _KEYS * tile.depth
        # A repeated row would turn an infinite value into NaN, even with a weight of 0.
        self.value = self.stager(VALUE, ROW, COLUMN, SharedTile(start, _KEYS, tile.columns), zeros_below=True)
        self.keys = self.keys_seen(self.top + (self.height - 1))
        rows = [[row for row, _ in fragment.accumulators(lane)] for lane in range(kernel.chip.warp)]
        self.rows, self.lanes_of_a_row = len(set(rows[0])), rows.count(rows[0])
        self.row_of = [sorted(set(rows[0])).index(row) for row in rows[0]]
        """For each of a lane's accumulators of a fragment, which of that lane's rows it is in."""

    def emit(self) -> None:
        self.copy([(self.query, self.top, 0)])
        self._fetch(builder.constant(0))

        def step(first: Value, carried: list[Value]) -> list[Value]:
            self.wait_for_copies()
            self.scoring.publish()
            # This step's keys have arrived, and no thread still reads the last step's, whose place is now refilled.
            self.kernel.vendor.barrier()
            self._fetch(first + _KEYS)
            return builder.choose(self.is_visible(first), lambda: self._add(first, carried), carried)

        start = [builder.constant(number, self.element) for number in (-math.inf, 0.0) for _ in range(self.rows)]
        _, totals, acc = self._unpacked(builder.fold(0, self.keys, _KEYS, start + self.weighing.zeros(), step))
        self.wait_for_copies()
        shares = [self.share(self._along_row("arith.addf", total)) for total in totals]
        # A thread's accumulators come in pairs of adjacent columns.
        listed, lanes = list(self.weighing.each(acc)), 2 if self.width % 2 == 0 else 1
        self.write_all(iter(listed), lambda each: shares[self._row(each)], lanes)
        self.kernel.describe(
            f"FlashAttention of {self.height} queries over {_KEYS} keys at a time, with {self.scoring.atom.name}"
        )

    def _fetch(self, first: Value) -> None:
        with builder.when(first < self.keys), builder.when(self.is_visible(first)):
            self.copy([(self.key, first, 0), (self.value, first, self.left)], self._stage(first))

    def _stage(self, first: Value) -> Value:
        return first // _KEYS % 2 * (_KEYS * (self.depth + self.part))

    def _add(self, first: Value, carried: Sequence[Value]) -> list[Value]:
        """One step of the online softmax. A total is this thread's share of its row's."""
        stage = self._stage(first)
        before, totals, acc = self._unpacked(carried)
        dots = self.scoring.accumulate(self.scoring.zeros(), self.query.like, self.key.like + stage)
        listed = list(self.scoring.each(self.scoring.finish(dots)))
        scores, rows = self._scores(listed, first), [self._row(each) for each in listed]

        def of_row(row: int, values: Sequence[Value]) -> list[Value]:
            return [value for value, its_row in zip(values, rows, strict=True) if its_row == row]

        higher = partial(builder.apply, "arith.maxnumf")
        highest = [
            self._along_row("arith.maxnumf", reduce(higher, of_row(row, scores), before[row]))
            for row in range(self.rows)
        ]
        floors = [online_softmax.floor(each) for each in highest]
        weights = [self._exp(score - floors[row]) for score, row in zip(scores, rows, strict=True)]
        decays = [self.applied(self._exp(old - new)) for old, new in zip(before, floors, strict=True)]
        totals = [reduce(operator.add, of_row(row, weights), totals[row] * decays[row]) for row in range(self.rows)]
        acc = self.weighing.map(acc, lambda each: each.value * decays[self._row(each)])
        applied = [self.applied(weight) for weight in weights]
        acc = self.weighing.accumulate_from_registers(acc, applied, self.value.like + stage, self.registers)
        return [*highest, *totals, *self.weighing.finish(acc)]

    def _scores(self, listed: Sequence[Accumulator], first: Value) -> list[Value]:
        places = [(self.query_at(self.scoring.row(each)), first + each.column) for each in listed]
        top = self.query_at(self.scoring.top)
        state = self.mask_state(top, first)
        scores = self.adjusted([each.value for each in listed], places, state)
        is_hidden = state.equals(Block.HIDDEN)

        def cut() -> list[Value]:
            seen = (key < select(is_hidden, 0, self.keys_seen(query)) for query, key in places)
            return [select(is_seen, score, -math.inf) for is_seen, score in zip(seen, scores, strict=True)]

        return builder.choose(is_hidden | (first + _KEYS > self.keys_seen(top)), cut, scores)

    def _unpacked(self, carried: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
        return carried[: self.rows], carried[self.rows : 2 * self.rows], carried[2 * self.rows :]

    def _row(self, each: Accumulator) -> int:
        return self.row_of[each.slot]

    def _along_row(self, op: str, value: Value) -> Value:
        return self.kernel.combine(op, value, self.lanes_of_a_row)

    def _exp(self, gap: Value) -> Value:
        """The difference is taken first, since a mask's sentinel times this factor would overflow."""
        return self.registers.exp2(gap * math.log2(math.e))
