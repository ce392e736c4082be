"""What both schedules of attention know of a block: it takes some of one head's queries through the keys."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import islice

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.ir.mlir.calls import BLOCK, Block
from dawn_dist.ir.mlir.evaluation import Lanes
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.common.online_softmax import Head
from dawn_dist.targets.gpu.block_matmul import Accumulator, BlockMatmul
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.staging import Matrix, SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Tile


class AttentionBlock(Head):
    kernel: GpuKernelBuilder
    weighing: BlockMatmul
    """The matmul of the weights and the values."""

    def __init__(self, kernel: GpuKernelBuilder, nest: AttentionNest, tile: Tile, warps: int) -> None:
        attention, (*outer, queries, width) = nest.attention, nest.attention.shape
        self.atom = kernel.chip.atom(attention.operands[0].element)
        self.height, self.part, self.depth = tile.rows, tile.columns, tile.depth
        rounds = ceildiv(queries, self.height)
        grid = [*tensors.axes(outer).values(), rounds, ceildiv(width, self.part)]
        *batch, down, across = kernel.launch(warps * kernel.chip.warp, grid)
        super().__init__(kernel, nest, batch, self.atom.accumulator)
        # The last queries see the most keys, so they start first.
        down = kernel.size(rounds - 1) - down if attention.causal else down
        self.top, self.left = down * self.height, across * self.part

    def keys_seen(self, query: Value) -> Value:
        """By a query, and so by all before it, if no mask hides more."""
        keys = self.kernel.size(self.attention.keys)
        return builder.minimum(keys, query + 1) if self.attention.causal else keys

    def query_at(self, row: Operand) -> Value:
        """A row beyond the last query repeats it."""
        return builder.minimum(self.top + row, self.kernel.size(self.queries - 1))

    def is_visible(self, first: Value) -> Value:
        """Whether any query sees the keys from `first`. All of a block's threads agree, so all reach its barriers."""
        states = (self.mask_state(self.query_at(row), first) for row in range(0, self.height, BLOCK))
        return ~reduce(operator.or_, states).equals(Block.HIDDEN)

    def adjusted(self, scores: Sequence[Value], places: Sequence[tuple[Value, Value]], state: Value) -> list[Value]:
        """Scaled, modified and masked. `places` has each one's query and key."""
        scale, scope = self.scale(), self.scope(*self.attention.scores)
        last = self.kernel.size(self.attention.keys - 1)
        scopes = [scope.bind({ROW: query, COLUMN: builder.minimum(key, last)}) for query, key in places]
        modified = [self.modified(at, score * scale) for at, score in zip(scopes, scores, strict=True)]
        return builder.choose(state.equals(Block.MIXED), lambda: list(map(self.masked, scopes, modified)), modified)

    def stager(self, operand: int, across: str, along: str, like: SharedTile, *, zeros_below: bool = False) -> Stager:
        scope, load = self.matrix(operand), self.attention.operands[operand]
        rows, depth = {across: scope.extents[across]}, {along: scope.extents[along]}
        return Stager(self.kernel, scope, Matrix(Factor(load, load), rows, depth), like, zeros_below)

    def copy(self, wanted: Sequence[tuple[Stager, Value, Operand]], offset: Operand = 0) -> None:
        """Starts to copy each stager's tile from a row and a depth, to `offset` past its usual place."""
        finishers = []
        for stager, top, first in wanted:
            (depth,) = stager.matrix.depth.values()
            may_end = depth % stager.like.depth != 0
            finishers.append(stager.start(stager.like + offset, top, builder.index(first), may_end=may_end))
        for finish in finishers:
            finish()

    def wait_for_copies(self) -> None:
        if copies := self.kernel.vendor.copies:
            copies.commit()
            copies.wait(0)

    def write_all(self, acc: Iterator[Accumulator], share: Callable[[Accumulator], Value], lanes: int | None) -> None:
        """Normalises and stores a thread's accumulators, in vectors if so many `lanes` of them are adjacent columns."""
        scope, size = self.scope(self.queries, self.width), self.kernel.size
        for each in acc:
            values = [each.value, *(other.value for other in islice(acc, (lanes or 1) - 1))]
            row, column = self.top + self.weighing.row(each), self.left + each.column
            with builder.when(row.within(size(self.queries)) & column.within(size(self.width))):
                place = scope.bind({COLUMN: column}, Lanes(COLUMN, lanes) if lanes else None)
                self.write(place, row, (builder.vector_of(values) if lanes else each.value) * share(each))
