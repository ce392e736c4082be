"""What both schedules of attention know of a block: it takes some of one head's queries through the keys."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.ir.mlir.calls import BLOCK, Block
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.staging import Matrix, SharedTile, Stager
from dawn_dist.targets.gpu.tiles import Tile


class AttentionBlock:
    def __init__(self, kernel: GpuKernelBuilder, nest: AttentionNest, tile: Tile, warps: int) -> None:
        self.kernel, self.nest, self.attention = kernel, nest, nest.attention
        attention = nest.attention
        self.atom = kernel.chip.atom(attention.operands[0].element)
        *_, self.queries, self.width = attention.shape
        self.height, self.part, self.depth = tile.rows, tile.columns, tile.depth
        batch, rounds = tensors.axes(attention.shape[:-2]), ceildiv(self.queries, self.height)
        grid = [*batch.values(), rounds, ceildiv(self.width, self.part)]
        *indices, down, across = kernel.launch(warps * kernel.chip.warp, grid)
        self.batch = dict(zip(batch, indices, strict=True))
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

    def mask_state(self, query: Value, key: Value) -> Value:
        return online_softmax.block(self.attention, self.scope(*self.attention.grid), query, key)

    def is_visible(self, first: Value) -> Value:
        """Whether any query sees the keys from `first`. All of a block's threads agree, so all reach its barriers."""
        states = (self.mask_state(self.query_at(row), first) for row in range(0, self.height, BLOCK))
        return ~reduce(operator.or_, states).equals(Block.HIDDEN)

    def adjusted(self, scores: Sequence[Value], places: Sequence[tuple[Value, Value]], state: Value) -> list[Value]:
        """Scaled, modified and masked. `places` has each one's query and key."""
        attention, size = self.attention, self.kernel.size
        scale = online_softmax.scale(attention, size(attention.depth), self.atom.accumulator)
        scope, last = self.scope(*attention.scores), size(attention.keys - 1)
        scopes = [scope.bind({ROW: query, COLUMN: builder.minimum(key, last)}) for query, key in places]
        modified = [
            online_softmax.modified(attention, at, score * scale) for at, score in zip(scopes, scores, strict=True)
        ]
        masked = partial(map, partial(online_softmax.masked, attention), scopes, modified)
        return builder.choose(state.equals(Block.MIXED), lambda: list(masked()), modified)

    def stager(self, operand: int, across: str, along: str, like: SharedTile, *, zeros_below: bool = False) -> Stager:
        scope = self.scope(*self.attention.matrices[operand])
        rows, depth = {across: scope.extents[across]}, {along: scope.extents[along]}
        load = self.attention.operands[operand]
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

    def scope(self, rows: Size, columns: Size) -> Scope:
        return self.kernel.scope(self.attention.extents(rows, columns)).bind(self.batch)
